"""The scorer of the method `repeat`: a user's own items, by recency and frequency."""

import dataclasses
from typing import TYPE_CHECKING, Self

import numpy as np

from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.data.recency import compute_ages, compute_decayed_counts, find_reference_time
from dclmdb_ext.features.repeats import collect_occurrences
from dclmdb_ext.model.components import UserRemoval
from dclmdb_ext.model.queries import QueryBatch
from dclmdb_ext.model.validation import check_csr
from dclmdb_ext.retrieval.sparse_scorer import SparseScorer

if TYPE_CHECKING:
    from dclmdb_ext.model.delta import InteractionDelta

_TERM_OFFSET = 80.0  # exceeds -log of the smallest decayed count, so that all terms are positive


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class RepeatScorer(SparseScorer):
    """Scores an item by the log of the user's time-decayed count, falling back to popularity."""

    contribution_name = "own"

    earlier_occurrences: InteractionMatrix  # see `Dataset.earlier_occurrences`
    popularity: np.ndarray
    half_life: float
    reference_time: np.ndarray | None  # [1]; None if the log has no times

    @classmethod
    def from_dataset(cls, dataset: Dataset, half_life: float) -> Self:
        """Count the occurrences in `dataset`."""
        times = dataset.sampled_times
        return cls(
            earlier_occurrences=dataset.earlier_occurrences,
            popularity=dataset.popularity,
            half_life=half_life,
            reference_time=None if times is None else find_reference_time(times),
        )

    def compute_terms(self, queries: QueryBatch) -> InteractionMatrix:
        positives = queries.positives
        entries, times = collect_occurrences(queries, self.earlier_occurrences)
        ages = np.zeros(len(entries), np.float32)
        if times is not None:
            ages = compute_ages(times, self.reference_time)
        counts = compute_decayed_counts(entries, ages, self.half_life, len(positives.items))
        return positives.drop_values()._replace(weights=np.log(counts) + np.float32(_TERM_OFFSET))

    def apply_update(self, delta: "InteractionDelta") -> Self:
        return self.from_dataset(delta.dataset, self.half_life)

    def remove_users(self, removal: UserRemoval) -> Self:
        earlier = self.earlier_occurrences.take_users(removal.kept_users)
        return dataclasses.replace(self, earlier_occurrences=earlier)

    def validate(self, user_count: int, item_count: int) -> None:
        super().validate(user_count, item_count)
        check_csr("earlier_occurrences", self.earlier_occurrences, user_count, item_count)
        if not self.half_life > 0:
            raise ValueError(f"half_life must be positive, got {self.half_life}")
