"""The ranker's training data: candidates at a time cutoff, labelled by later interactions."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.data.history import UserHistory
from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.data.recency import is_dominated_by_bulk_import
from dclmdb_ext.data.split import Split
from dclmdb_ext.data.splitting import Part, Splitter
from dclmdb_ext.model.queries import QueryBatch
from dclmdb_ext.model.vector_index import SearchBackend
from dclmdb_ext.ranking.two_stage import TwoStageScorer, compute_labels
from dclmdb_ext.runtime.process_group import ProcessGroup

_CUTOFF_SHARE = 0.125  # the fraction of positives that each earlier cutoff holds out
_SAMPLE_SIZE = 64  # sampled candidates per query


class RankingDataset(NamedTuple):
    """Sampled candidates for each query whose candidates include a held-out positive."""

    users: np.ndarray  # [queries]
    features: np.ndarray  # [queries, sample, features]
    corrections: np.ndarray  # [queries, sample]: minus the log of the inclusion probability
    labels: np.ndarray  # [queries, sample]
    items: np.ndarray  # [queries, sample]

    @classmethod
    def concatenate(cls, datasets: Sequence["RankingDataset"]) -> "RankingDataset":
        """Return the queries of all `datasets`, in new arrays."""
        return cls(*map(np.concatenate, zip(*datasets, strict=True)))

    def take_queries(self, rows: np.ndarray | slice) -> "RankingDataset":
        """Return the queries selected by `rows`."""
        return RankingDataset(*(array[rows] for array in self))

    def select_users(self, users: np.ndarray) -> "RankingDataset":
        """Return the queries of `users`."""
        return self.take_queries(np.isin(self.users, users))


def gather_ranking_data(
    datasets: Sequence[RankingDataset], group: ProcessGroup
) -> list[RankingDataset]:
    """Return all ranks' `datasets` on rank 0, with distinct user indices, and [] elsewhere."""
    own = [x._replace(users=x.users * group.size + group.rank) for x in datasets]
    return [data for rank_datasets in group.gather(own) for data in rank_datasets]


def find_eligible_users(dataset: Dataset) -> np.ndarray:
    """Return the users with both a history and validation positives."""
    if dataset.validation is None:
        return np.zeros(0, np.int64)
    lengths = dataset.history.positives.count_per_user()
    return np.flatnonzero(
        lengths * dataset.validation.ground_truth.count_per_user()[: len(lengths)]
    )


def has_usable_times(dataset: Dataset) -> bool:
    """Return whether recency effects learned from `dataset` will generalise to later data."""
    if (times := dataset.history.positives.times) is None:
        return False
    later_times = dataset.validation_times if dataset.validation_is_later else None
    return dataset.process_group.run_on_primary(
        lambda: later_times is None or not is_dominated_by_bulk_import(times, later_times)
    )


def build_validation_queries(
    dataset: Dataset, users: np.ndarray, backend: SearchBackend, has_repeats: bool
) -> QueryBatch:
    """Return the queries whose ground truth is the validation positives of `users`."""
    assert dataset.validation
    positives, validation = dataset.history.positives, dataset.validation
    queries = QueryBatch.from_users(
        backend, users, UserHistory(positives, validation.excluded_items), dataset.event_log
    )
    if (
        not has_repeats
        or dataset.validation_is_later
        or positives.contains(validation.ground_truth).any()
    ):
        return queries
    # The split holds out whole (user, item) pairs, so history items can never be positive labels.
    return queries.replace_exclusions(
        queries.history.excluded_items.merge(queries.history.positives)
    )


def build_ranking_dataset(
    scorer: TwoStageScorer,
    queries: QueryBatch,
    users: np.ndarray,
    targets: InteractionMatrix,
    rng: np.random.Generator,
) -> RankingDataset:
    """Generate, label and sample the candidates of `queries`, whose positives are `targets`."""
    chunks = []
    for rows, candidates, features in scorer.generate_candidates(queries):
        labels = compute_labels(candidates, targets.take_users(rows).compact())
        scores = np.where(
            candidates < 0, -np.inf, scorer.ranker.predict_scores(features, queries.backend)
        )
        kept_rows = np.flatnonzero(labels.any(1))
        columns, probabilities = _sample_candidates(scores[kept_rows], labels[kept_rows] > 0, rng)
        sample = kept_rows[:, None], columns
        corrections = np.where(candidates[sample] < 0, -np.inf, -np.log(probabilities))
        chunks.append(
            RankingDataset(
                users[rows][kept_rows],
                features[sample],
                corrections.astype(np.float32),
                (labels[sample] / probabilities).astype(np.float32),
                candidates[sample],
            )
        )
    return RankingDataset.concatenate(chunks)


def _sample_candidates(
    scores: np.ndarray, is_positive: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return priority-sampled column indices of `scores`, and their inclusion probabilities."""
    weights = np.exp((scores - scores.max(1, keepdims=True)) / 2) + 0.02 * (scores > -np.inf)
    weights[is_positive] = 5
    priorities = weights / (1 - rng.random(weights.shape, np.float32))
    order = np.argsort(-priorities, 1)[:, : _SAMPLE_SIZE + 1]
    threshold = np.take_along_axis(priorities, order[:, -1:], 1)
    sampled = np.take_along_axis(weights, order[:, :-1], 1)
    return order[:, :-1], np.divide(
        sampled, threshold, out=np.ones_like(sampled), where=sampled < threshold
    )


def split_at_earlier_cutoff(dataset: Dataset, rng: np.random.Generator) -> Dataset:
    """Split a timestamped log at an earlier cutoff, with the later rows as the validation part."""
    log = dataset.event_log
    if log.propensities is not None:
        log = log.select(log.propensities == 0)
    assert log.times is not None
    splitter = Splitter(log, dataset.preprocessing, rng, dataset.process_group)
    return Split(
        event_log=log,
        labels=splitter.split_by_time(log.times, {Part.VALIDATION: _CUTOFF_SHARE}),
        preprocessing=dataset.preprocessing,
        user_ids=dataset.user_ids,
        item_ids=dataset.item_ids,
        catalogue=dataset.catalogue,
        user_attributes=dataset.user_attributes,
        kind="time",
        process_group=dataset.process_group,
    ).build_dataset(Part.NORMAL, validated=True)


def iterate_earlier_cutoffs(dataset: Dataset, rng: np.random.Generator) -> Iterator[Dataset]:
    """Yield the log split at successively earlier cutoffs, while it has eligible users."""
    while dataset.event_log.times is not None:
        dataset = split_at_earlier_cutoff(dataset, rng)
        has_users = dataset.process_group.is_true_on_any(len(find_eligible_users(dataset)))
        if not (has_users and dataset.is_trainable and has_usable_times(dataset)):
            return
        yield dataset
