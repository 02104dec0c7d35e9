"""Two-stage scorers that predict the next event instead of a whole period after a cutoff."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from dclmdb_ext.model.lazy_bias import Bias
from dclmdb_ext.model.queries import QueryBatch
from dclmdb_ext.model.vector_index import TopKResult
from dclmdb_ext.ranking.ranker import Ranker
from dclmdb_ext.ranking.two_stage import TwoStageScorer

if TYPE_CHECKING:
    from dclmdb_ext.model.delta import InteractionDelta


class NextClickScorer(TwoStageScorer):
    """A scorer whose ranker is trained to predict the next item after a history."""

    def _fine_tune_ranker(self, delta: "InteractionDelta") -> Ranker:
        """Skip fine-tuning, because an update's labels cover a whole period, not the next event."""
        return self.ranker


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class SessionAwareScorer(TwoStageScorer):
    """Routes queries with request events to `next_click`, which shares most components."""

    next_click: NextClickScorer

    def _select_scorer(self, queries: QueryBatch) -> TwoStageScorer:
        events = queries.request_events
        return self.next_click if events is not None and len(events.items) else super()  # type: ignore[return-value]

    def rank_items(self, queries: QueryBatch, k: int, biases: Bias) -> TopKResult:
        return self._select_scorer(queries).rank_items(queries, k, biases)

    def score_items(self, queries: QueryBatch, items: np.ndarray, bias: Bias) -> np.ndarray:
        return self._select_scorer(queries).score_items(queries, items, bias)

    def compute_contributions(
        self, queries: QueryBatch, items: np.ndarray
    ) -> dict[str, np.ndarray]:
        return self._select_scorer(queries).compute_contributions(queries, items)
