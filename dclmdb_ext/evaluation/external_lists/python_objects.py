"""Converts in-memory lists, such as `{user: [(item, score)]}`, to a table."""

import numbers
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np
import pandas as pd

from dclmdb_ext.data.ids import to_id_list
from dclmdb_ext.runtime.errors import InputError

_SEQUENCE_TYPES = (tuple, list, np.ndarray)


def convert_to_frame(source: Any, argument: str) -> Any:
    """Converts a mapping, a Series or a sequence of named records to a DataFrame.

    Args:
        source: The lists. An object of any other type is returned unchanged.
        argument: The name of the argument, for error messages.

    Returns:
        A table with one row per user and item.

    Raises:
        InputError: If the order of a user's items is undefined or ambiguous.
    """
    if isinstance(source, pd.Series):
        if source.index.nlevels > 1 or not source.index.is_unique:
            return source.rename(source.name or "score").reset_index()
        source = source.to_dict()
    if isinstance(source, Mapping):
        return _convert_mapping(source, argument)
    return pd.DataFrame(source) if _is_record_sequence(source) else source


def _convert_mapping(lists: Mapping[Any, Any], argument: str) -> pd.DataFrame:
    users: list[Any] = []
    items: list[Any] = []
    scores: list[Any] = []
    records: list[dict[str, Any]] = []
    has_rank_like_pairs = True
    for user, entries in zip(to_id_list(list(lists)), lists.values(), strict=True):
        if isinstance(entries, pd.DataFrame):
            entries = entries.to_dict("records")
        if _is_record_sequence(entries):
            fields = (x if isinstance(x, Mapping) else x._asdict() for x in entries)
            records += [{**record, "user": user} for record in fields]
            continue
        user_items, user_scores = _split_items_and_scores(entries, f"{argument}[{user!r}]")
        users += [user] * len(user_items)
        items += user_items
        scores += user_scores
        has_rank_like_pairs &= _could_be_ranks(user_items, user_scores)

    if (records and items) or 0 < len(scores) < len(items):
        raise InputError(f"`{argument}` mixes several list formats; use one format for all users")
    if not (records or items):
        raise InputError(f"`{argument}` has 0 items for its {len(lists):,} users")
    if records:
        return pd.DataFrame(records)
    frame = pd.DataFrame({"user": users, "item": pd.Series(items, dtype=object)})
    if not scores:
        return frame
    if has_rank_like_pairs and len(items) > len(lists):
        raise InputError(
            f"`{argument}` has pairs such as {(items[0], scores[0])!r} with consecutive integers, "
            "which may be ranks or scores; pass only each user's items, best first"
        )
    return frame.assign(score=np.array(scores, float))


def _split_items_and_scores(entries: Any, location: str) -> tuple[list[Any], list[Any]]:
    """Returns one user's items and their scores; the scores are empty for a plain list."""
    if entries is None:
        return [], []
    if isinstance(entries, Mapping):
        items, scores = list(entries), list(entries.values())
    elif isinstance(entries, pd.Series) and _has_score_values(entries):
        items, scores = entries.index, entries.tolist()
    elif _is_array_pair(entries):
        items, scores = entries[0], entries[1].tolist()
    else:
        is_flat = isinstance(entries, str | bytes) or hasattr(entries, "dtype")
        if is_flat and getattr(entries, "ndim", 1) <= 1:
            return to_id_list(entries), []
        values = list(entries) if hasattr(entries, "__iter__") else [entries]
        if not any(isinstance(value, _SEQUENCE_TYPES) for value in values):
            # Dictionary keys are a `Set` too, but they are ordered.
            if isinstance(entries, Set) and not hasattr(entries, "mapping") and len(values) > 1:
                raise InputError(f"{location} is a set, which has no order; pass a list")
            return to_id_list(values), []
        if invalid := [x for x in values if not (isinstance(x, _SEQUENCE_TYPES) and len(x) == 2)]:
            raise InputError(
                f"{location} must contain items or (item, score) pairs, got {invalid[0]!r:.60}"
            )
        items, scores = map(list, zip(*values, strict=True))
    for item, score in zip(items, scores, strict=True):
        if not isinstance(score, numbers.Real) and getattr(score, "shape", None) != ():
            raise InputError(
                f"{location} must pair each item with a numeric score, got {(item, score)!r:.60}"
            )
    return to_id_list(items), list(scores)


def _is_record_sequence(values: Any) -> bool:
    """Returns whether `values` is a non-empty list of dictionaries or named tuples."""
    if not (isinstance(values, list | tuple) and values):
        return False
    return all(isinstance(value, Mapping) or hasattr(value, "_asdict") for value in values)


def _has_score_values(series: pd.Series) -> bool:
    """Returns whether `series` maps items to scores, as a result of `nlargest` does."""
    is_fractional = series.dtype.kind == "f" and bool((series % 1 > 0).any())
    return is_fractional or series.name in ("score", "count")


def _is_array_pair(entries: Any) -> bool:
    """Returns whether `entries` is `(item_ids, scores)`, the format of the implicit library."""
    if not (isinstance(entries, tuple) and len(entries) == 2):
        return False
    shapes = [getattr(array, "shape", ()) for array in entries]
    return len(shapes[0]) == 1 and shapes[0] == shapes[1]


def _could_be_ranks(items: Sequence[Any], scores: Sequence[Any]) -> bool:
    """Returns whether the pairs could be `(item, rank)`, or `(rank, item)` from `enumerate`."""
    if not all(isinstance(score, numbers.Integral) for score in scores):
        return False
    rank_sequences = [list(range(start, start + len(scores))) for start in (0, 1)]
    return sorted(scores) in rank_sequences or items in rank_sequences
