"""Reads a table of lists with the log readers, keeping the columns that define the order."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dclmdb_ext.config.data import DataSettings
from dclmdb_ext.data.io import numbers
from dclmdb_ext.data.io.arrow_tables import open_frame
from dclmdb_ext.data.io.cells import EncodedColumn, normalize_type
from dclmdb_ext.data.io.column_names import normalize_column_name
from dclmdb_ext.data.io.conversion import convert_to_log
from dclmdb_ext.data.io.formats import open_table
from dclmdb_ext.data.io.schema import find_column_index, infer_schema
from dclmdb_ext.data.io.table import InvalidCellsError, Table
from dclmdb_ext.data.log import Log
from dclmdb_ext.evaluation.external_lists.python_objects import convert_to_frame
from dclmdb_ext.evaluation.external_lists.settings import ListSettings
from dclmdb_ext.runtime.errors import InputError

_ITEM_COLUMN_PATTERN = re.compile(
    r"(recommend(ed|ations?)|recs?|predict(ed|ions?)|preds?|top[kn\d]*)((item|product)(id)?s?)?"
)
# A JSON object with such a key is a table, not a mapping from users to their items.
_TABLE_KEY_PATTERN = re.compile(r"\D*(user|customer|item|product|[ui]id|data|columns)\D*")
_NESTED_CELL_PATTERN = re.compile(r"\[\s*[\[({]")
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_READER_OPTIONS = "user.column|item.column|separator|encoding|decimal"
_IDS_ONLY = {"rating_column": "none", "event_column": "none", "time_column": "none"}
_ROW_INDEX_COLUMN = "source row index"


class ListRows(NamedTuple):
    """The (user, item) pairs of a table, with other columns aligned to them."""

    log: Log
    row_indices: np.ndarray  # each pair's table row, repeated if a cell contains a list
    columns: dict[int, pa.ChunkedArray]  # by column index, with one value per pair


@contextlib.contextmanager
def _rename_reader_options() -> Iterator[None]:
    """Makes the log readers' errors name the equivalent `lists_*` settings."""
    try:
        yield
    except InputError as error:
        message = re.sub(r" \(and \S*rating.column\S* and \S*time.column\S*\)", "", str(error))
        message = re.sub(
            rf"--({_READER_OPTIONS})\b", lambda match: f"`{match[1].replace('-', '_')}`", message
        )
        raise InputError(re.sub(rf"`({_READER_OPTIONS})(?=[`=])", r"`lists_\1", message)) from error


@_rename_reader_options()
def open_lists(source: Any, argument: str, settings: ListSettings, scratch: Path) -> Table:
    """Opens a file, a table or a Python object of lists.

    Args:
        source: The value of the argument.
        argument: The name of the argument, for error messages.
        settings: The encoding, separator and column names.
        scratch: A temporary directory that must outlive the table.

    Returns:
        The unread table.

    Raises:
        InputError: If `source` is not a readable table.
    """
    if not isinstance(source, str | os.PathLike):
        frame = convert_to_frame(source, argument)
        if not hasattr(frame, "__arrow_c_stream__"):
            raise InputError(
                f"`{argument}` must be a path, a table or a mapping from each user to their "
                f"items, got {type(source).__name__}"
            )
        return dataclasses.replace(open_frame(frame), origin=f"`{argument}`")
    if not (path := Path(source).expanduser()).is_file():
        raise InputError(f"`{argument}` must be an existing regular file, got {str(source)!r}")
    if mapping := _load_json_mapping(path, settings):
        frame = convert_to_frame(mapping, argument)
        return dataclasses.replace(open_frame(frame), origin=str(source))
    reader_settings = DataSettings(
        user_column=settings.lists_user_column,
        item_column=settings.lists_item_column,
        separator=settings.lists_separator,
        encoding=settings.lists_encoding,
    )
    return open_table(path, str(source), reader_settings, scratch)


