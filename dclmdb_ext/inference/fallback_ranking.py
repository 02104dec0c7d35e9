"""Ranks the fallback list of a large catalogue by reading a prefix of the presorted items."""

import dataclasses

import numpy as np

from dclmdb_ext.data.interactions import InteractionMatrix, is_in_sorted
from dclmdb_ext.inference.rankings import FixedRanking
from dclmdb_ext.model.lazy_bias import Bias, LazyBias
from dclmdb_ext.model.vector_index import TopKResult

_MIN_PREFIX_LENGTH, _GROWTH = 512, 8


@dataclasses.dataclass(slots=True, kw_only=True)
class SortedRanking(FixedRanking):
    """A presorted equivalent of `FixedRanking`, for a `LazyBias` whose `columns` is empty.

    Attributes:
        order: [items], a stable sort of the items by descending score.
    """

    order: np.ndarray

    def rank_items(self, bias: Bias, k: int) -> TopKResult:
        assert isinstance(bias, LazyBias) and not bias.columns
        mask, length = bias.is_allowed, max(_MIN_PREFIX_LENGTH, 2 * k)
        allowed_count = len(self.order) if mask is None else np.count_nonzero(mask)
        # A term with a positive weight is a boost, whose values are 0 or 1.
        max_gain = sum(max(term.weight, 0) for term in bias.terms)
        while length * _GROWTH < allowed_count:
            result = self._rank_subset(np.sort(self.order[:length]), bias, k)
            last_score, bound = result.scores.item(-1), self.scores[0, self.order[length]]
            if last_score > bound + max_gain or (last_score == bound and not bias.terms):
                return result
            length *= _GROWTH
        if mask is None or allowed_count * _GROWTH > len(self.order):
            return FixedRanking.rank_items(self, bias, k)
        return self._rank_subset(np.flatnonzero(mask), bias, k)

    def _rank_subset(self, items: np.ndarray, bias: LazyBias, k: int) -> TopKResult:
        """Return the top `k` of `items`, which are item indices in ascending order."""
        items = np.append(items, -1)  # the result for a padding column
        scores = self.scores[:, items]
        scores[0, is_in_sorted(items, self.excluded_items.compact().items)] = -np.inf
        scores[0, -1] = -np.inf
        scores, columns = self.backend.select_top(
            scores, k, bias[:, items], InteractionMatrix.create_empty(1)
        )
        return TopKResult(scores, items[columns])
