"""Reads the optional columns that describe a row: its context, and its propensity."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dclmdb_ext.config.data import DataSettings
from dclmdb_ext.data.io.cells import convert_to_text
from dclmdb_ext.data.io.column_names import normalize_column_name
from dclmdb_ext.data.io.log_columns import LogColumns
from dclmdb_ext.data.io.numbers import parse_numbers
from dclmdb_ext.data.io.schema import Schema, find_column_index
from dclmdb_ext.data.io.table import Table
from dclmdb_ext.data.log import MAX_CONTEXT_COUNT
from dclmdb_ext.runtime.errors import InputError

CONTEXT_PREFIX = "context "  # the role's suffix is an index into `context_columns`
_PROPENSITY_NAMES = ("propensity", "propensityscore", "pscore")
_REPLACEABLE_ROLES = ("title", "order")


class Contexts(NamedTuple):
    """Encoded row contexts. See the fields of the same names in `Log`."""

    contexts: np.ndarray | None = None
    context_values: tuple[tuple[str, ...], ...] = ()


def add_row_attributes(
    schema: Schema, table: Table, settings: DataSettings, is_intervened: bool
) -> Schema:
    """Returns `schema` with a role for each context column, and for any propensities.

    Raises:
        InputError: A context column already has another role.
    """
    indices = dict(schema.column_indices)
    for position, name in enumerate(settings.context_columns or ()):
        if (index := find_column_index(name, table)) is None:
            continue
        for role in [role for role in indices if indices[role] == index]:
            if role not in _REPLACEABLE_ROLES:
                raise InputError(
                    f"`context_columns` names {name!r}, which is already read as the "
                    f"{role.split()[0].replace('_', ' ')} column of {table.origin}"
                )
            del indices[role]
        indices[f"{CONTEXT_PREFIX}{position}"] = index
    for index, name in enumerate(table.names if is_intervened and table.has_header else ()):
        if normalize_column_name(name) in _PROPENSITY_NAMES and index not in indices.values():
            indices.setdefault("propensity", index)
    return schema._replace(column_indices=indices)


def parse_contexts(columns: LogColumns, names: list[str] | None) -> Contexts:
    """Encodes each row's combination of context cells. An absent column counts as empty.

    Raises:
        InputError: There are more than `MAX_CONTEXT_COUNT` combinations.
    """
    if not names:
        return Contexts()
    codes, combinations = np.zeros(columns.row_count, np.int64), [()]
    for position, name in enumerate(names):
        if (column := columns.encoded.get(f"{CONTEXT_PREFIX}{position}")) is None:
            columns.notes.append(f"There is no column {name!r}, so that context is unknown.")
            combinations = [(*cells, "") for cells in combinations]  # type: ignore[misc]
            continue
        keys, codes = np.unique(codes * len(column.values) + column.codes, return_inverse=True)
        if len(keys) > MAX_CONTEXT_COUNT:
            raise InputError(
                f"`context_columns={names[: position + 1]}` has {len(keys):,} distinct values in "
                f"{columns.table.origin}, and the limit is {MAX_CONTEXT_COUNT:,}; round numbers, "
                "and omit high-cardinality columns"
            )
        texts = convert_to_text(pa.chunked_array([column.values]))
        pairs = zip(*np.divmod(keys, len(texts)), strict=True)
        combinations = [(*combinations[i], texts[j]) for i, j in pairs]
    return Contexts(codes.astype(np.int32), tuple(combinations))


def parse_propensities(columns: LogColumns, settings: DataSettings) -> np.ndarray | None:
    """Returns each row's float32 propensity, or None without such a column.

    Raises:
        InputError: A cell is not a number above 0 and at most 1.
    """
    if (column := columns.encoded.get("propensity")) is None:
        return None
    with columns.locate_errors("propensity"):
        values = parse_numbers(column, settings.decimal, columns.table.separator)[0]
        values = values.astype(np.float32)
        column.reject_values(~((values > 0) & (values <= 1)), "is not above 0 and at most 1")
    return values[column.codes]
