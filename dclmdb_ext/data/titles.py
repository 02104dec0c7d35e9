"""Reads files of item titles and files of ids."""

import logging
import os
from pathlib import Path

import numpy as np

from dclmdb_ext.data.catalogue import TITLE
from dclmdb_ext.data.catalogue_reader import read_catalogue
from dclmdb_ext.data.io import dialect
from dclmdb_ext.data.io.text import iterate_lines, open_text
from dclmdb_ext.runtime.errors import InputError

logger = logging.getLogger(__name__)


def read_titles(
    source: str | os.PathLike[str] | None,
    item_ids: np.ndarray,
    encoding: str | None,
    quiet: bool = False,
) -> np.ndarray | None:
    """Reads the titles of some items from a catalogue file.

    Args:
        source: The file, or None.
        item_ids: The items, shape [items].
        encoding: The file's encoding. The default is UTF-8.
        quiet: Do not log the one-line summary.

    Returns:
        An object array of shape [items] with "" for a missing title, or None without a file.

    Raises:
        InputError: The file cannot be read, or has no title column.
    """
    if source is None:
        return None
    try:
        catalogue = read_catalogue(source, item_ids, encoding).catalogue
    except InputError as error:
        raise InputError(str(error).replace("`items_encoding`", "`titles_encoding`")) from error
    if TITLE not in catalogue.columns:
        names = ", ".join(map(repr, catalogue.columns))
        raise InputError(
            f"{source} needs columns named like id and title; its non-id columns are {names}"
        )
    titles = catalogue.align_to(item_ids).columns[TITLE].get_cells(slice(len(item_ids)))
    title_count = np.count_nonzero(titles != "")
    if not quiet:
        logger.info(
            "%s", f"Titles for {title_count:,} of {len(titles):,} items come from {source}."
        )
    return titles


def read_ids(path: Path) -> list[str]:
    """Reads ids from a UTF-8 CSV file of one column.

    Raises:
        InputError: The file cannot be read, or a line has several ids.
    """
    with open_text(path, str(path), "utf-8") as text:
        content = "".join(line.lstrip(" ") for line in iterate_lines(text, str(path)))
    records, ids = list(dialect.split_records(content, ",")), []
    for record, row in zip(records, dialect.parse_records(records, ","), strict=True):
        if len(cells := list(filter(None, row))) > 1 or dialect.has_unclosed_quote(record, ","):
            raise InputError(
                f"{path}, line {record.line}: expected one id on each line, quoted if it "
                "contains a comma"
            )
        ids += cells
    return ids
