"""The part of `blend` that predicts the next event: its components, data and validation tests."""

from typing import Any

import numpy as np

from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.evaluation.next_click import NextClickSample
from dclmdb_ext.features.embedding import EmbeddingFeatures
from dclmdb_ext.features.last_items import LastItems
from dclmdb_ext.features.neighbours import NeighbourFeatures
from dclmdb_ext.features.recurrent import RecurrentFeatures
from dclmdb_ext.features.transitions import LastItemFeatures, TransitionTable
from dclmdb_ext.methods.blend.ranker_training import create_initial_ranker
from dclmdb_ext.methods.blend.ranking_data import RankingDataset, build_ranking_dataset
from dclmdb_ext.methods.recurrent.settings import POPULARITY_WEIGHT
from dclmdb_ext.model.base_scorer import Dial
from dclmdb_ext.model.components import get_fields
from dclmdb_ext.model.scorer import Scorer
from dclmdb_ext.model.vector_index import SearchBackend
from dclmdb_ext.ranking.next_click import NextClickScorer, SessionAwareScorer
from dclmdb_ext.ranking.two_stage import TwoStageScorer, collect_features
from dclmdb_ext.retrieval.sources import EmbeddingRetriever, NeighbourRetriever
from dclmdb_ext.retrieval.transitions import TransitionRetriever

_TRANSITION_WINDOW = 3
_MAX_TRAINING_EVENTS, _MAX_TEST_EVENTS = 16384, 2048
_LONG_TERM_RETRIEVERS = EmbeddingRetriever, NeighbourRetriever
_MAX_TRAINING_REQUEST_EVENTS = 24  # longer sessions are truncated, for the recurrent model only
_MIN_ORDER_Z_SCORE = 3


def has_informative_order(dataset: Dataset, backend: SearchBackend) -> bool:
    """Return whether a user's last item predicts their next item better than a random past item."""
    if dataset.validation is None or dataset.validation.event_log is None:
        return False
    sample, rng = (
        NextClickSample(dataset, dataset.validation, _MAX_TEST_EVENTS),
        np.random.default_rng(0),
    )
    transitions = TransitionTable.from_dataset(dataset, _TRANSITION_WINDOW)
    last_items, gains = LastItems.from_dataset(dataset), np.zeros(len(sample))
    for indices, queries in sample.iterate_batches(backend, 1):
        positives, targets = queries.positives, sample.targets[indices, None]
        random_items = positives.items[rng.integers(positives.indptr[:-1], positives.indptr[1:])]
        last, random = (
            np.sqrt(transitions.get_weights_to(targets, sources))
            for sources in (last_items.get_query_items(queries).latest_items, random_items)
        )
        gains[indices] = last - random
    gains = dataset.process_group.concatenate(gains)
    return bool(gains.sum() > _MIN_ORDER_Z_SCORE * np.linalg.norm(gains))


def assemble_next_click_scorer(
    scorer: TwoStageScorer, dataset: Dataset, recurrent: Scorer
) -> NextClickScorer:
    """Return a scorer with `scorer`'s components, the sequence components and an initial ranker."""
    transitions = TransitionTable.from_dataset(dataset, _TRANSITION_WINDOW)
    last_items, by_type = LastItems.from_dataset(dataset), {type(x): x for x in scorer.feature_sets}
    neighbours, embeddings = by_type[NeighbourFeatures], by_type[EmbeddingFeatures]
    assert isinstance(neighbours, NeighbourFeatures) and isinstance(embeddings, EmbeddingFeatures)
    feature_sets = (
        *scorer.feature_sets,
        LastItemFeatures(last_items, transitions, neighbours.neighbours, embeddings),
        RecurrentFeatures(recurrent, scorer.statistics, last_items),
    )
    retrievers = scorer.retrievers
    # Within a session, these retrievers add almost no new candidates.
    if dataset.split_kind != "leave-one-out":
        retrievers = tuple(x for x in retrievers if not isinstance(x, _LONG_TERM_RETRIEVERS))
    retrievers += (
        EmbeddingRetriever(recurrent, scorer.statistics, POPULARITY_WEIGHT),
        TransitionRetriever(transitions, last_items),
    )
    fields: dict[str, Any] = get_fields(scorer) | {
        "retrievers": retrievers,
        "feature_sets": feature_sets,
        "ranker": create_initial_ranker(collect_features(feature_sets)),
    }
    return NextClickScorer(**fields)


def attach_next_click_scorer(scorer: TwoStageScorer, next_click: NextClickScorer) -> TwoStageScorer:
    """Return a scorer that routes requests with events to `next_click`, and others to `scorer`."""
    return SessionAwareScorer(**get_fields(scorer), next_click=next_click)


def build_next_click_data(
    scorer: NextClickScorer,
    dataset: Dataset,
    users: np.ndarray,
    backend: SearchBackend,
    rng: np.random.Generator,
) -> list[RankingDataset]:
    """Return the labelled candidates for a sample of the validation events of `users`."""
    assert dataset.validation
    sample, datasets = NextClickSample(dataset, dataset.validation, _MAX_TRAINING_EVENTS, users), []
    for indices, queries in sample.iterate_batches(backend, _MAX_TRAINING_REQUEST_EVENTS):
        targets = InteractionMatrix.from_single_items(sample.targets[indices])
        datasets.append(build_ranking_dataset(scorer, queries, sample.users[indices], targets, rng))
    return datasets


def compute_next_click_ndcg(
    scorer: TwoStageScorer, dataset: Dataset, users: np.ndarray, backend: SearchBackend
) -> float:
    """Return the mean NDCG on a sample of the validation events of `users`."""
    assert dataset.validation
    sample = NextClickSample(dataset, dataset.validation, _MAX_TEST_EVENTS, users)
    lists = sample.rank_items(scorer, [Dial()], backend, _MAX_TRAINING_REQUEST_EVENTS)[0]
    total = dataset.process_group.compute_sum(float(sample.compute_ndcg(lists).sum()))
    return total / max(sample.total_count, 1)
