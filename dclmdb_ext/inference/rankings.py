"""The rankings that request options apply to: personalised, non-personalised and item-to-item."""

import dataclasses
from typing import Protocol

import numpy as np

from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.model.base_scorer import SIMILARITY_TEMPERATURE, BaseScorer, SimilarityIndex
from dclmdb_ext.model.components import FIRST_BLOCK_SIZE
from dclmdb_ext.model.lazy_bias import Bias, LazyBias, filter_bias
from dclmdb_ext.model.queries import QueryBatch
from dclmdb_ext.model.vector_index import SearchBackend, TopKResult
from dclmdb_ext.ranking.blocks import rank_in_blocks, search_in_blocks

NO_ITEMS = np.zeros(0, np.int32)


class Ranking(Protocol):
    """Ranks items for one or more queries. Every `bias` is [1, items], where -inf excludes."""

    @property
    def temperature(self) -> float:
        """The difference in score that counts as one unit of log odds."""

    def rank_items(self, bias: Bias, k: int) -> TopKResult:
        """Return every query's k best items. A smaller k returns a prefix of the same lists."""

    def rank_block(self, row: int, bias: Bias, k: int) -> TopKResult:
        """Return one query's k best items, in a single pass."""

    def score_items(self, row: int, items: np.ndarray, bias: Bias) -> np.ndarray:
        """Return the scores of `items` for the query at `row`, ignoring that query's exclusions."""

    def get_named_items(self, row: int) -> np.ndarray:
        """Return the items given in the query, which are excluded from its results."""

    def get_owned_items(self, row: int) -> np.ndarray:
        """Return the items that count towards `max_repeats`."""


@dataclasses.dataclass(slots=True)
class PersonalRanking:
    """The scorer's ranking for users with a history."""

    scorer: BaseScorer
    batch: QueryBatch
    named_items: np.ndarray
    temperature: float = 1.0

    def rank_items(self, bias: Bias, k: int) -> TopKResult:
        return rank_in_blocks(self.scorer, self.batch, k, bias)

    def rank_block(self, row: int, bias: Bias, k: int) -> TopKResult:
        return self.scorer.rank_items(self._take_query(row), k, bias)

    def score_items(self, row: int, items: np.ndarray, bias: Bias) -> np.ndarray:
        return self.scorer.score_items(self._take_query(row), items[None], bias[0])[0]

    def get_named_items(self, row: int) -> np.ndarray:
        return self.named_items

    def get_owned_items(self, row: int) -> np.ndarray:
        return self._take_query(row).collect_all_positives().items

    def _take_query(self, row: int) -> QueryBatch:
        return self.batch if len(self.batch) == 1 else self.batch.take(np.array([row]))


@dataclasses.dataclass(slots=True)
class FixedRanking:
    """One query whose [1, items] scores are already known, such as the fallback list."""

    backend: SearchBackend
    scores: np.ndarray
    excluded_items: InteractionMatrix
    named_items: np.ndarray
    owned_items: np.ndarray
    temperature: float = 1.0

    def rank_items(self, bias: Bias, k: int) -> TopKResult:
        return self.backend.select_top(self.scores.copy(), k, bias, self.excluded_items)

    def rank_block(self, row: int, bias: Bias, k: int) -> TopKResult:
        return self.rank_items(bias, k)

    def score_items(self, row: int, items: np.ndarray, bias: Bias) -> np.ndarray:
        return self.scores[0, items] + bias[0, items]

    def get_named_items(self, row: int) -> np.ndarray:
        return self.named_items

    def get_owned_items(self, row: int) -> np.ndarray:
        return self.owned_items


@dataclasses.dataclass(slots=True)
class SimilarityRanking:
    """Ranks the nearest neighbours of each of `items`."""

    index: SimilarityIndex
    items: np.ndarray
    temperature: float = SIMILARITY_TEMPERATURE

    def rank_items(self, bias: Bias, k: int) -> TopKResult:
        if k <= FIRST_BLOCK_SIZE or not isinstance(bias, LazyBias):
            return self._search_top_k(self.items, bias, k)
        return search_in_blocks(
            lambda size, excluded: self.index.search(self.items, size, bias, excluded),
            k,
            InteractionMatrix.from_single_items(self.items),
            bias.shape[1],
        )

    def rank_block(self, row: int, bias: Bias, k: int) -> TopKResult:
        return self._search_top_k(self.items[row : row + 1], bias, k)

    def score_items(self, row: int, items: np.ndarray, bias: Bias) -> np.ndarray:
        """Return the similarity of each of `items` to the query item at `row`.

        Items that the similarity index never returns get 0.
        """
        is_scored = np.zeros(bias.shape[1], bool)
        is_scored[items] = True
        result = self.rank_block(row, filter_bias(bias, is_scored), len(items))
        scores = dict(zip(result.items[0, 0].tolist(), result.scores[0, 0].tolist(), strict=True))
        return np.array([scores.get(item, 0) for item in items.tolist()], np.float32)

    def get_named_items(self, row: int) -> np.ndarray:
        return self.items[row : row + 1]

    def get_owned_items(self, row: int) -> np.ndarray:
        return NO_ITEMS

    def _search_top_k(self, items: np.ndarray, bias: Bias, k: int) -> TopKResult:
        return self.index.search(items, k, bias, InteractionMatrix.from_single_items(items))
