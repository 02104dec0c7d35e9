"""Ranker queries with one to three events, for logs with few short histories.

Without these queries, the ranker would extrapolate from long histories to cold-start users.
"""

import numpy as np

from dclmdb_ext.data.contexts import build_held_out_contexts
from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.data.history import UserHistory, append_positives
from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.data.recency import find_reference_time
from dclmdb_ext.methods.blend.ranking_data import RankingDataset, build_ranking_dataset
from dclmdb_ext.model.queries import QueryBatch
from dclmdb_ext.model.vector_index import SearchBackend
from dclmdb_ext.ranking.two_stage import TwoStageScorer

_MAX_HISTORY_LENGTH = 3
_TARGET_SHARE = 0.15  # the share of short histories among the ranker's queries
_MAX_QUERY_COUNT = 2048


def build_short_history_data(
    dataset: Dataset,
    scorer: TwoStageScorer,
    users: np.ndarray,
    query_count: int,
    backend: SearchBackend,
    rng: np.random.Generator,
) -> list[RankingDataset]:
    """Return anonymous queries with a user's first few validation positives as the history.

    The user's remaining validation positives are the labels.

    Args:
        dataset: The training data and its validation part.
        scorer: Generates the candidates and their features.
        users: The users of the ranker's ordinary validation queries.
        query_count: The number of ordinary queries, over all cutoffs.
        backend: The kernels to search with.
        rng: Samples the users, the history lengths and the candidates.

    Returns:
        A list of one dataset, or an empty list if `users` already has enough short histories.
    """
    assert dataset.validation
    lengths = dataset.history.positives.count_per_user()[users]
    missing_share = _TARGET_SHARE - np.mean(lengths <= _MAX_HISTORY_LENGTH)
    positives = _order_validation_positives(dataset, rng)
    eligible = np.flatnonzero(positives.count_per_user() > 1)
    max_count = _MAX_QUERY_COUNT // dataset.process_group.size
    count = min(int(missing_share * query_count), len(eligible), max_count)
    if count <= 0:
        return []
    users = np.sort(rng.choice(eligible, count, replace=False))
    positives = positives.take_users(users).compact()
    rows = positives.get_row_indices()
    lengths = rng.integers(1, np.minimum(positives.count_per_user(), _MAX_HISTORY_LENGTH + 1))
    is_history = np.arange(len(rows)) - positives.indptr[rows] < lengths[rows]
    events = positives.select(is_history)
    targets = InteractionMatrix.from_pairs(rows[~is_history], positives.items[~is_history], count)

    # A user's training items cannot be validation positives, so they must not be negatives.
    excluded = dataset.validation.excluded_items.take_users(users).compact()
    empty, times = InteractionMatrix.create_empty(count), dataset.history.positives.times
    if times is not None:
        empty = empty._replace(times=times[:0])
    reference_time = None if times is None else find_reference_time(times)
    queries = QueryBatch(
        backend, append_positives(UserHistory(empty, excluded), events, reference_time)
    )
    queries.contexts = build_held_out_contexts(dataset, dataset.validation, users)
    return [build_ranking_dataset(scorer, queries, users, targets, rng)]


def _order_validation_positives(dataset: Dataset, rng: np.random.Generator) -> InteractionMatrix:
    """Return the validation positives on known items, in time order (shuffled if untimed)."""
    assert dataset.validation
    positives = dataset.validation.ground_truth.compact().drop_values()
    if (log := dataset.validation.event_log) is None:
        order = np.lexsort([rng.random(len(positives.items)), positives.get_row_indices()])
        ordered = positives._replace(items=positives.items[order])
    else:
        ordered = log.sort_chronologically().to_interactions().drop_values()
        is_first = np.zeros(len(ordered.items), bool)
        is_first[np.unique(ordered.get_pair_keys(), return_index=True)[1]] = True
        ordered = ordered.select(is_first & positives.contains(ordered))
    return ordered.select(ordered.items < dataset.shape[1])
