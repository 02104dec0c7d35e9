"""Repeat-interaction features, for candidates that are in the user's history."""

import dataclasses
from typing import TYPE_CHECKING, Self

import numpy as np

from dclmdb_ext.data.interactions import InteractionMatrix, is_in_sorted
from dclmdb_ext.data.recency import compute_ages, compute_decayed_counts
from dclmdb_ext.features.history_weights import get_history_weights, rank_within_rows
from dclmdb_ext.features.item_statistics import ItemStatistics
from dclmdb_ext.features.reference_kernels import get_kernels
from dclmdb_ext.model.components import Feature, FeatureSet, UserRemoval
from dclmdb_ext.model.queries import QueryBatch
from dclmdb_ext.model.validation import check_csr

if TYPE_CHECKING:
    from dclmdb_ext.model.delta import InteractionDelta

_DECAY_COUNT = 3  # decay features use this many of the longest half-lives


@dataclasses.dataclass(frozen=True, eq=False)
class RepeatFeatures(FeatureSet):
    """Frequency and recency of the candidate in the user's history, or 0 if it is absent."""

    statistics: ItemStatistics
    earlier_occurrences: InteractionMatrix  # see `Dataset.earlier_occurrences`

    @property
    def features(self) -> tuple[Feature, ...]:
        names = ["is_repeat", "repeat_weight", "repeat_count"]
        if self.statistics.half_lives is not None:
            names += [f"repeat_trend_{index}" for index in range(_DECAY_COUNT)]
            names += ["repeat_age", "repeat_interval"]
        return (
            Feature("repeat_rank", "own", 3.0),
            *(Feature(name, "own") for name in names),
            Feature("user_repeat_rate", "activity"),
        )

    def compute_features(self, queries: QueryBatch, candidates: np.ndarray) -> np.ndarray:
        # Wrapped in a tuple, because `QueryBatch.take` indexes a cached bare array by query.
        (table,) = queries.get_cached(id(self), lambda: (self._compute_entry_table(queries),))
        positives = queries.positives
        backend = queries.backend
        entries = get_kernels(backend).find_entries(positives, candidates, backend.threads)
        features = table.take(entries, 0)
        earlier_counts = 0
        if (users := queries.user_indices) is not None:
            indptr = self.earlier_occurrences.indptr
            earlier_counts = indptr[users + 1] - indptr[users]
        features[..., -1] = np.log1p(earlier_counts / (queries.count_positives() + 3))[:, None]
        return features

    def _compute_entry_table(self, queries: QueryBatch) -> np.ndarray:
        """Return each history entry's features, plus a last row (index -1) for unseen items."""
        entries, times = collect_occurrences(queries, self.earlier_occurrences)
        columns = self._compute_entry_columns(queries, entries, times)
        table = np.zeros((len(queries.positives.items) + 1, len(columns) + 1), np.float32)
        table[:-1, :-1] = np.transpose(columns)
        return table

    def _compute_entry_columns(
        self, queries: QueryBatch, entries: np.ndarray, times: np.ndarray | None
    ) -> list[np.ndarray]:
        positives, weights = queries.positives, get_history_weights(queries, self.statistics)
        entry_count = len(positives.items)
        counts = np.bincount(entries, minlength=entry_count).astype(np.float32)
        ranks, _ = rank_within_rows(weights.raw * counts, weights.rows, positives.indptr)
        percentiles = (ranks + 0.5) / positives.count_per_user()[weights.rows]
        columns = [percentiles, np.ones(entry_count), np.log1p(weights.raw), np.log(counts)]
        half_lives, ages = self.statistics.half_lives, weights.ages
        if half_lives is None or ages is None or times is None:
            return columns
        all_ages, max_ages = compute_ages(times, self.statistics.reference_time), ages.copy()
        np.maximum.at(max_ages, entries, all_ages)
        intervals = (max_ages - ages) / np.maximum(counts - 1, 1)
        trends = (
            compute_decayed_counts(entries, all_ages, half_life, entry_count)
            for half_life in half_lives[-_DECAY_COUNT:]
        )
        return [
            *columns,
            *map(np.log1p, (*trends, ages / half_lives[0], intervals / half_lives[0])),
        ]

    def apply_update(self, delta: "InteractionDelta") -> Self:
        return type(self)(delta.apply(self.statistics), delta.dataset.earlier_occurrences)

    def remove_users(self, removal: UserRemoval) -> Self:
        earlier = self.earlier_occurrences.take_users(removal.kept_users)
        return type(self)(removal.apply(self.statistics), earlier)

    def validate(self, user_count: int, item_count: int) -> None:
        check_csr("earlier_occurrences", self.earlier_occurrences, user_count, item_count)


def collect_occurrences(
    queries: QueryBatch, earlier_occurrences: InteractionMatrix
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the entry index and the timestamp of every occurrence of each positive."""
    positives = queries.positives
    entries = np.arange(len(positives.items))
    if queries.users is None:
        return entries, positives.times
    keys, earlier = (
        positives.get_pair_keys(),
        earlier_occurrences.take_users(queries.users).compact(),
    )
    earlier = earlier.select(is_in_sorted(earlier.get_pair_keys(), keys))
    entries = np.concatenate([entries, keys.searchsorted(earlier.get_pair_keys())])
    if positives.times is None or earlier.times is None:
        return entries, None
    return entries, np.concatenate([positives.times, earlier.times])
