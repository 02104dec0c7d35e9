"""Selects the data files of a directory or zip by name, and assigns each to a part of a split."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from dclmdb_ext.data.io.table_formats import check_listed_files
from dclmdb_ext.data.splitting import Part
from dclmdb_ext.runtime.errors import InputError

Layout = dict[Part, list[PurePosixPath]]  # an unsplit log has only Part.NORMAL

_SUFFIXES = "csv|tsv|txt|dat|data|inter|parquet|pq|jsonl|ndjson|json|npz|ascii|xlsx|xls|ods"
_DATA_SUFFIX = rf"\.({_SUFFIXES})(\.(gz|bz2|xz|zst))?"
_DICE_PARTS = {
    Part.NORMAL: r"train_coo_record\.npz",
    Part.INTERVENED: r"train_skew_coo_record\.npz",
    Part.VALIDATION: r"val_coo_record\.npz",
    Part.TEST: r"test_coo_record\.npz",
}
_PART_WORDS = {
    Part.NORMAL: "train(ing)?",
    Part.INTERVENED: "intervened",
    Part.VALIDATION: "(val|valid|validation|dev)",
    Part.TEST: "test",
}
_EXACT_PARTS = {part: rf"{word}(/.*)?{_DATA_SUFFIX}" for part, word in _PART_WORDS.items()}
_AFFIXED_PARTS = {
    part: rf"(.*[._ -])?{word}([._ -].*)?{_DATA_SUFFIX}" for part, word in _PART_WORDS.items()
}
_KNOWN_LOG = rf"u\.data|(.*/)?(ratings?|interactions)([\W_]*(\d|copy).*)?{_DATA_SUFFIX}|.*\.inter"
_NETFLIX_SHARD = rf"(.*/)?(combined_data_\d+|mv_\d+){_DATA_SUFFIX}"
# Hive, Spark, Trino and Redshift write shards with no suffix.
_BARE_SHARD = r"((.*/)?(\d+_\d+|part-|\d+_part_)|.*=[^/]*/)[^./]*(\.(c\d+|snappy|gz|bz2|zst))*"
_SHARD = rf"(.*/)?part[-._].*{_DATA_SUFFIX}|{_BARE_SHARD}"
_ANY_TABLE = rf"(?!readme|licen[cs]e|dataset_info).*{_DATA_SUFFIX}|{_BARE_SHARD}"
# A directory that partitions one data set: by a key, by a date, or into the parts of a split.
_PARTITION = rf".+=.*|[\d_.-]+|{'|'.join(_PART_WORDS.values())}"


class InputFile(NamedTuple):
    """A file to read, and its name in messages."""

    path: Path
    origin: str


def find_layout(files: Collection[PurePosixPath], origin: str) -> Layout:
    """Finds the data files in the shallowest directory that has any.

    Args:
        files: The relative path of every file in a directory or zip.
        origin: The name of the directory or zip in messages.

    Returns:
        The files of each part, sorted by path.

    Raises:
        InputError: There is no data set, there are several, or it is a transactional table.
    """
    check_listed_files(files, origin)
    directories: dict[PurePosixPath, dict[PurePosixPath, str]] = defaultdict(dict)
    for file in sorted(files):
        if not _is_hidden(file):
            directory = file.parent
            while re.fullmatch(_PARTITION, directory.name, re.IGNORECASE):
                directory = directory.parent
            directories[directory][file] = file.relative_to(directory).as_posix()
    layouts = {directory: _match_layout(names) for directory, names in directories.items()}
    candidates = [directory for directory, layout in layouts.items() if layout]
    if not candidates:
        visible = [file for names in directories.values() for file in names]
        raise InputError(
            f"{origin} contains neither a split (train and test files) nor a log; found "
            f"{format_file_names(visible) or 'no files'}; set `data` to the file itself"
        )
    depth = min(len(directory.parts) for directory in candidates)
    shallowest = [directory for directory in candidates if len(directory.parts) == depth]
    if len(shallowest) > 1:
        raise InputError(
            f"{origin} contains several data sets: {format_file_names(shallowest)}; set `data` to "
            "one of them, or to a glob pattern"
        )
    layout = layouts[shallowest[0]]
    for part, names in layout.items() if len(layout) > 1 else ():
        if len({re.sub(r"[0-9a-f-]*\d[0-9a-f-]*", "", file.name) for file in names}) > 1:
            word = "train" if part == Part.NORMAL else part.name.lower()
            raise InputError(
                f"{origin} has several files for the {word} part: {format_file_names(names)}"
            )
    return layout


def _is_hidden(file: PurePosixPath) -> bool:
    """Matches hidden, temporary and metadata paths, but not a partition such as `_day=1`."""
    return any(x.startswith((".", "~$")) or (x[0] == "_" and "=" not in x) for x in file.parts)


def is_data_path(file: PurePosixPath) -> bool:
    """Returns whether a path is named like a table or a partition."""
    pattern = f"{_ANY_TABLE}|{_PARTITION}"
    return not _is_hidden(file) and re.fullmatch(pattern, file.name, re.IGNORECASE) is not None


def describe_unread_files(files: Collection[PurePosixPath], layout: Layout) -> tuple[str, ...]:
    """Returns a note that lists the tables outside the layout, if there are any."""
    unread = sorted(filter(is_data_path, set(files).difference(*layout.values())))
    return (f"Did not read {format_file_names(unread)}.",) if unread else ()


def _match_layout(names: dict[PurePosixPath, str]) -> Layout:
    def find_files(pattern: str) -> list[PurePosixPath]:
        return [file for file, name in names.items() if re.fullmatch(pattern, name, re.IGNORECASE)]

    for patterns in (_DICE_PARTS, _EXACT_PARTS, _AFFIXED_PARTS):
        layout = {part: files for part, x in patterns.items() if (files := find_files(x))}
        if Part.NORMAL in layout and len(layout) > 1:
            return layout
    # Shard names vary by writer, so if any file matches `_SHARD`, treat every table as a shard.
    known_logs = [] if find_files(_SHARD) else find_files(_KNOWN_LOG)
    logs = find_files(_NETFLIX_SHARD) or known_logs or find_files(_ANY_TABLE)
    return {Part.NORMAL: logs} if logs else {}


def format_file_names(names: Sequence[PurePosixPath | str], max_count: int = 8) -> str:
    """Joins the first `max_count` names for a message."""
    return ", ".join(map(str, names[:max_count])) + (", ..." if len(names) > max_count else "")
