"""Off-policy estimation of a target policy's click rate from a logging policy's impressions.

Clicks follow the position-based model: an item's attraction times the examination probability of
its position. That probability is `position ** -decay`, and `decay` is fitted on the explored
impressions, whose items do not depend on their positions.
"""

from typing import NamedTuple

import numpy as np
from scipy import stats

_GROUP_COUNT = 40  # the number of user groups in the jackknife
_FOLD_COUNT = 5  # for cross-fitting the reward model
_PRIOR_STRENGTH = 10.0  # the reward model's pseudo-impressions for each item
_DECAYS = np.linspace(0, 2, 201)
_MIN_DECAY_CLICKS = 30  # the minimum number of exploration clicks for fitting the position bias


class Impressions(NamedTuple):
    """Logged impressions, as arrays of equal length."""

    requests: np.ndarray  # the index of the list
    items: np.ndarray  # non-negative indices
    positions: np.ndarray  # list positions, counting from 0
    propensities: np.ndarray  # the probability that the list contains the item
    is_explored: np.ndarray
    clicks: np.ndarray  # 0 or 1


class Estimate(NamedTuple):
    """Clicks per impression, with a 95% interval."""

    value: float
    low: float
    high: float


class OffPolicyResult(NamedTuple):
    logged: Estimate  # the logging policy's own click rate
    snips: Estimate  # self-normalised inverse propensity scoring
    doubly_robust: Estimate
    effective_sample_size: float  # computed from the importance weights, in impressions
    matched_count: int  # logged impressions that the target's lists also contain
    support: float  # the mean importance weight; about 1 if the log covers all target items
    position_decay: float


def estimate_click_rate(
    impressions: Impressions, target_lists: np.ndarray, request_users: np.ndarray
) -> OffPolicyResult:
    """Estimates the target policy's clicks per impression.

    The intervals come from a jackknife over groups of users, which repeats the fit of the position
    bias. They are Clopper-Pearson intervals at the equivalent binomial sample size (Korn and
    Graubard), since a normal interval is too narrow when a few large weights dominate. If the
    weights clearly sum to less than the target's impression count, the missing share is unobserved,
    and the intervals allow it any click rate.

    Args:
        impressions: The log, with at least one impression.
        target_lists: [requests, k], the target's items for each logged request, padded with -1.
        request_users: [requests], a non-negative index of each request's user.

    Returns:
        The estimates. If no impression matches a target list, they are NaN with interval (0, 1).
    """
    estimator = _Estimator(impressions, target_lists, request_users)
    groups, (values, weights, decay) = np.unique(estimator.request_groups), estimator.compute(-1)
    replicates = np.array([estimator.compute(x)[0] for x in groups if len(groups) > 1])
    variances = np.full(3, np.nan) if len(groups) < 2 else (len(groups) - 1) * replicates.var(0)
    effective_size = float(weights.sum() ** 2 / np.square(weights).sum()) if len(weights) else 0.0
    sizes = len(impressions.clicks), effective_size, effective_size
    logged, snips, doubly_robust = (
        build_rate_interval(value, variance, size, len(groups))
        for value, variance, size in zip(values, variances, sizes, strict=True)
    )
    target_count = max(np.count_nonzero(target_lists >= 0), 1)
    support, support_error = (x / target_count for x in (weights.sum(), np.linalg.norm(weights)))
    unobserved = float(max(1 - support - 3 * support_error, 0))
    snips, doubly_robust = (
        Estimate(x.value, x.low * (1 - unobserved), x.high * (1 - unobserved) + unobserved)
        for x in (snips, doubly_robust)
    )
    return OffPolicyResult(
        logged, snips, doubly_robust, effective_size, len(weights), float(support), decay
    )


def build_rate_interval(
    value: float, variance: float, max_sample_size: float, group_count: int
) -> Estimate:
    """Returns the Korn-Graubard 95% interval of a rate whose variance came from a jackknife."""
    if not np.isfinite([value, variance]).all():
        return Estimate(float(value), 0.0, 1.0)
    rate = float(np.clip(value, 0, 1))
    size = rate * (1 - rate) / variance if variance and 0 < rate < 1 else np.inf
    size = min(size, max_sample_size)
    size *= (stats.norm.ppf(0.975) / stats.t.ppf(0.975, group_count - 1)) ** 2
    successes, failures = rate * size, (1 - rate) * size
    low = stats.beta.ppf(0.025, successes, failures + 1) if successes else 0.0
    high = stats.beta.ppf(0.975, successes + 1, failures) if failures else 1.0
    return Estimate(rate, float(low), float(high))


