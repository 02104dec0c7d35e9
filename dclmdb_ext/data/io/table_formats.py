"""Rejects tables whose live rows are defined by a transaction log, not by their data files."""

from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from dclmdb_ext.runtime.errors import InputError

_METADATA_PATTERNS = {
    "_delta_log/*": "a Delta Lake",
    "metadata/*.metadata.json*": "an Apache Iceberg",
    ".hoodie/*": "an Apache Hudi",
}


def check_listed_files(files: Iterable[PurePosixPath], origin: str) -> None:
    """Raises InputError if `files` includes Delta Lake, Iceberg or Hudi metadata."""
    for file in files:
        for pattern, table_format in _METADATA_PATTERNS.items():
            if pattern.partition("/")[0] in file.parts and file.match(pattern):
                raise _build_error(origin, table_format)


def check_parent_directories(files: Iterable[Path], origin: str) -> None:
    """Raises InputError if any of `files` is inside a Delta Lake, Iceberg or Hudi table."""
    directories = {file.parent.resolve() for file in files}
    for directory in directories.union(*(directory.parents for directory in directories)):
        for pattern, table_format in _METADATA_PATTERNS.items():
            if any(directory.glob(pattern)):
                raise _build_error(origin, table_format)


def _build_error(origin: str, table_format: str) -> InputError:
    return InputError(
        f"{origin} has files of {table_format} table, which include deleted and replaced rows; "
        "export the table's current rows to Parquet, or load it and pass the DataFrame"
    )
