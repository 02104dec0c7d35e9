"""Builds one list from ranked candidates, under pins, quotas and diversity.

No step depends on the requested length, so pagination has no duplicates or gaps.
"""

import collections
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

import numpy as np

from dclmdb_ext.model.components import FIRST_BLOCK_SIZE
from dclmdb_ext.model.lazy_bias import Bias, exclude_items
from dclmdb_ext.ranking.blocks import iterate_later_block_sizes

# Maximal marginal relevance selects half of each candidate pool. The unselected candidates carry
# over to the next pool.
_POOL_SIZE, _PICKS_PER_POOL = FIRST_BLOCK_SIZE, FIRST_BLOCK_SIZE // 2
_PENALTY_AT_HALF, _MAX_PENALTY = 2.5, 40.0  # log-odds penalties for a duplicate of an earlier item


class ScoredItems(NamedTuple):
    items: np.ndarray
    scores: np.ndarray

    def strip_padding(self) -> "ScoredItems":
        """Return the entries before the first item -1."""
        if not len(self.items) or self.items[-1] >= 0:
            return self
        return ScoredItems(self.items[is_item := self.items >= 0], self.scores[is_item])


class Grouping(Protocol):
    """Assigns each item to any number of groups."""

    def get_groups(self, item: int) -> list[str]: ...

    def match_groups(self, tags: Iterable[str]) -> np.ndarray:
        """Return a mask or the indices of the items in any of the groups named by `tags`."""


class OwnedItems:
    """A single group of the user's history items, which enforces `max_repeats`."""

    def __init__(self, items: np.ndarray) -> None:
        self._items, self._item_set = items, set(items.tolist())

    def get_groups(self, item: int) -> list[str]:
        return ["owned"] if item in self._item_set else []

    def match_groups(self, tags: Iterable[str]) -> np.ndarray:
        return self._items if "owned" in tags else self._items[:0]


class Quota(NamedTuple):
    grouping: Grouping
    max_count: int  # the maximum number of listed items per group


class Diversity(NamedTuple):
    directions: np.ndarray  # [items, d] vectors of at most unit length
    penalty: float  # the score penalty at cosine similarity 1 with an already listed item


def compute_diversity_penalty(diversity: float) -> float:
    """Return the log-odds penalty, proportional to diversity / (1 - diversity) up to a cap."""
    return _PENALTY_AT_HALF * diversity / max(1 - diversity, _PENALTY_AT_HALF / _MAX_PENALTY)


class ListBuilder:
    """Appends items to one list until it reaches `length` or the candidates are exhausted."""

    def __init__(self, length: int, quotas: list[Quota], diversity: Diversity | None) -> None:
        self._length, self._diversity = length, diversity
        self._quotas = [(quota, collections.Counter[str]()) for quota in quotas]
        self.items: list[int] = []
        self.scores: list[float] = []

    def append_in_order(self, candidates: ScoredItems) -> None:
        """Append `candidates` in order, skipping any that would exceed a quota."""
        for item, score in zip(candidates.items.tolist(), candidates.scores.tolist(), strict=True):
            if len(self.items) == self._length:
                return
            self._append_item(item, score)

    def append_ranked(
        self,
        first_block: ScoredItems,
        bias: Bias,
        rank_block: Callable[[Bias, int], ScoredItems],
    ) -> None:
        """Fill the list from a ranking.

        Args:
            first_block: The ranking's first `FIRST_BLOCK_SIZE` items.
            bias: The [1, items] bias that `first_block` was ranked with.
            rank_block: Ranks further items, given a bias and an item count.
        """
        pending = block = first_block
        block_sizes = iterate_later_block_sizes(bias.shape[1])
        while len(pending.items):
            pending = self._append_next_pool(pending)
            if len(self.items) == self._length:
                return
            if len(pending.items) < _POOL_SIZE and len(block.items):
                bias = self._exclude_items(bias, block.items)
                block = rank_block(bias, next(block_sizes))
                pending = ScoredItems(*map(np.concatenate, zip(pending, block, strict=True)))

    def _append_next_pool(self, pending: ScoredItems) -> ScoredItems:
        """Append the next pool of `pending` candidates, and return the remaining candidates."""
        if (diversity := self._diversity) is None:
            self.append_in_order(pending)
            return ScoredItems(pending.items[:0], pending.scores[:0])
        items, scores = pending.items[:_POOL_SIZE], pending.scores[:_POOL_SIZE]
        vectors = diversity.directions.take(items, 0)
        scaled = (vectors * np.float32(-diversity.penalty)).T
        values = scores.copy()  # each score minus the penalty for the most similar listed item
        if self.items:
            recent = diversity.directions.take(self.items[-_PICKS_PER_POOL:], 0)
            values += (recent @ scaled).min(0, initial=0)
        penalized = vectors @ scaled  # row i: the penalised scores if item i is selected
        penalized += scores
        item_list, score_list = items.tolist(), scores.tolist()
        for _ in range(min(len(items), _PICKS_PER_POOL)):
            if len(self.items) == self._length:
                return pending
            index = values.argmax()
            if self._append_item(item_list[index], score_list[index]):
                np.minimum(values, penalized[index], out=values)
            values[index] = -np.inf
        # Overwrite the selected entries with the rest of the pool, to avoid copying a long block.
        is_left = values > -np.inf
        start = len(items) - np.count_nonzero(is_left)
        if len(pending.items) <= _POOL_SIZE:
            return ScoredItems(items[is_left], scores[is_left])
        for array in pending:
            array[start:_POOL_SIZE] = array[:_POOL_SIZE][is_left]
        return ScoredItems(pending.items[start:], pending.scores[start:])

    def _append_item(self, item: int, score: float) -> bool:
        if self._quotas:
            groups = [
                (counts, group, quota.max_count)
                for quota, counts in self._quotas
                for group in quota.grouping.get_groups(item)
            ]
            if any(counts[group] >= max_count for counts, group, max_count in groups):
                return False
            for counts, group, _ in groups:
                counts[group] += 1
        self.items.append(item)
        self.scores.append(score)
        return True

    def _exclude_items(self, bias: Bias, ranked_items: np.ndarray) -> Bias:
        """Return `bias` with -inf for `ranked_items` and for groups at their quota."""
        full_groups = (
            quota.grouping.match_groups([x for x, n in counts.items() if n >= quota.max_count])
            for quota, counts in self._quotas
        )
        return exclude_items(bias, ranked_items, *full_groups)
