"""Non-personalised scorers, which apply only each user's exclusions to a shared ranking."""

import dataclasses
from typing import TYPE_CHECKING, Self

import numpy as np

from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.data.interactions import InteractionMatrix, build_indptr
from dclmdb_ext.data.recency import compute_ages, compute_decayed_counts, find_reference_time
from dclmdb_ext.model.base_scorer import BaseScorer, Dial
from dclmdb_ext.model.queries import QueryBatch
from dclmdb_ext.model.vector_index import TopKResult

if TYPE_CHECKING:
    from dclmdb_ext.model.delta import InteractionDelta


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class PopularityScorer(BaseScorer):
    """Ranks by `prior` only, which is the log of the decayed counts if `half_life` is set."""

    is_exhaustive = True

    prior: np.ndarray
    popularity: np.ndarray
    half_life: float | None = None

    @classmethod
    def from_popularity(cls, popularity: np.ndarray) -> Self:
        """Rank by each item's number of users."""
        return cls(prior=np.log1p(popularity), popularity=popularity)

    @classmethod
    def from_trend(cls, dataset: Dataset, half_life: float) -> Self:
        """Rank by counts that decay with age, or by popularity if there are no times."""
        positives, counts, popularity = (
            dataset.history.positives,
            dataset.popularity,
            dataset.popularity,
        )
        if positives.times is not None and dataset.sampled_times is not None:
            ages = compute_ages(positives.times, find_reference_time(dataset.sampled_times))
            counts = compute_decayed_counts(positives.items, ages, half_life, len(popularity))
            counts = dataset.process_group.compute_sum(counts)
        prior = np.log(counts + 1e-9 * (popularity + 1)).astype(np.float32)
        return cls(prior=prior, popularity=popularity, half_life=half_life)

    def compute_cold_user_scores(self) -> np.ndarray:
        return self.prior

    def export_vectors(
        self, user_count: int, dial: Dial
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        users, items = (np.zeros((count, 1), np.float32) for count in (user_count, self.item_count))
        return users, items, self.compute_bias(dial)

    def rank_items(self, queries: QueryBatch, k: int, biases: np.ndarray) -> TopKResult:
        excluded = queries.history.excluded_items.compact()
        results = [select_top_unexcluded(bias, excluded, k) for bias in biases]
        return TopKResult(*map(np.stack, zip(*results, strict=True)))

    def compute_contributions(
        self, queries: QueryBatch, items: np.ndarray
    ) -> dict[str, np.ndarray]:
        return {"popularity": self.prior[items]}

    def apply_update(self, delta: "InteractionDelta") -> Self:
        dataset = delta.dataset
        if self.half_life is not None:
            return self.from_trend(dataset, self.half_life)
        if np.allclose(self.prior, np.log1p(self.popularity)):
            return self.from_popularity(dataset.popularity)
        return type(self)(prior=delta.extrapolate_values(self.prior), popularity=dataset.popularity)


def select_top_unexcluded(
    scores: np.ndarray, excluded: InteractionMatrix, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each user's k best scores and items under one shared [items] score vector.

    The time does not grow with users x items. Both results are [users, k], padded with -1 items.
    """
    order = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > -np.inf)]
    item_ranks = np.full(len(scores), len(order), np.int64)
    item_ranks[order] = np.arange(len(order))
    # A user's j-th result has global rank j plus the number of excluded items that are preceded by
    # at most j non-excluded items.
    users, ranks = excluded.get_row_indices().astype(np.int64), item_ranks[excluded.items]
    is_relevant = (ranks < k + excluded.count_per_user()[users]) & (ranks < len(order))
    keys = np.sort((users << 32 | ranks)[is_relevant])
    users, ranks, user_count = keys >> 32, keys & 0xFFFFFFFF, excluded.user_count
    free_counts = ranks - (np.arange(len(ranks)) - build_indptr(users, user_count)[users])
    skip_counts = np.bincount(users * (k + 1) + free_counts.clip(max=k), None, user_count * (k + 1))
    ranks = np.arange(k) + skip_counts.reshape(-1, k + 1)[:, :k].cumsum(1)
    items = np.append(order, -1)[np.minimum(ranks, len(order))]
    return np.append(scores, np.float32(-np.inf))[items], items
