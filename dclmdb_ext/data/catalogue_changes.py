"""Finds the few rows in which two versions of a catalogue differ."""

from typing import NamedTuple

import numpy as np

from dclmdb_ext.data.catalogue import Catalogue
from dclmdb_ext.data.ids import IdIndex
from dclmdb_ext.runtime.row_buffers import get_changed_rows


class CatalogueChange(NamedTuple):
    """The catalogue rows that were appended, or whose item id or cell values changed."""

    rows: np.ndarray  # ascending
    sources: np.ndarray  # the previous row of the item in each of `rows`, or -1 for a new item
    is_edited: np.ndarray  # whether each item's cells changed; new items are compared with ""

    def map_rows(self, previous_rows: np.ndarray, size: int) -> np.ndarray:
        """Map `previous_rows` to int32 row indices in the new catalogue of `size` items."""
        rows, is_known = np.arange(size, dtype=np.int32), self.sources >= 0
        rows[self.sources[is_known]] = self.rows[is_known]
        return rows[previous_rows]


def find_catalogue_change(old: Catalogue, new: Catalogue, max_count: int) -> CatalogueChange | None:
    """Compare `new` with `old`. `new` must contain every item of `old`.

    Returns:
        None if the columns or any vectors differ, or if more than `max_count` items have moved.
    """
    size = len(old.ids)
    if list(old.columns) != list(new.columns) or old.ids.dtype != new.ids.dtype:
        return None
    moved = np.arange(size, len(new.ids))
    if new.ids is not old.ids:
        moved = np.append(np.flatnonzero(new.ids[:size] != old.ids), moved)
    if len(moved) > max_count:
        return None
    sources = np.arange(len(new.ids))
    sources[moved] = IdIndex(old.ids, "item").find_indices(new.ids[moved], missing_ok=True)
    if np.count_nonzero(sources >= 0) != size or not _has_same_vectors(old, new, sources, moved):
        return None
    is_edited = np.zeros(len(new.ids), bool)
    for name, (values, codes) in new.columns.items():
        old_values, old_codes = old.columns[name]
        old_codes = np.append(old_codes, np.int32(0))[sources]
        if values is old_values:
            is_edited |= codes != old_codes
        else:
            is_edited |= values[codes] != old_values[old_codes]
    rows = np.union1d(moved, np.flatnonzero(is_edited))
    return CatalogueChange(rows, sources[rows], is_edited[rows])


def _has_same_vectors(
    old: Catalogue, new: Catalogue, sources: np.ndarray, moved: np.ndarray
) -> bool:
    """Return whether existing items' vectors are unchanged, and new items have no vector."""
    if old.vectors is None or new.vectors is None:
        return old.vectors is new.vectors
    if (rows := get_changed_rows(new.vectors, old.vectors)) is None:
        rows = np.flatnonzero((new.vectors[: len(old.ids)] != old.vectors).any(1))
    rows = np.union1d(rows, moved)
    return np.array_equal(
        new.vectors[rows], old.vectors[sources[rows]] * (sources[rows, None] >= 0)
    )
