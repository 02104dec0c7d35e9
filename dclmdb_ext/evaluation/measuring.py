"""The public `measure` function: metrics and confidence intervals for any tool's lists."""

import numbers
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dclmdb_ext.config.data import EVALUATION_SETTING_NAMES, DataSettings
from dclmdb_ext.config.evaluation import EvaluationSettings
from dclmdb_ext.data.dataset import HeldOut
from dclmdb_ext.data.interactions import InteractionMatrix, encode_pair_keys, is_in_sorted
from dclmdb_ext.data.io.table import Table
from dclmdb_ext.data.loading import load_split
from dclmdb_ext.data.split import Split
from dclmdb_ext.data.splitting import Part
from dclmdb_ext.evaluation.external_lists import tables
from dclmdb_ext.evaluation.external_lists.reading import (
    RankedLists,
    read_ranked_lists,
    restrict_to_existing_columns,
)
from dclmdb_ext.evaluation.external_lists.settings import ListSettings
from dclmdb_ext.evaluation.list_evaluator import ListEvaluator
from dclmdb_ext.evaluation.metrics_frame import build_metrics_frame
from dclmdb_ext.evaluation.result import EvaluationResult
from dclmdb_ext.runtime.errors import InputError, warn

# If repeats exceed this share of all hits, `repeats` must be set explicitly.
_MAX_REPEAT_HIT_SHARE = 0.02
# If training items exceed this share of the list entries, a warning is issued.
_MAX_SEEN_ITEM_SHARE = 0.1


class _GroundTruth(NamedTuple):
    held_out: HeldOut
    train: InteractionMatrix | None


def measure(
    lists: Any,
    held_out: Any,
    train: Any = None,
    k: int | Iterable[int] = (10, 20),
    *,
    against: Any = None,
    average: str = "held-out",
    **settings: Any,
) -> pd.DataFrame:
    """Computes ranking metrics for recommendation lists from any tool.

    Args:
        lists: A file or table with a user, an item and optionally a rank or a score; or a mapping
            from each user to their items, to `(item, score)` pairs or to `{item: score}`.
        held_out: The log of interactions to predict, or a ready-made split. A held-out user with
            no list counts as 0.
        train: The training log. It adds the metrics that need popularity.
        k: One or more cutoffs.
        against: A second set of lists, for a difference that is paired by user.
        average: "held-out" to average over users with a held-out item, or "all".
        **settings: How to read the logs (`user_column`, `min_rating`, `repeats` and so on) and
            the lists (`lists_user_column`, `lists_order_column` and so on).

    Returns:
        One row per metric, such as "ndcg@20", with its `value` and the `low` and `high` bounds of
        a 95% bootstrap interval. `attrs["notes"]` describes how the inputs were read.

    Raises:
        InputError: If an input cannot be read, its order is ambiguous, its ids do not match the
            held-out data's, or the result depends on `repeats` and that is not set.
    """
    cutoffs, average = _parse_cutoffs(k), EvaluationSettings(average=average).average
    keywords = (*EVALUATION_SETTING_NAMES, *ListSettings.get_fields())
    if unknown := sorted(settings.keys() - keywords):
        raise InputError(f"unknown keyword {unknown[0]!r}; use {', '.join(keywords)}")
    sources = {"lists": lists} | ({} if against is None else {"against": against})
    logs = [held_out] if train is None else [train, held_out]

    with tempfile.TemporaryDirectory() as scratch:
        list_tables = [
            tables.open_lists(source, argument, ListSettings.from_mapping(settings), Path(scratch))
            for argument, source in sources.items()
        ]
        settings = _route_column_settings(settings, list_tables, logs, Path(scratch))
        data_settings = DataSettings.from_mapping(
            settings | {"validation_share": 0, "test_share": 0}
        )
        split = load_split(logs[0], data_settings, 0, {} if train is None else {"test": held_out})
        has_training = train is not None or bool(split.sizes[Part.TEST])
        ground_truth = _build_ground_truth(split, has_training)

        notes, results = list(split.notes), []
        for table in list_tables:
            table_settings = restrict_to_existing_columns(
                ListSettings.from_mapping(settings), table, list_tables
            )
            ranked = read_ranked_lists(
                table, table_settings, split.user_ids, split.item_ids, has_training
            )
            notes.append(f"{ranked.summary} {_check_user_coverage(ranked, ground_truth.held_out)}")
            if has_training and "repeats" not in settings:
                _check_repeats(ranked, split, ground_truth.held_out, cutoffs[-1])
            results.append(_evaluate_lists(ranked, ground_truth, cutoffs))

    baseline = None if against is None else results[1]
    frame = build_metrics_frame(results[0], baseline, average, has_training)
    frame.attrs["notes"] = notes
    return frame


