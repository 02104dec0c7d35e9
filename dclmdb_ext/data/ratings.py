"""Infers the rating scale, and whether values are ratings or counts."""

import math
from typing import NamedTuple

import numpy as np

_COMMON_MAXIMA = (1, 5, 10, 20, 100)
_MAX_CODE_COUNT = 3  # the maximum number of missing-value codes, such as 8, 9 and 99
_UNBOUNDED = 1e300


class Scale(NamedTuple):
    """A rating scale: its maximum, and the range of valid values."""

    top: float
    # Values outside these bounds are sentinel codes, such as 9 for "no answer".
    min_value: float = -_UNBOUNDED
    max_value: float = _UNBOUNDED

    @property
    def is_standard(self) -> bool:
        return self.top <= _COMMON_MAXIMA[-1]

    def find_sentinel_codes(self, ratings: np.ndarray) -> np.ndarray:
        """Returns a mask of the ratings that are sentinel codes."""
        return (ratings < self.min_value) | (ratings > self.max_value)


def infer_scale(ratings: np.ndarray) -> Scale:
    """Infers the smallest standard scale that covers the ratings, except outliers and sentinels.

    Outliers are at most 1% of the ratings. Sentinel codes lie far off the scale, and are at most
    10% of the ratings.

    Args:
        ratings: The values, with NaN for a missing one, shape [rows].
    """
    values, counts = np.unique(ratings[~np.isnan(ratings)], return_counts=True)
    total_count = counts.sum()

    def are_sentinel_codes(outliers: np.ndarray) -> bool:
        count = counts[outliers].sum()
        return (
            outliers.sum() <= _MAX_CODE_COUNT
            and count <= max(1, total_count / 10)
            and 2 * count < total_count
        )

    for maximum in _COMMON_MAXIMA:
        code_threshold = max(1.5 * maximum, 5)
        is_above, is_far_above = values > maximum, values > code_threshold
        is_coded = (
            are_sentinel_codes(is_above)
            and (is_far_above == is_above).all()
            and values[-1] not in _COMMON_MAXIMA
        )
        if counts[is_above].sum() <= total_count / 100 or is_coded:
            top = math.ceil(values[~is_above].max(initial=0))
            minimum = 0 if top >= 5 and are_sentinel_codes(values < 0) else -_UNBOUNDED
            return Scale(
                top, minimum, code_threshold if are_sentinel_codes(is_far_above) else _UNBOUNDED
            )
    return Scale(float(values[-1]))


def infer_feedback_from_values(numbers: np.ndarray) -> str:
    """Returns "count" if frequencies decrease from the value 1 upwards, and otherwise "rating"."""
    values, counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
    if not len(values) or values[-1] <= 1:
        return "rating"
    scale = infer_scale(numbers)
    outliers = values[values > scale.max_value]
    if counts[values > scale.max_value].sum() > counts.sum() / 100 and not all(
        map(_is_sentinel_code, outliers)
    ):
        return "count"
    if (values != values.round()).any():
        return "rating"
    ones, twos = (counts[values == value].sum() for value in (1, 2))
    is_decreasing = ones == counts[values > 0].max() and 3 * ones >= counts[values > 0].sum()
    is_unbounded = values[-1] > 10 or ones > twos >= counts[-1]
    return "count" if (is_decreasing and is_unbounded) or not scale.is_standard else "rating"


def _is_sentinel_code(value: float) -> bool:
    """Returns whether a value is a survey code for a missing answer, such as 9, 77, 98 or 999."""
    return set(f"{value:g}") <= set("789")
