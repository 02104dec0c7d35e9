"""A ranker with one hidden layer and a linear skip connection."""

import dataclasses
from typing import Any, NamedTuple, Self

import numpy as np

from dclmdb_ext.model.user_encoders import compute_softmax
from dclmdb_ext.model.validation import check_floats
from dclmdb_ext.model.vector_index import SearchBackend
from dclmdb_ext.ranking.ranker import Ranker

HIDDEN_UNITS = 32  # the kernel keeps the hidden units in registers
_NEWTON_DAMPING = 2
_PROXIMAL_WEIGHT = 100  # L2 penalty towards the previous weights, in units of one query's Hessian
_MAX_SCORE_CHANGE = 4.0  # the trust region of one fine-tuning step, in log odds
_STEP_SIZES = (1, 0.5, 0.25, 0.125, 0)


class MLPWeights(NamedTuple):
    """The forward pass, on NumPy arrays or on torch tensors."""

    linear_weight: Any  # [features]
    hidden_weight: Any  # [features, units]
    hidden_bias: Any  # [units]
    output_weight: Any  # [units]

    def compute_preactivations(self, features: Any) -> Any:
        """Return the [..., units] inputs of the hidden layer's ReLU."""
        preactivations = features @ self.hidden_weight
        preactivations += self.hidden_bias
        return preactivations

    def run_forward(self, features: Any) -> tuple[Any, Any]:
        """Return the [...] scores and the [..., units] hidden activations."""
        activations = self.compute_preactivations(features).clip(min=0)
        return features @ self.linear_weight + activations @ self.output_weight, activations


@dataclasses.dataclass(frozen=True, eq=False)
class MLPRanker(Ranker):
    feature_names: tuple[str, ...]
    weights: MLPWeights
    feature_means: np.ndarray  # [features]: the baseline for score contributions

    @classmethod
    def from_linear_weights(cls, feature_names: tuple[str, ...], weights: np.ndarray) -> Self:
        """Return a ranker whose score is the weighted sum of the features."""
        hidden = np.zeros((len(weights), HIDDEN_UNITS), np.float32)
        parameters = MLPWeights(weights, hidden, hidden[0].copy(), hidden[0].copy())
        return cls(feature_names, parameters, np.zeros_like(weights))

    def predict_scores(self, features: np.ndarray, backend: SearchBackend) -> np.ndarray:
        if backend.kernels is None:
            return self.weights.run_forward(features)[0]
        return backend.kernels.predict_mlp(features, *self.weights, backend.threads)

    def compute_contributions(self, features: np.ndarray) -> tuple[float, np.ndarray]:
        """Attribute each hidden unit's change proportionally to its inputs, so the sum is exact."""
        weights, mean, features = (
            self.weights,
            self.feature_means.astype(float),
            features.astype(float),
        )
        baseline, baseline_activations = weights.run_forward(mean)
        input_changes = weights.compute_preactivations(features) - weights.compute_preactivations(
            mean
        )
        output_changes = weights.run_forward(features)[1] - baseline_activations
        slopes = np.divide(
            output_changes,
            input_changes,
            out=np.zeros_like(input_changes),
            where=input_changes != 0,
        )
        gradients = (
            weights.linear_weight + (slopes * weights.output_weight) @ weights.hidden_weight.T
        )
        return float(baseline), (features - mean) * gradients

    def fine_tune(self, features: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> Self:
        """Take one damped Newton step on the last layer, for a softmax over each query."""
        weights, labels = self.weights, labels / labels.sum(1).mean()
        probabilities = compute_softmax(scores)
        inputs = np.concatenate([features, weights.run_forward(features)[1]], -1)
        centred = (inputs - probabilities[:, None] @ inputs).reshape(-1, inputs.shape[-1])
        expected_labels = (probabilities * labels.sum(1, keepdims=True)).reshape(-1, 1)
        hessian = (centred.T @ (centred * expected_labels)).astype(float)
        penalty = _PROXIMAL_WEIGHT * np.diag(hessian.diagonal() / len(labels) + 0.01)
        step = np.linalg.solve(_NEWTON_DAMPING * hessian + penalty, labels.ravel() @ centred)
        step *= _select_step_size(scores, (centred @ step).reshape(scores.shape), labels)
        linear_step, output_step = np.split(step.astype(np.float32), [features.shape[-1]])
        weights = weights._replace(
            linear_weight=weights.linear_weight + linear_step,
            output_weight=weights.output_weight + output_step,
        )
        return dataclasses.replace(self, weights=weights)

    def validate(self, user_count: int, item_count: int) -> None:
        width = len(self.feature_names)
        shapes = [width], [width, HIDDEN_UNITS], [HIDDEN_UNITS], [HIDDEN_UNITS]
        for (name, array), shape in zip(self.weights._asdict().items(), shapes, strict=True):
            check_floats(name, array, *shape)
        check_floats("feature_means", self.feature_means, width)


def _select_step_size(scores: np.ndarray, changes: np.ndarray, labels: np.ndarray) -> float:
    """Return the multiple of `changes` in the trust region with the lowest cross-entropy.

    A confident ranker has a nearly singular Hessian, so a full Newton step can invert its order.
    """
    max_change = np.abs(changes[np.isfinite(scores)]).max()
    max_size = _MAX_SCORE_CHANGE / max(max_change, _MAX_SCORE_CHANGE)

    def compute_loss(size: float) -> float:
        probabilities = compute_softmax(scores + size * changes)
        return -(labels * np.log(probabilities + 1e-30)).sum()

    return min((max_size * size for size in _STEP_SIZES), key=compute_loss)
