"""Features from the recurrent sequence model."""

import dataclasses

import numpy as np

from dclmdb_ext.features.embedding import EmbeddingFeatures
from dclmdb_ext.features.last_items import LastItems
from dclmdb_ext.model.components import Feature
from dclmdb_ext.model.queries import QueryBatch


@dataclasses.dataclass(frozen=True, eq=False)
class RecurrentFeatures(EmbeddingFeatures):
    """The sequence model's score, and the candidate's maximum cosine with the most recent items."""

    last_items: LastItems

    @property
    def features(self) -> tuple[Feature, ...]:
        return Feature("recurrent_score", "sequence", 0.5), Feature("recurrent_cosine", "sequence")

    def compute_features(self, queries: QueryBatch, candidates: np.ndarray) -> np.ndarray:
        last_items = self.last_items.get_query_items(queries).matrix
        return self._compare_embeddings(
            queries, self.scorer.encode_users(queries), last_items, candidates
        )
