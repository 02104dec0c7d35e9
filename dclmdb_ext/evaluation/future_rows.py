"""Evaluates models, matched by id, on rows that they were not trained on."""

import dataclasses
from typing import NamedTuple, Self

import numpy as np

from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.data.event_log import EventLog
from dclmdb_ext.data.history import build_history
from dclmdb_ext.data.ids import IdIndex
from dclmdb_ext.data.interactions import InteractionMatrix, encode_pair_keys, is_in_sorted
from dclmdb_ext.data.preprocessing import PreprocessingConfig
from dclmdb_ext.evaluation.metrics import Hits, find_ranks
from dclmdb_ext.inference.engine import InferenceEngine
from dclmdb_ext.inference.model import Model


class GroundTruth(NamedTuple):
    """The relevant items of some users, each of whom has at least one."""

    positives: InteractionMatrix  # a row for each of `user_ids`, with indices into `item_ids`
    user_ids: np.ndarray
    item_ids: np.ndarray

    @classmethod
    def from_rows(
        cls,
        rows: EventLog,
        preprocessing: PreprocessingConfig,
        user_ids: np.ndarray,
        item_ids: np.ndarray,
    ) -> Self:
        """Collects the positives of `rows`, whose indices refer to `user_ids` and `item_ids`."""
        positives = build_history(rows, preprocessing).positives.drop_values()
        return cls(positives, user_ids, item_ids).take_users(
            np.flatnonzero(positives.count_per_user())
        )

    def take_users(self, users: np.ndarray) -> Self:
        """Returns the ground truth of the users at the indices `users`."""
        return type(self)(self.positives.take_users(users), self.user_ids[users], self.item_ids)


class ListQuality(NamedTuple):
    ndcg: np.ndarray  # [users]
    coverage: float  # the share of the ground truth's `item_ids` that are in any list


def generate_lists(
    model: Model, ground_truth: GroundTruth, k: int, runtime: RuntimeSettings
) -> np.ndarray:
    """Returns the [users, k] lists that `model` would serve.

    Each entry is an index into `ground_truth.item_ids`, or -1.
    """
    # Standing rules are business constraints, so they are excluded from the accuracy measurement.
    engine = InferenceEngine(dataclasses.replace(model, rules=None, retired_item_ids=None), runtime)
    chunks = engine.recommend_users(ground_truth.user_ids, k, {}, "popular")
    lists = np.concatenate([chunk.items for chunk in chunks])
    is_listed = lists >= 0
    lists[is_listed] = _reindex_entries(lists[is_listed], engine.item_ids, ground_truth.item_ids)
    return lists


def compute_user_ndcg(lists: np.ndarray, positives: InteractionMatrix, k: int) -> np.ndarray:
    """Returns the NDCG@k of each row of `lists`. Each row of `positives` must be non-empty."""
    hits = Hits(find_ranks(lists, positives), positives, k)
    return hits.sum_by_user(hits.compute_ndcg_terms())


def measure_model(
    model: Model, ground_truth: GroundTruth, k: int, runtime: RuntimeSettings
) -> ListQuality:
    """Evaluates the lists that `model` would serve. An unknown user gets the fallback list."""
    lists = generate_lists(model, ground_truth, k, runtime)
    coverage = len(np.unique(lists[lists >= 0])) / len(ground_truth.item_ids)
    return ListQuality(compute_user_ndcg(lists, ground_truth.positives, k), coverage)


def mark_unlearnt_rows(
    model: Model, log: EventLog, user_ids: np.ndarray, item_ids: np.ndarray
) -> np.ndarray:
    """Marks the rows of `log` that belong to a known user, and that `model` was not trained on.

    A row is marked if its (user, item) pair is not in the training data or, for a model that
    recommends repeats, if it is later than the model's latest timestamp.
    """
    users = _reindex_entries(log.get_row_indices(), user_ids, model.user_ids)
    items = _reindex_entries(log.items, item_ids, model.item_ids)
    learnt = model.event_log.to_interactions() if model.event_log else model.history.positives
    is_new = ~is_in_sorted(encode_pair_keys(users, items), learnt.get_pair_keys())
    times = model.event_log.times if model.event_log else None
    if model.preprocessing and model.preprocessing.repeats and are_comparable(times, log.times):
        is_new |= log.times > times.max()  # type: ignore[union-attr]
    return is_new & (users >= 0)


def _reindex_entries(indices: np.ndarray, ids: np.ndarray, new_ids: np.ndarray) -> np.ndarray:
    """Converts indices into `ids` to indices into `new_ids`, or -1. Unused ids are skipped."""
    is_used, new_indices = np.zeros(len(ids), bool), np.full(len(ids), -1)
    is_used[indices] = True
    new_indices[is_used] = IdIndex(new_ids, "id").find_indices(ids[is_used], missing_ok=True)
    return new_indices[indices]


def are_comparable(first: np.ndarray | None, second: np.ndarray | None) -> bool:
    """Returns whether two time arrays are both datetimes or both numeric."""
    if first is None or second is None:
        return False
    return (first.dtype.kind == "M") == (second.dtype.kind == "M")
