"""Parsing, indexing and merging of opaque ids, which are int64 or str objects in a fixed order."""

import functools
import re
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dclmdb_ext.runtime.errors import InputError, UnknownIdError

Ids = Iterable[Any] | str | bytes | int

# An integer column with missing values passes through floats, and is saved as "17850.0".
_INTEGER, _INTEGRAL_FLOAT = (re.compile(rf"(0|-?[1-9]\d{{0,17}}){end}") for end in ("", r"\.0"))
_CHUNK_SIZE = 1 << 14  # ids per call that holds the GIL, so that other threads can serve requests


def to_id_list(ids: Ids) -> list[Any]:
    """Convert one id, or a flat collection of ids, to Python ints and strings.

    Raises:
        InputError: For a mapping or a nested collection, whose values would be ignored.
    """
    if isinstance(ids, str | int):
        return [ids]
    if getattr(ids, "ndim", 1) > 1:
        raise InputError(
            f"ids must be one column (1-D), got a multidimensional {type(ids).__name__}"
        )
    if isinstance(ids, Mapping):
        raise InputError(
            f"ids must be a list, got a {type(ids).__name__}, whose values would be ignored"
        )
    if hasattr(ids, "dtype") and "float" in str(ids.dtype).lower():
        check_float_precision(np.asarray(ids.cpu() if hasattr(ids, "cpu") else ids))
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    values = ids if isinstance(ids, Iterable) and not isinstance(ids, str | bytes) else [ids]
    return [value if type(value) in (str, int) else _normalize_id(value) for value in values]


def _normalize_id(value: Any) -> Any:
    if isinstance(value, float | np.floating):
        check_float_precision(np.asarray(value))
    value = value.tolist() if hasattr(value, "tolist") else value
    value = value.as_py() if hasattr(value, "as_py") else value
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if (isinstance(value, Iterable) and not isinstance(value, str)) or callable(value):
        raise InputError(f"an id must be text or a number, got {str(value)[:60]!r}")
    return int(value) if isinstance(value, float) and value.is_integer() else value


def check_float_precision(ids: np.ndarray) -> None:
    """Raise InputError if `ids` are floats too large to keep neighbouring integers distinct."""
    if (
        ids.dtype.kind == "f"
        and (abs(ids) >= (bound := 2 ** (np.finfo(ids.dtype).nmant + 1))).any()
    ):
        raise InputError(
            f"ids have dtype {ids.dtype}, which cannot represent every integer from {bound:,} on; "
            "load them as int64 or as text"
        )


def strip_float_suffix(text: str) -> str:
    """Return "17850" for "17850.0", and any other text unchanged."""
    return text[:-2] if text.endswith(".0") and _INTEGRAL_FLOAT.fullmatch(text) else text


class _IdTable:
    """The lookup table of one array of ids, which is built at the first lookup.

    An array derived by `replace_ids` shares the original's dictionary, and stores its changes in
    `overlay`.
    """

    def __init__(self) -> None:
        self.indices: dict[str, int] | None = None
        self.overlay: dict[str, int] = {}
        self.has_aliases = False
        self.format_matches: dict[re.Pattern[str], bool] = {}

    def build_lookup(self, ids: np.ndarray) -> Callable[[str, int], int]:
        """Return a `dict.get`-like lookup from id to index. `ids` must be this table's array."""
        if self.indices is None:
            indices, self.has_aliases = _index_ids(ids, range(len(ids)))
            self.indices = indices
        lookup, overlay = self.indices.get, self.overlay
        if not overlay:
            return lookup
        return lambda text, default: overlay[text] if text in overlay else lookup(text, default)


_ID_TABLES: dict[int, _IdTable] = {}  # keyed by the `id()` of a live, read-only array


def _get_id_table(ids: np.ndarray) -> _IdTable:
    if ids.flags.writeable:
        return _IdTable()
    if (table := _ID_TABLES.get(id(ids))) is None:
        table = _ID_TABLES.setdefault(id(ids), _IdTable())
        weakref.finalize(ids, _ID_TABLES.pop, id(ids), None)
    return table


