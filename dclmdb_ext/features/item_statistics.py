"""Per-item counts and trends at one reference time."""

import dataclasses
import functools
from typing import NamedTuple, Self

import numpy as np

from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.data.interactions import InteractionMatrix, count_occurrences, take_columns
from dclmdb_ext.data.recency import (
    compute_ages,
    compute_decayed_counts,
    find_max_plausible_age,
    find_reference_time,
    subtract_times,
)
from dclmdb_ext.model.components import Feature, FeatureSet
from dclmdb_ext.model.delta import InteractionDelta, pad_rows
from dclmdb_ext.model.queries import QueryBatch
from dclmdb_ext.model.validation import check_floats
from dclmdb_ext.runtime.process_group import ProcessGroup

_TREND_SMOOTHING = 0.3  # added to a decayed count before its logarithm
_CHUNK_SIZE, _AGED_ROW_COUNT, _MAX_AGE_SAMPLE_SIZE = 1 << 22, 1 << 12, 1 << 17


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ItemStatistics(FeatureSet):
    """Features of an item that are the same for every user.

    Attributes:
        table: [items, features] float32, with a column for each of `features`.
        half_lives: The decay half-lives of the trends, in ascending order. None if times are not
            used.
        reference_time: [1], the time that ages are measured from.
        has_repeats: Whether items in the user's history can be recommended.
        age_limit: The age at which events are clipped. None if it is not stored or not used.
    """

    table: np.ndarray
    half_lives: np.ndarray | None = None
    reference_time: np.ndarray | None = None
    has_repeats: bool = False
    age_limit: float | None = None

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, half_lives: np.ndarray | None, has_repeats: bool
    ) -> Self:
        """Count the positives of `dataset`."""
        statistics = cls(table=np.zeros(0), half_lives=half_lives, has_repeats=has_repeats)
        statistics = statistics._move_reference_time(dataset)
        table = statistics._compute_rows(
            statistics._get_occurrences(dataset), dataset.shape[1], dataset
        )
        return dataclasses.replace(statistics, table=table)

    def _move_reference_time(self, dataset: Dataset) -> Self:
        if self.half_lives is None or (times := dataset.sampled_times) is None:
            return self
        reference_time = find_reference_time(times)
        ages = compute_ages(times[:: len(times) // _MAX_AGE_SAMPLE_SIZE + 1], reference_time)
        age_limit = min(find_max_plausible_age(ages), float(np.finfo(np.float32).max))
        return dataclasses.replace(self, reference_time=reference_time, age_limit=age_limit)

    def _get_occurrences(self, dataset: Dataset) -> list["_Events"]:
        """Return the positives and, with `has_repeats`, their earlier occurrences."""
        matrices = [dataset.history.positives]
        matrices += [dataset.earlier_occurrences] if self.has_repeats else []
        return [_Events(x.items, x.times) for x in matrices]

    def _compute_rows(
        self, occurrences: list["_Events"], count: int, dataset: Dataset
    ) -> np.ndarray:
        """Return `count` rows of `table`, given all `occurrences` of those items.

        The item indices in `occurrences` are row indices of the result.
        """
        group = dataset.process_group
        counts, *repeats = (
            group.compute_sum(count_occurrences(x.items, count)) for x in occurrences
        )
        columns = [np.log1p(counts)]
        if self.reference_time is not None:
            timed = occurrences if dataset.preprocessing.repeats else occurrences[:1]
            columns += _compute_time_columns(timed, self, count, group)
        columns += [np.log1p(x / (counts + 3)) for x in repeats]
        return np.stack(columns, 1, dtype=np.float32)

    @functools.cached_property
    def features(self) -> tuple[Feature, ...]:
        if self.half_lives is None:
            features = [Feature("log_popularity", "popularity", 1.0)]
        else:
            # The initial score averages the trends, apart from the shortest and the longest.
            count = len(self.half_lives)
            weights = [0.0, *[1 / (count - 2)] * (count - 2), 0.0]
            features = [Feature("log_popularity", "popularity")]
            features += [Feature(f"trend_{i}", "trend", weight) for i, weight in enumerate(weights)]
            features += [Feature("item_age", "trend"), Feature("mean_event_age", "trend")]
        return *features, *[Feature("item_repeat_rate", "own")] * self.has_repeats

    @property
    def log_popularity(self) -> np.ndarray:
        return self.table[:, 0]

    @property
    def trends(self) -> np.ndarray:
        """[items, half-lives] log decayed counts; without times, the log popularity alone."""
        if self.half_lives is None:
            return self.table[:, :1]
        return self.table[:, 1 : 1 + len(self.half_lives)]

    def compute_mean_trend(self) -> np.ndarray:
        """Return the [items] popularity term of the ranker's initial score."""
        return self.table @ np.array([x.initial_weight for x in self.features], np.float32)

    def compute_trend_scores(self, trend_index: int) -> np.ndarray:
        """Return one column of `trends`, with ties broken by popularity."""
        return self.trends[:, trend_index] + np.float32(1e-3) * self.log_popularity

    def compute_event_ages(self, entries: InteractionMatrix) -> np.ndarray:
        """Return the age of each entry. An entry without a timestamp has age 0."""
        if entries.times is None:
            return np.zeros(len(entries.items), np.float32)
        return compute_ages(entries.times, self.reference_time)

    def compute_features(self, queries: QueryBatch, candidates: np.ndarray) -> np.ndarray:
        return self.table.take(candidates, 0)

    def apply_update(self, delta: InteractionDelta) -> Self:
        """Recount the changed users' items, and age the other rows in closed form."""
        dataset, item_count = delta.dataset, delta.item_count
        items, updated = (
            delta.find_affected_items(len(self.table)),
            self._move_reference_time(dataset),
        )
        if items is None or (table := self._age_table(updated, item_count)) is None:
            return self.from_dataset(dataset, self.half_lives, self.has_repeats)
        occurrences, is_recounted = self._get_occurrences(dataset), np.zeros(item_count, bool)
        is_recounted[items] = True
        if self.age_limit is not None and updated.age_limit is not None:
            # An event whose age is clipped, at 0 or at the limit, does not age like the others.
            earlier, later = np.sort(np.append(self.reference_time, updated.reference_time))[
                :, None
            ]
            limit = np.float32(0.999 * min(self.age_limit, updated.age_limit))
            for entry_items, times in occurrences:
                assert times is not None
                is_recounted[entry_items[times > earlier]] = True
                if len(times) and compute_ages(times.min(keepdims=True), later) > limit:
                    is_recounted[entry_items[compute_ages(times, later) > limit]] = True
        items, selected = np.flatnonzero(is_recounted), []
        rows = np.empty(item_count, np.int32)
        rows[items] = np.arange(len(items))
        for events in occurrences:
            entry_items, times = take_columns(events, is_recounted.take(events.items))
            selected.append(_Events(rows[entry_items], times))
        table[items] = updated._compute_rows(selected, len(items), dataset)
        return dataclasses.replace(updated, table=table)

    def _age_table(self, updated: "ItemStatistics", item_count: int) -> np.ndarray | None:
        """Return a padded copy of `table`, decayed to the reference time of `updated`.

        Returns None if the closed-form decay would be inexact.
        """
        if self.half_lives is None:
            return pad_rows(self.table, item_count)
        if self.age_limit is None or self.reference_time is None or updated.reference_time is None:
            return None
        elapsed = float(subtract_times(updated.reference_time, self.reference_time)[0])
        if elapsed < -self.half_lives[0]:  # reversing the decay would amplify rounding errors
            return None
        table = pad_rows(self.table, item_count)
        if not elapsed:
            return table
        # Each column is log(x), and x changes linearly: a decayed count shrinks and an age grows.
        trends = slice(1, end := 1 + len(self.half_lives))
        scales, offsets = np.ones(table.shape[1], np.float32), np.zeros(table.shape[1], np.float32)
        scales[trends] = np.exp2(-elapsed / self.half_lives.astype(float))
        offsets[trends] = _TREND_SMOOTHING * (1 - scales[trends])
        offsets[end : end + 2] = elapsed / self.half_lives[0]
        scales, offsets = (np.tile(x, (_AGED_ROW_COUNT, 1)) for x in (scales, offsets))
        for start in range(0, len(self.table), _AGED_ROW_COUNT):
            source = self.table[start : start + _AGED_ROW_COUNT]
            aged = np.exp(source) * scales[: len(source)] + offsets[: len(source)]
            np.log(aged.clip(_TREND_SMOOTHING, out=aged), out=aged)
            aged[:, 0], aged[:, end + 2 :] = source[:, 0], source[:, end + 2 :]
            is_unused = source[:, 0] == 0  # an item without positives has no age
            aged[is_unused] = source[is_unused]
            table[start : start + len(source)] = aged
        return table

    def validate(self, user_count: int, item_count: int) -> None:
        if (half_lives := self.half_lives) is not None:
            check_floats("half_lives", half_lives, max(half_lives.size, 3))
            if half_lives.min() <= 0:
                raise ValueError(f"half_lives must be positive, got {half_lives}")
            if np.shape(self.reference_time) != (1,):
                raise ValueError(f"reference_time must have shape (1,), got {self.reference_time}")
        check_floats("item statistics", self.table, item_count, len(self.features))


class _Events(NamedTuple):
    items: np.ndarray
    times: np.ndarray | None


def _compute_time_columns(
    occurrences: list[_Events], statistics: ItemStatistics, item_count: int, group: ProcessGroup
) -> list[np.ndarray]:
    """Return each item's trend at each half-life, its age, and the mean age of its events."""
    half_lives, reference_time = statistics.half_lives, statistics.reference_time
    assert half_lives is not None and statistics.age_limit is not None
    decayed_counts = np.zeros((len(half_lives), item_count), np.float32)
    max_ages, (counts, age_sums) = np.zeros(item_count, np.float32), np.zeros((2, item_count))
    for matrix in occurrences:
        assert matrix.times is not None
        for start in range(0, len(matrix.items), _CHUNK_SIZE):
            chunk = slice(start, start + _CHUNK_SIZE)
            items, ages = matrix.items[chunk], compute_ages(matrix.times[chunk], reference_time)
            np.minimum(ages, statistics.age_limit, out=ages)
            decayed_counts += [
                compute_decayed_counts(items, ages, x, item_count) for x in half_lives
            ]
            counts += np.bincount(items, minlength=item_count)
            age_sums += np.bincount(items, ages, item_count)
            np.maximum.at(max_ages, items, ages)
    decayed_counts, counts, age_sums = map(group.compute_sum, (decayed_counts, counts, age_sums))
    max_ages = np.maximum.reduce(group.all_gather(max_ages))
    item_ages = np.array([max_ages, age_sums / np.maximum(counts, 1)])
    return [*np.log(decayed_counts + _TREND_SMOOTHING), *np.log1p(item_ages / half_lives[0])]
