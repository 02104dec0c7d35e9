"""The columns of a log during conversion, with source row indices and dropped row counts."""

import collections
import contextlib
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa

from dclmdb_ext.data.io.column_names import ID_ROLES, ROLES
from dclmdb_ext.data.io.column_reader import read_columns
from dclmdb_ext.data.io.schema import FLAG_PREFIX, Schema
from dclmdb_ext.data.io.table import InvalidCellsError, Table
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.runtime.process_group import SINGLE_PROCESS, ProcessGroup


class LogColumns:
    """Mutable columns by role, which stay aligned as rows are dropped or repeated."""

    def __init__(self, table: Table, schema: Schema, group: ProcessGroup = SINGLE_PROCESS) -> None:
        self.table = table
        self.indices = dict(schema.column_indices)
        data = read_columns(table, self.indices, schema.time_format, group)
        self.encoded, self.raw = data.encoded, data.raw
        self.source_rows = data.source_rows  # each row's index in the table; None for the identity
        self.is_exploded = data.is_exploded
        self.row_count, self.read_count = len(self.encoded["user"].codes), data.read_count
        self.replicated_count = data.replicated_count
        self.skipped = collections.Counter[str]()
        self.notes: list[str] = []

    def get_name(self, role: str) -> str:
        """Returns the header name of a role's column, or "" if there is none."""
        is_named = self.table.has_header and role in self.indices
        return self.table.names[self.indices[role]] if is_named else ""

    def get_inference_name(self, role: str) -> str:
        """Returns the name by which a role's column was matched, or "" if there is none."""
        return self.table.inference_names[self.indices[role]] if self.get_name(role) else ""

    def get_column_settings(self) -> dict[str, str]:
        """Returns the settings that select the same columns in a later export."""
        return {
            f"{role}_column": self.get_name(role) or str(self.indices.get(role, -1) + 1 or "none")
            for role in ROLES
        }

    def describe_column(self, index: int) -> str:
        """Formats a column for a message, by name or by position."""
        table = self.table
        return f"column {table.names[index]!r}" if table.has_header else f"column {index + 1}"

    @contextlib.contextmanager
    def locate_errors(self, role: str) -> Iterator[None]:
        """Converts errors in a role's cells to an InputError with the file, line and column."""
        label = self.describe_column(self.indices[role])
        try:
            yield
        except InvalidCellsError as error:
            row = error.first_row
            row = row if self.source_rows is None else int(self.source_rows[row])
            keyword = "event_column" if role.startswith(FLAG_PREFIX) else f"{role}_column"
            is_required = role in (*ID_ROLES, "propensity")
            hint = "" if is_required else f"; `{keyword}='none'` ignores the column"
            extent = f"{error.count:,} of {self.row_count:,} rows{hint}"
            raise InputError(f"{self.table.locate_row(row)}, {label}: {error} ({extent})") from None
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise InputError(
                f"{self.table.origin}, {label} cannot be parsed as {role} values: {error}"
            ) from None

    def take_rows(self, rows: np.ndarray) -> None:
        """Keeps the rows at the indices `rows`, which may contain duplicates."""
        for columns in (self.encoded, self.raw):
            for role, column in columns.items():
                columns[role] = column.take(rows)
        self.source_rows = rows if self.source_rows is None else self.source_rows[rows]
        self.row_count = len(rows)

    def skip_rows(self, mask: np.ndarray, reason: str) -> None:
        """Drops the masked rows and counts them under `reason`."""
        if count := int(np.count_nonzero(mask)):
            self.skipped[reason] += count
            self.take_rows(np.flatnonzero(~mask).astype(np.int32))

    def skip_values(self, value_masks: Mapping[str, np.ndarray], reason: str) -> None:
        """Drops the rows whose value is masked in every column of `value_masks`."""
        masks = [self.encoded[role].find_rows(mask) for role, mask in value_masks.items()]
        if all(mask is not None for mask in masks):
            self.skip_rows(np.logical_and.reduce(masks), reason)

    def skip_empty(self, *roles: str, reason: str) -> None:
        """Drops the rows that are empty in the columns of all `roles`."""
        self.skip_values({role: self.encoded[role].find_empty_values() for role in roles}, reason)
