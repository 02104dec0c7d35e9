"""Event types, and the known names and default weights of events."""

import enum
import functools
import re
from collections.abc import Mapping
from typing import NamedTuple


class Role(enum.IntEnum):
    """An event's type. A (user, item) pair's rows with equal or no times apply in this order."""

    IGNORED = 0  # not a positive, and not excluded from recommendations
    SEEN = 1  # a count of 0: excluded from recommendations, but earlier positives remain
    LOW_RATING = 2  # a rating below the positive threshold
    VIEW = 3  # a view, a click or a cart
    LIKE = 4
    PURCHASE = 5
    RETURN = 6
    DISLIKE = 7


class Event(NamedTuple):
    """A normalised event name, its `Role` and its weight."""

    name: str
    role: int
    weight: float


_KNOWN_EVENTS = {
    (Role.IGNORED, 0): "impression impress show shown exposure expose display serve"
    " viewitemlist listview removefromcart removecart neutral",
    (Role.VIEW, 1): "view pv pageview detail detailview click clickthrough select open visit"
    " browse play watch listen stream read",
    (Role.VIEW, 2): "cart addtocart addcart basket addtobasket addtobag viewcart checkout"
    " begincheckout checkoutstart addshippinginfo addpaymentinfo",
    (Role.LIKE, 2): "like love favourite favorite fav share save bookmark wishlist addtowishlist"
    " follow thumbsup thumbup upvote up positive download comment rate rating review",
    (Role.PURCHASE, 4): "buy bought purchase order ordercomplete complete shipped"
    " fulfilled delivered transaction sale pay paid payment conversion rent install subscribe",
    (Role.RETURN, -1): "return refund orderrefund cancel cancellation cancelled ordercancelled"
    " void",
    (Role.DISLIKE, -1): "dislike unlike hide hidden block notinterested thumbsdown thumbdown"
    " downvote down negative hate",
}
_SUBJECT_AFFIX = r"^(item|product|video|page)(?=.)|(?<=.)(item|product|video)$"
_DEFAULTS_BY_NAME = {
    name: defaults for defaults, names in _KNOWN_EVENTS.items() for name in names.split()
}


def normalize_event_name(name: str) -> str:
    """Normalises an event name, so that `Add to cart`, `addToCart` and `add_to_cart` match."""
    return re.sub(r"[\W_]", "", name.casefold()) or name.strip()


@functools.lru_cache(4096)
def find_known_event(name: str) -> Event | None:
    """Looks up a known event, also in inflected forms such as `viewed` and `view_item`."""
    base_name = re.sub(_SUBJECT_AFFIX, "", normalize_event_name(name))
    base_name = base_name.replace("added", "add").replace("removed", "remove")
    for stem in (
        base_name,
        base_name.removesuffix("s"),
        base_name.removesuffix("d"),
        base_name.removesuffix("ed"),
    ):
        if stem in _DEFAULTS_BY_NAME:
            role, weight = _DEFAULTS_BY_NAME[stem]
            return Event(normalize_event_name(name), int(role), float(weight))
    return None


def resolve_event(name: str, weights: Mapping[str, float]) -> Event | None:
    """Resolves an event name. A configured weight overrides the default, and may change the role.

    Args:
        name: The event's name in the log.
        weights: The configured weights, by event name.

    Returns:
        The event, or None if it is neither known nor configured.
    """
    known, normalized = find_known_event(name), normalize_event_name(name)
    if (
        weight := {normalize_event_name(key): x for key, x in weights.items()}.get(normalized)
    ) is None:
        return known
    if known and known.weight * weight > 0:
        return known._replace(weight=float(weight))
    role = Role.LIKE if weight > 0 else Role.DISLIKE if weight < 0 else Role.IGNORED
    return Event(normalized, int(role), float(weight))
