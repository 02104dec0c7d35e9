"""Reads user attributes: any table with a row for each user."""

import numpy as np

from dclmdb_ext.config.data import ReadingSettings
from dclmdb_ext.data.attribute_tables import (
    AttributeTable,
    check_leading_zeros,
    check_not_rounded,
    count_known_ids,
    get_permissions,
    join_multiple_values,
    read_table,
)
from dclmdb_ext.data.catalogue import Catalogue, Column
from dclmdb_ext.data.io.cells import convert_to_text
from dclmdb_ext.data.io.column_names import KNOWN_NAMES, normalize_column_name
from dclmdb_ext.runtime.errors import InputError

_HEADER_SETTINGS = ReadingSettings(user_column="id", item_column="gender", rating_column="age")


def read_user_attributes(
    source: object,
    known_ids: np.ndarray,
    encoding: str | None = None,
    id_name: str | None = None,
    is_update: bool = False,
) -> AttributeTable:
    """Reads a table of users, with every cell as text. For duplicate ids, the last row is kept.

    Args:
        source: A path, or a pandas, Polars or Arrow table.
        known_ids: The user ids of the log, shape [users].
        encoding: The file's encoding. The default is UTF-8.
        id_name: The name of the log's user column.
        is_update: Whether the table may contain only new users.

    Raises:
        InputError: The table cannot be read, or its ids do not match the log's.
    """
    table, columns = read_table(source, "users", _HEADER_SETTINGS, encoding)
    preferred = [normalize_column_name(id_name or ""), *KNOWN_NAMES["user"], "id"]
    named = [x for name in preferred for x in columns if normalize_column_name(x) == name]
    cells = {name: convert_to_text(column) for name, column in columns.items()}
    key = max(named or list(columns)[:1], key=lambda x: count_known_ids(cells[x], known_ids))
    ids = cells.pop(key)
    check_not_rounded(columns[key], ids, key, table.origin)
    check_leading_zeros(ids, known_ids, key, table.origin, "user table")
    if not ((known_count := count_known_ids(ids, known_ids)) or (is_update and named)):
        raise InputError(
            f"none of the ids in column {key!r} of {table.origin} matches a user id in the log. "
            f"The table's columns are {table.format_names()}; rename the column with the log's "
            "ids to user_id"
        )
    if not cells:
        raise InputError(
            f"{table.origin} has only the id column {key!r}; `users` requires an attribute column, "
            "such as a country"
        )
    rows = list({user_id: row for row, user_id in enumerate(ids) if user_id}.values())
    note = f"Read {len(rows):,} users from {table.origin}, by the ids in column {key!r}"
    if len(rows) < len(ids):
        note += f", less {len(ids) - len(rows):,} rows that repeat an id or have none"
    note += f". Of these, {len(rows) - known_count:,} are not in the log."
    attributes = {
        name: Column.from_cells(join_multiple_values(name, x[rows])) for name, x in cells.items()
    }
    return AttributeTable(
        Catalogue(ids[rows], attributes), " ".join([note, *table.notes]), get_permissions(source)
    )