def _parse_cutoffs(k: int | Iterable[int]) -> list[int]:
    cutoffs = list(k) if isinstance(k, Iterable) else [k]
    if not cutoffs or not all(isinstance(x, numbers.Integral) and x > 0 for x in cutoffs):
        raise InputError(f"`k` must be one or more positive integers, got {k!r}")
    return sorted(set(map(int, cutoffs)))


def _route_column_settings(
    settings: Mapping[str, Any], list_tables: Sequence[Table], logs: Sequence[Any], scratch: Path
) -> dict[str, Any]:
    """Copies or moves `user_column` and `item_column` to the matching `lists_*` settings.

    This applies if a list table has the named column. The setting is moved if no log has that
    column, and copied if the list table's id columns cannot be inferred without it.
    """
    routed, log_settings = dict(settings), DataSettings.from_mapping(settings)
    for key in ("user_column", "item_column"):
        name = getattr(log_settings, key)
        if name is None or name.isdecimal() or settings.get(f"lists_{key}"):
            continue
        matching = [x for x in list_tables if tables.find_column(x, name) is not None]
        if not matching:
            continue
        if not any(tables.has_log_column(log, name, log_settings, scratch) for log in logs):
            routed[f"lists_{key}"] = routed.pop(key)
            continue
        try:
            tables.find_id_columns(matching[0], ListSettings.from_mapping(settings))
        except InputError:
            routed[f"lists_{key}"] = name
    return routed


def _build_ground_truth(split: Split, has_training: bool) -> _GroundTruth:
    if not has_training:
        positives = split.get_positives(Part.NORMAL)
        positives = InteractionMatrix(positives.indptr, positives.items)
        held_out = HeldOut(
            positives, InteractionMatrix.create_empty(positives.user_count), len(split.item_ids)
        )
        return _GroundTruth(held_out, None)
    history = split.build_dataset(Part.VALIDATION).history
    if not (test := split.build_held_out(Part.TEST, Part.VALIDATION, history)):
        raise InputError(
            "`held_out` has 0 positives that are not in `train`; set `repeats=True` if a repeated "
            "interaction counts as a hit"
        )
    return _GroundTruth(test, history.positives)


def _check_user_coverage(lists: RankedLists, held_out: HeldOut) -> str:
    """Returns a note on held-out users with no list; raises InputError if no user has a list."""
    users = np.flatnonzero(held_out.ground_truth.count_per_user())
    if not (covered_count := np.count_nonzero(lists.entries.count_per_user()[users])):
        match = lists.user_match
        examples = "" if match.is_known.all() else f": {match.format_examples()}"
        raise InputError(
            f"none of the {len(users):,} held-out users has a list in {lists.origin}{examples}"
        )
    missing_count = len(users) - covered_count
    return f"Of {len(users):,} held-out users, {missing_count:,} have no list and count as 0."


def _check_repeats(lists: RankedLists, split: Split, held_out: HeldOut, k: int) -> None:
    """Rejects lists whose hits include repeats, which `repeats=False` would count as misses."""
    entries = lists.entries
    users = entries.get_row_indices()
    is_counted = (np.arange(len(users)) - entries.indptr[users] < k) & (entries.items >= 0)
    keys = encode_pair_keys(users[is_counted], entries.items[is_counted])
    # The split assigns a test row to `Part.UNUSED` if its (user, item) pair is in training.
    parts = [part for part in (Part.TEST, Part.UNUSED) if split.sizes[part]]
    all_test_keys = np.sort(
        np.concatenate([split.get_positives(part).get_pair_keys() for part in parts])
    )
    hit_count, novel_hit_count, seen_count = (
        np.count_nonzero(is_in_sorted(keys, pairs))
        for pairs in (
            all_test_keys,
            held_out.ground_truth.get_pair_keys(),
            held_out.excluded_items.get_pair_keys(),
        )
    )
    if (repeat_count := hit_count - novel_hit_count) > _MAX_REPEAT_HIT_SHARE * hit_count:
        raise InputError(
            f"{repeat_count:,} of the {hit_count:,} hits of {lists.origin} at k={k} are repeats: "
            "items that the user already has in the training data. Set `repeats=True` to count "
            "them as hits, or `repeats=False` to count them as misses"
        )
    if seen_count > _MAX_SEEN_ITEM_SHARE * len(keys):
        warn(
            f"{seen_count / len(keys):.0%} of the items in {lists.origin} are already in that "
            "user's training data, and count as misses; remove them, or set `repeats=False`"
        )


def _evaluate_lists(
    lists: RankedLists, ground_truth: _GroundTruth, cutoffs: Sequence[int]
) -> EvaluationResult:
    held_out = ground_truth.held_out._replace(item_count=lists.item_count)
    evaluator = ListEvaluator(held_out, ground_truth.train)
    return evaluator.evaluate_lists(
        lambda users: lists.get_top_k(users, cutoffs[-1]), evaluator.users, cutoffs
    )
