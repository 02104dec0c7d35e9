"""Split strategies. Each returns a `Part` label for every row, as uint8."""

import enum
import functools
from typing import Any

import numpy as np

from dclmdb_ext.data.event_log import EventLog
from dclmdb_ext.data.interactions import InteractionMatrix, count_occurrences, mark_run_starts
from dclmdb_ext.data.preprocessing import PreprocessingConfig
from dclmdb_ext.runtime.process_group import SINGLE_PROCESS, ProcessGroup

INTERVENED_SHARE, MAX_INTERVENED_SHARE = 0.1, 0.2


class Part(enum.IntEnum):
    """A part of a split. NORMAL and INTERVENED are the training data."""

    NORMAL = 0
    INTERVENED = 1
    VALIDATION = 2
    TEST = 3
    UNUSED = 4


Shares = dict[Part, float]  # fractions of all positives; the remainder is Part.NORMAL


def compute_inverse_popularity_weights(counts: np.ndarray) -> np.ndarray:
    """Returns inverse-popularity weights for item `counts`, capped for the rarest items."""
    inverse = 1 / np.maximum(counts, 1)
    distinct = np.unique(inverse[counts > 0])
    return np.minimum(inverse, np.percentile(distinct, 90)) if len(distinct) else inverse


def _count_labels(size: int, shares: Shares) -> list[int]:
    """Returns the size of `Part.NORMAL`, then the size of each part in `shares`, rounded down."""
    counts = [int(size * share + 1e-6) for share in shares.values()]
    return [size - sum(counts), *counts]


def _build_sorted_labels(size: int, shares: Shares) -> np.ndarray:
    """Returns `size` labels, NORMAL first."""
    return np.repeat(np.array([Part.NORMAL, *shares], np.uint8), _count_labels(size, shares))


