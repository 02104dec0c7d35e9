"""Selects the hyperparameters of candidate generation on validation data."""

from typing import NamedTuple

import numpy as np

from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.evaluation.evaluator import sample_users
from dclmdb_ext.evaluation.metrics import NOT_RANKED, find_ranks
from dclmdb_ext.evaluation.search import GridSearch, run_search
from dclmdb_ext.features.item_statistics import ItemStatistics
from dclmdb_ext.methods.blend.ranking_data import build_validation_queries, find_eligible_users
from dclmdb_ext.methods.blend.side_components import SideConfig
from dclmdb_ext.model.scorer import Scorer
from dclmdb_ext.model.vector_index import SearchBackend
from dclmdb_ext.retrieval.sources import MIN_SEARCH_DEPTH, EmbeddingRetriever

_POPULARITY_WEIGHTS = (0.7, 1.0, 0.4, 1.4)  # ties are resolved in favour of the first value
_MAX_SELECTION_USERS = 2048


class RetrievalParams(NamedTuple):
    """Retrieval hyperparameters, documented in `EmbeddingRetriever` and `TwoStageScorer`.

    `side` lists the attributes, context and exposure that are used.
    """

    popularity_weight: float = 0.7
    trend_index: int = 0
    popularity_correction: float = 0.0
    side: SideConfig = SideConfig()


def select_retrieval_params(
    dataset: Dataset, base: Scorer, statistics: ItemStatistics, backend: SearchBackend
) -> RetrievalParams:
    """Return the parameters that best predict the validation part, or defaults if there is none."""
    if dataset.validation is None:
        return RetrievalParams()
    targets, group = dataset.validation.ground_truth, dataset.process_group
    user_weights = (1 / targets.count_per_user().clip(1, 20))[targets.get_row_indices()]
    demand = np.bincount(targets.items, user_weights, dataset.validation.item_count)
    demand = group.compute_sum(demand.astype(float))
    rankings = np.argsort(-statistics.trends.T, kind="stable")[:, :50]
    params = RetrievalParams(
        trend_index=int(
            (demand[rankings] / np.log2(np.arange(rankings.shape[1]) + 2)).sum(1).argmax()
        )
    )
    if dataset.is_intervened:
        correction = _estimate_popularity_correction(
            dataset.popularity, group.compute_sum(targets.count_per_item(dataset.shape[1]))
        )
        params = params._replace(popularity_correction=correction)
    users = sample_users(find_eligible_users(dataset), _MAX_SELECTION_USERS, group)
    if not group.is_true_on_any(len(users)):
        return params

    queries, targets = (
        build_validation_queries(dataset, users, backend, statistics.has_repeats),
        targets.take_users(users),
    )
    priors = np.stack(
        [EmbeddingRetriever(base, statistics, weight).priors[0] for weight in _POPULARITY_WEIGHTS]
    )
    lists = dict(
        zip(
            _POPULARITY_WEIGHTS,
            base.rank_items(queries, min(MIN_SEARCH_DEPTH, base.item_count), priors).items,
            strict=True,
        )
    )
    recall_shares = (1 / targets.count_per_user())[targets.get_row_indices()]
    result = run_search(
        GridSearch(lists),
        lambda weight: group.compute_sum(
            recall_shares[find_ranks(lists[weight], targets) != NOT_RANKED].sum()
        ),
    )
    return params._replace(popularity_weight=result.best.candidate)


def _estimate_popularity_correction(popularity: np.ndarray, held_out_counts: np.ndarray) -> float:
    """Return 1 - s, where s is the exponent at which (popularity + 1)^s best fits the counts."""
    log_popularity, counts = np.log1p(popularity.astype(float)), held_out_counts[: len(popularity)]

    def compute_log_likelihood(power: float) -> float:
        return power * (counts * log_popularity).sum() - counts.sum() * np.log(
            np.exp(power * log_popularity).sum()
        )

    return round(float(1 - max(np.linspace(1, 0, 6), key=compute_log_likelihood)), 1)
