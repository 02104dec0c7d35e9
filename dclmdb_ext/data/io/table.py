"""The common interface of every file format and in-memory table."""

import bisect
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from dclmdb_ext.data.io.column_names import (
    get_inference_name,
    is_item_container,
    normalize_column_name,
)
from dclmdb_ext.runtime.errors import InputError

SAMPLE_ROWS, SAMPLE_FILES = 200, 20
# The shard number in a file name written by Spark, Hugging Face or Hive.
_SHARD_NUMBER = re.compile(r"(?<=part-)(r-)?\d{5,}|\d{5}(?=-of-\d{5})|(?<=[/\\])\d{6}(?=_\d+$)")


class NestedField(NamedTuple):
    """The location of a column in nested data."""

    path: tuple[str, ...]
    list_path: tuple[str, ...] = ()  # the path of the innermost list of objects that contains it
    is_list: bool = False  # whether the field itself is a list of scalars

    @property
    def name(self) -> str:
        return ".".join(self.path)


def sample_values(column: pa.ChunkedArray) -> list[str]:
    """Returns a column's first cells as trimmed text, with "" for a missing value."""
    column = column[:SAMPLE_ROWS]
    if pa.types.is_temporal(column.type) and not pa.types.is_duration(column.type):
        column = column.cast(pa.string())
    cells = column.to_pylist()
    return ["" if cell is None or cell != cell else str(cell).strip() for cell in cells]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Table:
    """A lazily read table, with a sample of each column for schema inference."""

    origin: str  # the table's name in messages
    names: list[str]  # the header, or the first row if there is no header
    has_header: bool = True
    sample: list[list[str]]  # the first cells of each column, as text
    read: Callable[[list[int]], Iterable[pa.Table]]  # takes column indices, yields chunks
    locate_row: Callable[[int], str]  # formats a row index for messages, as in "log.csv, line 3"
    separator: str | None = None  # set for delimited text only
    notes: tuple[str, ...] = ()
    nested_fields: Mapping[str, NestedField] = dataclasses.field(default_factory=dict)  # by name
    # The remaining fields describe a concatenation of files.
    # Each file's export index, which the shards of one export share.
    export_indices: tuple[int, ...] = (0,)
    file_ends: Sequence[int] = ()  # cumulative row counts, set by each complete `read`
    # Column index -> a file without the column.
    missing_from: Mapping[int, str] = dataclasses.field(default_factory=dict)

    @property
    def file_count(self) -> int:
        return len(self.export_indices)

    @functools.cached_property
    def inference_names(self) -> list[str]:
        """The name by which each column is matched to a role."""
        fields = self.nested_fields.values()
        containers = {field.list_path for field in fields} | {
            field.path[:-1]
            for field in fields
            if len(field.path) > 1 and is_item_container(*field.path[-2:])
        }
        return [get_inference_name(self.get_field(name).path, containers) for name in self.names]

    def get_field(self, name: str) -> NestedField:
        """Returns a column's location in nested data. A flat column's path is its name."""
        return self.nested_fields.get(name, NestedField((name,)))

    def format_names(self) -> str:
        """Formats the column names for a message."""
        return ", ".join(repr(name[:40]) for name in self.names[:30])

    def add_constant_columns(self, constants: dict[str, str]) -> "Table":
        """Returns a copy with more columns of one value each, such as a partition's `date`."""
        extra = {name: value for name, value in constants.items() if name not in self.names}
        width, values = len(self.names), list(extra.values())
        if not extra or not self.has_header:
            return self

        def read_columns(indices: list[int]) -> Iterator[pa.Table]:
            stored = [index for index in indices if index < width] or [0]
            for chunk in self.read(stored):
                columns = (
                    chunk[stored.index(index)]
                    if index < width
                    else pa.repeat(values[index - width], len(chunk))
                    for index in indices
                )
                yield pa.table(list(columns), list(map(str, indices)))

        sample = self.sample + [[value] for value in values]
        names = [*self.names, *extra]
        return dataclasses.replace(self, names=names, sample=sample, read=read_columns)


def concatenate_tables(tables: Sequence[Table], origin: str) -> Table:
    """Concatenates files into one table that has the columns of all of them.

    Args:
        tables: The files, in order. Their column names match in any case and spacing.
        origin: The name of the result in messages.

    Returns:
        A table in which a column is null for the files that omit it.

    Raises:
        InputError: Files with no header have different numbers of columns.
    """
    first = tables[0]
    if len(tables) == 1:
        return first
    names = list(first.names)
    column_maps = [_match_columns(table, first, names, origin) for table in tables]
    file_ends: list[int] = []

    def read_columns(indices: list[int]) -> Iterator[pa.Table]:
        file_ends.clear()
        for table, column_map in zip(tables, column_maps, strict=True):
            file_ends.append(file_ends[-1] if file_ends else 0)
            present = [index for index in indices if index in column_map]
            for chunk in table.read([column_map[index] for index in present] or [0]):
                file_ends[-1] += len(chunk)
                columns = [
                    chunk[present.index(index)] if index in present else pa.nulls(len(chunk))
                    for index in indices
                ]
                yield pa.table(columns, list(map(str, indices)))

    def locate_row(row: int) -> str:
        index = bisect.bisect_right(file_ends, row)
        return tables[index].locate_row(row - (file_ends[index - 1] if index else 0))

    sample: list[list[str]] = [[] for _ in names]
    missing_from: dict[int, str] = {}
    for file_index, (table, column_map) in enumerate(zip(tables, column_maps, strict=True)):
        for index in range(len(names)):
            if index not in column_map:
                missing_from.setdefault(index, table.origin)
            elif file_index < SAMPLE_FILES:
                sample[index] += table.sample[column_map[index]]
    exports: dict[str, int] = {}
    return dataclasses.replace(
        first,
        origin=origin,
        names=names,
        sample=sample,
        read=read_columns,
        locate_row=locate_row,
        notes=tuple(note for table in tables[:SAMPLE_FILES] for note in table.notes),
        nested_fields={name: x for table in tables for name, x in table.nested_fields.items()},
        export_indices=tuple(
            exports.setdefault(_SHARD_NUMBER.sub("", x.origin), len(exports)) for x in tables
        ),
        file_ends=file_ends,
        missing_from=missing_from,
    )


def _match_columns(table: Table, first: Table, names: list[str], origin: str) -> dict[int, int]:
    """Maps indices in `names` to column indices of `table`, appending new columns to `names`."""
    if table.names == first.names or not (table.has_header and first.has_header):
        if len(table.names) != len(first.names):
            raise InputError(
                f"{origin} cannot be read as one log: {first.origin} has the columns "
                f"{first.format_names()}, but {table.origin} has {table.format_names()}; set "
                "`data` to a file or a glob pattern"
            )
        return {index: index for index in range(len(table.names))}
    respellings = {
        normalize_column_name(name): i for i, name in enumerate(names) if name not in table.names
    }
    column_map: dict[int, int] = {}
    for own_index, name in enumerate(table.names):
        index = (
            names.index(name)
            if name in names
            else respellings.get(normalize_column_name(name), len(names))
        )
        if index == len(names):
            names.append(name)
        column_map.setdefault(index, own_index)
    return column_map


class InvalidCellsError(Exception):
    """Some cells of a column are invalid. The caller adds their location in the file."""

    def __init__(self, first_row: int, count: int, problem: str) -> None:
        super().__init__(problem)
        self.first_row, self.count = first_row, count
