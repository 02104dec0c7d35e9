"""The base class of methods that learn to predict each user's next event."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from dclmdb_ext.config.declare import setting
from dclmdb_ext.config.fitting import DATA_DEPENDENT_DEFAULT, MAX_DIM, EpochSettings
from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.data.event_log import EventLog
from dclmdb_ext.data.ids import append_ids
from dclmdb_ext.data.interactions import encode_pair_keys
from dclmdb_ext.data.sharding import concatenate_rows
from dclmdb_ext.methods.families.base import BaseMethod
from dclmdb_ext.model.base_scorer import NO_POSITIVES_PENALTY
from dclmdb_ext.model.sequences import EventEncoder, Sequences, keep_latest_events
from dclmdb_ext.model.vector_index import SearchBackend
from dclmdb_ext.retrieval.sequence import SequenceScorer, embed_from_neighbours, iterate_user_events
from dclmdb_ext.runtime.process_group import SINGLE_PROCESS, ProcessGroup
from dclmdb_ext.training.job import Fitted, Job
from dclmdb_ext.training.schedule import Schedule
from dclmdb_ext.training.trainer import (
    BaseTrainer,
    Snapshot,
    TrainingResult,
    create_snapshot_validator,
    run_training_loop,
)

MAX_TRAINING_EVENTS = 1 << 25  # a larger log is sampled by user
# Up to this many events, batches are so small that an all-reduce takes longer than a step. Rank 0
# then gathers the events, which take at most 25 MB, and trains alone.
MAX_GATHERED_EVENTS = 1 << 21
_MAX_EVENTS_PER_USER = 4096
_WARMUP_STEPS = 30
_REFIT_EPOCH_SHARE = 0.4

Weights = dict[str, np.ndarray]  # "items" has a row for each item


class SequenceSettings(EpochSettings):
    """Settings of all sequence models."""

    dim: int = setting(
        None, f"the embedding dimension {DATA_DEPENDENT_DEFAULT}", least=1, most=MAX_DIM
    )
    blocks: int = setting(
        None, f"the depth of the sequence model {DATA_DEPENDENT_DEFAULT}", least=1, most=16
    )
    dropout: float = setting(None, f"the dropout rate {DATA_DEPENDENT_DEFAULT}", least=0, most=0.9)


class TrainingSequences(NamedTuple):
    """This rank's training sequences, shuffled. Each has at least two events."""

    sequences: Sequences
    # Float32 per event; 0 if its item would have been excluded from recommendations.
    target_weights: np.ndarray
    popularity: np.ndarray  # [items] float32
    context_count: int
    excludes_history: bool  # whether recommendations exclude the user's history items
    process_group: ProcessGroup = SINGLE_PROCESS


class WarmStart(NamedTuple):
    """The result of a first fit, which a refit continues from."""

    weights: Weights
    item_ids: np.ndarray
    event_encoder: EventEncoder


class SequenceTrainer(BaseTrainer):
    """Stores the weights and the optimiser state of a sequence model."""

    def initialize_items(self) -> None:
        """Optionally replaces the random item vectors. It is not called on a warm start."""

    def get_weights(self) -> dict[str, Tensor]:
        """Returns the weights by name. They are not copies."""
        raise NotImplementedError

    def take_snapshot(self) -> dict[str, Tensor]:
        return self.get_weights()


def choose_dropout(train: csr_array, sparse_rate: float) -> float:
    """Returns `sparse_rate` for up to 15 positives per item, falling to 0.1 for 250 or more."""
    log_density = math.log(max(train.nnz, 1) / train.shape[1])
    return round(float(np.interp(log_density, np.log([15, 250]), [sparse_rate, 0.1])), 2)


def summarize_losses(totals: Sequence[Tensor]) -> dict[str, Tensor]:
    """Returns an epoch's metrics, from each step's summed loss and summed target weight."""
    # There are no steps if no user has two events.
    losses, weights = (torch.stack([*totals]) if totals else torch.zeros(1, 2)).T
    return {
        "loss": losses.sum() / weights.sum().clamp(min=1),
        "opening_loss": losses[0] / weights[0].clamp(min=1),
    }


class _WarmupSchedule(Schedule):
    """Raises the learning rate linearly over the first steps, and decays it linearly to zero."""

    def compute_learning_rates(
        self, epoch: int, step_count: int, scores: Sequence[float]
    ) -> list[float]:
        rates = super().compute_learning_rates(epoch, step_count, scores)
        steps = enumerate(rates, epoch * step_count + 1)
        return [rate * min(step / _WARMUP_STEPS, 1) for step, rate in steps]


