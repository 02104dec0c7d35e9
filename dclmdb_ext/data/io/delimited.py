"""Delimited text, parsed in chunks so that the whole file is never in memory."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from dclmdb_ext.config.data import ReadingSettings
from dclmdb_ext.data.io import dialect
from dclmdb_ext.data.io.column_names import count_known_names
from dclmdb_ext.data.io.table import SAMPLE_ROWS, Table
from dclmdb_ext.data.io.text import iterate_lines, open_text, read_line
from dclmdb_ext.runtime.errors import InputError

CHUNK_CHARACTERS = 1 << 23
_ESTIMATED_ROW_CHARACTERS = 80
_MAX_LINES_PER_CELL = 1000
_UNIT_SEPARATOR = "\x1f"  # replaces a multi-byte separator, which Arrow does not support
_FOOTER = re.compile(r"\W*((grand |sub)?totals?|sum|\(?\d+ rows?\b.*)\b", re.IGNORECASE)


class EmptyTableError(InputError):
    """A table has no usable rows. Such a file is skipped if it is one of several."""


@dataclasses.dataclass(frozen=True)
class _DelimitedFile:
    """A file whose text is rewritten to use a one-byte delimiter, with line numbers unchanged."""

    path: Path
    origin: str
    encoding: str
    delimiter: str
    create_rewriter: Callable[[], Callable[[str], str]] = lambda: str

    def read_chunks(self, size: int, skipped_lines: int = 0) -> Iterator[str]:
        """Yields chunks of about `size` characters that end at a row boundary."""
        rewrite = self.create_rewriter()
        with open_text(self.path, self.origin, self.encoding) as text:
            rewrite("".join(itertools.islice(iterate_lines(text, self.origin), skipped_lines)))
            while chunk := text.read(size):
                tail = [read_line(text, self.origin)]
                quote_count = ('"' in chunk and chunk.count('"')) + tail[0].count('"')
                while quote_count % 2 and len(tail) < _MAX_LINES_PER_CELL:
                    tail.append(read_line(text, self.origin))
                    quote_count += tail[-1].count('"')
                yield rewrite("".join([chunk, *tail]))

    def read_records(
        self, skipped_lines: int = 0, size: int = CHUNK_CHARACTERS
    ) -> Iterator[dialect.Record]:
        line = skipped_lines + 1
        for chunk in self.read_chunks(min(size, CHUNK_CHARACTERS), skipped_lines):
            for record in dialect.split_records(chunk, self.delimiter, line):
                if dialect.has_unclosed_quote(record, self.delimiter):
                    raise InputError(
                        f"{self.origin}, line {record.line}: a quote is opened and not closed"
                    )
                yield record
            line += chunk.count("\n")

    def is_blank(self, row: str) -> bool:
        return not row.replace(self.delimiter, "").replace('""', "").strip()


def open_delimited(
    path: Path, origin: str, settings: ReadingSettings, needs_sample: bool = True
) -> Table:
    """Opens delimited text, inferring its separator and its header.

    Args:
        path: The file, which may be compressed.
        origin: The file's name in messages.
        settings: The encoding, and any separator and column names.
        needs_sample: If False, no rows are sampled when the first line is a known header.

    Raises:
        InputError: The file is empty or cannot be decoded, or its separator is ambiguous.
    """
    with open_text(path, origin, settings.encoding) as text:
        lines = list(itertools.islice(filter(str.strip, iterate_lines(text, origin)), SAMPLE_ROWS))
    if not lines:
        raise EmptyTableError(f"{origin} is empty: it has 0 rows")
    file = _DelimitedFile(path, origin, settings.encoding, ",")
    if re.fullmatch(r"\d+:\s*", lines[0]):
        file = dataclasses.replace(file, create_rewriter=_NetflixRewriter)
        _, rows = _read_sample(file)
        return _build_table(file, ["item", "user", "rating", "date"], True, 0, rows)

    file = _set_separator(file, separator := dialect.infer_separator(lines, settings))
    skips_sample = not needs_sample and count_known_names(lines[0].split(separator), settings) >= 2
    records, rows = _read_sample(file, 1 if skips_sample else SAMPLE_ROWS)
    if not rows:
        raise EmptyTableError(f"{origin} has only separators: it has 0 rows")
    start, has_header = dialect.find_first_row(rows, settings)
    if not (has_header or settings.separator) and re.search(r"[;|\t]", rows[start][0]):
        raise InputError(
            f"{origin} has no header, and its first id {rows[start][0][:40]!r} contains a "
            "possible separator; set `separator`"
        )
    skipped_lines = records[start].last_line if has_header else records[start].line - 1
    table = _build_table(file, rows[start], has_header, skipped_lines, rows[start + has_header :])
    note = f"Skipped the title of {origin}: {start:,} of its first rows."
    return dataclasses.replace(table, notes=(note,) if start else ())


def _read_sample(
    file: _DelimitedFile, row_count: int = SAMPLE_ROWS
) -> tuple[list[dialect.Record], list[list[str]]]:
    records = file.read_records(size=row_count * _ESTIMATED_ROW_CHARACTERS)
    sample = list(itertools.islice((x for x in records if not file.is_blank(x.text)), row_count))
    return sample, dialect.parse_records(sample, file.delimiter)


def _set_separator(file: _DelimitedFile, separator: str) -> _DelimitedFile:
    if separator == " ":
        return dataclasses.replace(file, delimiter=" ", create_rewriter=lambda: _collapse_spaces)
    if len(separator.encode()) == 1:
        return dataclasses.replace(file, delimiter=separator)
    return dataclasses.replace(
        file,
        delimiter=_UNIT_SEPARATOR,
        create_rewriter=lambda: lambda chunk: chunk.replace(separator, _UNIT_SEPARATOR),
    )


def _collapse_spaces(chunk: str) -> str:
    chunk = chunk.replace("\t", " ")
    while "  " in chunk:
        chunk = chunk.replace("  ", " ")
    return chunk.replace(" \n", "\n").replace("\n ", "\n").strip(" ")


class _NetflixRewriter:
    """Prefixes each row with the item of the "item:" line above it."""

    def __init__(self) -> None:
        self.item = ""  # an item's rows can continue in the next chunk

    def __call__(self, chunk: str) -> str:
        first, *rest = re.split(r"\n(\d+):[ \t]*(?=\n|\Z)", "\n" + chunk)
        blocks = [self._prefix_item(first)]
        for item, rows in zip(rest[::2], rest[1::2], strict=True):
            self.item = item
            blocks.append(self._prefix_item(rows))
        return "\n".join(blocks)[1:]

    def _prefix_item(self, rows: str) -> str:
        return re.sub(r"\n(?=[ \t]*\S)", f"\n{self.item},", rows)


def _build_table(
    file: _DelimitedFile,
    names: list[str],
    has_header: bool,
    skipped_lines: int,
    rows: list[list[str]],
) -> Table:
    width = len(names)
    rows = [row for row in rows if len(row) == width and not (has_header and row == names)]

    def locate_row(row: int) -> str:
        lines = (x.line for x in file.read_records(skipped_lines) if x.width == width)
        return f"{file.origin}, line {next(itertools.islice(lines, row, None))}"

    return Table(
        origin=file.origin,
        names=names,
        has_header=has_header,
        sample=[[row[index] for row in rows] for index in range(width)],
        read=lambda indices: _parse_chunks(file, skipped_lines, width, indices),
        locate_row=locate_row,
        separator=file.delimiter,
    )


def _parse_chunks(
    file: _DelimitedFile, skipped_lines: int, width: int, indices: list[int]
) -> Iterator[pa.Table]:
    def is_blank_or_footer(row: str) -> bool:
        return file.is_blank(row) or bool(_FOOTER.match(row))

    def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        return "skip" if is_blank_or_footer(row.text) else "error"

    def validate_records() -> None:
        for record in file.read_records(skipped_lines):
            if record.width != width and not is_blank_or_footer(record.text):
                raise InputError(
                    f"{file.origin}, line {record.line}: expected {width} columns but found "
                    f"{record.width}, starting {record.text[:40]!r}; correct the line, or set "
                    "`separator`"
                )

    is_validated = False
    for chunk in filter(None, file.read_chunks(CHUNK_CHARACTERS, skipped_lines)):
        try:
            rows = dialect.parse_csv(
                chunk,
                width,
                indices,
                use_threads=True,
                delimiter=file.delimiter,
                invalid_row_handler=handle_invalid_row,
            )
        except pa.ArrowInvalid as error:
            validate_records()
            raise InputError(f"{file.origin} cannot be parsed: {error}") from error
        # Fewer rows than lines may mean that an unclosed quote has merged some rows.
        if (
            not is_validated
            and '"' in chunk
            and len(rows) < chunk.count("\n") + (chunk[-1] != "\n")
        ):
            validate_records()
            is_validated = True
        yield rows
