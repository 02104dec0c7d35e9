"""Detects lists whose ids follow another scheme than the ids of the held-out data."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from dclmdb_ext.runtime.errors import InputError, warn

# If the lists and the data both have more ids than this, zero overlap is unlikely to be chance.
_MAX_DISJOINT_ID_COUNT = 50
# Some catalogues have distinct ids that differ only in case, so a few near matches are allowed.
_MAX_NEAR_MATCH_SHARE = 0.05


class IdMatch(NamedTuple):
    listed_ids: np.ndarray  # the distinct ids in the lists
    known_ids: np.ndarray  # the ids in the held-out and training data
    indices: np.ndarray  # each listed id's index; unknown ids start at `len(known_ids)`

    @property
    def is_known(self) -> np.ndarray:
        return self.indices < len(self.known_ids)

    def format_examples(self) -> str:
        listed, known = (
            ", ".join(repr(str(value)[:40]) for value in ids[:3])
            for ids in (self.listed_ids[~self.is_known], self.known_ids)
        )
        return f"the lists have ids such as {listed}, and the data has {known}"


def normalize_ids(ids: np.ndarray) -> pd.Series:
    """Returns `ids` as lower-case NFKC text, without padding or leading zeros."""
    return _convert_to_text(ids).str.normalize("NFKC").str.strip().str.lower().str.lstrip("0")


def check_id_spelling(match: IdMatch, entity: str, origin: str) -> None:
    """Rejects ids that match only after `normalize_ids`.

    Args:
        match: The listed and the known ids.
        entity: "user" or "item".
        origin: The name of the lists, for the error message.

    Raises:
        InputError: If the ratio of such ids to exact matches exceeds `_MAX_NEAR_MATCH_SHARE`.
    """
    if match.is_known.all():
        return
    unknown = _index_by_normalized_id(match.listed_ids[~match.is_known])
    unlisted = _index_by_normalized_id(np.delete(match.known_ids, match.indices[match.is_known]))
    common = unknown.index.intersection(unlisted.index)
    if len(common) > _MAX_NEAR_MATCH_SHARE * np.count_nonzero(match.is_known):
        raise InputError(
            f"{len(common):,} {entity} ids in {origin} differ from the data's only in case, "
            f"Unicode form, padding or leading zeros, as {unknown[common[0]][:40]!a} and "
            f"{unlisted[common[0]][:40]!a} do; write the ids the same way in both"
        )


def check_item_overlap(match: IdMatch, origin: str, has_training: bool) -> None:
    """Rejects lists that share no item with the data, unless that is plausible by chance.

    Args:
        match: The listed and the known item ids.
        origin: The name of the lists, for messages.
        has_training: Whether the known ids include the training data's.

    Raises:
        InputError: If the lists use other ids, such as matrix indices or titles.
    """
    known_count, listed_count = np.count_nonzero(match.is_known), len(match.listed_ids)
    data = "the held-out or training data" if has_training else "the held-out data"
    message = (
        f"{known_count:,} of the {listed_count:,} item ids in {origin} occur in {data}: "
        f"{match.format_examples()}. Use the same item ids in both"
    )
    if known_count:
        if has_training and known_count < listed_count / 2:
            warn(message)
        return
    is_small = min(listed_count, len(match.known_ids)) <= _MAX_DISJOINT_ID_COUNT
    shared_formats = _get_id_formats(match.listed_ids) & _get_id_formats(match.known_ids)
    if has_training or not (is_small and shared_formats):
        raise InputError(message)
    warn(message)


def _convert_to_text(ids: np.ndarray) -> pd.Series:
    return pd.Series(ids, dtype=object).astype("string[pyarrow]")


def _index_by_normalized_id(ids: np.ndarray) -> pd.Series:
    keys = normalize_ids(ids)
    return _convert_to_text(ids).set_axis(keys)[~keys.duplicated().to_numpy()]


def _get_id_formats(ids: np.ndarray) -> set[str]:
    """Returns the distinct patterns of `ids`, such as "a-99" for "SKU-10"."""
    patterns = _convert_to_text(ids).str.replace(r"\d", "9", regex=True)
    return set(patterns.str.replace(r"[^\W\d]+", "a", regex=True))
