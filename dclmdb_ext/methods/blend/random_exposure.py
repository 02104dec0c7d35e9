"""Trains the ranker to predict a click on an item that is shown at random."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.data.impressions import drop_random_pairs, group_by_pair, mark_random_rows
from dclmdb_ext.data.interactions import build_indptr
from dclmdb_ext.methods.blend.ranking_data import RankingDataset
from dclmdb_ext.methods.blend.side_components import (
    RankerTrainer,
    SideConfig,
    attach_side_components,
    describe_side_config,
    get_side_config,
    select_columns,
    select_side_config,
)
from dclmdb_ext.model.components import Feature
from dclmdb_ext.model.queries import QueryBatch
from dclmdb_ext.model.vector_index import SearchBackend
from dclmdb_ext.ranking.ranker import Ranker
from dclmdb_ext.ranking.two_stage import TwoStageScorer

_FOLD_COUNT, _QUERY_SIZE, _MAX_QUERIES = 4, 32, 16384
_MIN_QUERIES, _MIN_Z_SCORE = 40, 2
_MAX_WEIGHT_QUANTILE = 0.95  # larger inverse propensities are clipped, which bounds the variance

# Trains embeddings on a dataset, and returns a function that assembles scorers from them.
ScorerFactory = Callable[[Dataset], Callable[[Dataset], TwoStageScorer]]


class _RandomQueries(NamedTuple):
    """Each query has one user's randomised impressions, including a click and a non-click."""

    users: np.ndarray
    items: np.ndarray  # [queries, size] int32, padded with -1
    corrections: np.ndarray  # sampling corrections, as in `RankingDataset.corrections`
    labels: np.ndarray


def train_on_random_rows(
    scorer: TwoStageScorer,
    dataset: Dataset,
    create_assembler: ScorerFactory,
    train_ranker: RankerTrainer,
    backend: SearchBackend,
    rng: np.random.Generator,
) -> tuple[TwoStageScorer, list[str]]:
    """Return `scorer` with a ranker for random exposure, if that is better on held-out users.

    A user's features are computed without their own randomised impressions, by cross-fitting
    over users.

    Args:
        scorer: Assembled from `dataset`, with the ranker that was trained on the organic log.
        dataset: The training data, which includes randomised impressions.
        create_assembler: Trains the base method.
        train_ranker: Trains a ranker.
        backend: The kernels to score with.
        rng: Draws the folds and the queries.

    Returns:
        The scorer, and notes for the user.
    """
    queries = _build_queries(dataset, rng)
    if len(np.unique(queries.users)) < _MIN_QUERIES:
        return scorer, [
            f"the random rows do not train the ranker: fewer than {_MIN_QUERIES} users have both a "
            "click and a miss among them"
        ]
    assemble = create_assembler(drop_random_pairs(dataset, np.ones(dataset.shape[0], bool)))
    offered = SideConfig.from_dataset(dataset, get_side_config(scorer).segment_columns)
    folds, data, ordinary_scores = rng.permutation(dataset.shape[0]) % _FOLD_COUNT, [], []
    for fold in range(_FOLD_COUNT):
        reduced = drop_random_pairs(dataset, folds == fold)
        users, items, corrections, labels = (x[folds[queries.users] == fold] for x in queries)
        batch = QueryBatch.from_users(backend, users, reduced.history, reduced.event_log)
        ordinary = assemble(reduced)
        ordinary_scores.append(
            scorer.ranker.predict_scores(ordinary.compute_features(batch, items), backend)
        )
        full = attach_side_components(ordinary, reduced, offered)
        data.append(
            RankingDataset(users, full.compute_features(batch, items), corrections, labels, items)
        )

    def train_from_zero_weights(
        data: Sequence[RankingDataset], features: Sequence[Feature]
    ) -> Ranker:
        """Train from zero weights, as the default initial weights encode exposure bias."""
        return train_ranker(data, [x._replace(initial_weight=0.0) for x in features])

    offered = get_side_config(full)
    used = select_side_config(offered, data, full.features, train_from_zero_weights, backend)
    debiased = attach_side_components(scorer, dataset, used)
    data, features = select_columns(data, full.features, debiased.features), debiased.features
    gains = []
    for held_out, training in ((slice(2), slice(2, None)), (slice(2, None), slice(2))):
        test, ranker = (
            RankingDataset.concatenate(data[held_out]),
            train_from_zero_weights(data[training], features),
        )
        losses = _compute_losses(ranker.predict_scores(test.features, backend), test)
        baseline = _compute_calibrated_losses(np.concatenate(ordinary_scores[held_out]), test)
        gains.append(np.bincount(test.users, baseline - losses))
    by_user = np.concatenate(gains)
    if by_user.sum() <= _MIN_Z_SCORE * np.linalg.norm(by_user):
        return scorer, ["a ranker trained on the random rows is no better on them, and is not used"]
    debiased = dataclasses.replace(
        debiased, ranker=train_from_zero_weights(data, features), is_debiased=True
    )
    note = f"the ranker learnt from {np.count_nonzero(queries.items >= 0):,} randomly shown rows"
    return debiased, [note, *describe_side_config(dataset, offered, used)]


def _build_queries(dataset: Dataset, rng: np.random.Generator) -> _RandomQueries:
    rows = dataset.event_log.select(mark_random_rows(dataset.event_log))
    assert rows.propensities is not None
    pairs, weights = group_by_pair(rows, dataset), 1 / rows.propensities[rows.mark_pair_starts()]
    weights = np.minimum(weights, np.quantile(weights, _MAX_WEIGHT_QUANTILE)) / np.median(weights)
    users = pairs.get_row_indices()
    order = np.lexsort([rng.random(len(users)), users])
    query_counts = -(-pairs.count_per_user() // _QUERY_SIZE)
    query_users = np.arange(pairs.user_count).repeat(query_counts)
    columns, numbers = np.divmod(np.arange(len(users)) - pairs.indptr[users], query_counts[users])
    entries = np.full((len(query_users), _QUERY_SIZE), -1)
    entries[build_indptr(query_users, pairs.user_count)[users] + numbers, columns] = order
    clicks = np.append(pairs.weights, np.float32(0))[entries]
    kept = np.flatnonzero((clicks.sum(1) > 0) & (clicks.sum(1) < (entries >= 0).sum(1)))
    kept = np.sort(rng.permutation(kept)[:_MAX_QUERIES])
    entries, clicks = entries[kept], clicks[kept]
    return _RandomQueries(
        query_users[kept],
        np.append(pairs.items, np.int32(-1))[entries],
        np.append(np.log(weights), np.float32(-np.inf)).astype(np.float32)[entries],
        (clicks * weights[entries] / np.sqrt(clicks.sum(1, keepdims=True))).astype(np.float32),
    )


def _compute_losses(scores: np.ndarray, data: RankingDataset) -> np.ndarray:
    log_probabilities = log_softmax(scores + data.corrections, 1)
    return -(data.labels * np.where(data.labels > 0, log_probabilities, 0)).sum(1)


def _compute_calibrated_losses(scores: np.ndarray, data: RankingDataset) -> np.ndarray:
    """Return the losses of the baseline `scores` at the best softmax temperature.

    The calibration ensures that a lower loss reflects a better ranking, not a better score scale.
    """
    result = minimize_scalar(lambda x: _compute_losses(x * scores, data).sum(), bounds=(0, 3))
    return _compute_losses(result.x * scores, data)
