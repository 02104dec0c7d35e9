"""The training data that a method receives."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from dclmdb_ext.data.catalogue import Catalogue
from dclmdb_ext.data.event_log import EventLog
from dclmdb_ext.data.history import UserHistory
from dclmdb_ext.data.interactions import InteractionMatrix, mark_run_starts
from dclmdb_ext.data.preprocessing import PreprocessingConfig
from dclmdb_ext.runtime.process_group import SINGLE_PROCESS, ProcessGroup


class HeldOut(NamedTuple):
    """A validation or test part. Users and items absent from training get the highest indices."""

    ground_truth: InteractionMatrix
    excluded_items: InteractionMatrix  # items that are excluded from the evaluated lists
    item_count: int
    contexts: np.ndarray | None = None  # the context index of each entry of `ground_truth`
    event_log: EventLog | None = None  # sampled users' positive rows, if later than training


class _TrainingShard:
    """One rank's training matrix, which reports the `shape` and `nnz` of all ranks."""

    def __init__(self, matrix: Any, group: ProcessGroup) -> None:
        self._matrix, self.nnz = matrix, group.compute_sum(matrix.nnz)
        self.shape = group.compute_sum(matrix.shape[0]), matrix.shape[1]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._matrix, name)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Dataset:
    """Training and validation data. It never includes the test part.

    Attributes:
        event_log: Every row, with its event type, time and order.
        preprocessing: The rules that classify those rows.
        history: Each user's positives and excluded items.
        user_ids: The id of each user index.
        item_ids: The id of each item index.
        catalogue: Item attributes, or None. Its first rows are those of `item_ids`.
        has_item_attributes: Whether a catalogue was given. Titles in the log do not count.
        user_attributes: User attributes, or None. Held-out users follow those of `user_ids`.
        is_temporal: Whether the split is by time, which omits ids that first occur later.
        split_kind: The `Split.kind` of the source split.
        validation_is_later: Whether the validation part is later than the training data.
        is_intervened: Whether the validation part was sampled by inverse popularity.
        intervened: The part of `train` that was sampled by inverse popularity, as a matrix.
        validation: The validation part, for an initial fit (`validated=True`). Otherwise None.
        validation_times: The timestamps of the validation rows.
        process_group: The ranks. Each has all items, but only its own users and their rows.
    """

    event_log: EventLog
    preprocessing: PreprocessingConfig
    history: UserHistory
    user_ids: np.ndarray
    item_ids: np.ndarray
    catalogue: Catalogue | None = None
    has_item_attributes: bool = False
    user_attributes: Catalogue | None = None
    is_temporal: bool = False
    split_kind: str = "random"
    validation_is_later: bool = False
    is_intervened: bool = False
    intervened: Any = None
    validation: HeldOut | None = None
    validation_times: np.ndarray | None = None
    process_group: ProcessGroup = SINGLE_PROCESS

    def __post_init__(self) -> None:
        if self.process_group.size > 1:
            # These properties call collectives, so all ranks must evaluate them in the same order.
            _ = self.popularity, self.weighted_popularity, self.sampled_times

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.user_ids), len(self.item_ids)

    @functools.cached_property
    def train(self) -> Any:
        """The positives as a boolean SciPy CSR matrix, users x items."""
        return self.history.positives.to_csr(self.shape[1])

    def resolve_defaults[S](self, method: Any, settings: S) -> S:
        """Return `settings` with the defaults of `method` for the total data size of all ranks."""
        if (group := self.process_group).size == 1:
            return method.resolve_defaults(settings, self.train)
        resolved = method.resolve_defaults(settings, _TrainingShard(self.train, group))
        return method.build_settings(group.broadcast_value(resolved.to_dict()))

    @property
    def is_trainable(self) -> bool:
        """Whether every rank has a positive."""
        return self.process_group.is_true_on_all(len(self.history.positives.items))

    @functools.cached_property
    def weights(self) -> np.ndarray | None:
        """A weight for each entry of `train`, with a mean of 1. None if they are all equal."""
        positives, group = self.history.positives, self.process_group
        if not group.is_true_on_any((weights := positives.weights) is not None):
            return None
        weights = np.ones(len(positives.items), np.float32) if weights is None else weights
        if len(np.unique(group.gather_extremes(weights))) < 2:
            return None
        total, count = group.compute_sum(np.array([weights.sum(dtype=np.float64), len(weights)]))
        return weights / np.float32(total / count)

    @functools.cached_property
    def sampled_times(self) -> np.ndarray | None:
        """The times of the positives. With several ranks, the same sample on every rank."""
        times = self.history.positives.times
        return None if times is None else self.process_group.gather_sample(times)

    @functools.cached_property
    def popularity(self) -> np.ndarray:
        """Each item's number of users, as float32."""
        counts = self.history.positives.count_per_item(self.shape[1])
        return self.process_group.compute_sum(counts).astype(np.float32)

    @functools.cached_property
    def weighted_popularity(self) -> np.ndarray:
        """Each item's sum of `weights`."""
        if self.weights is None:
            return self.popularity
        items = self.history.positives.items
        sums = np.bincount(items, self.weights, self.shape[1]).astype(np.float32)
        return self.process_group.compute_sum(sums)

    @functools.cached_property
    def earlier_occurrences(self) -> InteractionMatrix:
        """One entry for each occurrence of a positive (user, item) pair, except the latest."""
        log = self.event_log.select(self.event_log.mark_positives(self.preprocessing))
        is_repeat = ~log.mark_pair_starts()
        if log.times is not None:
            is_repeat &= mark_run_starts(log.times)
        is_earlier = np.append(is_repeat[1:], False)[: len(is_repeat)]
        earlier = log.to_interactions()._replace(times=log.times).select(is_earlier)
        return earlier.select(self.history.positives.contains(earlier))
