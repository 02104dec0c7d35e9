"""Calibrates the weights of the cold-start signals on held-out warm items."""

from typing import NamedTuple

import numpy as np

from dclmdb_ext.features.cold_items import (
    MAX_RANKER_GAIN,
    FeatureImputer,
    compute_imputation_inputs,
)
from dclmdb_ext.inference.model import Model
from dclmdb_ext.model.queries import QueryBatch
from dclmdb_ext.model.ridge import fit_ridge
from dclmdb_ext.model.vector_index import SearchBackend
from dclmdb_ext.pipeline.content_features import ContentEncoder
from dclmdb_ext.ranking.two_stage import TwoStageScorer
from dclmdb_ext.retrieval.content import compute_item_directions, compute_signals

_FOLD_SHARE, _MAX_FOLDS, _MAX_HELD_OUT_ITEMS, _MAX_FOLD_USERS = 5, 2, 1200, 800
_WEIGHT_DECAY = 5.0  # regularises the standardised signals' weights towards their initial values
_CUTOFF, _PAIR_COUNT, _CANDIDATE_COUNT, _REFERENCE_COUNT = 20, 10, 60, 9
_SINGLE_SIGNAL_SHARES = (0.0, 0.5, 0.8, 1.0)
# Candidate scales of `FeatureImputer.neighbour_slopes`, in order of preference.
_NEIGHBOUR_SCALES = (0.5, 0.15, 0.0)
# The ranker is used if it keeps this fraction of the content score's recall.
_MIN_KEPT_RECALL = 0.99


class Calibration(NamedTuple):
    """The calibration result, whose fields are documented in `ColdStartItemModel`."""

    weights: np.ndarray
    intercept: float
    imputer: FeatureImputer | None


class _Fold(NamedTuple):
    users: np.ndarray  # users with a positive among `items`
    items: np.ndarray
    nearest_items: np.ndarray  # each item's nearest neighbour outside `items`
    signals: np.ndarray  # [users, items, signals]
    labels: np.ndarray  # [users, items]; each row sums to 1
    initial_weights: np.ndarray


