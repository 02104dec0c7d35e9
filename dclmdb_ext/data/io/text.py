"""Format detection, and decoding of text files that may be compressed."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from dclmdb_ext.runtime.errors import InputError

MAX_LINE_LENGTH = 1_000_000
_MAGIC_BYTES = {
    rb"PAR1\x15": ".parquet",
    rb"SQLite format 3\0": ".sqlite",
    rb".{8}DUCK..\0\0": ".duckdb",
    rb"PGDMP\x01": ".pgdump",
    rb"ORC.{0,12}[\0\x02-\x08]": ".orc",
    rb"Obj\x01[\x02-\x08]": ".avro",
    rb"ARROW1\0": ".arrow",
}


def _open_zstd(path: Path, mode: str, encoding: str) -> TextIO:
    import pyarrow as pa

    return io.TextIOWrapper(pa.input_stream(path, "zstd"), encoding)


_OPENERS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}


def detect_format(path: Path) -> str:
    """Returns a file's format as a suffix, such as ".csv" for "Ratings.CSV.gz".

    A binary format is recognised by its magic bytes, whatever the file's name.
    """
    with contextlib.suppress(OSError), path.open("rb") as file:  # the reader reports an OSError
        prefix = file.read(16)
        for pattern, suffix in _MAGIC_BYTES.items():
            if re.match(pattern, prefix, re.DOTALL):
                return suffix
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in _OPENERS else name).suffix


@contextlib.contextmanager
def open_text(path: Path, origin: str, encoding: str) -> Iterator[TextIO]:
    """Opens a text file, removing any byte-order mark and normalising line endings.

    Args:
        path: The file. Its suffix selects the decompressor.
        origin: The file's name in messages.
        encoding: The name of a Python codec.

    Yields:
        The decoded stream.

    Raises:
        InputError: The file cannot be read, decompressed or decoded.
    """
    try:
        codec = codecs.lookup(encoding).name
    except LookupError:
        raise InputError(f"`encoding` must be a known encoding, got {encoding!r}") from None
    opener = _OPENERS.get(path.suffix.lower(), open)
    try:
        with opener(path, "rt", encoding="utf-8-sig" if codec == "utf-8" else codec) as text:
            yield text
    except UnicodeError as error:
        raise InputError(
            f"{origin} is not {encoding} text; set `encoding` "
            "(Windows programs write cp1252 or utf-16)"
        ) from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{origin} cannot be read: {error}") from error


def read_line(text: TextIO, origin: str, max_length: int = MAX_LINE_LENGTH) -> str:
    """Reads one line, and raises InputError instead of buffering more than `max_length`."""
    if len(line := text.readline(max_length + 1)) > max_length:
        raise InputError(
            f"{origin} has a line of over {max_length:,} characters, the line length limit"
        )
    return line


def iterate_lines(text: TextIO, origin: str, max_length: int = MAX_LINE_LENGTH) -> Iterator[str]:
    """Iterates over the lines of a stream, with the length limit of `read_line`."""
    return iter(lambda: read_line(text, origin, max_length), "")
