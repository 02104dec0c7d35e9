"""Parses durations such as "7d"."""

import re

from dclmdb_ext.runtime.errors import InputError

_SECONDS_BY_UNIT = {"s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}
_DURATION = re.compile(rf"\s*(\d{{1,9}}(?:\.\d+)?)\s*({'|'.join(_SECONDS_BY_UNIT)})\s*", re.I)


def parse_duration(text: str, name: str) -> float:
    """Returns a positive duration in seconds.

    Args:
        text: A number and a unit: s, min, h, d or w.
        name: The setting's name, for the error message.

    Raises:
        InputError: If `text` has another form, or is zero.
    """
    if not ((match := _DURATION.fullmatch(text)) and float(match[1])):
        raise InputError(
            f"`{name}` must be a positive number followed by {', '.join(_SECONDS_BY_UNIT)}, "
            f"such as 7d, got {text!r}"
        )
    return float(match[1]) * _SECONDS_BY_UNIT[match[2].lower()]
