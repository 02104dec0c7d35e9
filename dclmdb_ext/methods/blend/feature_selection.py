"""Forward selection of groups of features for a softmax over each query's candidates."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import chdtrc, softmax

_MAX_P_VALUE = 0.01
_MIN_GAIN = 5e-4  # the minimum gain, in nats per label, that justifies a feature's latency


class QuadraticModel(NamedTuple):
    """The first and second derivatives of the log-likelihood with respect to feature weights."""

    gradient: np.ndarray
    hessian: np.ndarray  # the Hessian of the loss
    covariance: np.ndarray  # the gradient's covariance, clustered by user and by item
    label_sum: float


def build_quadratic_model(
    features: np.ndarray,
    scores: np.ndarray,
    labels: np.ndarray,
    users: np.ndarray,
    items: np.ndarray,
) -> QuadraticModel:
    """Build a second-order approximation of the log-likelihood around the current scores.

    Args:
        features: [queries, n, features].
        scores: [queries, n], with minus infinity for padding.
        labels: [queries, n] weights of the chosen candidates.
        users: [queries] indices.
        items: [queries, n] indices.
    """
    probabilities = softmax(scores, 1).astype(np.float32)
    centred = (features - probabilities[:, None] @ features).reshape(-1, features.shape[-1])
    expected = (probabilities * labels.sum(1, keepdims=True)).ravel()
    residuals, covariance = labels.ravel() - expected, np.zeros(2 * centred.shape[1:])
    for clusters in (users.repeat(items.shape[1]), items.ravel().clip(0)):
        sums = csr_array((residuals, (clusters, np.arange(len(clusters))))) @ centred
        covariance += sums.T @ sums
    hessian = (centred.T @ (centred * expected[:, None])).astype(float)
    hessian += np.diag(1e-5 * hessian.diagonal() + 1e-6)
    return QuadraticModel(sums.sum(0, float), hessian, covariance, float(labels.sum()))


def compute_gain(model: QuadraticModel, columns: Sequence[int], given: Sequence[int]) -> float:
    """Return the gain in nats from adding `columns` to `given`, or 0 if it is not significant."""
    projection = np.eye(len(model.gradient))[columns]
    projection[:, given] -= np.linalg.solve(
        model.hessian[np.ix_(given, given)], model.hessian[np.ix_(given, columns)]
    ).T
    gradient = projection @ model.gradient
    hessian, covariance = (projection @ x @ projection.T for x in (model.hessian, model.covariance))
    statistic = gradient @ np.linalg.pinv(covariance, 1e-8, hermitian=True) @ gradient
    gain = gradient @ np.linalg.solve(hessian, gradient) / (2 * model.label_sum)
    is_significant = chdtrc(len(columns), max(statistic, 0)) < _MAX_P_VALUE
    return float(gain) if is_significant and gain >= _MIN_GAIN else 0.0


def select_groups[T](
    model: QuadraticModel, groups: Mapping[T, Sequence[int]], given: Sequence[int] = ()
) -> list[T]:
    """Greedily add the feature group with the largest significant gain, and return the groups."""
    selected: list[T] = []
    while remaining := [name for name in groups if name not in selected]:
        columns = [*given, *(column for name in selected for column in groups[name])]
        gains = [compute_gain(model, groups[name], columns) for name in remaining]
        if not any(gains):
            break
        selected.append(remaining[int(np.argmax(gains))])
    return selected