class _Estimator:
    """Stores sums per user group, so that the jackknife can omit any one group."""

    def __init__(
        self, impressions: Impressions, target_lists: np.ndarray, request_users: np.ndarray
    ) -> None:
        users = np.unique(request_users, return_inverse=True)[1]
        self.request_groups = np.random.default_rng(0).permutation(users.max() + 1)[users]
        self.request_groups %= _GROUP_COUNT
        groups, clicks = self.request_groups[impressions.requests], impressions.clicks.astype(float)
        width = max(target_lists.shape[1], impressions.positions.max() + 1)
        self._log_positions = np.log1p(np.arange(width))

        def sum_by_position(
            groups: np.ndarray, positions: np.ndarray, values: np.ndarray | None = None
        ) -> np.ndarray:
            sums = np.bincount(groups * width + positions, values, _GROUP_COUNT * width)
            return sums.reshape(_GROUP_COUNT, width)

        def sum_impressions(values: np.ndarray | None) -> np.ndarray:
            return sum_by_position(groups, impressions.positions, values)

        self._shown, self._clicks = sum_impressions(None), sum_impressions(clicks)
        self._explored = sum_impressions(impressions.is_explored.astype(float))
        self._explored_clicks = sum_impressions(clicks * impressions.is_explored)

        target_requests, target_positions = np.nonzero(target_lists >= 0)
        target_items = target_lists[target_requests, target_positions]
        target_groups = self.request_groups[target_requests]
        _, matches, target_matches = np.intersect1d(
            impressions.requests.astype(np.int64) << 32 | impressions.items,
            target_requests << 32 | target_items,
            return_indices=True,
        )
        self._matches = Impressions(*(column[matches] for column in impressions))
        self._match_groups = groups[matches]
        self._match_positions = target_positions[target_matches]

        decay = self._fit_decay(np.ones(_GROUP_COUNT, bool))
        exposures = np.exp(-decay * self._log_positions)[impressions.positions]
        predictions = _predict_attraction(
            impressions, exposures, groups, matches, target_items, target_groups
        )
        self._match_predictions = predictions[target_matches]
        self._targets = sum_by_position(target_groups, target_positions)
        self._target_predictions = sum_by_position(target_groups, target_positions, predictions)

    def _fit_decay(self, is_included: np.ndarray) -> float:
        """Maximises the Poisson likelihood of the explored impressions' clicks."""
        shown, clicks = (x[is_included].sum(0) for x in (self._explored, self._explored_clicks))
        if self._explored_clicks.sum() < _MIN_DECAY_CLICKS or not clicks.any():
            return 0.0
        log_examination = -np.outer(_DECAYS, self._log_positions)
        scores = log_examination @ clicks - clicks.sum() * np.log(np.exp(log_examination) @ shown)
        return float(_DECAYS[scores.argmax()])

    def compute(self, omitted_group: int) -> tuple[list[float], np.ndarray, float]:
        """Returns the logged, SNIPS and doubly robust rates, the weights and the position decay."""
        is_included = np.arange(_GROUP_COUNT) != omitted_group
        decay, mask = self._fit_decay(is_included), self._match_groups != omitted_group
        examination = np.exp(-decay * self._log_positions)
        logged = self._clicks[is_included].sum() / max(self._shown[is_included].sum(), 1)
        weights = 1 / self._matches.propensities[mask]
        if not len(weights):
            return [logged, np.nan, np.nan], weights, decay
        attractions = self._matches.clicks[mask] / examination[self._matches.positions[mask]]
        examined_weights = weights * examination[self._match_positions[mask]]
        targets = self._targets[is_included].sum(0)
        mean_examination = targets @ examination / targets.sum()
        snips = mean_examination * np.average(attractions, weights=examined_weights)
        direct = self._target_predictions[is_included].sum(0) @ examination / targets.sum()
        residuals = attractions - self._match_predictions[mask]
        correction = mean_examination * np.average(residuals, weights=examined_weights)
        return [logged, snips, direct + correction], weights, decay


def _predict_attraction(
    impressions: Impressions,
    exposures: np.ndarray,
    groups: np.ndarray,
    matches: np.ndarray,
    target_items: np.ndarray,
    target_groups: np.ndarray,
) -> np.ndarray:
    """Predicts each target item's attraction from the other folds of users.

    The prediction is the item's smoothed click rate, scaled to fit the matched impressions.
    """
    item_count = max(impressions.items.max(), target_items.max(initial=0)) + 1
    predictions = np.zeros(len(target_items))
    for fold in range(_FOLD_COUNT):
        is_training = groups % _FOLD_COUNT != fold
        items, training_matches = impressions.items[is_training], matches[is_training[matches]]
        clicks = np.bincount(items, impressions.clicks[is_training], item_count)
        if not (clicks.any() and len(training_matches)):
            continue
        exposure = np.bincount(items, exposures[is_training], item_count)
        prior = clicks.sum() / exposure.sum()
        rates = (clicks + _PRIOR_STRENGTH * prior) / (exposure + _PRIOR_STRENGTH)
        expected = rates[impressions.items[training_matches]] @ exposures[training_matches]
        scale = (impressions.clicks[training_matches].sum() + 1) / (expected + 1)
        is_predicted = target_groups % _FOLD_COUNT == fold
        predictions[is_predicted] = scale * rates[target_items[is_predicted]]
    return predictions