def _index_ids(ids: np.ndarray, positions: Sequence[int]) -> tuple[dict[str, int], bool]:
    """Return a map from each id's text and aliases to its position, and whether aliases exist."""
    indices: dict[str, int] = {}
    aliases: dict[str, tuple[int, str]] = {}
    for start in range(0, len(ids), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        texts = list(map(str, ids[chunk].tolist()))
        indices.update(zip(texts, positions[chunk], strict=True))
        if ids.dtype == object and (
            ".0\n" in "\n".join([*texts, ""]) or list(map(str.strip, texts)) != texts
        ):
            aliases |= {
                strip_float_suffix(text.strip()): (index, text.strip())
                for text, index in zip(texts, positions[chunk], strict=True)
                if text.endswith(".0") or text != text.strip()
            }
    if not aliases:
        return indices, False
    # If some ids are plain integers, "7.0" is a distinct id and not an alias of "7", which may be
    # a deleted user.
    has_integers = any(map(str.isdigit, indices))
    kept = {x: i for x, (i, stripped) in aliases.items() if x == stripped or not has_integers}
    return kept | indices, True


def replace_ids(
    ids: np.ndarray, positions: np.ndarray, values: np.ndarray, count: int
) -> np.ndarray:
    """Return a read-only copy of `ids`, extended to length `count`, with `values` at `positions`.

    Each id of `ids` must remain in the result, which reuses their lookup table.
    """
    if not len(positions):
        return ids
    result = np.concatenate([ids, np.zeros(count - len(ids), ids.dtype)])
    result[positions], result.flags.writeable = values, False
    table = _get_id_table(ids)
    if table.indices is None or 8 * (len(table.overlay) + len(positions)) > count:
        return result
    overlay, has_aliases = _index_ids(values, positions.tolist())
    # Other aliases depend on the whole array, so they force a rebuild of the lookup table.
    are_floats = _match_all_ids(ids, _INTEGRAL_FLOAT) and _match_all_ids(values, _INTEGRAL_FLOAT)
    if are_floats or not (has_aliases or table.has_aliases):
        derived = _get_id_table(result)
        derived.overlay, derived.has_aliases = table.overlay | overlay, are_floats
        derived.indices, derived.format_matches = table.indices, {_INTEGRAL_FLOAT: are_floats}
    return result


class IdIndex:
    """Maps ids to indices. Ids are compared as text, so 42, "42" and " 42" are the same."""

    def __init__(self, known_ids: np.ndarray, kind: str) -> None:
        self._known_ids, self._kind = known_ids, kind

    @functools.cached_property
    def _lookup(self) -> Callable[[str, int], int]:
        return _get_id_table(self._known_ids).build_lookup(self._known_ids)

    def find_index(self, value: Any) -> int:
        """Return the index of one id, or -1."""
        index = self._lookup(text := str(value), -1)
        return index if index >= 0 else self._lookup(text.strip(), -1)

    def find_indices(self, ids: Ids, missing_ok: bool = False) -> np.ndarray:
        """Return int64 indices. An unknown id is -1 if `missing_ok`, or raises UnknownIdError."""
        if not (values := to_id_list(ids)):
            return np.zeros(0, np.int64)
        lookup = self._lookup
        if -1 in (indices := [lookup(str(value), -1) for value in values]):
            indices = list(map(self.find_index, values))
        if not missing_ok and -1 in indices:
            other_count = indices.count(-1) - 1
            others = f" (and {other_count:,} more)" if other_count else ""
            raise UnknownIdError(f"unknown {self._kind} {str(values[indices.index(-1)])!r}{others}")
        return np.array(indices, np.int64)


def count_distinct_ids(ids: np.ndarray) -> int:
    """Return the number of distinct values in the 1-D `ids`, with a fast path if all differ."""
    keys = ids if ids.dtype != object else np.empty(len(ids), np.int64)
    for start in range(0, len(ids) * (keys is not ids), _CHUNK_SIZE):
        chunk = ids[start : start + _CHUNK_SIZE]
        keys[start : start + len(chunk)] = np.fromiter(map(hash, chunk), np.int64, len(chunk))
    keys = np.sort(keys)
    return len(ids) if (keys[1:] != keys[:-1]).all() else len(set(ids.tolist()))


def _match_all_ids(ids: np.ndarray, pattern: re.Pattern[str]) -> bool:
    if ids.dtype != object:
        return pattern is _INTEGER
    if pattern not in (matches := _get_id_table(ids).format_matches):
        matches[pattern] = len(ids) > 0 and all(map(pattern.fullmatch, ids))
    return matches[pattern]


def match_id_format(ids: np.ndarray, known_ids: np.ndarray) -> np.ndarray:
    """Convert `ids` to the dtype and format of `known_ids`, if both are all integers."""
    if _match_all_ids(known_ids, _INTEGRAL_FLOAT):
        texts = (f"{x}.0" if _INTEGER.fullmatch(str(x)) else str(x) for x in ids.tolist())
        return ids if _match_all_ids(ids, _INTEGRAL_FLOAT) else np.array(list(texts), object)
    if _match_all_ids(ids, _INTEGRAL_FLOAT) and _match_all_ids(known_ids, _INTEGER):
        ids = np.array([text[:-2] for text in ids], object)
    if known_ids.dtype != object and _match_all_ids(ids, _INTEGER):
        return ids.astype(np.int64)
    return convert_to_text(ids)


def convert_to_text(ids: np.ndarray) -> np.ndarray:
    """Return `ids` as an object array of strings."""
    return ids if ids.dtype == object else np.array(list(map(str, ids.tolist())), object)


def sort_ids(distinct_ids: Any) -> tuple[np.ndarray, np.ndarray]:
    """Sort an Arrow array of distinct ids, and return them with the new index of each.

    Shorter text comes first, so integers have the same order as text and as numbers.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    keys = {"id": distinct_ids}
    if not pa.types.is_integer(distinct_ids.type):
        keys = {"length": pc.binary_length(distinct_ids), **keys}
    order = pc.sort_indices(pa.table(keys), [(key, "ascending") for key in keys])
    new_indices = np.empty(len(order), np.int32)
    new_indices[order.to_numpy()] = np.arange(len(order))
    return distinct_ids.take(order).to_numpy(zero_copy_only=False), new_indices


def merge_ids(groups: Sequence[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the sorted union of `groups`, formatted like `groups[0]`, and each group's indices."""
    groups = [groups[0], *(match_id_format(group, groups[0]) for group in groups[1:])]
    if all(group.dtype != object for group in groups):
        merged, indices = np.unique(np.concatenate(groups), return_inverse=True)
    else:
        import pyarrow as pa

        encoded = pa.array(np.concatenate(list(map(convert_to_text, groups))), pa.large_string())
        encoded = encoded.dictionary_encode()
        merged, new_indices = sort_ids(encoded.dictionary)
        indices = new_indices[encoded.indices.to_numpy()]
    ends = np.cumsum([len(group) for group in groups])
    return merged, np.split(indices.astype(np.int32), ends[:-1])


def append_ids(known_ids: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `known_ids` followed by the unknown ids in `ids`, and the index of each of `ids`."""
    ids, id_index = match_id_format(ids, known_ids), IdIndex(known_ids, "")
    indices = id_index.find_indices(ids, missing_ok=True).astype(np.int32)
    # `match_id_format` keeps the ".0" suffix if any id is non-numeric, so retry without it.
    for position in np.flatnonzero(indices < 0) if ids.dtype == object else ():
        indices[position] = id_index.find_index(strip_float_suffix(ids[position]))
    new_ids, new_indices = np.unique(ids[indices < 0], return_inverse=True)
    indices[indices < 0] = len(known_ids) + new_indices
    known_ids = convert_to_text(known_ids) if ids.dtype == object else known_ids
    count = len(known_ids) + len(new_ids)
    return replace_ids(known_ids, np.arange(len(known_ids), count), new_ids, count), indices