def calibrate_signals(
    model: Model, encoder: ContentEncoder, learnt_items: np.ndarray, backend: SearchBackend
) -> Calibration:
    """Return weights whose recall on held-out items is at least that of the best single signal.

    The weighted sum is scaled to the scores of the model for those items. For a two-stage model
    the result also has an imputer for the ranker's features, unless that lowers the recall.
    """
    rng = np.random.default_rng(0)
    shuffled = rng.permutation(learnt_items)
    size = int(np.clip(len(shuffled) // _FOLD_SHARE, 1, _MAX_HELD_OUT_ITEMS))
    fold_count = min(_MAX_FOLDS, len(shuffled), _MAX_HELD_OUT_ITEMS // size)
    folds = [
        _build_fold(model, encoder, learnt_items, np.sort(items), backend, rng)
        for items in shuffled[: fold_count * size].reshape(fold_count, size)
    ]
    weights, best_signal = _select_weights(folds)

    # Cold and warm items compete at the top ranks, so sample equal numbers of each user's
    # top-scoring items and random items.
    fold, scorer = folds[0], model.scorer
    predictions = fold.signals @ weights
    top = np.argsort(1e6 * fold.labels - predictions, 1)[:, : min(_PAIR_COUNT, max(size // 4, 1))]
    sampled = np.hstack([top, rng.integers(size, size=top.shape)])
    queries = QueryBatch.from_users(backend, fold.users, model.history, model.event_log)
    scores = scorer.score_items(queries, fold.items[sampled], scorer.prior)
    sampled_predictions = np.take_along_axis(predictions, sampled, 1)
    x, y = _center_rows(sampled_predictions), _center_rows(scores)
    min_covariance = 0.05 * np.linalg.norm(x) * np.linalg.norm(y)
    slope = np.float32(max((x * y).sum(), min_covariance) / ((x * x).sum() + 1e-9) or 1.0)
    imputer, intercept = None, float(scores.mean() - slope * sampled_predictions.mean())
    if isinstance(scorer, TwoStageScorer):
        imputer = _fit_imputer(
            scorer, queries, fold, slope * predictions, intercept, sampled, best_signal
        )
    return Calibration(slope * weights, intercept, imputer)


def _build_fold(
    model: Model,
    encoder: ContentEncoder,
    learnt_items: np.ndarray,
    items: np.ndarray,
    backend: SearchBackend,
    rng: np.random.Generator,
) -> _Fold:
    positives, columns = model.history.positives, np.full(model.shape[1], -1)
    columns[items] = np.arange(len(items))
    entries = np.flatnonzero((columns >= 0)[positives.items])
    users = np.unique(positives.indptr.searchsorted(entries, "right") - 1)
    users = np.sort(rng.permutation(users)[:_MAX_FOLD_USERS])
    histories = positives.drop_values().take_users(users)
    is_held_out = columns[histories.items] >= 0
    labels = np.zeros((len(users), len(items)), np.float32)
    labels[histories.get_row_indices()[is_held_out], columns[histories.items[is_held_out]]] = 1

    remaining = np.setdiff1d(learnt_items, items) if len(learnt_items) > 1 else learnt_items
    content, profiles, _ = encoder.compute_content(remaining, items)
    histories, directions = histories.select(~is_held_out), compute_item_directions(model.scorer)
    signals = compute_signals(content, profiles, items, histories, histories, directions, backend)
    return _Fold(
        users,
        items,
        content.neighbours[:, 0],
        np.stack(np.broadcast_arrays(*signals), -1, dtype=np.float32),
        labels / labels.sum(1, keepdims=True),
        np.array([x.initial_weight for x in profiles.signals], np.float32),
    )


def _center_rows(values: np.ndarray) -> np.ndarray:
    return values - values.mean(1, keepdims=True)


def _compute_recall(scores: np.ndarray, labels: np.ndarray, item_count: int) -> float:
    """Return recall@k summed over the rows of `scores`, with k at most `item_count // 10 + 1`."""
    cutoff = min(_CUTOFF, item_count // 10 + 1)
    top = np.argpartition(-scores, cutoff - 1, 1)[:, :cutoff]
    return float(np.take_along_axis(labels, top, 1).sum())


def _select_weights(folds: list[_Fold]) -> tuple[np.ndarray, int]:
    """Return the signal weights and the index of the best single signal.

    The weights are interpolated towards that signal until their recall is at least as high.
    """

    def compute_recall(weights: np.ndarray) -> float:
        return sum(_compute_recall(x.signals @ weights, x.labels, len(x.items)) for x in folds)

    signals = folds[0].signals
    scales = np.maximum(signals.reshape(-1, signals.shape[-1])[::7].std(0), 1e-3)
    weights = _fit_softmax_weights(folds, scales)
    singles = np.diag(np.float32((signals[:64] @ weights).std() + 1e-3) / scales)
    best = int(np.argmax([compute_recall(x) for x in singles]))
    mixes = (
        np.float32(1 - x) * weights + np.float32(x) * singles[best] for x in _SINGLE_SIGNAL_SHARES
    )
    min_recall = compute_recall(singles[best])
    return next(x for x in mixes if compute_recall(x) >= min_recall), best


def _fit_softmax_weights(folds: list[_Fold], scales: np.ndarray) -> np.ndarray:
    """Minimise the cross-entropy of a softmax over each user's held-out items."""
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    initial, user_count = folds[0].initial_weights * scales, sum(len(x.users) for x in folds)

    def compute_loss(scaled_weights: np.ndarray) -> tuple[float, np.ndarray]:
        deviation = scaled_weights - initial
        loss, gradient = _WEIGHT_DECAY * deviation @ deviation, 2 * _WEIGHT_DECAY * deviation
        for fold in folds:
            signals = fold.signals.reshape(-1, len(scales))
            logits = signals @ (scaled_weights / scales).astype(np.float32)
            log_probabilities = log_softmax(logits.reshape(fold.labels.shape), 1)
            loss -= (fold.labels * log_probabilities).sum(dtype=np.float64)
            gradient += (np.exp(log_probabilities) - fold.labels).ravel() @ signals / scales
        return loss / user_count, gradient / user_count

    result = minimize(compute_loss, initial.astype(float), jac=True, method="L-BFGS-B", tol=1e-5)
    return (result.x / scales).astype(np.float32)


def _fit_imputer(
    scorer: TwoStageScorer,
    queries: QueryBatch,
    fold: _Fold,
    content_scores: np.ndarray,
    intercept: float,
    sampled: np.ndarray,
    best_signal: int,
) -> FeatureImputer | None:
    """Regress the features of the `sampled` columns of `fold`, and validate the ranker on them."""
    references = np.argsort(-scorer.popularity, kind="stable")[:_REFERENCE_COUNT].astype(np.int32)
    size, top = len(fold.items), np.argsort(-content_scores, 1)[:, :_CANDIDATE_COUNT]
    inputs, top_inputs = (
        compute_imputation_inputs(
            scorer.compute_features, queries, references, fold.nearest_items[x]
        )
        for x in (sampled, top)
    )
    scores, top_scores = (np.take_along_axis(content_scores, x, 1) for x in (sampled, top))
    top_labels = np.take_along_axis(fold.labels, top, 1)
    targets = scorer.compute_features(queries, fold.items[sampled]) - inputs.typical

    def compute_slopes(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        x = _center_rows(x)
        return ((x * y).sum((0, 1)) / ((x * x).sum((0, 1)) + 1e-6)).astype(np.float32)

    residuals = targets - scores[..., None] * compute_slopes(scores[..., None], targets)
    neighbour_slopes = compute_slopes(inputs.deviations, residuals).clip(0, 1)
    min_recall = max(
        _MIN_KEPT_RECALL * _compute_recall(top_scores, top_labels, size),
        _compute_recall(fold.signals[..., best_signal], fold.labels, size),
    )
    for scale in map(np.float32, _NEIGHBOUR_SCALES):
        residuals = targets - scale * neighbour_slopes * inputs.deviations
        content_slopes = compute_slopes(scores[..., None], residuals)
        means = (residuals - scores[..., None] * content_slopes).mean(1)
        regression = fit_ridge(inputs.typical[:, 0], means, l2=0.05 * len(means) + 10)
        imputer = FeatureImputer(
            reference_items=references,
            typical_weights=regression.coefficients
            + np.eye(len(scorer.features), dtype=np.float32),
            intercepts=regression.intercept,
            content_slopes=content_slopes,
            neighbour_slopes=scale * neighbour_slopes,
        )
        features = imputer.impute_features(top_inputs, top_scores)
        ranker_scores = scorer.ranker.predict_scores(features, queries.backend)
        ranker_scores = np.minimum(ranker_scores, top_scores + intercept + MAX_RANKER_GAIN)
        if _compute_recall(ranker_scores, top_labels, size) >= min_recall:
            return imputer
    return None
