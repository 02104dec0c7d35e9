"""Aggregates an event log into each user's positives and the items excluded from their lists.

A dislike, a low rating or a full return cancels the earlier rows of its (user, item) pair, until a
later like or purchase. A positive's weight is its highest event weight, multiplied by that event's
damped count.
"""

import collections
import math
from typing import NamedTuple

import numpy as np

from dclmdb_ext.data.event_log import EventLog
from dclmdb_ext.data.events import Role
from dclmdb_ext.data.interactions import InteractionMatrix, build_indptr, filter_indptr
from dclmdb_ext.data.preprocessing import PreprocessingConfig
from dclmdb_ext.data.sequences import count_later_entries

# Labels in the summary of a log's rows.
REPEATS, KEPT = "that repeat a positive's user and item", "kept as positives"
_NON_POSITIVE_LABELS = {
    Role.IGNORED: "impressions or ignored events",
    Role.SEEN: "with too low a count",
    Role.LOW_RATING: "low ratings",
    Role.RETURN: "returns",
    Role.DISLIKE: "dislikes",
}


class UserHistory(NamedTuple):
    positives: InteractionMatrix  # `times` contains the time of each (user, item) pair's last row
    excluded_items: InteractionMatrix

    def take_users(self, users: np.ndarray | slice) -> "UserHistory":
        """Return the rows of `users` in both matrices."""
        return UserHistory(self.positives.take_users(users), self.excluded_items.take_users(users))


def count_row_outcomes(
    log: EventLog, preprocessing: PreprocessingConfig
) -> collections.Counter[str]:
    """Count the rows by outcome. One row of each positive counts as `KEPT`."""
    if has_only_unique_likes(log):
        return collections.Counter({KEPT: len(log.items)})
    counts = collections.Counter[str]()
    for chunk in log.iterate_chunks():
        counts.update(_PairAggregator(chunk, preprocessing).count_outcomes())
    return counts


def build_history(log: EventLog, preprocessing: PreprocessingConfig) -> UserHistory:
    """Aggregate `log` by (user, item) pair."""
    if has_only_unique_likes(log) and not preprocessing.repeats:
        return UserHistory(log.to_interactions()._replace(times=log.times), log.to_interactions())
    chunks = [_PairAggregator(x, preprocessing).build_history() for x in log.iterate_chunks()]
    positives = _concatenate_chunks([chunk.positives for chunk in chunks])
    if positives.weights is not None and (positives.weights == 1).all():
        positives = positives._replace(weights=None)
    if all(chunk.positives.items is chunk.excluded_items.items for chunk in chunks):
        return UserHistory(positives, positives.drop_values())
    return UserHistory(positives, _concatenate_chunks([chunk.excluded_items for chunk in chunks]))


def append_positives(
    history: UserHistory, events: InteractionMatrix, reference_time: np.ndarray | None
) -> UserHistory:
    """Append each row of `events`, oldest first, as likes at `reference_time`.

    The items are also added to the user's excluded items.
    """
    if reference_time is not None:
        events = events._replace(
            times=generate_ordered_times(reference_time, count_later_entries(events))
        )
    keys, last_indices = np.unique(events.get_pair_keys()[::-1], return_index=True)
    new = InteractionMatrix(
        build_indptr(keys >> 32, events.user_count),
        keys.astype(np.int32),
        times=None if events.times is None else events.times[::-1][last_indices],
    )
    positives = merge_positives(history.positives.compact(), new)
    return UserHistory(positives, history.excluded_items.merge(new))


def merge_positives(stored: InteractionMatrix, new: InteractionMatrix) -> InteractionMatrix:
    """Return the union of the (user, item) pairs of `stored` and `new`.

    A pair that is in both gets the time from `new` and the larger weight.
    """
    new_keys, stored_keys = (
        x.get_pair_keys() if x.user_count > 1 else x.items for x in (new, stored)
    )
    keys, first_indices = np.unique(np.concatenate([new_keys, stored_keys]), return_index=True)
    weights = times = None
    if stored.weights is not None or new.weights is not None:
        weights = np.ones(len(keys), np.float32)
        weights[keys.searchsorted(stored_keys)] = 1 if stored.weights is None else stored.weights
        if new.weights is not None:
            np.maximum.at(weights, keys.searchsorted(new_keys), new.weights)
    if new.times is not None and stored.times is not None:
        times = np.concatenate([new.times, stored.times])[first_indices]
    indptr = build_indptr(keys.astype(np.int64) >> 32, stored.user_count)
    return InteractionMatrix(indptr, keys.astype(np.int32), weights, times)


def generate_ordered_times(reference_time: np.ndarray, later_counts: np.ndarray) -> np.ndarray:
    """Return `reference_time` minus `later_counts` minimal time steps, to encode an order."""
    if reference_time.dtype.kind == "M":
        return reference_time - np.timedelta64(1, "us") * later_counts
    return reference_time - math.ulp(max(abs(float(reference_time[0])), 1)) * later_counts


def has_only_unique_likes(log: EventLog) -> bool:
    """Return whether `log` needs no aggregation: only likes, with unique (user, item) pairs."""
    return log.events is None and log.amounts is None and bool(log.mark_pair_starts().all())


