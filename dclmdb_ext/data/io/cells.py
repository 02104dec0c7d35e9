"""Dictionary-encoded columns, which let each distinct value be parsed once."""

import uuid
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dclmdb_ext.data.catalogue import TAG_SEPARATOR
from dclmdb_ext.data.interactions import count_occurrences
from dclmdb_ext.data.io.table import InvalidCellsError


def is_text(values: pa.Array | pa.ChunkedArray) -> bool:
    """Returns whether the values have a string type."""
    return values.type in (pa.string(), pa.large_string())


def normalize_type(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Converts extension, dictionary, view and null types to types that all kernels accept."""
    if isinstance(column.type, pa.BaseExtensionType):
        column = pa.chunked_array([x.storage for x in column.chunks], column.type.storage_type)
    if pa.types.is_dictionary(column.type):  # a dictionary may contain values that no row uses
        parts = (
            normalize_type(pa.chunked_array([x.dictionary])).take(x.indices) for x in column.chunks
        )
        chunks = [chunk for part in parts for chunk in part.chunks]
        column = pa.chunked_array(chunks, None if chunks else pa.large_string())
    if pa.types.is_null(column.type) or column.type in (pa.string_view(), pa.binary_view()):
        return column.cast(pa.large_string())
    return column


def decode_binary(values: pa.Array) -> pa.Array:
    """Decodes 16 fixed bytes as a UUID and other bytes as UTF-8. Other types are unchanged."""
    if values.type == pa.binary(16):
        texts = [cell and str(uuid.UUID(bytes=cell)) for cell in values.to_pylist()]
        return pa.array(texts, pa.large_string())
    tests = pa.types.is_binary, pa.types.is_large_binary, pa.types.is_fixed_size_binary
    return values.cast(pa.large_string()) if any(test(values.type) for test in tests) else values


def convert_to_text(column: pa.ChunkedArray) -> np.ndarray:
    """Converts each cell to trimmed text. A list becomes tags, as in `Comedy|Drama`."""
    column = decode_binary(normalize_type(column))
    if column.type == pa.float32():  # a direct cast would turn 0.8 into 0.800000011
        column = pc.cast(column.cast(pa.string()), pa.float64())

    def format_cell(cell: object) -> str:
        if isinstance(cell, list):
            return TAG_SEPARATOR.join(filter(None, map(format_cell, cell)))
        if isinstance(cell, float) and cell.is_integer():
            return str(int(cell))
        return "" if cell is None or cell != cell else str(cell).strip()

    return np.array(list(map(format_cell, column.to_pylist())), object)


def find_empty_cells(values: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Returns a mask of the cells that are null, NaN or whitespace."""
    if is_text(values):
        return np.asarray(pc.equal(pc.utf8_trim_whitespace(values), "").fill_null(True))
    return np.asarray(pc.is_null(values, nan_is_null=True))


def match_pattern(values: pa.Array, pattern: str) -> np.ndarray:
    """Returns a mask of the values whose text contains a match of the regular expression."""
    texts = values if is_text(values) else values.cast(pa.large_string())
    return np.array(pc.match_substring_regex(texts, pattern).fill_null(False))


class EncodedColumn(NamedTuple):
    """A column as its values, which may include null, and an index into them for each row."""

    values: pa.Array
    codes: np.ndarray

    @classmethod
    def from_arrow(cls, column: pa.ChunkedArray) -> Self:
        """Encodes a column, decoding binary values and trimming text."""
        encoded = column.dictionary_encode("encode").combine_chunks()
        return cls(decode_binary(encoded.dictionary), encoded.indices.to_numpy())._trim_values()

    @classmethod
    def from_high_cardinality(cls, column: pa.ChunkedArray) -> Self:
        """Encodes delimited text. Strings of up to 8 bytes hash twice as fast as int64."""
        if not is_text(column) or column.null_count:
            return cls.from_arrow(column)
        if pc.max(pc.binary_length(column)).as_py() > 8:
            return cls.from_arrow(column)
        padded = (pc.ascii_rpad(chunk, 8).cast(pa.binary(8)) for chunk in column.chunks)
        values, codes = cls.from_arrow(pa.chunked_array([x.view(pa.int64()) for x in padded]))
        return cls(
            values.view(pa.binary(8)).cast(pa.binary()).cast(pa.string()), codes
        )._trim_values()

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        """Concatenates columns. If their types differ, all values become text."""
        if len(parts) == 1:
            return parts[0]
        values = [part.values for part in parts]
        if len({x.type for x in values}) > 1:
            values = [x.cast(pa.large_string()) for x in values]
        merged, ends = cls.from_arrow(pa.chunked_array(values)), np.cumsum(list(map(len, values)))
        pairs = zip(np.split(merged.codes, ends[:-1]), parts, strict=True)
        return cls(merged.values, np.concatenate([mapping[part.codes] for mapping, part in pairs]))

    def _trim_values(self) -> Self:
        if not is_text(self.values):
            return self
        return self._replace(values=pc.utf8_trim_whitespace(self.values))

    def find_rows(self, value_mask: np.ndarray) -> np.ndarray | None:
        """Returns the row mask for a mask of values, or None if it selects no value."""
        return value_mask[self.codes] if value_mask.any() else None

    def find_empty_values(self) -> np.ndarray:
        """Returns a mask of the empty values, shape [values]."""
        return find_empty_cells(self.values)

    def take(self, rows: np.ndarray) -> Self:
        """Selects rows by index, and drops the values that are no longer used."""
        codes = self.codes[rows]
        is_used = count_occurrences(codes, len(self.values)) > 0
        return type(self)(self.values.filter(is_used), (is_used.cumsum(dtype=np.int32) - 1)[codes])

    def reject_values(self, value_mask: np.ndarray, problem: str) -> None:
        """Raises InvalidCellsError for the rows that contain a masked value, if any.

        Args:
            value_mask: The invalid values, shape [values].
            problem: The text that follows the first invalid value in the message.
        """
        if (rows := self.find_rows(value_mask)) is not None:
            cell = self.values[self.codes[first_row := int(rows.argmax())]].as_py()
            is_empty = cell is None or not str(cell).strip()
            example = "an empty cell" if is_empty else repr(str(cell)[:60])
            raise InvalidCellsError(first_row, int(np.count_nonzero(rows)), f"{example} {problem}")
