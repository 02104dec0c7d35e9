"""Item-to-item transition counts, and the features of a query's last items."""

import dataclasses
from typing import Any, Self

import numpy as np

from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.data.event_log import EventLog
from dclmdb_ext.data.interactions import MAX_INDEX_COUNT, InteractionMatrix
from dclmdb_ext.data.sequences import count_later_entries, extract_sequences, find_max_length
from dclmdb_ext.data.splicing import find_rows_with_items
from dclmdb_ext.features.embedding import EmbeddingFeatures
from dclmdb_ext.features.last_items import LAST_ITEM_COUNT, LastItems
from dclmdb_ext.features.neighbours import ItemNeighbours, NeighbourTable
from dclmdb_ext.features.reference_kernels import get_kernels, rank_entries
from dclmdb_ext.features.sharded_pairs import Neighbours, all_gather_rows, reduce_scatter_rows
from dclmdb_ext.model.components import Feature, FeatureSet
from dclmdb_ext.model.delta import MAX_PATCHED_SHARE, InteractionDelta
from dclmdb_ext.model.queries import QueryBatch
from dclmdb_ext.runtime.row_buffers import replace_rows

_MAX_PAIR_COUNT = 24_000_000  # above this many pairs, only each user's latest events are counted
_WEIGHT_SCALE = 300  # scales probabilities to the range in which log1p is sensitive
RECENCY_WEIGHTS = np.float32(_WEIGHT_SCALE * 0.6 ** np.arange(LAST_ITEM_COUNT))
_LATEST_WEIGHTS = np.float32(_WEIGHT_SCALE * (np.arange(LAST_ITEM_COUNT) == 0))


@dataclasses.dataclass(frozen=True, eq=False)
class TransitionTable(NeighbourTable):
    """The probability of each item's most frequent successors."""

    window: int  # a successor at distance d <= window has weight 1 / d
    max_count: int  # the maximum number of successors per item
    max_length: int | None = None  # the events counted per user; None if it was not stored

    @classmethod
    def from_dataset(cls, dataset: Dataset, window: int, max_count: int = 100) -> Self:
        """Count the transitions between the positives of `dataset`."""
        item_count, group = dataset.shape[1], dataset.process_group
        max_length = _choose_max_length(dataset, window)
        sequences = extract_sequences(dataset.event_log, dataset.preprocessing, max_length)
        counts = _count_transitions(sequences, np.arange(item_count), item_count, window)
        sources = np.arange(group.rank, item_count, group.size)
        targets, weights = _select_successors(
            reduce_scatter_rows(counts, group), sources, dataset.popularity, max_count
        )
        targets, weights = all_gather_rows(targets, group), all_gather_rows(weights, group)
        return cls(targets, weights, window, max_count, max(group.all_gather(max_length)))

    def apply_update(self, delta: InteractionDelta) -> Self:
        """Recompute the rows of the items whose successors have changed."""
        dataset, item_count, previous_log = delta.dataset, delta.item_count, delta.previous_log
        max_length = _choose_max_length(dataset, self.window)
        if (
            previous_log is None
            or len(delta.changed_users) > MAX_PATCHED_SHARE * dataset.shape[0]
            or (max_length, self.max_count) != (self.max_length, self.targets.shape[1])
        ):
            return self.from_dataset(dataset, self.window, self.max_count)

        def count_transitions(log: EventLog, sources: np.ndarray) -> Any:
            sequences = extract_sequences(log, dataset.preprocessing, max_length)
            return _count_transitions(sequences, sources, item_count, self.window)

        before, after = (
            x.take_users(delta.changed_users) for x in (previous_log, dataset.event_log)
        )
        items = np.union1d(before.items, after.items)
        difference = count_transitions(after, items) - count_transitions(before, items)
        new_items = np.arange(len(self.targets), item_count)
        sources = np.union1d(items[np.diff(difference.indptr) > 0], new_items)
        users = find_rows_with_items(dataset.event_log, sources, item_count)
        counts = count_transitions(dataset.event_log.take_users(users), sources)
        targets, weights = _select_successors(counts, sources, dataset.popularity, self.max_count)
        return dataclasses.replace(
            self,
            targets=replace_rows(self.targets, sources, targets, item_count),
            weights=replace_rows(self.weights, sources, weights, item_count),
        )


