"""Randomises a ranked list for exploration, and computes each item's exact propensity.

Each position samples a replacement item with probability `rate`. If the sample is ineligible or a
duplicate, the position keeps its ranked item. Samples are independent, so an item's inclusion
probability has a closed form, and sampling costs no pass over the catalogue.
"""

from typing import NamedTuple

import numpy as np

# The number of items ranked directly below the top k that form the runner-up pool.
RUNNER_UP_COUNT = 40
# The probability of sampling from the runner-up pool instead of the whole catalogue.
_RUNNER_UP_SHARE = 0.5


class SampledList(NamedTuple):
    """A list with exploration applied. Each array has one entry per position."""

    items: np.ndarray
    propensities: np.ndarray  # the probability that the list contains the item
    is_explored: np.ndarray


class ItemDistribution:
    """The sampling distribution over the catalogue for exploration.

    Half of the probability mass is proportional to 1 / sqrt(1 + popularity), which favours new
    items. The other half is uniform, which bounds the importance weights of popular items.

    Args:
        popularity: [items], each item's number of users.
        is_allowed: [items], false for items that rules or filters exclude.
    """

    def __init__(self, popularity: np.ndarray, is_allowed: np.ndarray) -> None:
        weights = is_allowed / np.sqrt(1.0 + popularity.astype(np.float64))
        self.probabilities = (
            weights / (weights.sum() or 1) + is_allowed / (is_allowed.sum() or 1)
        ) / 2
        self.cumulative = self.probabilities.cumsum()
        # There are few distinct probabilities, so sums over items use the values and their counts.
        self.values, self.counts = np.unique(self.probabilities, return_counts=True)


def sample_list(
    ranked_items: np.ndarray,
    k: int,
    rate: float,
    distribution: ItemDistribution,
    excluded_items: np.ndarray,
    rng: np.random.Generator,
    fixed_count: int = 0,
    max_draw_count: int | None = None,
) -> SampledList:
    """Replaces some of the first `k` ranked items with sampled items.

    Args:
        ranked_items: The best items in order, at most `k + RUNNER_UP_COUNT`, without padding.
        k: The list length, capped at the number of `ranked_items`.
        rate: The probability that a position draws an item.
        distribution: The catalogue's distribution. Items outside its support are never sampled.
        excluded_items: Further items that must not be drawn, such as the user's history.
        rng: The source of randomness.
        fixed_count: The number of leading positions that never change, such as pinned items.
        max_draw_count: The maximum number of sampled items per list. The expected number of
            sampled items is preserved where possible.
    """
    items, position_count = ranked_items[:k].copy(), len(ranked_items[fixed_count:k])
    propensities, is_explored = np.ones(len(items)), np.zeros(len(items), bool)
    if not (rate and position_count):
        return SampledList(items, propensities, is_explored)
    draw_count = min(position_count, max_draw_count or position_count)
    rate = min(rate * position_count / draw_count, 1.0)

    def compute_inclusion(probabilities: np.ndarray) -> np.ndarray:
        return 1 - (1 - rate * probabilities) ** draw_count

    barred = {*items.tolist(), *excluded_items.tolist()}
    runners_up = [
        item
        for item in ranked_items[k:].tolist()
        if item not in barred and distribution.probabilities[item]
    ]
    runner_up_share = _RUNNER_UP_SHARE if runners_up else 0.0
    catalogue_share, bonus = 1 - runner_up_share, runner_up_share / max(len(runners_up), 1)
    special = catalogue_share * distribution.probabilities[[*runners_up, *barred]]
    expected_count = (
        compute_inclusion(catalogue_share * distribution.values) @ distribution.counts
        - compute_inclusion(special).sum()
        + compute_inclusion(special[: len(runners_up)] + bonus).sum()
    )
    # Samples are assigned to random positions, so all have the same replacement probability.
    propensities[fixed_count:] = 1 - max(expected_count, 0) / position_count
    positions = rng.permutation(position_count)[: rng.binomial(draw_count, rate)] + fixed_count
    for position, value in zip(positions.tolist(), rng.random(len(positions)), strict=True):
        if value < runner_up_share:
            item = runners_up[min(int(value / bonus), len(runners_up) - 1)]
        else:
            quantile = (value - runner_up_share) / catalogue_share
            item = int(distribution.cumulative.searchsorted(quantile, "right"))
        if item not in barred and item < len(distribution.probabilities):
            barred.add(item)
            probability = catalogue_share * distribution.probabilities[item]
            items[position], is_explored[position] = item, True
            propensities[position] = compute_inclusion(probability + bonus * (item in runners_up))
    return SampledList(items, propensities, is_explored)
