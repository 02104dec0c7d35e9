"""Trains the MLP ranker with a softmax over each query's candidates.

Training starts from the features' initial weights and regularises towards them, with a strength
that decreases with the query count. On a small log, the ranker stays close to that linear score.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dclmdb_ext.methods.blend.ranking_data import RankingDataset
from dclmdb_ext.model.components import Feature
from dclmdb_ext.ops.csr import to_tensor
from dclmdb_ext.ranking.mlp import HIDDEN_UNITS, MLPRanker, MLPWeights

_MIN_STEPS, _MAX_STEPS, _EPOCHS, _BATCH_SIZE, _LEARNING_RATE = 200, 2000, 15, 128, 0.02
_LINEAR_WEIGHT_DECAY, _HIDDEN_WEIGHT_DECAY = 3.0, 6.0  # each is divided by the number of queries
_MIN_TREND_SCALE = 0.5  # the minimum standardisation scale of trend features, which are logarithms
_NOISE_STD = 0.2  # input noise, in standard deviations of each feature


def create_initial_ranker(features: Sequence[Feature]) -> MLPRanker:
    """Return a linear ranker that uses the initial weight of each of `features`."""
    weights = np.array([feature.initial_weight for feature in features], np.float32)
    return MLPRanker.from_linear_weights(tuple(feature.name for feature in features), weights)


def train_mlp_ranker(
    datasets: Sequence[RankingDataset], features: Sequence[Feature], seed: int, device: torch.device
) -> MLPRanker:
    """Return the trained ranker, or the initial one if there are no queries."""
    initial = create_initial_ranker(features)
    if not sum(len(dataset.users) for dataset in datasets):
        return initial
    _, inputs, corrections, labels, _ = RankingDataset.concatenate(datasets)
    sample_rows = slice(None, None, len(inputs) // 1024 + 1)
    sample = inputs[sample_rows][corrections[sample_rows] > -np.inf]
    means, scales = sample.mean(0), sample.std(0) + np.float32(0.01)
    # If all items have about the same age, a new item's trend features would be hundreds of
    # standard deviations from the mean, so their scale has a lower bound.
    is_trend = np.array([feature.group == "trend" for feature in features])
    scales[is_trend] = scales[is_trend].clip(min=_MIN_TREND_SCALE)
    labels /= labels.sum(1).mean()
    offsets = inputs @ initial.weights.linear_weight + corrections
    inputs -= means
    inputs /= scales
    # Trend features are constant per item within a cutoff; noise stops the ranker memorising items.
    rng, width = np.random.default_rng(seed), len(features)
    for column in np.flatnonzero(is_trend):
        inputs[..., column] += _NOISE_STD * rng.standard_normal(labels.shape, np.float32)

    packed = np.zeros((width + 2, HIDDEN_UNITS + 1), np.float32)
    is_varying = np.ptp(sample, 0)[:, None] > 0  # a constant feature has no gradient signal
    _view_weights(packed).hidden_weight[:] = (
        rng.normal(0, width**-0.5, (width, HIDDEN_UNITS)) * is_varying
    )
    tensors = [to_tensor(array, device) for array in (packed, inputs, offsets, labels)]
    trained = _view_weights(_run_adam(rng, *tensors).cpu().numpy())
    hidden_weight = trained.hidden_weight / scales[:, None]
    weights = MLPWeights(
        initial.weights.linear_weight + trained.linear_weight / scales,
        hidden_weight,
        trained.hidden_bias - means @ hidden_weight,
        trained.output_weight.copy(),
    )
    return MLPRanker(initial.feature_names, weights, means)


def _view_weights(packed: Tensor | np.ndarray) -> MLPWeights:
    """Return the MLP weights as views of `packed`, so that Adam updates a single matrix."""
    return MLPWeights(packed[:-2, -1], packed[:-2, :-1], packed[-2, :-1], packed[-1, :-1])


def _run_adam(
    rng: np.random.Generator, packed: Tensor, inputs: Tensor, offsets: Tensor, labels: Tensor
) -> Tensor:
    """Run Adam directly, because importing torch.optim takes longer than this training loop."""
    count, mean, variance = len(inputs), torch.zeros_like(packed), torch.zeros_like(packed)
    weight_decay = torch.full_like(packed, 2 * _HIDDEN_WEIGHT_DECAY / count)
    _view_weights(weight_decay).linear_weight[:] = 2 * _LINEAR_WEIGHT_DECAY / count
    _view_weights(weight_decay).hidden_bias[:] = 0
    gradient = torch.zeros_like(packed)
    weights, weight_gradients = _view_weights(packed), _view_weights(gradient)
    steps = int(np.clip(_EPOCHS * count / _BATCH_SIZE, _MIN_STEPS, _MAX_STEPS))
    batches = np.stack(
        [rng.choice(count, min(_BATCH_SIZE, count), replace=False) for _ in range(steps)]
    )
    for step, batch in enumerate(to_tensor(batches, inputs.device)):
        _compute_gradients(
            weights,
            weight_gradients,
            *(x.index_select(0, batch) for x in (inputs, offsets, labels)),
        )
        total = gradient.addcmul(weight_decay, packed)
        mean.lerp_(total, 0.1)
        variance.lerp_(total.square_(), 0.01)
        denominator = (variance / (1 - 0.99 ** (step + 1))).sqrt_().add_(1e-8)
        packed.addcdiv_(
            mean, denominator, value=-_LEARNING_RATE * (1 - step / steps) / (1 - 0.9 ** (step + 1))
        )
    return packed


def _compute_gradients(
    weights: MLPWeights, gradients: MLPWeights, inputs: Tensor, offsets: Tensor, labels: Tensor
) -> None:
    """Write the gradients of the mean cross-entropy with respect to `weights` to `gradients`."""
    scores, activations = weights.run_forward(inputs := inputs.flatten(0, 1))
    probabilities = scores.view_as(offsets).add_(offsets).softmax(1)
    score_gradients = (probabilities * labels.sum(1, keepdim=True) - labels).view(-1) / len(labels)
    gradients.output_weight[:], gradients.linear_weight[:] = (
        score_gradients @ activations,
        score_gradients @ inputs,
    )
    unit_gradients = activations.sign_().mul_(score_gradients[:, None])
    gradients.hidden_weight[:] = inputs.T @ unit_gradients * weights.output_weight
    gradients.hidden_bias[:] = unit_gradients.sum(0) * weights.output_weight
