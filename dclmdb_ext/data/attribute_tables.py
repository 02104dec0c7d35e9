"""Shared code for reading item and user attribute tables."""

import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dclmdb_ext.config.data import ReadingSettings
from dclmdb_ext.data.catalogue import TAG_SEPARATOR, TITLE, Catalogue
from dclmdb_ext.data.ids import append_ids, check_float_precision
from dclmdb_ext.data.io import item_lists
from dclmdb_ext.data.io.arrow_tables import open_frame
from dclmdb_ext.data.io.cells import find_empty_cells, normalize_type
from dclmdb_ext.data.io.column_names import normalize_column_name
from dclmdb_ext.data.io.databases import (
    DatabaseQuery,
    bind_query,
    get_database_permissions,
    open_database,
)
from dclmdb_ext.data.io.formats import open_table
from dclmdb_ext.data.io.id_values import ROUNDED_ID_PROBLEM, find_rounded_ids
from dclmdb_ext.data.io.table import Table
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.runtime.files import UNRESTRICTED, FilePermissions

# Columns in which a comma or a semicolon separates values.
_MULTI_VALUE_NAMES = (
    *("tag", "tags", "keywords", "labels", "genres", "categories", "collections", "interests"),
)

ArrowColumns = dict[str, pa.ChunkedArray]


class AttributeTable(NamedTuple):
    """The attributes of items or users, a summary of how they were read, and their permissions."""

    catalogue: Catalogue
    note: str
    permissions: FilePermissions


def read_table(
    source: object, keyword: str, header_settings: ReadingSettings, encoding: str | None
) -> tuple[Table, ArrowColumns]:
    """Reads every column of a path, a `DatabaseQuery` or a pandas, Polars or Arrow table.

    Args:
        source: The table.
        keyword: "items" or "users", for messages.
        header_settings: Column names by which a header is recognised.
        encoding: The file's encoding. The default is UTF-8.

    Raises:
        InputError: The table cannot be read, or has no rows.
    """
    if isinstance(source := bind_query(source, None), DatabaseQuery):
        table = open_database(*source, f"{keyword}_query")
        return table, _read_columns(table, keyword)
    path = _get_path(source)
    if path and not path.is_file():
        raise InputError(
            f"there is no {'catalogue' if keyword == 'items' else 'user'} file at {source}"
        )
    settings = header_settings.replace(encoding=encoding or "utf-8")
    try:
        with tempfile.TemporaryDirectory() as directory:
            if path:
                table = open_table(path, str(source), settings, Path(directory))
            else:
                table = open_frame(source)
            return table, _read_columns(table, keyword)
    except InputError as error:
        message = str(error).replace("`encoding`", f"`{keyword}_encoding`")
        raise InputError(message.replace("`data`", f"`{keyword}`")) from error


def get_permissions(source: object) -> FilePermissions:
    """Returns the file permissions that outputs inherit from `source`."""
    if isinstance(source, DatabaseQuery):
        return get_database_permissions(source.url)
    return FilePermissions.from_paths([path]) if (path := _get_path(source)) else UNRESTRICTED


def _get_path(source: object) -> Path | None:
    return Path(source).expanduser() if isinstance(source, str | os.PathLike) else None


def _read_columns(table: Table, keyword: str) -> ArrowColumns:
    """Reads all columns. Without a header, they are named id, 2, 3 and so on.

    In an item table without a header, column 2 is the title.
    """
    chunks = list(table.read(list(range(len(table.names)))))
    # Header detection cannot distinguish a header from data rows if all ids are words.
    has_missed_header = not table.has_header and any(
        normalize_column_name(name) == "id" for name in table.names
    )
    names = [name or str(index + 1) for index, name in enumerate(table.names)]
    if not (table.has_header or has_missed_header):
        second = TITLE if keyword == "items" else "2"
        names = ["id", second, *map(str, range(3, len(names) + 1))][: len(names)]
    if len(set(names)) < len(names):
        raise InputError(f"{table.origin} has duplicate column names: {table.format_names()}")
    if sum(map(len, chunks)) <= has_missed_header:
        raise InputError(f"{table.origin} has a header but 0 {keyword}")
    rows = pa.concat_tables(filter(len, chunks)).slice(int(has_missed_header))
    # A trailing separator adds a column with no name and no values.
    return {
        name: column
        for name, header, column in zip(names, table.names, rows.columns, strict=True)
        if header or not find_empty_cells(normalize_type(column)).all()
    }


def check_not_rounded(column: pa.ChunkedArray, ids: np.ndarray, name: str, origin: str) -> None:
    """Rejects `ids` that lost precision in a float column or a spreadsheet."""
    if pa.types.is_floating(column.type):
        check_float_precision(column.to_numpy())
    elif (is_rounded := find_rounded_ids(pa.array(ids, pa.large_string()))).any():
        raise InputError(
            f"{origin}, column {name!r}: {ids[is_rounded.argmax()]!r} {ROUNDED_ID_PROBLEM}"
        )


def check_leading_zeros(
    ids: np.ndarray, known_ids: np.ndarray, name: str, origin: str, kind: str = "catalogue"
) -> None:
    """Rejects `ids` that match `known_ids` only if leading zeros are ignored."""
    catalogue_ids = {item_id.removesuffix(".0") for item_id in ids}
    log_ids = {str(item_id).removesuffix(".0") for item_id in known_ids.tolist()}
    unmatched = {x.lstrip("0"): x for x in sorted(log_ids - catalogue_ids) if x.isdecimal()}
    for item_id in sorted(filter(str.isdecimal, catalogue_ids - log_ids)) if unmatched else ():
        if (log_id := unmatched.get(item_id.lstrip("0"))) is not None:
            side = "log" if len(log_id) < len(item_id) else kind
            raise InputError(
                f"column {name!r} of {origin} has the id {item_id!r} where the log has "
                f"{log_id!r}: the {side} has lost its leading zeros; export its ids as text"
            )


def join_multiple_values(name: str, cells: np.ndarray) -> np.ndarray:
    """Rewrites `["a", "b"]`, and `a, b` in a column such as `tags`, as `a|b`."""
    has_delimited_values = normalize_column_name(name).endswith(_MULTI_VALUE_NAMES) and not any(
        TAG_SEPARATOR in cell for cell in cells
    )

    def rewrite_cell(cell: str) -> str:
        if cell.startswith("[") and item_lists.LIST_LITERAL.fullmatch(cell):
            values = item_lists.parse_list_literal(cell)
        elif has_delimited_values:
            values = re.split("[,;]", cell)
        else:
            return cell
        return TAG_SEPARATOR.join(filter(None, map(str.strip, values)))

    return np.array(list(map(rewrite_cell, cells)), object)


def count_known_ids(ids: np.ndarray, known_ids: np.ndarray) -> int:
    """Returns how many of `known_ids` occur among `ids`."""
    indices = append_ids(known_ids, ids[ids != ""])[1]
    return len(np.unique(indices[indices < len(known_ids)]))
