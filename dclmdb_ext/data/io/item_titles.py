"""Item titles from a text column of the log."""

import numpy as np

from dclmdb_ext.data.interactions import encode_pair_keys
from dclmdb_ext.data.io.cells import EncodedColumn, is_text

_MIN_AGREEMENT = 0.7
_AGREEMENT_SAMPLE_ROWS = 200_000
_MODE_SAMPLE_ROWS = 5_000_000


def is_item_level_text(
    texts: EncodedColumn, users: np.ndarray, items: np.ndarray, has_ratings: bool
) -> bool:
    """Returns whether different users' rows of one item agree on the text.

    Text that users wrote must not become a title, which other users would see.

    Args:
        texts: The text of each row.
        users: The user index of each row, shape [rows].
        items: The item index of each row, shape [rows].
        has_ratings: Whether the log has ratings. If no item has two users, its text is then
            assumed to come from reviews.
    """
    step = len(users) // _AGREEMENT_SAMPLE_ROWS + 1
    rows = np.flatnonzero(~texts.find_empty_values()[texts.codes[::step]]) * step
    rows = rows[np.unique(encode_pair_keys(users[rows], items[rows]), return_index=True)[1]]
    keys, counts = np.unique(encode_pair_keys(items[rows], texts.codes[rows]), return_counts=True)
    item_starts = np.unique(keys >> 32, return_index=True)[1]
    if not (repeat_count := len(rows) - len(item_starts)):
        return not has_ratings
    agreeing_count = np.maximum.reduceat(counts, item_starts).sum() - len(item_starts)
    return bool(agreeing_count >= _MIN_AGREEMENT * repeat_count)


def find_most_frequent_texts(
    texts: EncodedColumn, items: np.ndarray, item_count: int
) -> np.ndarray | None:
    """Returns each item's most frequent text. A rarer one is often a remark, such as "damaged".

    Args:
        texts: The text of each row.
        items: The item index of each row, shape [rows].
        item_count: The number of items.

    Returns:
        An object array of shape [items] with "" for no text, or None if the column is not text.
    """
    if not is_text(texts.values):
        return None
    is_filled = ~texts.find_empty_values()[texts.codes]
    items, codes = items[is_filled], texts.codes[is_filled]
    code_by_item = np.full(item_count, len(texts.values))
    code_by_item[items] = codes
    step = len(items) // _MODE_SAMPLE_ROWS + 1
    keys, counts = np.unique(encode_pair_keys(items[::step], codes[::step]), return_counts=True)
    keys = keys[counts.argsort(kind="stable")]
    code_by_item[keys >> 32] = keys.astype(np.int32)
    return np.array([*texts.values.fill_null("").to_pylist(), ""], object)[code_by_item]
