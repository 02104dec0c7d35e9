"""The known names of columns. Names are matched by their words, in any case and spacing."""

import functools
import re
from collections.abc import Collection, Sequence

from dclmdb_ext.config.data import ReadingSettings

ROLES = ("user", "item", "rating", "event", "time")
ID_ROLES = ("user", "item")
ID_NOUNS = {
    "user": "user customer visitor reviewer member client session buyer shopper account"
    " profile".split(),
    "item": "item movie product book song track article game video business anime artist film"
    " content listing venue lineitem".split(),
}
ALL_ID_NOUNS = {*ID_NOUNS["user"], *ID_NOUNS["item"]}
ID_SUFFIXES = ("id", "", "idx", "ids", "no", "number", "code", "key", "uuid", "name")
ITEM_CODES = ("sku", "asin", "isbn", "ean", "upc", "gtin")
FEEDBACK_NAMES = {
    "rating": "rating ratings userrating bookrating stars score overall label liked"
    " feedback".split(),
    "click": "click clicked clicks views".split(),
    "count": "count counts plays playcount listens listencount quantity qty weight"
    " purchases".split(),
}

# Normalised names, in order of preference.
KNOWN_NAMES = {
    "user": [
        *(noun + suffix for noun in ID_NOUNS["user"] for suffix in ID_SUFFIXES),
        *("uid", "users"),
    ],
    "item": [
        *(noun + suffix for noun in ID_NOUNS["item"] for suffix in ID_SUFFIXES),
        *("iid", "asin", "parentasin", "isbn", "sku", "stockcode", "items", "aid"),
    ],
    "rating": [name for names in FEEDBACK_NAMES.values() for name in names],
    "event": "eventtype eventname event actiontype action behaviortype behaviourtype behavior"
    " behaviour interactiontype activitytype".split(),
    "time": "timestamp datetime time date ts unixtime unixreviewtime eventtime createdat"
    " invoicedate".split(),
}
_HEADER_NAMES = {
    *(name for names in KNOWN_NAMES.values() for name in names),
    *(noun + suffix for noun in ID_NOUNS["item"] for suffix in ("sku", "title")),
    *("email", "variantsku"),
}
# Keys under which JSON events commonly nest their own fields.
_CONTAINER_NAMES = set(
    "properties props eventproperties eventdata payload data event attributes context params"
    " detail details body meta metadata fields source record node actor interaction review".split()
)


@functools.lru_cache(4096)
def split_words(name: str) -> tuple[str, ...]:
    """Returns ("user", "id") for `User ID`, `userId (hashed)` and RecBole's `user_id:token`."""
    name = re.sub(r":(token|float)$|\(.*\)|\[.*\]", "", name.strip()[:200])
    return tuple(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def normalize_column_name(name: str) -> str:
    """Normalises a column name to its lower-case words, with no separators."""
    return "".join(split_words(name))


def get_inference_name(path: Sequence[str], containers: Collection[tuple[str, ...]]) -> str:
    """Returns the name by which a nested field is matched to a role.

    `items.id` is matched as "item id" and `properties.rating` as "rating". `shipping.weight` keeps
    its parent, so that it is not inferred to be feedback.

    Args:
        path: The keys from the top-level column to the field.
        containers: The paths of objects that contain a row's own fields, whatever their names.
    """
    # MongoDB wraps a value as {"$oid": ...} or {"$date": ...}.
    *parents, leaf = [key for key in path if not key.startswith("$")] or path
    if not parents:
        return leaf
    singular = parents[-1].removesuffix("s")
    if _ends_with_id_noun(singular) and normalize_column_name(leaf) in (
        *ID_SUFFIXES,
        "title",
        "description",
    ):
        return f"{singular} {leaf}"
    if tuple(parents) in containers or all(
        normalize_column_name(key) in _CONTAINER_NAMES for key in parents
    ):
        return leaf
    return " ".join([*parents, leaf])


def is_item_container(parent: str, key: str) -> bool:
    """Returns whether `parent` wraps an event's fields, like `purchase` in `purchase.item_id`."""
    return normalize_column_name(key) in KNOWN_NAMES["item"] and not _ends_with_id_noun(parent)


def _ends_with_id_noun(name: str) -> bool:
    return not ALL_ID_NOUNS.isdisjoint(split_words(name)[-1:])


def get_configured_column(role: str, settings: ReadingSettings) -> str | None:
    """Returns the setting for a role's column, such as `user_column`."""
    return getattr(settings, f"{role}_column")


def count_known_names(row: Sequence[str], settings: ReadingSettings) -> int:
    """Counts the cells of a row that are known or configured column names.

    The count is 0 if all matches could be values of an event column, such as `click`.
    """
    configured = {
        normalize_column_name(name)
        for role in ROLES
        if (name := get_configured_column(role, settings))
    }
    configured = {name for name in configured if name not in ("", "none") and not name.isdecimal()}
    matches = {
        name
        for name in map(normalize_column_name, row)
        if name in _HEADER_NAMES or name in configured
    }
    return 0 if matches <= set(KNOWN_NAMES["rating"]) - configured - {"rating"} else len(matches)


def infer_feedback_from_name(name: str) -> str | None:
    """Returns "rating", "click" or "count" if the column name implies it."""
    for candidate in (normalize_column_name(name), *split_words(name)):
        for feedback, names in FEEDBACK_NAMES.items():
            if candidate in names:
                return feedback
    return None