class SequenceMethod[S: SequenceSettings](BaseMethod[S]):
    """The base class of sequence methods, with torchrun support. A refit is a warm start."""

    # Called with the settings, the `TrainingSequences` and the job.
    trainer_class: ClassVar[Any]

    def create_scorer(self, weights: Weights, **fields: Any) -> SequenceScorer:
        """Returns a scorer without users. `fields` contains `event_encoder` and `popularity`."""
        raise NotImplementedError

    @classmethod
    def resolve_defaults(cls, settings: S, train: csr_array) -> S:
        settings = super().resolve_defaults(settings, train)
        return settings.replace(validate_every=settings.validate_every or settings.epochs)

    @classmethod
    def supports_sharding(cls, settings: S) -> bool:
        return True

    def fit(self, job: Job) -> Fitted:
        dataset, settings = self.split, self.settings
        earlier: WarmStart | None = job.earlier.refit_state if job.earlier else None
        data, encoder = build_training_sequences(
            dataset, settings.seed, earlier.event_encoder if earlier else None
        )
        if earlier:
            settings = settings.replace(epochs=math.ceil(settings.epochs * _REFIT_EPOCH_SHARE))

        def build_scorer(snapshot: Snapshot) -> SequenceScorer:
            scorer = self.create_scorer(
                _convert_to_arrays(snapshot), event_encoder=encoder, popularity=dataset.popularity
            )
            scorer.prior[dataset.popularity == 0] += NO_POSITIVES_PENALTY
            users = np.arange(dataset.shape[0])
            return scorer.refresh_users(dataset, users, SearchBackend(job.runtime))

        result = self._train_model(settings, data, earlier, job, build_scorer)
        return Fitted(
            build_scorer(result.best_snapshot),
            result.history,
            result.best_epoch,
            refit_state=WarmStart(
                _convert_to_arrays(result.best_snapshot), dataset.item_ids, encoder
            ),
        )

    def _train_model(
        self,
        settings: S,
        data: TrainingSequences,
        earlier: WarmStart | None,
        job: Job,
        build_scorer: Callable[[Snapshot], SequenceScorer],
    ) -> TrainingResult:
        validate, group = create_snapshot_validator(job, settings, build_scorer), data.process_group
        event_count = group.compute_sum(len(data.target_weights))
        if group.size > 1 and not validate and event_count <= MAX_GATHERED_EVENTS:
            shards = group.gather((data.sequences, data.target_weights))
            single_job = dataclasses.replace(job, process_group=SINGLE_PROCESS)

            def train_alone() -> TrainingResult:
                sequences, weights = zip(*shards, strict=True)
                joined = data._replace(
                    sequences=concatenate_rows(sequences),
                    target_weights=np.concatenate(weights),
                    process_group=SINGLE_PROCESS,
                )
                result = self._train_model(settings, joined, earlier, single_job, build_scorer)
                result.best_snapshot = {name: x.cpu() for name, x in result.best_snapshot.items()}
                return result

            return group.run_on_primary(train_alone)
        trainer: SequenceTrainer = self.trainer_class(settings, data, job)
        if earlier:
            weights = _align_weights(earlier, self.split.item_ids, data)
            for name, target in trainer.get_weights().items():
                target.copy_(torch.tensor(weights[name]))
        else:
            trainer.initialize_items()
        return run_training_loop(trainer, _WarmupSchedule(settings), job, validate)


def _convert_to_arrays(snapshot: Snapshot) -> Weights:
    return {name: tensor.detach().cpu().numpy() for name, tensor in snapshot.items()}


def _collect_training_events(dataset: Dataset, seed: int) -> EventLog:
    lengths = np.diff(dataset.event_log.indptr)
    users = np.random.default_rng(seed).permutation(np.flatnonzero(lengths > 1))
    lengths = lengths[users].clip(max=_MAX_EVENTS_PER_USER)
    max_count = dataset.process_group.compute_quota(lengths.sum(), MAX_TRAINING_EVENTS)
    users = users[lengths.cumsum() <= max_count]
    chunks = [
        keep_latest_events(events, _MAX_EVENTS_PER_USER)._replace(amounts=None, positions=None)
        for _, events in iterate_user_events(dataset, users)
    ]
    indptr = np.concatenate([[0], *(np.diff(chunk.indptr) for chunk in chunks)]).cumsum()
    columns = zip(*(chunk.columns for chunk in chunks), strict=True)
    events = EventLog(indptr, *(None if x[0] is None else np.concatenate(x) for x in columns))
    has_target = np.diff(indptr) > 1
    return events if has_target.all() else events.take_users(np.flatnonzero(has_target))


def build_training_sequences(
    dataset: Dataset, seed: int, encoder: EventEncoder | None = None
) -> tuple[TrainingSequences, EventEncoder]:
    """Returns the training sequences and `encoder`, which is fitted here if it is None."""
    events, group = _collect_training_events(dataset, seed), dataset.process_group
    encoder = encoder or group.run_on_primary(
        lambda: EventEncoder.from_events(events, dataset.preprocessing)
    )
    preprocessing, weights = dataset.preprocessing, np.ones(len(events.items), np.float32)
    if events.events is not None:
        weights = np.array([x.weight for x in preprocessing.events], np.float32)[events.events]
    excludes_history = preprocessing.excludes_views and not preprocessing.repeats
    if excludes_history and len(dataset.event_log.items) > len(dataset.history.positives.items):
        keys = encode_pair_keys(events.get_row_indices(), events.items)
        is_first = np.zeros(len(keys), bool)
        is_first[np.unique(keys, return_index=True)[1]] = True
        weights *= is_first
    sequences, count = encoder.encode_events(events), encoder.context_count
    return TrainingSequences(
        sequences, weights, dataset.popularity, count, excludes_history, group
    ), encoder


def _align_weights(earlier: WarmStart, item_ids: np.ndarray, data: TrainingSequences) -> Weights:
    """Returns the earlier weights with a row for each of `item_ids`."""
    indices = append_ids(earlier.item_ids, item_ids)[1]
    # A new item without a known neighbour starts from the row of an arbitrary known item.
    items = earlier.weights["items"].take(indices, 0, mode="wrap")
    is_new, group = indices >= len(earlier.item_ids), data.process_group
    initial = items[is_new]
    embed_from_neighbours(items, is_new, [data.sequences])
    if group.size > 1:  # averages over the ranks that have found a neighbour
        is_found = (items[is_new] != initial).any(1, keepdims=True).astype(np.float32)
        sums, counts = map(group.compute_sum, (items[is_new] * is_found, is_found))
        items[is_new] = np.where(counts > 0, sums / counts.clip(min=1), initial)
    return earlier.weights | {"items": items}
