"""Weights for the items of each query's history, which several components share."""

from typing import NamedTuple

import numpy as np

from dclmdb_ext.features.item_statistics import ItemStatistics
from dclmdb_ext.model.queries import QueryBatch

_WEIGHT_NORM = 300  # scales the neighbour sums to the range in which log1p is sensitive


class HistoryWeights(NamedTuple):
    """History weights, with one value per entry of `QueryBatch.positives` unless noted."""

    rows: np.ndarray  # the query of each entry
    raw: np.ndarray  # the unnormalised weights of the positives
    uniform: np.ndarray  # `raw`, scaled to the same norm for every query
    recent: np.ndarray  # like `uniform`, but decayed by the number of later entries
    ages: np.ndarray | None  # None if times are not used
    idle_times: np.ndarray | None  # [queries]: the age of each query's latest entry


def get_history_weights(queries: QueryBatch, statistics: ItemStatistics) -> HistoryWeights:
    """Return the weights, which are computed once for each batch."""
    return queries.get_cached(HistoryWeights, lambda: _compute_weights(queries, statistics))


def _compute_weights(queries: QueryBatch, statistics: ItemStatistics) -> HistoryWeights:
    positives = queries.positives
    rows = positives.get_row_indices()
    raw = np.ones(len(rows), np.float32) if positives.weights is None else positives.weights
    uniform = _normalize_per_row(raw, rows)
    if statistics.half_lives is None:
        return HistoryWeights(rows, raw, uniform, uniform, None, None)
    ages = statistics.compute_event_ages(positives)
    later_counts, idle_times = rank_within_rows(ages, rows, positives.indptr)
    recent = _normalize_per_row(raw / (1 + later_counts / 3), rows)
    return HistoryWeights(rows, raw, uniform, recent, ages, idle_times)


def _normalize_per_row(weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
    norms = np.sqrt(np.bincount(rows, weights * weights) + 1e-20)
    return (weights * _WEIGHT_NORM / norms[rows]).astype(np.float32)


def rank_within_rows(
    values: np.ndarray, rows: np.ndarray, indptr: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rank from 0 of each non-negative float32 value in its row, and each row's minimum.

    Equal values share the mean of their ranks. An empty row's minimum is 0.
    """
    # Non-negative floats sort like their bit patterns.
    keys = rows.astype(np.int64) << 32 | values.view(np.int32)
    sorted_keys = np.sort(keys)
    minima = np.append(sorted_keys, 0).astype(np.int32).view(np.float32)[indptr[:-1]]
    ranks = (sorted_keys.searchsorted(keys) + sorted_keys.searchsorted(keys, "right") - 1) / 2
    return ranks - indptr[rows], minima * (indptr[1:] > indptr[:-1])
