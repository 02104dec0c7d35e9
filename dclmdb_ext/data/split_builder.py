"""Builds a split from logs: applies the preprocessing rules, then keeps or generates the parts."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dclmdb_ext.config.data import DataSettings
from dclmdb_ext.data.event_log import EventLog
from dclmdb_ext.data.events import Role
from dclmdb_ext.data.history import KEPT, REPEATS, build_history, count_row_outcomes
from dclmdb_ext.data.interactions import (
    InteractionMatrix,
    count_occurrences,
    encode_pair_keys,
    filter_indptr,
    is_in_sorted,
)
from dclmdb_ext.data.log import Log, concatenate_column, encode_contexts, unify_ids
from dclmdb_ext.data.preprocessing import PreprocessingConfig, infer_preprocessing
from dclmdb_ext.data.random_rows import split_around_random_rows
from dclmdb_ext.data.sharding import align_shards
from dclmdb_ext.data.split import Split
from dclmdb_ext.data.splitting import Part, Shares, Splitter
from dclmdb_ext.data.time_checks import drop_misdated_rows, find_misdated_rows
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.runtime.process_group import SINGLE_PROCESS, ProcessGroup

_MIN_KNOWN_USERS = 20  # the minimum for each held-out part of a time split
_MIN_REPEAT_SHARE = 0.1


def build_split(
    parts: dict[Part, Log],
    settings: DataSettings,
    rng: np.random.Generator,
    with_test: bool,
    extend: Callable[[Split], Split] | None = None,
    group: ProcessGroup = SINGLE_PROCESS,
) -> Split:
    """Preprocesses logs and labels each row with its part.

    Args:
        parts: The log of each given part. It is emptied, to free memory before splitting.
        settings: The preprocessing and split settings.
        rng: The generator for random splits.
        with_test: Whether a generated split has a test part.
        extend: Adds rows to the preprocessed log, before it is split.
        group: The ranks that store the other users' rows.

    Returns:
        The given split, or a new one if there is one part or the settings request one.

    Raises:
        InputError: No positives remain, or the split needs times and the log has none.
    """
    origin, is_split = parts[Part.NORMAL].origin, len(parts) > 1
    has_held_out = max(parts) > Part.INTERVENED
    merged = _merge_parts(parts, settings, group)
    merged = extend(merged) if extend else merged
    if group.size > 1 and group.is_true_on_any(merged.event_log.propensities is not None):
        raise InputError(
            f"`intervened` with impressions requires a single process, got {group.size} ranks"
        )
    if merged.event_log.propensities is not None:
        is_split = has_held_out
    if is_split and settings.split is None and settings.intervened_share is None:
        return _complete_given_split(merged, settings, rng)
    return draw_split(merged, settings, rng, with_test, origin)


def draw_split(
    merged: Split, settings: DataSettings, rng: np.random.Generator, with_test: bool, origin: str
) -> Split:
    """Splits preprocessed rows again, as `build_split` does. `origin` names them in messages."""
    if (propensities := merged.event_log.propensities) is not None and propensities.any():
        return split_around_random_rows(
            merged, lambda ordinary: draw_split(ordinary, settings, rng, with_test, origin)
        )
    test_share = settings.test_share * with_test
    shares = {Part.VALIDATION: settings.validation_share, Part.TEST: test_share}
    splitter = Splitter(merged.event_log, merged.preprocessing, rng, merged.process_group)
    return _draw_split(merged, settings, shares, splitter, origin)


def _merge_parts(parts: dict[Part, Log], settings: DataSettings, group: ProcessGroup) -> Split:
    """Merges the logs, labelling each row with the part that it was given in."""
    names = sorted(parts)
    logs = unify_ids([_drop_future_rows(parts.pop(name), settings, group) for name in names])
    logs = align_shards(logs, group)
    if not len(logs[0].users):
        raise InputError(f"{logs[0].origin} holds 0 interactions")
    logs = [logs[0], *(_impute_times(logs[0], log) for log in logs[1:])]
    preprocessing = infer_preprocessing(logs, settings, group)
    logs = [preprocessing.drop_unusable_rows(log) for log in logs]
    logs = [
        _mark_random_rows(log, preprocessing) if name == Part.INTERVENED else log
        for name, log in zip(names, logs, strict=True)
    ]
    if settings.k_core > 1:
        logs = _filter_k_core(logs, preprocessing, settings.k_core, group)
    rows = build_sorted_rows(logs, preprocessing)
    labels = np.repeat(np.array(names, np.uint8), [len(log.users) for log in logs])
    notes = [note for log in logs for note in log.notes]
    return Split(
        event_log=rows,
        labels=labels.take(rows.positions) if len(logs) > 1 else labels,
        preprocessing=preprocessing,
        user_ids=logs[0].user_ids,
        item_ids=logs[0].item_ids,
        titles=logs[0].titles,
        kind="ready-made",
        notes=(
            *notes,
            *preprocessing.describe(),
            *summarize_row_counts(logs, rows, preprocessing, group),
        ),
        process_group=group,
    )


def _mark_random_rows(log: Log, preprocessing: PreprocessingConfig) -> Log:
    """Assigns default propensities to an intervened log, if it contains non-positive rows."""
    events = preprocessing.encode_events(log)[0]
    if not EventLog(log.users[:0], log.items, events).mark_positives(preprocessing).all():
        uniform = np.ones(len(log.users), np.float32)
        return dataclasses.replace(log, propensities=uniform) if log.propensities is None else log
    if log.propensities is None:
        return log
    note = f"The propensities of {log.origin} are not used, as all of its rows are positives."
    return dataclasses.replace(log, propensities=None, notes=(*log.notes, note))


def _drop_future_rows(log: Log, settings: DataSettings, group: ProcessGroup) -> Log:
    if log.times is None:
        return log
    is_misdated = find_misdated_rows(log.times, log.origin, settings.max_time_gap, group)
    return drop_misdated_rows(log, is_misdated)


def _impute_times(training: Log, part: Log) -> Log:
    """Imputes times for a part that has none, so that the training times are not dropped."""
    if training.times is None or part.times is not None:
        return part
    note = f"{part.origin} has no times, so its rows count as of the training data's end."
    times = np.full(len(part.users), training.times.max())
    return dataclasses.replace(part, times=times, notes=(*part.notes, note))


def build_sorted_rows(logs: Sequence[Log], preprocessing: PreprocessingConfig) -> EventLog:
    """Merges logs into rows sorted by user, item and time.

    Args:
        logs: Logs that share their id arrays.
        preprocessing: The rules that map values and event names to events.

    Returns:
        The rows, whose `positions` are their indices in the concatenated logs.
    """

    def join_column(columns: Sequence[Any], default: np.generic | None = None) -> Any:
        """Concatenates a column, filling in `default` for any log without that column."""
        if default is not None and any(column is not None for column in columns):
            pairs = zip(columns, logs, strict=True)
            columns = [np.full(len(log.users), default) if x is None else x for x, log in pairs]
        return concatenate_column(columns, logs[0].origin)

    events, amounts = zip(*map(preprocessing.encode_events, logs), strict=True)
    users, items, times = (
        join_column([getattr(log, name) for log in logs]) for name in ("users", "items", "times")
    )
    columns = (
        items,
        join_column(events, np.int16(Role.LIKE)),
        join_column(amounts, np.float32(1)),
        times,
    )
    contexts = [encode_contexts(log, preprocessing.contexts) for log in logs]
    return EventLog.from_columns(users, logs[0].shape, preprocessing, *columns).attach_columns(
        contexts=join_column(contexts, np.int32(0)),
        propensities=join_column([log.propensities for log in logs], np.float32(0)),
        orders=join_column([log.orders for log in logs], np.int32(0)),
    )


def summarize_row_counts(
    logs: Sequence[Log], rows: EventLog, preprocessing: PreprocessingConfig, group: ProcessGroup
) -> list[str]:
    """Returns notes that count the rows by outcome, or raises InputError if none is positive."""
    outcome_counts = collections.Counter[str]()
    for own_counts in [*(log.skipped for log in logs), count_row_outcomes(rows, preprocessing)]:
        for rank_counts in group.all_gather(own_counts):
            outcome_counts.update(rank_counts)
    positives = outcome_counts.pop(KEPT)
    counts = {reason: count for reason, count in outcome_counts.items() if count}
    total = sum(counts.values()) + positives
    if not positives:
        reasons = "; ".join(f"{count:,} {reason}" for reason, count in counts.items())
        hint = " Set another threshold with `min_rating`." if preprocessing.feedback else ""
        raise InputError(
            f"{logs[0].origin}: no positives are left in its {total:,} rows: {reasons}. "
            f"{' '.join(preprocessing.describe())}{hint}"
        )
    width = len(f"{total:,}")
    counts[KEPT] = positives
    lines = [f"  {count:{width},} {reason}" for reason, count in counts.items()]
    notes = ["\n".join([f"Of {total:,} rows:", *lines])]
    share = outcome_counts[REPEATS] / (outcome_counts[REPEATS] + positives)
    if (
        share >= _MIN_REPEAT_SHARE
        and not preprocessing.repeats
        and _has_repeat_consumption(rows, preprocessing)
    ):
        notes.append(
            f"{share:.0%} of the positive rows are repeats, and lists leave out what a user "
            "already has. If users consume these items repeatedly, set `repeats=True`."
        )
    return notes


def _has_repeat_consumption(rows: EventLog, preprocessing: PreprocessingConfig) -> bool:
    """Returns whether `rows` has repeat consumption, not counting a view and then a purchase."""
    is_consumed = (
        rows.mark_positives(preprocessing)
        if preprocessing.excludes_views
        else rows.get_roles(preprocessing) == Role.PURCHASE
    )
    is_first_of_pair = rows.drop_values().select(is_consumed).mark_pair_starts()
    return int((~is_first_of_pair).sum()) >= max(_MIN_REPEAT_SHARE * len(is_first_of_pair), 1)


def _filter_k_core(
    logs: list[Log], preprocessing: PreprocessingConfig, k: int, group: ProcessGroup
) -> list[Log]:
    """Keeps the largest sets of users and items in which each has at least `k` positives."""
    positives = InteractionMatrix(
        *build_history(build_sorted_rows(logs, preprocessing), preprocessing).positives[:2]
    )
    original_count = group.compute_sum(len(positives.items))
    while True:
        users, items = (
            positives.count_per_user() >= k,
            group.compute_sum(positives.count_per_item(logs[0].shape[1])) >= k,
        )
        keep = users[positives.get_row_indices()] & items[positives.items]
        if group.is_true_on_all(keep.all()):
            break
        positives = positives.select(keep)
    if not group.is_true_on_any(len(positives.items)):
        raise InputError(
            f"{logs[0].origin}: no positives are left, as the {k}-core filter removes all "
            f"{original_count:,}; lower `k_core`"
        )
    return [log.filter_ids(users, items, f"outside the {k}-core") for log in logs]


def _draw_split(
    merged: Split, settings: DataSettings, shares: Shares, splitter: Splitter, origin: str
) -> Split:
    def relabel(kind: str, labels: np.ndarray, *notes: str) -> Split:
        return dataclasses.replace(merged, kind=kind, labels=labels, notes=merged.notes + notes)

    kind, share, times = settings.split, settings.intervened_share, merged.event_log.times
    if kind == "intervened" or share is not None:
        return relabel(
            "intervened", splitter.split_by_inverse_popularity(shares, len(merged.item_ids), share)
        )
    if kind == "leave-one-out":
        return relabel(kind, splitter.split_leave_one_out(shares))
    if times is None and kind in ("time", "last"):
        raise InputError(
            f"`split={kind!r}` needs times, but {origin} has none; if a column contains them, name "
            "it with `time_column`"
        )
    if kind == "random" or times is None:
        return relabel("random", splitter.split_at_random(shares))
    if kind == "last":
        return relabel("last", splitter.split_by_latest(times, shares))
    if kind is None and len(np.unique(merged.process_group.gather_extremes(times))) == 1:
        return relabel(
            "random",
            splitter.split_at_random(shares),
            "All times are equal, so the split is random.",
        )
    time_split = relabel("time", splitter.split_by_time(times, shares))
    if kind == "time" or (known := _count_known_users(time_split)) >= _MIN_KNOWN_USERS:
        return time_split
    note = (
        f"A time split would measure only {known:,} known users, so each user's latest "
        "positives are held out."
    )
    return relabel("last", splitter.split_by_latest(times, shares), note)


def _count_known_users(split: Split) -> int:
    positive = split.event_log.mark_positives(split.preprocessing)

    def find_users(mask: np.ndarray) -> np.ndarray:
        return np.diff(filter_indptr(split.event_log.indptr, positive & mask)) > 0

    held_out_parts = [part for part in (Part.VALIDATION, Part.TEST) if split.sizes[part]]
    known = (
        find_users(split.labels < part) & find_users(split.labels == part)
        for part in held_out_parts
    )
    counts = [split.process_group.compute_sum(int(mask.sum())) for mask in known]
    return min(counts, default=_MIN_KNOWN_USERS)


def _complete_given_split(split: Split, settings: DataSettings, rng: np.random.Generator) -> Split:
    """Drops held-out duplicates of earlier parts' positives, and adds validation if missing."""
    rows, labels, notes = split.event_log, split.labels.copy(), list(split.notes)
    group = split.process_group
    if not split.preprocessing.repeats and split.preprocessing.excludes_views:
        keys, positive = (
            encode_pair_keys(rows.get_row_indices(), rows.items),
            rows.mark_positives(split.preprocessing),
        )
        for part in (Part.VALIDATION, Part.TEST):
            part_rows = np.flatnonzero(positive & (labels == part))
            repeated_rows = part_rows[
                is_in_sorted(keys[part_rows], keys[positive & (labels < part)])
            ]
            if repeated_count := group.compute_sum(len(repeated_rows)):
                notes.append(
                    f"Dropped {repeated_count:,} {part.name.lower()} positives that an earlier "
                    "part holds."
                )
                labels[repeated_rows] = Part.UNUSED if part == Part.TEST else part
    if not (is_given := group.is_true_on_any((labels == Part.VALIDATION).any())):
        # Randomly shown rows are too scarce to hold out, and would not resemble the other rows.
        training = labels <= (Part.INTERVENED if rows.propensities is None else Part.NORMAL)
        splitter = Splitter(rows.select(training), split.preprocessing, rng, group)
        drawn_labels = _assign_validation_labels(
            splitter, rows, labels, {Part.VALIDATION: settings.validation_share}, group
        )
        labels[training] = np.maximum(labels[training], drawn_labels)
        if count := group.compute_sum(count_occurrences(drawn_labels, len(Part)))[Part.VALIDATION]:
            notes.append(f"Set aside {count:,} training rows for validation.")
    return dataclasses.replace(
        split, labels=labels, notes=tuple(notes), validation_is_given=is_given
    )


def _assign_validation_labels(
    splitter: Splitter, rows: EventLog, labels: np.ndarray, shares: Shares, group: ProcessGroup
) -> np.ndarray:
    """Splits by time if the test part follows the training part, and otherwise at random."""
    is_test = labels == Part.TEST
    if rows.times is None or not group.is_true_on_any(is_test.any()):
        return splitter.split_at_random(shares)
    training = rows.times[labels <= (Part.INTERVENED if rows.propensities is None else Part.NORMAL)]
    test_range, training_range = map(group.gather_extremes, (rows.times[is_test], training))
    follows = len(training_range) and test_range.min() >= training_range.max()
    return splitter.split_by_time(training, shares) if follows else splitter.split_at_random(shares)
