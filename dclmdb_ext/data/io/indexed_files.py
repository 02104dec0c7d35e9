"""Files whose ids are matrix indices: SciPy matrices, Coat, LightGCN's adjacency lists."""

import re
import zipfile
from pathlib import Path

import numpy as np
from scipy.sparse import coo_array, load_npz

from dclmdb_ext.data.io.text import iterate_lines, open_text
from dclmdb_ext.data.log import Log, from_matrix
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.runtime.memory import check_memory_limit

_INDICES = re.compile(r"\s*+(?:[0-9]{1,9}(?:\s+|$))*+")
_MAX_LINE_LENGTH = 50_000_000  # one line contains all of a user's items


def read_npz(path: Path, origin: str, feedback: str | None) -> Log:
    """Reads a users x items matrix saved by `scipy.sparse.save_npz`, or raises InputError."""
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        check_memory_limit(3 * size, origin, "use fewer rows")
        matrix = load_npz(path)
        if hasattr(matrix, "check_format"):  # loading does not validate CSR and CSC indices
            matrix.check_format()
    except MemoryError:
        raise
    except OSError as error:
        raise InputError(f"{origin} cannot be read: {error}") from error
    except Exception as error:  # zipfile propagates the error types of each decompressor
        raise InputError(f"{origin} is not a valid SciPy sparse matrix file") from error
    return from_matrix(matrix, origin, feedback)


def read_dense_ratings(path: Path, origin: str, encoding: str) -> Log:
    """Reads Coat's format: a line for each user and a rating for each item, with 0 for unrated."""
    with open_text(path, origin, encoding) as text:
        lines = list(filter(str.strip, iterate_lines(text, origin, _MAX_LINE_LENGTH)))
    try:
        ratings = np.loadtxt(lines, ndmin=2) if lines else np.empty((0, 0))
    except ValueError as error:
        raise InputError(f"{origin} is not a matrix of ratings: {error}") from error
    return from_matrix(ratings, origin, "rating")


def is_adjacency(path: Path, origin: str, encoding: str) -> bool:
    """Returns whether the file is an adjacency list, in which no user starts two lines."""
    users: set[str] = set()
    with open_text(path, origin, encoding) as text:
        for line in filter(str.strip, iterate_lines(text, origin, _MAX_LINE_LENGTH)):
            user = line.split(maxsplit=1)[0]
            if user in users or not (users or _INDICES.fullmatch(line)):
                return False
            users.add(user)
    return True


def read_adjacency(path: Path, origin: str, encoding: str) -> Log:
    """Reads lines of a user index followed by item indices, or raises InputError."""
    users, histories = [], []
    with open_text(path, origin, encoding) as text:
        for line_number, line in enumerate(iterate_lines(text, origin, _MAX_LINE_LENGTH), 1):
            if not _INDICES.fullmatch(line):
                invalid = next(word for word in line.split() if not _INDICES.fullmatch(word))
                raise InputError(
                    f"{origin}, line {line_number}: {invalid[:40]!r} is not an index of up to 9 "
                    "digits; a line must be a user index followed by item indices"
                )
            if words := line.split():
                users.append(int(words[0]))
                histories.append(np.array(words[1:], np.int32))
    rows = np.repeat(np.array(users, np.int32), [len(history) for history in histories])
    items = np.concatenate([np.empty(0, np.int32), *histories])
    shape = max(users, default=-1) + 1, items.max(initial=-1) + 1
    return from_matrix(coo_array((np.ones(len(rows), bool), (rows, items)), shape=shape), origin)
