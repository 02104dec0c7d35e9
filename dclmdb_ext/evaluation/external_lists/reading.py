"""Converts a table of lists to ranked item indices."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dclmdb_ext.data.ids import append_ids
from dclmdb_ext.data.interactions import InteractionMatrix, build_indptr, encode_pair_keys
from dclmdb_ext.data.io.table import Table
from dclmdb_ext.evaluation.external_lists import tables
from dclmdb_ext.evaluation.external_lists.id_checks import (
    IdMatch,
    check_id_spelling,
    check_item_overlap,
    normalize_ids,
)
from dclmdb_ext.evaluation.external_lists.ordering import Ordering, OrderResolver
from dclmdb_ext.evaluation.external_lists.settings import ListSettings
from dclmdb_ext.runtime.errors import InputError, warn

_ITEM_SEPARATORS = "|;, "


class RankedLists(NamedTuple):
    entries: InteractionMatrix  # each known user's items, best first; -1 replaces a duplicate item
    item_count: int  # including items that occur only in the lists
    user_match: IdMatch
    origin: str
    summary: str

    def get_top_k(self, users: np.ndarray, k: int) -> np.ndarray:
        """Returns item indices of shape [len(users), at most k], padded with -1."""
        selected = self.entries.take_users(users)
        lists = np.full((len(users), np.clip(selected.count_per_user().max(), 1, k)), -1, np.int32)
        row_indices = selected.get_row_indices()
        ranks = np.arange(len(selected.items)) - selected.indptr[row_indices]
        lists[row_indices[ranks < k], ranks[ranks < k]] = selected.items[ranks < k]
        return lists


def read_ranked_lists(
    table: Table,
    settings: ListSettings,
    user_ids: np.ndarray,
    item_ids: np.ndarray,
    has_training: bool,
) -> RankedLists:
    """Reads one ranked list per user.

    Args:
        table: The lists, from `open_lists`.
        settings: The column names and the sort direction.
        user_ids: The users of the held-out and training data. Other users' lists are skipped.
        item_ids: The items of the held-out and training data.
        has_training: Whether training data was given.

    Returns:
        The lists, as indices into `user_ids` and `item_ids`. Unknown items get higher indices.

    Raises:
        InputError: If the order is ambiguous, a user has several lists, or the ids do not match.
    """
    rows, ordering, notes = _read_ordered_rows(table, settings, item_ids)
    log, origin = rows.log, table.origin
    user_match, item_match = _match_ids(log.user_ids, user_ids), _match_ids(log.item_ids, item_ids)
    check_id_spelling(user_match, "user", origin)
    check_id_spelling(item_match, "item", origin)
    if user_match.is_known.any():  # otherwise the caller reports the user id mismatch
        check_item_overlap(item_match, origin, has_training)

    users, items = user_match.indices[log.users], item_match.indices[log.items]
    keys = [] if ordering.sort_keys is None else [ordering.sort_keys]
    order = np.lexsort([*keys, users])[: np.count_nonzero(users < len(user_ids))]
    is_duplicate = pd.Series(encode_pair_keys(users[order], items[order])).duplicated().to_numpy()
    if keys and is_duplicate.any():
        triples = pd.DataFrame({"user": users, "item": items, "key": keys[0]}).iloc[order]
        is_copy = triples.duplicated().to_numpy()
        order, is_duplicate = order[~is_copy], is_duplicate[~is_copy]
        if is_copy.any():
            notes.append(f"Skipped {is_copy.sum():,} exact copies of other rows.")
    if duplicate_count := np.count_nonzero(is_duplicate):
        notes.append(f"{duplicate_count:,} items occur twice in a list, and count once.")
        warn(f"{origin}: {notes[-1]}")
    notes += [f"Skipped {count:,} rows {reason}." for reason, count in log.skipped.items()]
    if unknown_count := np.count_nonzero(~user_match.is_known):
        notes.append(f"Skipped the lists of {unknown_count:,} users who are not in the data.")
    heading = f"Read {len(log.user_ids):,} lists from {origin}, {ordering.description}."
    return RankedLists(
        InteractionMatrix(
            build_indptr(users[order], len(user_ids)), np.where(is_duplicate, -1, items[order])
        ),
        max(len(item_ids), int(item_match.indices.max()) + 1),
        user_match,
        origin,
        " ".join([heading, *notes]),
    )


def restrict_to_existing_columns(
    settings: ListSettings, table: Table, all_tables: Sequence[Table]
) -> ListSettings:
    """Returns `settings` without the column names that occur only in the other tables."""
    for role in ("user", "item", "order"):
        if (name := getattr(settings, key := f"lists_{role}_column")) is None:
            continue
        has_column = any(tables.find_column(other, name) is not None for other in all_tables)
        if has_column and tables.find_column(table, name) is None:
            keys = [key, "lists_order"] if role == "order" else [key]
            settings = settings.replace(**dict.fromkeys(keys))
    return settings


def _read_ordered_rows(
    table: Table, settings: ListSettings, item_ids: np.ndarray
) -> tuple[tables.ListRows, Ordering, list[str]]:
    id_columns, notes = tables.find_id_columns(table, settings), []
    resolver = OrderResolver(table, id_columns, settings)
    columns = resolver.get_required_columns()
    rows = tables.read_rows(table, id_columns, columns, None)
    if separator := _detect_item_separator(rows.log.item_ids, item_ids):
        rows = tables.read_rows(table, id_columns, columns, separator)
        notes.append(f"Split the item cells at {separator!r}.")
    ordering = resolver.resolve_order(rows)

    has_multiple_lists = resolver.has_multiple_lists(rows, ordering)
    if has_multiple_lists:
        rows = tables.read_rows(table, id_columns, resolver.other_columns, separator)
    if (key_column := resolver.find_list_key(rows, has_multiple_lists)) is not None:
        values = ", ".join(f"{x!r:.40}" for x in rows.columns[key_column].unique()[:3].to_pylist())
        raise InputError(
            f"{table.origin} has more than one list per user, distinguished by "
            f"{tables.describe_column(table, key_column)} ({values}). Keep the rows of one value, "
            "or drop that column if each user's rows do form one list"
        )
    if has_multiple_lists:
        raise InputError(
            f"{table.origin} has more than one list per user: when ordered {ordering.description}, "
            "a user has multiple list-valued rows, duplicate ranks or conflicting scores for one "
            "item. Keep one list per user"
        )
    return rows, ordering, notes


def _detect_item_separator(cells: np.ndarray, item_ids: np.ndarray) -> str | None:
    """Returns the delimiter, if any, that splits `cells` into known items, as in "10 99"."""
    if cells.dtype != object:
        return None
    texts = tables.normalize_whitespace(pa.array(cells, pa.large_string()))
    known = tables.normalize_whitespace(pa.array(item_ids).cast(pa.large_string()))
    for separator in _ITEM_SEPARATORS:
        has_separator = np.asarray(pc.match_substring(texts, separator))
        if not has_separator.any() or pc.any(pc.match_substring(known, separator)).as_py():
            continue
        parts = pc.split_pattern(texts.filter(has_separator), separator).flatten().unique()
        candidates = normalize_ids(pc.utf8_trim(parts, "'\" ").to_numpy(zero_copy_only=False))
        # One-item lists have no separator, so require it in only 25% of cells. That threshold still
        # excludes a stray character in an id.
        if has_separator.mean() >= 0.25 and candidates.isin(normalize_ids(item_ids)).any():
            return separator
    return None


def _match_ids(listed_ids: np.ndarray, known_ids: np.ndarray) -> IdMatch:
    if listed_ids.dtype == object:
        # `dclmdb recommend` prefixes an apostrophe to ids that a spreadsheet would evaluate.
        listed_ids = np.array([re.sub(r"^'(?=[=+\-@])", "", x) for x in listed_ids], object)
    return IdMatch(listed_ids, known_ids, append_ids(known_ids, listed_ids)[1])
