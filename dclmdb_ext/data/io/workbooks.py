"""Reads spreadsheets by converting the visible sheet that contains a log to CSV."""

import csv
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dclmdb_ext.config.data import ReadingSettings
from dclmdb_ext.data.io.column_names import count_known_names
from dclmdb_ext.data.io.delimited import open_delimited
from dclmdb_ext.data.io.table import Table
from dclmdb_ext.runtime.errors import InputError

if TYPE_CHECKING:
    from python_calamine import CalamineWorkbook

SheetRows = list[list[object]]


def open_workbook(path: Path, origin: str, settings: ReadingSettings, csv_copy: Path) -> Table:
    """Opens the visible sheets that have a log's header, or else the first visible sheet.

    Args:
        path: An .xlsx, .xls or .ods file.
        origin: The file's name in messages.
        settings: Any column names.
        csv_copy: A temporary path for the converted rows, which must outlive the table.

    Raises:
        InputError: The file is damaged or empty, or several sheets have different logs.
    """
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    def has_log_header(rows: SheetRows) -> bool:
        return any(count_known_names(list(map(str, row)), settings) >= 2 for row in rows[:20])

    try:
        book, supports_merges = CalamineWorkbook.from_path(path), path.suffix.lower() != ".ods"
        hidden = [x.name for x in book.sheets_metadata if x.visible != SheetVisibleEnum.Visible]
        visible = [name for name in book.sheet_names if name not in hidden]
        sheets = {name: _read_sheet(book, name, supports_merges) for name in visible}
    except (CalamineError, OSError) as error:
        raise InputError(f"{origin} cannot be read as a workbook: {error}") from error
    filled = [name for name, rows in sheets.items() if rows]
    selected = [name for name in filled if has_log_header(sheets[name])] or filled[:1]
    if len(selected) > 1 and len({tuple(sheets[name][0]) for name in selected}) > 1:
        raise InputError(
            f"{origin} has logs with different headers on the sheets {', '.join(selected)}; "
            "save one as CSV"
        )
    if hidden and not selected:
        raise InputError(f"{origin} has 0 rows outside its hidden sheets {', '.join(hidden)}")
    with csv_copy.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(_format_rows([row for x in selected for row in sheets[x]]))
    csv_settings = ReadingSettings.from_mapping(
        settings.to_dict() | {"separator": ",", "encoding": "utf-8"}
    )
    table = open_delimited(csv_copy, origin, csv_settings)
    note = f"Read the sheet {', '.join(selected)} of {origin}."
    if hidden:
        note += f" Skipped the hidden sheet {', '.join(hidden)}."
    return dataclasses.replace(table, notes=(note, *table.notes))


def _format_rows(rows: SheetRows) -> Iterator[list[object]]:
    """Formats whole numbers as integers, and rounded numbers with an exponent.

    Id validation rejects the exponent form.
    """
    # Excel keeps 15 digits, so a column of longer numbers that all end in 0 has been rounded.
    exact_columns = {
        index
        for row in rows
        for index, cell in enumerate(row)
        if isinstance(cell, int | float) and abs(cell) >= 1e15 and cell % 10
    }

    def format_cell(index: int, cell: object) -> object:
        if isinstance(cell, bool) or not (isinstance(cell, int | float) and cell.is_integer()):
            return cell
        is_exact = abs(cell) < (2**53 if index in exact_columns else 1e15)
        return int(cell) if is_exact else np.format_float_scientific(cell, trim="0").upper()

    return ([format_cell(index, cell) for index, cell in enumerate(row)] for row in rows)


def _read_sheet(book: "CalamineWorkbook", name: str, supports_merges: bool) -> SheetRows:
    """Reads a sheet, copying each vertically merged cell, such as a user id, to all of its rows."""
    sheet = book.get_sheet_by_name(name, load_merged_cells=supports_merges)
    rows: SheetRows = sheet.to_python(skip_empty_area=False)  # type: ignore[assignment]
    merged_ranges = sheet.merged_cell_ranges if supports_merges else None
    for (top, left), (bottom, right) in merged_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            if left < len(row) and (left == right or any(row)):  # excludes a multi-row title
                row[left] = rows[top][left]
    return rows