def _choose_max_length(dataset: Dataset, window: int) -> int:
    """Return the number of latest events counted per user, or `MAX_INDEX_COUNT` for all."""
    log = dataset.event_log
    max_total = dataset.process_group.compute_quota(len(log.items), _MAX_PAIR_COUNT // window)
    return find_max_length(log.indptr, max_total) if len(log.items) > max_total else MAX_INDEX_COUNT


def _count_transitions(
    sequences: InteractionMatrix, sources: np.ndarray, item_count: int, window: int
) -> Any:
    """Return the [sources, items] weighted counts of successors, as a SciPy CSR array."""
    from scipy.sparse import csr_array

    source_rows = np.full(item_count, -1, np.int32)
    source_rows[sources] = np.arange(len(sources))
    items, rows = sequences.items, source_rows[sequences.items]
    later_counts = count_later_entries(sequences) * (rows >= 0)
    counts = csr_array((len(sources), item_count), dtype=np.float32)
    for distance in range(1, window + 1):
        starts = np.flatnonzero(later_counts >= distance)
        starts = starts[items[starts] != items[starts + distance]]
        values = np.full(len(starts), 1 / distance, np.float32)
        counts += csr_array((values, (rows[starts], items[starts + distance])), counts.shape)
    return counts


def _select_successors(
    counts: Any, sources: np.ndarray, popularity: np.ndarray, max_count: int
) -> Neighbours:
    """Return the most frequent successors of `sources` and their probabilities."""
    totals, entries, width = counts.sum(1) + 1, counts.tocoo(), min(max_count, len(popularity))
    # Among equal counts, the more popular successor is kept.
    keys = entries.data + 1e-4 * np.log1p(popularity[entries.col], dtype=float)
    kept, ranks = rank_entries(entries.row, entries.col, keys, width)
    targets = np.repeat(sources.astype(np.int32)[:, None], width, 1)
    weights, rows = np.zeros(targets.shape, np.float32), entries.row[kept]
    targets[rows, ranks] = entries.col[kept]
    weights[rows, ranks] = entries.data[kept] / totals[rows]
    return targets, weights


@dataclasses.dataclass(frozen=True, eq=False)
class LastItemFeatures(FeatureSet):
    """Transition, co-occurrence and embedding features relative to the most recent items."""

    last_items: LastItems
    transitions: TransitionTable
    neighbours: ItemNeighbours
    embeddings: EmbeddingFeatures

    features = (
        Feature("last_transition", "sequence", 0.2),
        Feature("recent_transition", "sequence", 0.3),
        Feature("two_hop_transition", "sequence"),
        Feature("last_neighbour", "sequence"),
        Feature("last_items_neighbour", "sequence"),
        Feature("last_two_hop_neighbour", "sequence"),
        Feature("last_cosine", "sequence"),
        Feature("last_items_max_cosine", "sequence"),
        Feature("last_item_popularity", "activity"),
    )

    def compute_features(self, queries: QueryBatch, candidates: np.ndarray) -> np.ndarray:
        last, threads = self.last_items.get_query_items(queries), queries.backend.threads
        kernels, latest = get_kernels(queries.backend), last.latest_items
        weights = last.broadcast_weights(_LATEST_WEIGHTS), last.broadcast_weights(RECENCY_WEIGHTS)
        blocks = [
            kernels.compute_neighbour_features(
                last.matrix, *weights, table.targets, table.weights, candidates, threads
            )
            for table in (self.transitions, self.neighbours)
        ]
        blocks.append(self.embeddings.compare_items(queries, latest, last.matrix, candidates))
        blocks.append(self.embeddings.statistics.log_popularity[latest, None, None])
        return kernels.concatenate_features(blocks, candidates, threads)
