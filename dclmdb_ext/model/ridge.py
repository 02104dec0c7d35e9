"""Ridge regression, for fold-in, updates, cold-start items and EASE."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dclmdb_ext.runtime.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

_CONJUGATE_GRADIENT_STEPS = 25


class LinearModel(NamedTuple):
    coefficients: np.ndarray  # [features, outputs], or [features] for one output
    intercept: np.ndarray

    def predict(self, features: Any) -> np.ndarray:
        """Return the outputs for [rows, features] inputs."""
        return features @ self.coefficients + self.intercept


def fit_ridge(
    features: Any,
    targets: np.ndarray,
    sample_weights: np.ndarray | None = None,
    l2: float | None = None,
) -> LinearModel:
    """Fit a linear model with an unpenalised intercept.

    Args:
        features: [rows, features]. A SciPy sparse array is not centred, and needs `l2`.
        targets: [rows] or [rows, outputs].
        sample_weights: [rows], for dense features.
        l2: The penalty. By default it grows with the ratio of features to rows.
    """
    if not isinstance(features, np.ndarray):
        assert l2 is not None and sample_weights is None
        intercept = targets.mean(0)
        return LinearModel(_solve_sparse(features, targets - intercept, l2), intercept)
    weights = np.ones(len(features)) if sample_weights is None else sample_weights.astype(float)
    feature_mean, target_mean = (np.average(x, 0, weights) for x in (features, targets))
    weighted = (features - feature_mean).T * weights
    gram = weighted @ (features - feature_mean)
    if l2 is None:
        l2 = gram.diagonal().mean() * max(1e-4, 0.1 * (len(gram) / len(features)) ** 2) + 1e-12
    coefficients = np.linalg.solve(
        gram + l2 * np.eye(len(gram)), weighted @ (targets - target_mean)
    )
    intercept = np.asarray(target_mean - feature_mean @ coefficients, np.float32)
    return LinearModel(coefficients.astype(np.float32), intercept)


def _solve_sparse(features: Any, targets: np.ndarray, l2: float) -> np.ndarray:
    """Run conjugate gradients on all outputs at once; SciPy's solver takes one at a time."""
    residual, transposed = features.T @ targets, features.T.tocsr()
    solution, direction = np.zeros_like(residual), residual.copy()
    squared_norm = (residual * residual).sum(0)
    for _ in range(_CONJUGATE_GRADIENT_STEPS):
        product = transposed @ (features @ direction) + l2 * direction
        step = squared_norm / np.maximum((direction * product).sum(0), 1e-30)
        solution += step * direction
        residual -= step * product
        previous_norm, squared_norm = squared_norm, (residual * residual).sum(0)
        direction = residual + squared_norm / np.maximum(previous_norm, 1e-30) * direction
    return solution


def regress_columns(gram: "Tensor", l2: float) -> np.ndarray:
    """Regress each column of a matrix on all its other columns, given its Gram matrix.

    Returns:
        The [columns, columns] coefficients, with a zero diagonal.

    Raises:
        InputError: If `l2` is too small for the system to be solved.
    """
    import torch

    factor = gram.clone()
    factor.diagonal().add_(l2)
    factor, failure = torch.linalg.cholesky_ex(factor)
    if failure:
        raise InputError(
            f"`l2={l2:g}` is too small to solve for the item-to-item weights; increase `l2`"
        )
    coefficients = torch.cholesky_inverse(factor).T  # symmetric; the transpose is contiguous
    coefficients /= -coefficients.diagonal().clone()
    coefficients.diagonal().zero_()
    return coefficients.cpu().contiguous().numpy()
