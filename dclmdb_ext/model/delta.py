"""The change that an incremental update makes to a dataset."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.data.event_log import EventLog
from dclmdb_ext.data.history import UserHistory
from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.model.ridge import fit_ridge
from dclmdb_ext.model.vector_index import SearchBackend

_MAX_REFERENCE_ITEMS = 4096
# Above this share of the items, a rebuild is faster than recomputing only the affected items.
MAX_PATCHED_SHARE = 0.25

RowGetter = Callable[[np.ndarray], np.ndarray]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class InteractionDelta:
    """A dataset after some users' rows have changed. Users and items have only been appended."""

    dataset: Dataset
    previous_history: UserHistory  # the history before the update, with empty rows for new users
    changed_users: np.ndarray  # ascending
    backend: SearchBackend
    # The log before the update, with empty rows for new users. If None, every user's history may
    # have changed, so counts are rebuilt.
    previous_log: EventLog | None = None
    # The new items and those with edited attributes, ascending. If None, every component that is
    # fitted to the whole catalogue is refitted.
    edited_items: np.ndarray | None = None
    _updated_components: dict[int, Any] = dataclasses.field(default_factory=dict)

    def apply[T](self, component: T) -> T:
        """Return `component.apply_update(self)`. A shared component is updated once."""
        if id(component) not in self._updated_components:
            updated = component.apply_update(self)  # type: ignore[attr-defined]
            self._updated_components[id(component)] = updated
        return self._updated_components[id(component)]

    def keep_components(self, components: Iterable[Any]) -> None:
        """Make `apply` return each of `components` unchanged."""
        self._updated_components.update({id(x): x for x in components})

    @property
    def item_count(self) -> int:
        return self.dataset.shape[1]

    @functools.cached_property
    def previous_popularity(self) -> np.ndarray:
        return self.previous_history.positives.count_per_item(self.item_count).astype(np.float32)

    @functools.cached_property
    def changed_positives(self) -> tuple[InteractionMatrix, InteractionMatrix]:
        """The positives of `changed_users`, before and after the update."""
        before, after = self.previous_history.positives, self.dataset.history.positives
        return before.take_users(self.changed_users), after.take_users(self.changed_users)

    def find_affected_items(self, previous_count: int) -> np.ndarray | None:
        """Return the changed users' items and the new items, or None if a rebuild is preferable.

        Args:
            previous_count: The number of items before the update.
        """
        if self.previous_log is None:
            return None
        is_affected = np.arange(self.item_count) >= previous_count
        for matrix in self.changed_positives:
            is_affected[matrix.items] = True
        items = np.flatnonzero(is_affected)
        return items if len(items) <= MAX_PATCHED_SHARE * self.item_count else None

    @functools.cached_property
    def reference_items(self) -> np.ndarray:
        """A sample of the items with positives before the update, used to fit linear maps."""
        items = np.flatnonzero(self.previous_popularity)
        return items[:: len(items) // _MAX_REFERENCE_ITEMS + 1]

    @functools.cached_property
    def log_popularities(self) -> tuple[np.ndarray, np.ndarray]:
        """Return [items, 2] log user counts (unweighted, weighted), before and after the update."""
        previous = self.previous_history.positives
        # Both states use the previous mean weight, so items without new rows keep their features.
        mean_weight = 1 if previous.weights is None else previous.weights.mean()

        def compute_columns(positives: InteractionMatrix, counts: np.ndarray) -> np.ndarray:
            weighted = counts
            if positives.weights is not None:
                weighted = np.bincount(positives.items, positives.weights, self.item_count)
            return np.log1p(np.stack([counts, weighted / mean_weight], dtype=np.float32)).T

        return (
            compute_columns(previous, self.previous_popularity),
            compute_columns(self.dataset.history.positives, self.dataset.popularity),
        )

    @functools.cached_property
    def recounted_items(self) -> np.ndarray:
        """The items whose `log_popularities` have changed."""
        before, after = self.log_popularities
        return np.flatnonzero((before[:, 0] != after[:, 0]) | (before[:, 1] != after[:, 1]))

    def extrapolate_values(self, values: np.ndarray) -> np.ndarray:
        """Shift and extend per-item `values` by their linear regression on `log_popularities`."""
        is_changed = self.previous_popularity == 0
        is_changed[self.recounted_items] = True
        items, result = np.flatnonzero(is_changed), pad_rows(values, self.item_count)
        result[items] = self.extrapolate_rows(items, result.__getitem__)
        return result

    def extrapolate_rows(
        self,
        items: np.ndarray,
        get_values: RowGetter,
        get_features: tuple[RowGetter, RowGetter] | None = None,
    ) -> np.ndarray:
        """Return the values of `items`, shifted by their linear regression on item features.

        Args:
            items: The items to extrapolate. Those without earlier positives are predicted.
            get_values: Returns the values of some known items before the update.
            get_features: Returns the features of the given items before and after the update.
                The default is `log_popularities`.
        """
        get_before, get_after = get_features or (x.__getitem__ for x in self.log_popularities)
        regression = fit_ridge(get_before(self.reference_items), get_values(self.reference_items))
        is_known, after = self.previous_popularity[items] > 0, get_after(items)
        known_items, result = items[is_known], regression.predict(after)
        shifts = (after[is_known] - get_before(known_items)) @ regression.coefficients
        result[is_known] = get_values(known_items) + shifts
        return result


def pad_rows(array: np.ndarray, row_count: int) -> np.ndarray:
    """Return a copy of `array` with rows of zeros appended up to `row_count`."""
    return np.concatenate(
        [array, np.zeros((row_count - len(array), *array.shape[1:]), array.dtype)]
    )
