"""Bootstrap confidence intervals for a mean over users."""

from typing import NamedTuple

import numpy as np

_RESAMPLE_COUNT = 1000
_MAX_GROUP_COUNT = 2000


class Interval(NamedTuple):
    value: float
    low: float
    high: float


def compute_mean_interval(values: np.ndarray) -> Interval:
    """Computes a mean and its 95% percentile bootstrap interval, with a fixed seed.

    Above 2,000 users, random groups of users are resampled instead, which bounds the cost.

    Args:
        values: One value per user, with shape [users]; at least one.

    Returns:
        The mean and its bounds.
    """
    rng, group_count = np.random.default_rng(0), min(len(values), _MAX_GROUP_COUNT)
    groups = rng.permutation(len(values)) % group_count
    samples = rng.integers(group_count, size=(_RESAMPLE_COUNT, group_count))
    means = np.bincount(groups, values)[samples].sum(1) / np.bincount(groups)[samples].sum(1)
    return Interval(float(values.mean()), *np.quantile(means, [0.025, 0.975]).tolist())