def _load_json_mapping(path: Path, settings: ListSettings) -> dict[str, Any] | None:
    """Returns the contents of a JSON file that maps each user to their items, or else None."""
    if path.suffix.lower() != ".json" or settings.lists_user_column:
        return None
    try:
        contents = json.loads(path.read_text(settings.lists_encoding).removeprefix("\ufeff"))
    except (ValueError, LookupError, RecursionError):  # the table reader reports the cause
        return None
    if not (isinstance(contents, dict) and contents):
        return None
    first_value = next(iter(contents.values()))
    keys = [*contents, *(first_value if isinstance(first_value, dict) else ())]
    return None if any(_TABLE_KEY_PATTERN.fullmatch(key.lower()) for key in keys) else contents


def find_column(table: Table, name: str) -> int | None:
    """Returns the index of the column with this name or 1-based position, if there is one."""
    return find_column_index(name, table)


def has_log_column(source: Any, name: str, settings: DataSettings, scratch: Path) -> bool:
    """Returns whether the log `source` may have the column `name`, without reading its rows."""
    if isinstance(source, str | os.PathLike) and (path := Path(source).expanduser()).is_file():
        if path.suffix.lower() in (".zip", ".npz"):
            return True
        return find_column(open_table(path, str(source), settings, scratch), name) is not None
    if hasattr(source, "__arrow_c_stream__"):
        return find_column(open_frame(source), name) is not None
    return True


@_rename_reader_options()
def find_id_columns(table: Table, settings: ListSettings) -> tuple[int, int]:
    """Returns the indices of the user column and the item column.

    Raises:
        InputError: If either column is missing or ambiguous.
    """

    def select_columns(item_column: str | None) -> tuple[int, int]:
        names = {"user_column": settings.lists_user_column, "item_column": item_column}
        indices = infer_schema(table, DataSettings.from_mapping(_IDS_ONLY | names)).column_indices
        return indices["user"], indices["item"]

    try:
        return select_columns(settings.lists_item_column)
    except InputError:
        # Competition submissions name their item column "prediction", which elsewhere is a score.
        candidates = [
            name
            for name in table.names
            if _ITEM_COLUMN_PATTERN.fullmatch(normalize_column_name(name))
        ]
        if settings.lists_item_column or len(candidates) != 1:
            raise
        return select_columns(candidates[0])


@_rename_reader_options()
def read_rows(
    table: Table, id_columns: tuple[int, int], other_columns: Sequence[int], separator: str | None
) -> ListRows:
    """Reads all (user, item) pairs in one pass.

    Args:
        table: The lists.
        id_columns: The indices of the user column and the item column.
        other_columns: The indices of further columns to return.
        separator: The delimiter between the items of one cell, where " " matches any whitespace.
            With None, only bracketed and typed lists are split.

    Returns:
        The pairs, in the order of the table.

    Raises:
        InputError: If an id cannot be read.
    """
    if cell := next(filter(_NESTED_CELL_PATTERN.match, table.sample[id_columns[1]]), None):
        raise _create_nesting_error(table, id_columns[1], repr(cell[:40]))
    chunks: list[pa.Table] = []

    def read_ids(indices: list[int]) -> Iterator[pa.Table]:
        chunks.clear()
        start = 0
        for chunk in _explode_lists(table, [*id_columns, *other_columns]):
            chunks.append(chunk.select(range(2, chunk.num_columns)))
            items = normalize_whitespace(normalize_type(chunk[1])) if separator == " " else chunk[1]
            row_indices = pa.array(np.arange(start, start := start + len(chunk)))
            yield pa.table([chunk[0], items, row_indices], ["0", "1", "2"]).select(indices)

    # The log reader drops and splits rows, so each row's index is passed as the count column to
    # trace the output rows back to the table.
    names = [table.names[i] for i in id_columns] if table.has_header else ["user", "item"]
    id_table = dataclasses.replace(
        table,
        names=[*names, _ROW_INDEX_COLUMN],
        has_header=True,
        sample=[*(table.sample[index] for index in id_columns), ["0"]],
        read=read_ids,
    )
    has_bracketed_cells = any(cell.startswith("[") for cell in id_table.sample[1])
    settings = _IDS_ONLY | {
        "user_column": names[0] or "1",
        "item_column": names[1] or "2",
        "rating_column": _ROW_INDEX_COLUMN,
        "feedback": "count",
        "list_separator": separator or (None if has_bracketed_cells else "none"),
    }
    log = convert_to_log(id_table, DataSettings.from_mapping(settings))
    row_indices = np.asarray(log.values, np.int64)
    *values, source_rows = (
        normalize_type(x).take(row_indices) for x in pa.concat_tables(chunks).columns
    )
    return ListRows(log, source_rows.to_numpy(), dict(zip(other_columns, values, strict=True)))