def _concatenate_chunks(chunks: list[InteractionMatrix]) -> InteractionMatrix:
    if len(chunks) == 1:
        return chunks[0]
    indptr = np.concatenate([[0], *(chunk.count_per_user() for chunk in chunks)]).cumsum()
    columns = zip(*((chunk.items, chunk.weights, chunk.times) for chunk in chunks), strict=True)
    return InteractionMatrix(
        indptr, *(None if x[0] is None else np.concatenate(x) for x in columns)
    )


class _PairAggregator:
    """The rows of some users, grouped by (user, item) pair."""

    def __init__(self, log: EventLog, preprocessing: PreprocessingConfig) -> None:
        self.log, self.preprocessing = log, preprocessing
        self.roles, self.mark_pair_starts = log.get_roles(preprocessing), log.mark_pair_starts()
        self.first_rows = np.flatnonzero(self.mark_pair_starts)
        self.pair_indices = self.mark_pair_starts.cumsum() - 1
        self.is_positive = log.mark_positives(preprocessing)
        cancels = (
            self.has_role(Role.LOW_RATING) | self.has_role(Role.DISLIKE) | self._mark_full_returns()
        )
        last_cancellation = self.find_last_rows(cancels)
        last_ownership = self.find_last_rows(self.is_positive & ~self.has_role(Role.VIEW))
        self.is_disliked, self.is_owned = last_cancellation > last_ownership, last_ownership >= 0
        row_indices = np.arange(len(cancels), dtype=np.int32)
        self.is_active = row_indices > last_cancellation.take(self.pair_indices)
        self.is_active &= ~self.is_disliked.take(self.pair_indices)
        self.is_counted = self.is_positive & self.is_active
        self.latest_rows = self.find_last_rows(self.is_counted)

    def has_role(self, role: Role) -> np.ndarray:
        return self.roles == role.value  # with the enum itself, NumPy would widen `roles`

    def find_last_rows(self, mask: np.ndarray) -> np.ndarray:
        """Return the index of each (user, item) pair's last row in `mask`, or -1."""
        last_rows, indices = np.full(len(self.first_rows), -1, np.int32), np.flatnonzero(mask)
        last_rows[self.pair_indices.take(indices)] = indices  # the last write to an index wins
        return last_rows

    def sum_by_pair(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.pair_indices, values, len(self.first_rows))

    def count_outcomes(self) -> dict[str, int]:
        masks = {label: self.has_role(role) for role, label in _NON_POSITIVE_LABELS.items()} | {
            "undone by a return, a dislike or a low rating": self.is_positive & ~self.is_active,
            REPEATS: self.is_counted,
            KEPT: self.latest_rows >= 0,
        }
        counts = {label: int(np.count_nonzero(mask)) for label, mask in masks.items()}
        return counts | {REPEATS: counts[REPEATS] - counts[KEPT]}

    def build_history(self) -> UserHistory:
        log, preprocessing, is_positive = self.log, self.preprocessing, self.latest_rows >= 0
        is_seen = is_positive if preprocessing.excludes_views else is_positive & self.is_owned
        is_seen = is_seen | (self.find_last_rows(self.has_role(Role.SEEN)) >= 0)
        is_excluded = self.is_disliked if preprocessing.repeats else self.is_disliked | is_seen
        indptr = filter_indptr(log.indptr, self.mark_pair_starts)
        pairs = InteractionMatrix(indptr, log.items.take(self.first_rows))
        positives = pairs._replace(
            weights=self._compute_weights() if preprocessing.is_weighted else None,
            times=None if log.times is None else log.times.take(self.latest_rows),
        ).select(is_positive)
        if (is_excluded == is_positive).all():
            return UserHistory(positives, positives.drop_values())
        return UserHistory(positives, pairs.select(is_excluded))

    def _get_amounts(self) -> np.ndarray:
        amounts = self.log.amounts
        return np.ones(len(self.roles), np.float32) if amounts is None else amounts

    def _mark_full_returns(self) -> np.ndarray:
        """Mark returns that reduce a (user, item) pair's net purchased quantity to 0.

        The running quantity is clamped at 0.
        """
        if not (is_return := self.has_role(Role.RETURN)).any():
            return is_return
        import pandas as pd

        indices = np.flatnonzero((self.find_last_rows(is_return) >= 0)[self.pair_indices])
        signs = np.where(is_return[indices], -1.0, self.roles[indices] == Role.PURCHASE)
        pairs = self.pair_indices[indices]
        balance = pd.Series(signs * self._get_amounts()[indices]).groupby(pairs).cumsum()
        min_balance = np.minimum(balance.groupby(pairs).cummin(), 0)
        is_return[indices] &= (balance - min_balance).to_numpy() < 1e-4
        return is_return

    def _compute_weights(self) -> np.ndarray:
        events, amounts, is_counted = self.log.events, self._get_amounts(), self.is_counted
        event_weights = np.array([event.weight for event in self.preprocessing.events], np.float32)
        weights = is_counted * (np.float32(1) if events is None else event_weights[events])
        max_weights = np.maximum.reduceat(weights, self.first_rows) if len(weights) else weights
        is_strongest = is_counted & (weights == max_weights[self.pair_indices])
        counts = self.sum_by_pair(amounts * is_strongest)
        returned = self.sum_by_pair(amounts * (self.is_active & self.has_role(Role.RETURN)))
        counts = np.where(counts > returned, counts - returned, np.minimum(counts, 1))
        damped_counts = np.log2(1 + counts) ** self.preprocessing.settings["count_power"]
        return (max_weights * damped_counts).astype(np.float32)
