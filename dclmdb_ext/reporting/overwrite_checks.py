"""Checks whether an existing file may be overwritten."""

import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from dclmdb_ext.config.data import ReadingSettings
from dclmdb_ext.runtime.array_files import has_header_kind
from dclmdb_ext.runtime.errors import InputError


def is_model_file(path: Path) -> bool:
    """Returns whether `path` starts with the header of a model file."""
    with path.open("rb") as file:
        return has_header_kind(file, "model")


def check_replaceable(
    path: Path,
    is_previous_output: Callable[[Path], bool],
    overwrite: bool,
    inputs: Iterable[str | os.PathLike[str] | None] = (),
) -> None:
    """Allows a missing file, an empty file or a previous output of the same kind.

    Args:
        path: The file that is about to be written.
        is_previous_output: Returns whether a file is of the kind being written.
        overwrite: Whether to allow any other file that is neither an input nor a log.
        inputs: The files, directories and patterns that the command reads.

    Raises:
        InputError: If `path` must not be replaced.
    """
    if not path.exists():
        return
    if not path.is_file():
        raise InputError(f"cannot overwrite {path}: it is not a regular file")
    if any(source and Path(source).exists() and path.samefile(source) for source in inputs):
        raise InputError(f"cannot overwrite {path}: it is an input, and inputs are never replaced")
    if not path.stat().st_size or is_previous_output(path):
        return
    if any(_is_part_of_source(path, source) for source in inputs if source) or _is_interaction_log(
        path
    ):
        raise InputError(
            f"cannot overwrite {path}: it is an interaction log or belongs to an input data set, "
            "and such files are never replaced"
        )
    if not overwrite:
        raise InputError(
            f"{path} already exists and is a file of another type than this output; choose "
            "another path, or set `overwrite=True`"
        )


def _is_part_of_source(path: Path, source: str | os.PathLike[str]) -> bool:
    from dclmdb_ext.data.io.sources import expand_glob

    return Path(source).resolve() in path.resolve().parents or path.resolve() in map(
        Path.resolve, expand_glob(str(source))
    )


def _is_interaction_log(path: Path) -> bool:
    from dclmdb_ext.data.io.formats import has_id_columns, open_table

    with tempfile.TemporaryDirectory() as scratch:
        try:
            table = open_table(path, str(path), ReadingSettings(encoding="latin-1"), Path(scratch))
        except InputError:
            return False
    return has_id_columns(table, ReadingSettings())
