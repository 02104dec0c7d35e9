"""Infers the separator and the header row of delimited text, and parses it with Arrow."""

import collections
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.csv

from dclmdb_ext.config.data import ReadingSettings
from dclmdb_ext.data.io.column_names import count_known_names

SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
# Earlier separators win ties, because a comma may be a decimal mark. Hive's default is \x01.
_SEPARATORS = ("::", "\t", ";", "|", ",", "\x01")
_SENTINEL_WIDTH = 1009  # a column count that no log is expected to have


class Record(NamedTuple):
    """One unparsed row, which may span several lines."""

    line: int  # the number of its first line, from 1
    text: str
    width: int

    @property
    def last_line(self) -> int:
        return self.line + self.text.count("\n")


def parse_csv(
    text: str, width: int, indices: Iterable[int], use_threads: bool = False, **options: object
) -> pa.Table:
    """Parses some columns of delimited text as strings.

    Args:
        text: Whole rows, with no header.
        width: The number of columns in each row.
        indices: The columns to return.
        use_threads: Whether to parse blocks in parallel.
        **options: Arguments of `pyarrow.csv.ParseOptions`.
    """
    names, data = list(map(str, indices)), pa.py_buffer(text.encode() or b"\n")
    return pyarrow.csv.read_csv(
        data,
        pyarrow.csv.ReadOptions(
            use_threads=use_threads,
            block_size=1 << 20 if use_threads else data.size + 1,
            column_names=list(map(str, range(width))),
        ),
        pyarrow.csv.ParseOptions(newlines_in_values='"' in text, **options),
        pyarrow.csv.ConvertOptions(
            include_columns=names, column_types=dict.fromkeys(names, pa.string()), check_utf8=False
        ),
    )


def split_records(text: str, delimiter: str, first_line: int = 1) -> Iterator[Record]:
    """Yields rows with their line numbers. It is slow, so use it only for samples and errors."""
    rows: list[pyarrow.csv.InvalidRow] = []

    def collect_row(row: pyarrow.csv.InvalidRow) -> str:
        rows.append(row)
        return "skip"

    # Arrow exposes the text only of rows with an unexpected width, so every row is made invalid.
    parse_csv(text, _SENTINEL_WIDTH, [0], delimiter=delimiter, invalid_row_handler=collect_row)
    previous_start, end, line = 0, 0, first_line
    for row in rows:
        start = text.index(row.text, end)
        line += text.count("\n", previous_start, start)
        previous_start, end = start, start + len(row.text)
        yield Record(line, row.text, row.actual_columns)


def parse_records(records: list[Record], delimiter: str) -> list[list[str]]:
    """Returns the trimmed cells of each record. The records may differ in width."""

    def parse_records_of_width(width: int) -> Iterator[tuple[str, ...]]:
        text = "".join(f"{record.text}\n" for record in records if record.width == width)
        table = parse_csv(text, width, range(width), delimiter=delimiter)
        return zip(*table.to_pydict().values(), strict=True)

    rows_by_width = {
        width: parse_records_of_width(width) for width in {record.width for record in records}
    }
    return [[cell.strip() for cell in next(rows_by_width[record.width])] for record in records]


def has_unclosed_quote(record: Record, delimiter: str) -> bool:
    """Detects an unclosed quote, after which Arrow reads the following rows as one cell."""
    escaped = re.escape(delimiter)
    cell = rf'(?:"(?:[^"]++|"")*+" *+|(?!")[^{escaped}\n]*+)'
    return "\n" in record.text and not re.fullmatch(rf"{cell}(?:{escaped}{cell})*+", record.text)


def infer_separator(lines: list[str], settings: ReadingSettings) -> str:
    """Returns the configured separator, or else the one that the first lines use consistently."""
    if settings.separator:
        return SEPARATOR_NAMES.get(settings.separator, settings.separator)
    # A header with known names is decisive, even if the ids contain other separators.
    for line in lines[:10]:
        for separator in _SEPARATORS:
            if count_known_names(line.split(separator), settings) >= 2:
                return separator
    sample = [re.sub(r'"[^"]*"', "", line) for line in lines[-50:]]

    def count_consistent_lines(separator: str) -> int:
        counts = collections.Counter(line.count(separator) for line in sample if separator in line)
        return max(counts.values(), default=0)

    best = max(_SEPARATORS, key=count_consistent_lines)
    return best if 2 * sum(best in line for line in sample) >= len(sample) else " "


def find_first_row(rows: list[list[str]], settings: ReadingSettings) -> tuple[int, bool]:
    """Returns the index of the row that starts the table, and whether that row is a header."""
    for index, row in enumerate(rows):
        if count_known_names(row, settings) >= 2:
            return index, True
    index = next((index for index, row in enumerate(rows) if not _is_title_row(row)), 0)
    has_known_name = count_known_names(rows[index], settings) > 0
    return index, has_known_name or _is_text_above_numbers(rows[index], rows[index + 1 :])


def _is_title_row(row: list[str]) -> bool:
    return not any(row[1:]) or row[0].startswith(("# ", "sep="))


def _is_text_above_numbers(row: list[str], later_rows: list[list[str]]) -> bool:
    """Returns whether a row has only text, while some column below it has only numbers or dates."""

    def is_number(cell: str) -> bool:
        return re.fullmatch(r"[-+]?\d[\d.,:/ TZ+-]*", cell) is not None

    rows = [cells for cells in later_rows if len(cells) == len(row) and cells != row]
    columns = list(zip(*rows, strict=True))
    recurs_as_value = any(name and name in cells for name, cells in zip(row, columns, strict=False))
    is_text = not (recurs_as_value or any(map(is_number, row)))
    return is_text and any(all(map(is_number, column)) for column in columns)