class Splitter:
    """Assigns each event a `Part`.

    The split unit is the first positive of each (user, item) pair or, if `rules.repeats` is set,
    each occurrence of the pair.
    """

    def __init__(
        self,
        rows: EventLog,
        rules: PreprocessingConfig,
        rng: np.random.Generator,
        group: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        self._rows, self._rng, self._group = rows, rng, group
        self._starts, positive = rows.mark_pair_starts(), rows.mark_positives(rules)
        if rules.repeats and rows.times is not None:
            self._starts |= mark_run_starts(rows.times)
        elif rules.repeats:  # split per row, except (user, item) pairs with a non-positive row
            pairs = self._starts.cumsum(dtype=np.int32)
            self._starts |= ~np.isin(pairs, pairs[~positive])
        # Only (user, item) pairs with several rows can have a positive that is not the first.
        multi_rows = np.flatnonzero(~(self._starts & np.append(self._starts[1:], True)))
        multi_rows, groups = (
            multi_rows[positive[multi_rows]],
            self._starts[multi_rows].cumsum()[positive[multi_rows]],
        )
        self._is_unit = positive
        self._is_unit[multi_rows] = mark_run_starts(groups)

    @functools.cached_property
    def _units(self) -> InteractionMatrix:
        return InteractionMatrix(*self._rows[:2]).select(self._is_unit)

    def _broadcast_labels(self, labels: np.ndarray) -> np.ndarray:
        """Expands per-unit `labels` to rows. A (user, item) pair with no positive is NORMAL."""
        group = self._starts.cumsum(dtype=np.int32) - 1
        group_labels = np.zeros(np.count_nonzero(self._starts), np.uint8)
        group_labels[group.compress(self._is_unit)] = labels
        return group_labels[group]

    def split_at_random(self, shares: Shares) -> np.ndarray:
        """Holds out a uniform random sample of the positives."""
        if not any(shares.values()):
            return np.zeros(len(self._is_unit), np.uint8)
        labels = _build_sorted_labels(int(np.count_nonzero(self._is_unit)), shares)
        self._rng.shuffle(labels)
        return self._broadcast_labels(labels)

    def split_by_time(self, row_times: np.ndarray, shares: Shares) -> np.ndarray:
        """Holds out the latest rows by `row_times`. Ties at a cutoff are assigned at random."""
        times = row_times[self._is_unit]
        group, sorted_times = self._group, np.sort(times)
        parts = np.array([Part.NORMAL, *shares], np.uint8)
        ends = np.cumsum(_count_labels(group.compute_sum(len(times)), shares))

        def get_labels(sorted_indices: np.ndarray | int) -> np.ndarray:
            return parts[ends.searchsorted(sorted_indices, "right")]

        labels, row_labels = np.zeros(len(times), np.uint8), np.zeros(len(row_times), np.uint8)
        cutoffs = [group.find_order_statistic(sorted_times, x) for x in ends if 0 < x < ends[-1]]
        for cutoff in np.unique(cutoffs):
            bounds = np.array([sorted_times.searchsorted(cutoff, x) for x in ("left", "right")])
            (first, end), tie_count = group.compute_sum(bounds), bounds[1] - bounds[0]
            # This rank's tied rows are spread evenly over the tied rows of all ranks.
            ties = first + (2 * np.arange(tie_count) + 1) * (end - first) // max(2 * tie_count, 1)
            labels[times > cutoff] = row_labels[row_times > cutoff] = get_labels(end - 1)
            labels[times == cutoff] = self._rng.permutation(get_labels(ties))
            row_labels[row_times == cutoff] = get_labels(first)
        return self._merge_time_labels(labels, row_labels)

    def split_by_latest(self, row_times: np.ndarray, shares: Shares) -> np.ndarray:
        """Holds out each user's latest positives, keeping at least one for training."""
        lengths, counts = self._units.count_per_user(), {}
        tie_breakers = self._rng.random(len(self._units.items), np.float32)
        # A random offset rounds each user's share up or down, so that short histories count too.
        offset, share = self._rng.random(len(lengths)), sum(shares.values())
        for part, part_share in shares.items():
            counts[part] = (lengths * share + offset).astype(np.int64)
            share = max(share - part_share, 0)
        return self._hold_out_latest(row_times, [tie_breakers], counts)

    def split_leave_one_out(self, shares: Shares) -> np.ndarray:
        """Holds out one of each user's last positives for each part with a share above 0."""
        rows, parts = self._rows, [part for part, share in shares.items() if share]
        # The inverse of the chronological order, in which equal times keep the file's order.
        ranks = np.empty(len(rows.items), np.int64)
        ranks[rows.get_chronological_order()] = np.arange(len(ranks))
        return self._hold_out_latest(ranks, [], {x: len(parts) - i for i, x in enumerate(parts)})

    def _hold_out_latest(
        self, row_times: np.ndarray, tie_breakers: list[np.ndarray], counts: dict[Part, Any]
    ) -> np.ndarray:
        """Holds out each user's latest positives.

        `counts` is the number of each user's positives in each part or a later part.
        """
        units, times = self._units, row_times[self._is_unit]
        users, lengths = units.get_row_indices(), units.count_per_user()
        order = np.lexsort([*tie_breakers, times, users])
        ranks = np.empty(len(times), np.int32)
        ranks[order] = np.arange(len(times)) - units.indptr[users]
        labels, row_labels = np.zeros(len(times), np.uint8), np.zeros(len(row_times), np.uint8)
        row_users = self._rows.get_row_indices()
        for part, count in counts.items():
            training_counts = np.maximum(lengths - count, 1)
            labels[ranks >= training_counts[users]] = part
            cutoffs = times[order.take(units.indptr[:-1] + training_counts, mode="clip")]
            row_labels[
                (training_counts < lengths)[row_users] & (row_times > cutoffs[row_users])
            ] = part
        return self._merge_time_labels(labels, row_labels)

    def _merge_time_labels(self, labels: np.ndarray, row_labels: np.ndarray) -> np.ndarray:
        """Labels rows by time, never earlier than their (user, item) pair's first positive."""
        group = self._starts.cumsum(dtype=np.int32)
        counted = self._is_unit.cumsum(dtype=np.int32)
        follows = (counted > 0) & (np.pad(group[self._is_unit], (1, 0))[counted] == group)
        return np.maximum(row_labels, self._broadcast_labels(labels) * follows)

    def split_by_inverse_popularity(
        self, shares: Shares, item_count: int, share: float | None
    ) -> np.ndarray:
        """Samples the held-out and intervened parts by inverse popularity.

        Args:
            shares: The fractions of the held-out parts.
            item_count: The number of items.
            share: The intervened fraction, taken from a fixed pool whose remainder is unused.
                With None, the default fraction is sampled and no row is unused.
        """
        if share is None:
            return self._broadcast_labels(
                self._sample_labels({Part.INTERVENED: INTERVENED_SHARE, **shares}, item_count)
            )
        # The sample is independent of `share`, so the other parts are the same for every `share`.
        labels = self._sample_labels({Part.UNUSED: MAX_INTERVENED_SHARE, **shares}, item_count)
        pool = self._rng.permutation(np.flatnonzero(labels == Part.UNUSED))
        labels[pool[: round(len(pool) * share / MAX_INTERVENED_SHARE)]] = Part.INTERVENED
        return self._broadcast_labels(labels)

    def _sample_labels(self, shares: Shares, item_count: int) -> np.ndarray:
        items = self._units.items
        labels, sorted_labels = (
            np.zeros(len(items), np.uint8),
            _build_sorted_labels(len(items), shares),
        )
        sampled_labels = sorted_labels[sorted_labels != Part.NORMAL]
        # Selecting the smallest exponential keys is weighted sampling without replacement.
        keys = self._rng.standard_exponential(len(items))
        counts = self._group.compute_sum(count_occurrences(items, item_count))
        keys /= compute_inverse_popularity_weights(counts)[items]
        sampled = np.sort(np.argpartition(keys, len(sampled_labels))[: len(sampled_labels)])
        labels[sampled[self._rng.permutation(len(sampled_labels))]] = sampled_labels
        return labels
