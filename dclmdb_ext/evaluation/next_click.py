"""The next-click protocol: each held-out event is predicted from its user's earlier events.

A query is what `recommend_for(the user's earlier held-out items, user=)` would build. A
user's first held-out event is covered only by the standard metrics, unless the split is
leave-one-out.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dclmdb_ext.data.contexts import build_held_out_contexts
from dclmdb_ext.data.dataset import Dataset, HeldOut
from dclmdb_ext.data.event_log import EventLog
from dclmdb_ext.data.history import UserHistory, append_positives
from dclmdb_ext.data.interactions import InteractionMatrix, filter_indptr
from dclmdb_ext.data.recency import find_reference_time
from dclmdb_ext.data.sequences import count_later_entries
from dclmdb_ext.evaluation.evaluator import sample_users
from dclmdb_ext.model.base_scorer import BaseScorer, Dial
from dclmdb_ext.model.queries import QueryBatch
from dclmdb_ext.model.vector_index import SearchBackend

CUTOFF = 10
# Limits on the number of history entries in the queries: per batch, and in total.
_MAX_BATCH_ENTRIES, _MAX_TOTAL_ENTRIES = 1 << 20, 1 << 24


class NextClickBatch(NamedTuple):
    """A batch of held-out events, with the queries that predict them.

    The events agree in whether their user is known and has earlier held-out events.
    """

    indices: np.ndarray  # indices into the sample
    queries: QueryBatch


class NextClickSample:
    """A uniform sample of held-out events, each the first of its (user, item) pair.

    Attributes:
        users: The user of each event.
        targets: The item of each event, which may be absent from the training data.
        earlier_counts: The number of held-out events on known items before each event.
        total_count: The number of events of all ranks.
    """

    def __init__(
        self,
        dataset: Dataset,
        held_out: HeldOut,
        max_count: int,
        users: np.ndarray | None = None,
    ) -> None:
        """Sample at most `max_count` events, and fewer if the histories are very long.

        Args:
            dataset: The model's training data.
            held_out: The split part that follows the training data.
            max_count: The size of the sample.
            users: The users to sample from, or None for all.
        """
        assert held_out.event_log is not None
        self._dataset, later = dataset, held_out.event_log.sort_chronologically().to_interactions()
        self._history = UserHistory(
            dataset.history.positives.pad_users(later.user_count), held_out.excluded_items
        )
        is_known, row_users = later.items < dataset.shape[1], later.get_row_indices()
        self._known_events = later.select(is_known)
        earlier_counts = filter_indptr(np.arange(len(is_known)), is_known)
        earlier_counts -= self._known_events.indptr[row_users]
        rows = np.sort(np.unique(later.get_pair_keys(), return_index=True)[1])
        is_eligible = held_out.ground_truth.contains(later)
        lengths = self._history.positives.count_per_user()[row_users]
        is_eligible &= (lengths if dataset.split_kind == "leave-one-out" else earlier_counts) > 0
        rows = rows[is_eligible[rows]]
        if users is not None:
            rows = rows[np.isin(row_users[rows], users)]
        sizes = earlier_counts + lengths
        group = dataset.process_group
        row_count, entry_count = map(group.compute_sum, (len(rows), int(sizes[rows].sum())))
        affordable_count = row_count * _MAX_TOTAL_ENTRIES // max(entry_count, 1)
        rows = sample_users(rows, min(max_count, affordable_count), group)
        self.total_count = group.compute_sum(len(rows))
        self.users, self.targets = row_users[rows], later.items[rows]
        self.earlier_counts, self._sizes = earlier_counts[rows], sizes[rows]
        self._contexts = build_held_out_contexts(dataset, held_out, self.users, self.targets)

    def __len__(self) -> int:
        return len(self.users)

    def iterate_batches(
        self, backend: SearchBackend, max_request_events: int | None = None
    ) -> Iterator[NextClickBatch]:
        """Yield the sampled events and their queries in batches.

        `max_request_events` limits how many of the latest held-out events a sequence model reads.
        """
        is_known = self._history.positives.count_per_user()[self.users] > 0
        kinds = 2 * is_known + (self.earlier_counts > 0)
        keys = 4 * (self._sizes.cumsum() // _MAX_BATCH_ENTRIES) + kinds
        for key in np.unique(keys):
            indices = np.flatnonzero(keys == key)
            queries = QueryBatch.from_users(
                backend, self.users[indices], self._history, self._dataset.event_log
            )
            queries.contexts = self._contexts and [self._contexts[i] for i in indices]
            if not is_known[indices[0]]:
                queries.users = None
            if self.earlier_counts[indices[0]]:
                queries = self._add_events(queries, indices, max_request_events)
            yield NextClickBatch(indices, queries)

    def _add_events(
        self, queries: QueryBatch, indices: np.ndarray, max_request_events: int | None
    ) -> QueryBatch:
        counts = self.earlier_counts[indices]
        indptr = np.concatenate([[0], counts.cumsum()])
        offsets = (self._known_events.indptr[self.users[indices]] - indptr[:-1]).repeat(counts)
        events = InteractionMatrix(
            indptr, self._known_events.items[np.arange(indptr[-1]) + offsets]
        )
        times = self._dataset.sampled_times
        reference_time = None if times is None else find_reference_time(times)
        queries = queries.replace_history(append_positives(queries.history, events, reference_time))
        if max_request_events:
            events = events.select(count_later_entries(events) < max_request_events)
        queries.request_events = EventLog(events.indptr, events.items)
        return queries

    def rank_items(
        self,
        scorer: BaseScorer,
        dials: list[Dial],
        backend: SearchBackend,
        max_request_events: int | None = None,
    ) -> np.ndarray:
        """Return the [dials, events, k] lists of `scorer`, where k is at most `CUTOFF`."""
        k, biases = (
            min(CUTOFF, scorer.item_count),
            np.stack([scorer.compute_bias(x) for x in dials]),
        )
        lists = np.empty((len(dials), len(self), k), np.int32)
        for indices, queries in self.iterate_batches(backend, max_request_events):
            lists[:, indices] = scorer.rank_items(queries, k, biases).items
        return lists

    def compute_ndcg(self, lists: np.ndarray) -> np.ndarray:
        """Return each event's NDCG for [events, k] `lists`."""
        return (lists == self.targets[:, None]) @ (1 / np.log2(np.arange(lists.shape[1]) + 2))

    def compute_metrics(self, lists: np.ndarray) -> dict[str, float]:
        """Return the mean NDCG and recall of [events, k] `lists`, and their catalogue coverage."""
        group = self._dataset.process_group
        ndcg, lists = group.concatenate(self.compute_ndcg(lists)), group.concatenate(lists)
        return {
            f"next_click_ndcg@{CUTOFF}": float(ndcg.mean()),
            f"next_click_recall@{CUTOFF}": float((ndcg > 0).mean()),
            f"next_click_coverage@{CUTOFF}": len(np.unique(lists[lists >= 0]))
            / self._dataset.shape[1],
            "next_click_events": self.total_count,
        }
