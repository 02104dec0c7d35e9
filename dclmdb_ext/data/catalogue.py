"""The attributes of items or of users: titles, categories and other text."""

import dataclasses
import itertools
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple, Self

import numpy as np

from dclmdb_ext.data.ids import append_ids, convert_to_text, replace_ids, strip_float_suffix
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.runtime.row_buffers import replace_rows

TITLE = "title"  # the normalised name of the title column
TAG_SEPARATOR = "|"


class Column(NamedTuple):
    """Dictionary-encoded text for each item. The first value is always the empty string."""

    values: np.ndarray
    codes: np.ndarray  # [items] int32

    @classmethod
    def from_cells(cls, cells: Iterable[str]) -> Self:
        """Encode one string for each item."""
        indices = {"": 0}
        codes = np.array([indices.setdefault(cell, len(indices)) for cell in cells], np.int32)
        return cls(np.array(list(indices), object), codes)

    def get_cells(self, items: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the decoded text of `items`."""
        return self.values[self.codes[items]]

    def replace_cells(self, items: np.ndarray, cells: np.ndarray, item_count: int) -> Self:
        """Return a copy padded to `item_count` rows with "", with `cells` at indices `items`."""
        values, codes = self.values, np.pad(self.codes, (0, item_count - len(self.codes)))
        if not len(items):
            return type(self)(values, codes)
        indices = dict.fromkeys(cells.tolist(), -1)
        known = np.flatnonzero(np.fromiter(map(indices.__contains__, values), bool, len(values)))
        indices.update(zip(values[known].tolist(), known.tolist(), strict=True))
        if new_values := [cell for cell, index in indices.items() if index < 0]:
            indices.update(zip(new_values, itertools.count(len(values))))
            values = np.append(values, np.array(new_values, object))
        codes[items] = list(map(indices.__getitem__, cells))
        is_used = np.zeros(len(values), bool)
        is_used[0] = is_used[codes] = True
        if is_used.all():
            return type(self)(values, codes)
        return type(self)(values[is_used], (is_used.cumsum(dtype=np.int32) - 1)[codes])


@dataclasses.dataclass(frozen=True, eq=False)
class Catalogue:
    ids: np.ndarray
    columns: dict[str, Column]
    vectors: np.ndarray | None = None  # [items, d] float32; zeros for an item without one

    def find_column(self, name: str) -> str | None:
        """Return the column that matches `name`, ignoring case, spacing and punctuation."""
        return find_name(name, self.columns)

    def find_items(self, ids: np.ndarray) -> np.ndarray:
        """Return the index of each of `ids`, which must be in the catalogue."""
        return append_ids(self.ids, ids)[1]

    def split_tags(self, name: str) -> list[list[str]]:
        """Return the normalised tags of each distinct value: `Comedy|Drama` has two."""
        parts = (
            [x] if name == TITLE else x.split(TAG_SEPARATOR) for x in self.columns[name].values
        )
        return [list(dict.fromkeys(filter(None, map(normalize_tag, tags)))) for tags in parts]

    def align_to(self, ids: np.ndarray) -> Self:
        """Return a copy with `ids` first, in order. An unknown id gets an empty row."""
        expected = convert_to_text(ids) if self.ids.dtype == object else ids
        if expected.dtype == self.ids.dtype and np.array_equal(expected, self.ids[: len(ids)]):
            return self
        return type(self)(ids, {}).merge(self)

    def extend_alignment(self, ids: np.ndarray, aligned_count: int) -> Self:
        """Like `align_to`, where the first `aligned_count` rows are already aligned to `ids`.

        Each remaining id is swapped into its target row, so all other rows keep their indices.
        """
        new_ids = ids[aligned_count:]
        all_ids, sources = append_ids(self.ids, new_ids)
        if not np.array_equal(convert_to_text(all_ids[sources]), convert_to_text(new_ids)):
            return self.align_to(ids)  # the catalogue formats an id differently
        if all_ids is self.ids and not len(new_ids):
            return self
        positions, size = np.arange(aligned_count, len(ids)), len(all_ids)
        rows = np.append(positions, np.setdiff1d(sources, positions))
        sources = np.append(sources, np.setdiff1d(positions, sources))
        is_known = sources < len(self.ids)

        def move_rows(array: np.ndarray) -> np.ndarray:
            return replace_rows(
                array, rows, (array.take(sources, 0, mode="clip").T * is_known).T, size
            )

        return type(self)(
            replace_ids(all_ids, rows, all_ids[sources], size),
            {name: Column(x.values, move_rows(x.codes)) for name, x in self.columns.items()},
            None if self.vectors is None else move_rows(self.vectors),
        )

    def merge(self, newer: "Catalogue") -> Self:
        """Add the items and columns of `newer`, whose cells overwrite the existing cells."""
        ids, indices = append_ids(self.ids, newer.ids)
        newer_columns: dict[str, Column] = {}
        for name, column in newer.columns.items():
            match = self.find_column(name)
            newer_columns[name if match is None or match in newer.columns else match] = column
        columns = {}
        for name in self.columns | newer_columns:
            column, newer_column = self._get_column(name), newer_columns.get(name)
            if newer_column:
                columns[name] = column.replace_cells(indices, newer_column.get_cells(), len(ids))
            else:
                columns[name] = column.replace_cells(indices[:0], column.values[:0], len(ids))
        vectors = self._merge_vectors(newer.vectors, indices, len(ids))
        return type(self)(self.ids if len(ids) == len(self.ids) else ids, columns, vectors)

    def _get_column(self, name: str) -> Column:
        empty = Column(np.array([""], object), np.zeros(len(self.ids), np.int32))
        return self.columns.get(name, empty)

    def _merge_vectors(
        self, newer: np.ndarray | None, indices: np.ndarray, row_count: int
    ) -> np.ndarray | None:
        widths = [x.shape[1] for x in (self.vectors, newer) if x is not None]
        if len(set(widths)) > 1:
            raise InputError(f"`items` has vectors of length {widths[1]}, expected {widths[0]}")
        if not widths:
            return None
        vectors = np.zeros((row_count, widths[0]), np.float32)
        if self.vectors is not None:
            vectors[: len(self.ids)] = self.vectors
        if newer is not None:
            vectors[indices] = newer
        return vectors

    def take_rows(self, rows: np.ndarray) -> Self:
        """Return the selected rows, and drop dictionary values that are no longer used."""
        columns = {name: Column.from_cells(x.get_cells(rows)) for name, x in self.columns.items()}
        vectors = None if self.vectors is None else self.vectors[rows]
        return type(self)(self.ids[rows], columns, vectors)

    def get_row(self, row: int) -> dict[str, str]:
        """Return one row's cells by column."""
        return {name: x.values[x.codes[row]] for name, x in self.columns.items()}

    @property
    def has_content(self) -> bool:
        return bool(self.columns) or self.vectors is not None

    def fill_missing_titles(self, ids: np.ndarray, titles: np.ndarray | None) -> Self:
        """Fill in missing titles from `titles`, for each of `ids` that is in the catalogue."""
        if titles is None:
            return self
        column, size, indices = self._get_column(TITLE), len(self.ids), append_ids(self.ids, ids)[1]
        is_missing = (indices < size) & (column.codes.take(indices, mode="clip") == 0)
        if not (is_missing := is_missing & (titles != "")).any() and TITLE in self.columns:
            return self
        column = column.replace_cells(indices[is_missing], titles[is_missing], size)
        return dataclasses.replace(self, columns=self.columns | {TITLE: column})


def find_name(name: str, names: Collection[str]) -> str | None:
    """Return the matching element of `names`, ignoring case, spacing and punctuation."""
    if name in names:
        return name
    key = _normalize_column_name(name)
    return next((x for x in names if _normalize_column_name(x) == key), None)


def _normalize_column_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold()) or name


def normalize_tag(value: object) -> str:
    """Normalise a tag, so that `Tea` equals `tea `, True equals `true`, and 3 equals `3.0`."""
    return strip_float_suffix(str(value).strip().casefold())
