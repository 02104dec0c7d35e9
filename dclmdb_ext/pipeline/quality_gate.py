"""Compares a new model with the model that it would replace, on rows held out from both.

The new model was trained on every row, so a copy without the held-out rows is evaluated instead.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.data.history import build_history
from dclmdb_ext.data.ids import IdIndex
from dclmdb_ext.data.interactions import InteractionMatrix, encode_pair_keys, is_in_sorted
from dclmdb_ext.data.splicing import splice_history
from dclmdb_ext.data.split import Split
from dclmdb_ext.data.splitting import Part
from dclmdb_ext.evaluation.evaluator import sample_users
from dclmdb_ext.evaluation.future_rows import (
    GroundTruth,
    are_comparable,
    compute_user_ndcg,
    generate_lists,
    mark_unlearnt_rows,
    measure_model,
)
from dclmdb_ext.evaluation.intervals import Interval, compute_mean_interval
from dclmdb_ext.inference.model import Model
from dclmdb_ext.pipeline.cold_start import attach_catalogue
from dclmdb_ext.pipeline.updates import apply_dataset, apply_new_rows, learn_split_rows

CUTOFF = 20
MIN_USER_COUNT, MAX_USER_COUNT = 30, 2000
# The tolerated loss, as a fraction of the old model's NDCG. It allows for the few percent by which
# the evaluated copy is worse than a full fit.
TOLERANCE = 0.1
_DISPLAYED_COUNT = 10  # the number of the old model's top items that a page is assumed to display


class Comparison(NamedTuple):
    """Mean NDCG over the users with held-out rows."""

    old_ndcg: float
    new_ndcg: float
    difference: Interval
    user_count: int
    rows: str = "that neither model has learnt"

    @property
    def is_clearly_worse(self) -> bool:
        return self.difference.high < -TOLERANCE * self.old_ndcg

    def describe(self) -> str:
        """Returns a sentence with both scores and the interval of their difference."""
        return (
            f"On rows of {self.user_count:,} users {self.rows}, NDCG@{CUTOFF} is "
            f"{self.new_ndcg:.4f} for the new model and {self.old_ndcg:.4f} for the old (95% "
            f"interval of the difference: {self.difference.low:+.4f} to "
            f"{self.difference.high:+.4f})."
        )


def compare_update(old: Model, new: Model, runtime: RuntimeSettings) -> Comparison | None:
    """Compares `new` with `old` on the new rows of half of the existing users who have any.

    A copy of the old model is updated with all other new rows.

    Args:
        old: The model before the update.
        new: The result of updating `old`, whose ids therefore start with those of `old`.
        runtime: Used to update and to rank.

    Returns:
        None if too few users have new rows.
    """
    dataset = new.to_dataset()
    if dataset is None or old.event_log is None or dataset.event_log is old.event_log:
        return None
    log, old_counts = dataset.event_log, np.diff(old.event_log.indptr)
    added_counts = np.diff(log.indptr)
    added_counts[: len(old_counts)] -= old_counts
    known_users = np.flatnonzero(added_counts[: len(old_counts)])
    if len(known_users) < 2 * MIN_USER_COUNT:
        return None
    users = sample_users(known_users, min(len(known_users) // 2, MAX_USER_COUNT))
    is_held_out = np.isin(log.get_row_indices(), users)
    is_held_out[is_held_out] = mark_unlearnt_rows(
        old, log.take_users(users), new.user_ids[users], new.item_ids
    )
    ground_truth = GroundTruth.from_rows(
        log.select(is_held_out), dataset.preprocessing, new.user_ids, new.item_ids
    )
    if len(ground_truth.user_ids) < MIN_USER_COUNT:
        return None
    log = log.select(~is_held_out)
    changed_users = np.setdiff1d(np.flatnonzero(added_counts), users)
    history = splice_history(dataset.history, log, users, dataset.preprocessing)
    dataset = dataclasses.replace(dataset, event_log=log, history=history)
    row_count = max(len(log.items) - len(old.event_log.items), 0)
    copy = apply_new_rows(old, dataset, changed_users, row_count, runtime)
    return _compare_on_later_rows(old, copy, ground_truth, bool(new.event_offsets), runtime)


def compare_refit(
    old: Model, new: Model, split: Split, runtime: RuntimeSettings
) -> Comparison | None:
    """Compares a refit with the old model on the new test rows that the old model has not seen.

    If both were fitted on the same split, their tested scorers are compared on its test part.

    Returns:
        None if too few users have rows that neither model was trained on.
    """
    if not new.provenance.has_test:
        return None
    log, is_test = split.event_log, split.labels == Part.TEST
    is_same_split = old.provenance.has_test and old.provenance.fingerprint == split.fingerprint
    if is_same_split:
        old = _restore_tested_model(old, split, runtime)
    is_held_out = is_test & mark_unlearnt_rows(old, log, split.user_ids, split.item_ids)
    ground_truth = GroundTruth.from_rows(
        log.select(is_held_out), split.preprocessing, split.user_ids, split.item_ids
    )
    if (user_count := len(ground_truth.user_ids)) < MIN_USER_COUNT:
        return None
    copy = _restore_tested_model(new, split, runtime)
    if new.provenance.tested_scorer and not is_same_split:
        # The old model may be trained on most of the test part, so update the copy with the test
        # rows that are not held out.
        is_missing = (split.labels > new.provenance.tested_part) & (split.labels <= Part.TEST)
        copy = learn_split_rows(copy, split, is_missing & ~is_held_out, runtime)
    ground_truth = ground_truth.take_users(sample_users(np.arange(user_count), MAX_USER_COUNT))
    has_live_events = bool(new.event_offsets) and not is_same_split
    return _compare_on_later_rows(old, copy, ground_truth, has_live_events, runtime)


def compare_lost_rows(old: Model, new: Model, runtime: RuntimeSettings) -> Comparison | None:
    """Detects a refit on corrupt or truncated data, which its own test part cannot reveal.

    Each user's latest row that is missing from `new` is held out from a copy of the old model.

    Returns:
        None unless `new` is missing most of the rows that `old` has for the users and the time
        range of `new`.
    """
    if (dataset := old.to_dataset()) is None or new.event_log is None:
        return None
    log, preprocessing = dataset.event_log, dataset.preprocessing
    is_shared = IdIndex(new.user_ids, "user").find_indices(old.user_ids, missing_ok=True) >= 0
    is_expected = log.mark_positives(preprocessing) & is_shared.repeat(np.diff(log.indptr))
    if (times := new.event_log.times) is not None and are_comparable(log.times, times):
        is_expected &= log.times >= times.min()  # a rolling window drops earlier rows intentionally
    is_lost = is_expected & mark_unlearnt_rows(new, log, old.user_ids, old.item_ids)
    if 2 * is_lost.sum() <= is_expected.sum():
        return None
    lost = log.select(is_lost).sort_chronologically()
    is_eligible = (np.diff(lost.indptr) > 0) & (old.history.positives.count_per_user() > 1)
    if len(users := sample_users(np.flatnonzero(is_eligible), MAX_USER_COUNT)) < MIN_USER_COUNT:
        return None
    items = lost.items[lost.indptr[users + 1] - 1]
    keys = encode_pair_keys(log.get_row_indices(), log.items)
    log = log.select(~is_in_sorted(keys, encode_pair_keys(users, items)))
    dataset = dataclasses.replace(dataset, event_log=log, history=build_history(log, preprocessing))
    copy = apply_dataset(old, dataset, users, runtime)
    copy = attach_catalogue(copy, old.catalogue, runtime, keep_weights=True)
    targets = InteractionMatrix.from_single_items(items)
    ground_truth = GroundTruth(targets, old.user_ids[users], old.item_ids)
    comparison = _compare_models(copy, new, ground_truth, runtime)
    return comparison._replace(rows="that `data` lacks, taken out of the old model")


def _restore_tested_model(model: Model, split: Split, runtime: RuntimeSettings) -> Model:
    """Returns the model in the state in which it was evaluated on its test part."""
    from dclmdb_ext.methods.families.fold_in import add_default_encoder  # imports torch

    if (scorer := model.provenance.tested_scorer) is None:
        return model
    dataset = split.build_dataset(Part(model.provenance.tested_part))
    tested = dataclasses.replace(
        model,
        scorer=add_default_encoder(scorer, dataset, runtime),
        history=dataset.history,
        event_log=dataset.event_log,
        user_ids=dataset.user_ids,
        item_ids=dataset.item_ids,
        user_attributes=model.user_attributes and model.user_attributes.align_to(dataset.user_ids),
        catalogue=None,
        cold_start=None,
        update_state=None,
    )
    return attach_catalogue(tested, dataset.catalogue, runtime)


def _compare_on_later_rows(
    old: Model,
    new: Model,
    ground_truth: GroundTruth,
    has_live_events: bool,
    runtime: RuntimeSettings,
) -> Comparison | None:
    """Compares `old` and `new`, and rechecks a rejection without the items that `old` displayed.

    Live events include clicks on the old model's own lists, which inflate its NDCG.

    Returns:
        None if a rejection cannot be confirmed, because too few users chose other items.
    """
    comparison = _compare_models(old, new, ground_truth, runtime)
    if not (has_live_events and comparison.is_clearly_worse):
        return comparison
    depth, positives = _DISPLAYED_COUNT + CUTOFF, ground_truth.positives.compact()
    old_lists, new_lists = (generate_lists(x, ground_truth, depth, runtime) for x in (old, new))
    displayed = old_lists[:, :_DISPLAYED_COUNT]
    positives = positives.select(
        (displayed[positives.get_row_indices()] != positives.items[:, None]).all(1)
    )
    if len(users := np.flatnonzero(positives.count_per_user())) < MIN_USER_COUNT:
        return None

    def compute_remaining_ndcg(lists: np.ndarray) -> np.ndarray:
        is_displayed = (lists[:, :, None] == displayed[:, None]).any(2) & (lists >= 0)
        order = np.argsort(is_displayed, 1, kind="stable")[:, :CUTOFF]
        remaining = np.take_along_axis(lists, order, 1)[users]
        return compute_user_ndcg(remaining, positives.take_users(users), CUTOFF)

    comparison = _summarize_ndcg(*map(compute_remaining_ndcg, (old_lists, new_lists)))
    return comparison._replace(rows=f"outside the old model's top {_DISPLAYED_COUNT}")


def _compare_models(
    old: Model, new: Model, ground_truth: GroundTruth, runtime: RuntimeSettings
) -> Comparison:
    return _summarize_ndcg(
        *(measure_model(x, ground_truth, CUTOFF, runtime).ndcg for x in (old, new))
    )


def _summarize_ndcg(old_ndcg: np.ndarray, new_ndcg: np.ndarray) -> Comparison:
    return Comparison(
        float(old_ndcg.mean()),
        float(new_ndcg.mean()),
        compute_mean_interval(new_ndcg - old_ndcg),
        len(old_ndcg),
    )
