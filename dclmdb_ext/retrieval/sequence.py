"""The base class of scorers whose user vector is computed from the order of the user's events."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import ClassVar, Self

import numpy as np

from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.data.event_log import EventLog
from dclmdb_ext.model.base_scorer import NO_POSITIVES_PENALTY
from dclmdb_ext.model.components import UserRemoval, replace_fields
from dclmdb_ext.model.delta import InteractionDelta, pad_rows
from dclmdb_ext.model.queries import QueryBatch
from dclmdb_ext.model.scorer import Scorer
from dclmdb_ext.model.sequences import (
    EventEncoder,
    Sequences,
    append_events,
    keep_latest_events,
    select_positive_events,
)
from dclmdb_ext.model.user_encoders import normalize_rows
from dclmdb_ext.model.vector_index import SearchBackend

_EVENTS_PER_CHUNK = 1 << 18
# The relative sequence positions of the neighbouring events averaged into a new item's vector.
_NEIGHBOUR_OFFSETS = (-3, -2, -1, 1, 2, 3)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class SequenceScorer(Scorer):
    """An embedding scorer whose `users` are the vectors after each user's last stored event.

    Attributes:
        event_encoder: Maps time gaps and event types to the model's inputs.
        max_length: The number of most recent events that are encoded into a user's vector.
    """

    user_fields: ClassVar[tuple[str, ...]] = ("users",)  # the arrays with a row for each user

    event_encoder: EventEncoder
    max_length: int

    def encode_sequences(self, events: EventLog, backend: SearchBackend) -> dict[str, np.ndarray]:
        """Return the rows of each of `user_fields` for chronological, positive `events`."""
        raise NotImplementedError

    def encode_users(self, queries: QueryBatch) -> np.ndarray:
        if queries.request_events is None:
            return super().encode_users(queries)
        return queries.get_cached(id(self), lambda: self._encode_changed_users(queries))

    def _encode_changed_users(self, queries: QueryBatch) -> np.ndarray:
        """Re-encode the stored and request events, except any removed from the history."""
        positives, is_positive_type = queries.positives, self.event_encoder.type_rows >= 0
        requested = queries.request_events
        if (events := queries.collect_stored_events()) is not None:
            events = append_events(events, requested) if requested else events
        elif requested is not None:
            events = requested
        else:
            events = EventLog(positives.indptr, positives.items, times=positives.times)
            events = events.sort_chronologically()
        events = select_positive_events(events, positives, is_positive_type)
        events = keep_latest_events(events, self.max_length)
        return self.encode_sequences(events, queries.backend)["users"]

    def refresh_users(self, dataset: Dataset, users: np.ndarray, backend: SearchBackend) -> Self:
        """Return a scorer for all users of `dataset`, in which `users` have been re-encoded."""
        arrays = {x: pad_rows(getattr(self, x), dataset.shape[0]) for x in self.user_fields}
        for chunk, events in iterate_user_events(dataset, users):
            events = keep_latest_events(events, self.max_length)
            for name, rows in self.encode_sequences(events, backend).items():
                arrays[name][chunk] = rows
        return replace_fields(self, **arrays)

    def apply_update(self, delta: InteractionDelta) -> Self:
        """Re-encode only the changed users. The weights and known items' vectors are unchanged."""
        dataset = delta.dataset
        penalties = np.float32(NO_POSITIVES_PENALTY) * (dataset.popularity == 0)
        updated = replace_fields(
            self,
            items=self._embed_new_items(delta),
            prior=delta.extrapolate_values(self.prior) + penalties,
            popularity=dataset.popularity,
            event_encoder=self.event_encoder.add_event_types(dataset.preprocessing),
        )
        return updated.refresh_users(dataset, delta.changed_users, delta.backend)

    def _embed_new_items(self, delta: InteractionDelta) -> np.ndarray:
        is_new = (delta.previous_popularity == 0) & (delta.dataset.popularity > 0)
        if not is_new.any() and delta.item_count == self.item_count:
            return self.items
        items = pad_rows(self.items, delta.item_count)
        chunks = (events for _, events in iterate_user_events(delta.dataset, delta.changed_users))
        embed_from_neighbours(items, is_new, chunks)
        return items

    def remove_users(self, removal: UserRemoval) -> Self:
        return replace_fields(
            self, **{name: getattr(self, name)[removal.kept_users] for name in self.user_fields}
        )

    def validate(self, user_count: int, item_count: int) -> None:
        super().validate(user_count, item_count)
        self.event_encoder.validate()
        if self.max_length < 1:
            raise ValueError(f"max_length must be at least 1, got {self.max_length}")


def embed_from_neighbours(
    items: np.ndarray, is_new: np.ndarray, chunks: Iterable[EventLog | Sequences]
) -> None:
    """Set each new item's vector to the mean direction of its adjacent known items in sequences.

    Args:
        items: [items, d] vectors, whose new rows are overwritten. New rows are scaled to the
            typical norm.
        is_new: [items] bool. A new item without a known neighbour keeps its row.
        chunks: The chronological sequences.
    """
    if is_new.all():
        return
    new_items = np.flatnonzero(is_new)
    sums = np.zeros((len(new_items), items.shape[1]), np.float32)
    for chunk in chunks:
        rows = np.flatnonzero(is_new[chunk.items])
        bounds, slots = (
            chunk.indptr.searchsorted(rows, "right"),
            new_items.searchsorted(chunk.items[rows]),
        )
        for offset in _NEIGHBOUR_OFFSETS:
            others = rows + offset
            neighbours = chunk.items.take(others, mode="clip")
            is_valid = (others >= chunk.indptr[bounds - 1]) & (others < chunk.indptr[bounds])
            is_valid &= ~is_new[neighbours]
            np.add.at(sums, slots[is_valid], items[neighbours[is_valid]] / abs(offset))
    known = np.flatnonzero(~is_new)
    norm = np.median(np.linalg.norm(items[known[:: len(known) // 1024 + 1]], axis=1))
    items[new_items[sums.any(1)]] = normalize_rows(sums[sums.any(1)]) * norm


def iterate_user_events(
    dataset: Dataset, users: np.ndarray
) -> Iterator[tuple[np.ndarray, EventLog]]:
    """Yield chunks of `users`, each with its events that count as positives, oldest first."""
    log, positives = dataset.event_log, dataset.history.positives
    chunk_indices = (log.indptr[users + 1] - log.indptr[users]).cumsum() // _EVENTS_PER_CHUNK
    for chunk in np.split(users, np.flatnonzero(np.diff(chunk_indices)) + 1):
        events = log.take_users(chunk)
        if events.events is not None:  # without event types, every row is a positive
            is_kept = positives.take_users(chunk).contains(events.to_interactions())
            events = events.select(is_kept & events.mark_positives(dataset.preprocessing))
        yield chunk, events.sort_chronologically()