def _explode_lists(table: Table, indices: list[int]) -> Iterator[pa.Table]:
    """Yields the columns at `indices` and then each row's index in `table`, with one item per row.

    The second column contains the items. If it is a list, it is flattened together with every list
    column of the same lengths, such as the scores.
    """
    chunks = iter(table.read(indices))
    start = 0
    for chunk in chunks:
        if not isinstance(chunk[1].type, _LIST_TYPES):
            rows = pa.array(np.arange(start, start := start + len(chunk)))
            yield chunk.append_column(_ROW_INDEX_COLUMN, rows)
            continue
        if pa.types.is_nested(chunk[1].type.value_type):
            raise _create_nesting_error(table, indices[1], str(chunk[1].type))
        # All chunks are joined, so that the same columns are flattened in every row.
        columns = [x.combine_chunks() for x in pa.concat_tables([chunk, *chunks]).columns]
        lengths = pc.list_value_length(columns[1]).fill_null(0).to_numpy()
        rows = np.repeat(np.arange(len(lengths)), lengths)
        exploded = [
            column.flatten()
            if isinstance(column.type, _LIST_TYPES)
            and np.array_equal(pc.list_value_length(column).fill_null(0), lengths)
            else column.take(rows)
            for column in columns
        ]
        yield pa.table([*exploded, start + rows], [*chunk.column_names, _ROW_INDEX_COLUMN])


def _create_nesting_error(table: Table, index: int, example: str) -> InputError:
    return InputError(
        f"{table.origin}: {describe_column(table, index)} must hold item ids, got nested values "
        f"({example}); pass one row per item with a score column, or {{user: [(item, score)]}}"
    )


@_rename_reader_options()
def parse_numbers(table: Table, rows: ListRows, index: int, decimal: str | None) -> np.ndarray:
    """Returns the column `index` of `rows` as float64, with NaN for an empty cell.

    Raises:
        InputError: If a cell is not a number.
    """
    column = rows.columns[index]
    if decimal != "comma":
        # Unlike a rating, a score may be infinite: -inf marks a masked item.
        with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return column.cast(pa.float64()).to_numpy()
    name = describe_column(table, index)
    try:
        encoded = EncodedColumn.from_arrow(column)
        return numbers.parse_numbers(encoded, decimal, table.separator)[0][encoded.codes]
    except InvalidCellsError as error:
        location = table.locate_row(int(rows.row_indices[error.first_row]))
        raise InputError(f"{location}, {name}: {error}") from None
    except pa.ArrowException:
        raise InputError(f"{table.origin}: {name} must be numeric, got {column.type}") from None


def normalize_whitespace[A: (pa.Array, pa.ChunkedArray)](texts: A) -> A:
    """Replaces each run of Unicode whitespace, including no-break spaces, with one space."""
    return pc.replace_substring_regex(texts, r"[\s\p{Z}]+", " ")


def describe_column(table: Table, index: int) -> str:
    """Returns a column's name, or its 1-based position, for a message."""
    return f"column {table.names[index]!r}" if table.has_header else f"column {index + 1}"


def get_normalized_names(table: Table) -> list[str]:
    """Returns the names in lower case without punctuation or parent fields, or "" if unnamed."""
    leaf_names = (re.sub(r".*\.(?=[A-Za-z])", "", name) for name in table.names)
    return [normalize_column_name(name) if table.has_header else "" for name in leaf_names]
