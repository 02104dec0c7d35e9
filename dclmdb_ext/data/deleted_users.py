"""The set of deleted users, as salted hashes, and filters that drop their rows from a data set."""

import dataclasses
import hashlib
import re
import secrets
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Self

import numpy as np

from dclmdb_ext.data.catalogue import Catalogue
from dclmdb_ext.data.interactions import count_occurrences
from dclmdb_ext.runtime.errors import InputError

if TYPE_CHECKING:
    from dclmdb_ext.data.log import Log
    from dclmdb_ext.data.split import Split

_INTEGER, _INTEGRAL_FLOAT = re.compile(r"-?\d+"), re.compile(r"-?\d+\.0")
# XOR masks that restrict a hash to one id format, `7` or `7.0`. They are part of the file format.
_EXACT_INTEGER_MASK, _EXACT_FLOAT_MASK = 1, 2


@dataclasses.dataclass(frozen=True)
class DeletedUsers:
    """An immutable set of user ids that stores only their 64-bit salted hashes.

    A hash normally matches both formats of an integer id, `7` and `7.0`, because exports often
    convert ids to floats. If the two are different users, it matches only the deleted one.

    Attributes:
        hashes_by_salt: There is more than one salt only after independent lists are merged.
    """

    hashes_by_salt: Mapping[str, frozenset[int]] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_hashes(cls, salt: str, hashes: np.ndarray) -> Self:
        """Builds the set from an int64 array of hashes, as a model stores it."""
        return cls({salt: frozenset(hashes.tolist())} if len(hashes) else {})

    def __bool__(self) -> bool:
        return bool(self.hashes_by_salt)

    def __contains__(self, user_id: object) -> bool:
        for salt, hashes in self.hashes_by_salt.items():
            if not hashes.isdisjoint(_hash_user_id(str(user_id), salt)):
                return True
        return False

    def __or__(self, other: Self) -> Self:
        merged = dict(self.hashes_by_salt)
        for salt, hashes in other.hashes_by_salt.items():
            merged[salt] = hashes.union(merged.get(salt, ()))
        return type(self)(merged)

    def __sub__(self, other: Self) -> Self:
        remaining = {
            salt: hashes.difference(other.hashes_by_salt.get(salt, ()))
            for salt, hashes in self.hashes_by_salt.items()
        }
        return type(self)({salt: hashes for salt, hashes in remaining.items() if hashes})

    def compute_mask(self, user_ids: np.ndarray) -> np.ndarray:
        """Returns a boolean array, shaped like `user_ids`, that is true for deleted users."""
        return np.fromiter(map(self.__contains__, user_ids.tolist()), bool, len(user_ids))

    def add_users(self, user_ids: Iterable[str], known_user_ids: set[str]) -> Self:
        """Returns a set that also contains `user_ids`, hashed with this set's first salt.

        Args:
            user_ids: The ids to delete, as text.
            known_user_ids: The model's ids, as text. They show whether `7` and `7.0` are two users.
        """
        salt = next(iter(self.hashes_by_salt), None) or secrets.token_hex(8)
        existing, added = self.hashes_by_salt.get(salt, frozenset()), set()
        for user_id in user_ids:
            any_spelling, exact_spelling = _hash_user_id(user_id, salt)
            is_ambiguous = {user_id, _get_other_spelling(user_id)} <= known_user_ids
            # Repeating an exact deletion of `7` must not also delete the user `7.0`, or vice versa.
            added.add(
                exact_spelling if is_ambiguous or exact_spelling in existing else any_spelling
            )
        return self | type(self)({salt: frozenset(added)} if added else {})


def _hash_user_id(user_id: str, salt: str) -> tuple[int, int]:
    """Returns two hashes of `user_id`: one for both `7` and `7.0`, and one for its exact format."""
    is_float = user_id.endswith(".0") and _INTEGRAL_FLOAT.fullmatch(user_id)
    text = (user_id[:-2] if is_float else user_id).encode(errors="replace")
    digest = hashlib.blake2b(text, digest_size=8, salt=salt.encode()).digest()
    value = int.from_bytes(digest, "little", signed=True)
    return value, value ^ (_EXACT_FLOAT_MASK if is_float else _EXACT_INTEGER_MASK)


def _get_other_spelling(user_id: str) -> str | None:
    if _INTEGRAL_FLOAT.fullmatch(user_id):
        return user_id[:-2]
    return f"{user_id}.0" if _INTEGER.fullmatch(user_id) else None


def drop_deleted_users(
    log: "Log", known_user_ids: np.ndarray, hashes: np.ndarray, salt: str
) -> "Log":
    """Drops deleted users' rows from an update, with the items that occur only in those rows.

    Args:
        log: The update's rows.
        known_user_ids: The model's ids. None of them is deleted, so they are not hashed.
        hashes: The model's int64 hashes of deleted ids.
        salt: The salt of `hashes`.

    Returns:
        The remaining rows. The dropped rows are counted in `skipped`.
    """
    if not (deleted_users := DeletedUsers.from_hashes(salt, hashes)):
        return log
    known = set(known_user_ids.tolist())
    keep_users = np.array(
        [user_id in known or user_id not in deleted_users for user_id in log.user_ids.tolist()],
        bool,
    )
    keep_items = count_occurrences(log.items[keep_users[log.users]], log.shape[1]) > 0
    return log.filter_ids(keep_users, keep_items, "of deleted users")


def drop_deleted_attributes(attributes: Catalogue, deleted_users: DeletedUsers) -> Catalogue:
    """Drops deleted users from a table of user attributes."""
    if not deleted_users:
        return attributes
    return attributes.take_rows(np.flatnonzero(~deleted_users.compute_mask(attributes.ids)))


def drop_deleted_users_from_split(split: "Split", deleted_users: DeletedUsers) -> "Split":
    """Drops `deleted_users` from `split`, along with items that occur only in their rows.

    Returns:
        `split` itself if it has no deleted user. Otherwise a copy with a note of the counts, in
        which the other rows keep their parts.

    Raises:
        InputError: If no positive interaction remains.
    """
    if not deleted_users:
        return split
    group, is_deleted = split.process_group, deleted_users.compute_mask(split.user_ids)
    if not (deleted_count := group.compute_sum(int(is_deleted.sum()))):
        return split
    keep_rows = ~is_deleted.repeat(np.diff(split.event_log.indptr))
    rows = split.event_log.take_users(np.flatnonzero(~is_deleted))
    if not group.is_true_on_any(rows.mark_positives(split.preprocessing).any()):
        raise InputError(f"`data` has 0 positives after removing {deleted_count:,} deleted users")
    dropped_counts, kept_counts = (
        group.compute_sum(count_occurrences(items, len(split.item_ids)))
        for items in (split.event_log.items[~keep_rows], rows.items)
    )
    keep_items = (dropped_counts == 0) | (kept_counts > 0)
    note = f"Dropped {dropped_counts.sum():,} rows of {deleted_count:,} deleted users."
    return dataclasses.replace(
        split,
        event_log=rows._replace(items=(keep_items.cumsum(dtype=np.int32) - 1)[rows.items]),
        labels=split.labels[keep_rows],
        user_ids=split.user_ids[~is_deleted],
        item_ids=split.item_ids[keep_items],
        titles=None if split.titles is None else split.titles[keep_items],
        notes=(*split.notes, note),
    )
