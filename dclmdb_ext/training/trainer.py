"""The training loop: epochs, validation, early stopping and checkpoints."""

import dataclasses
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dclmdb_ext.config.fitting import EpochSettings
from dclmdb_ext.model.base_scorer import BaseScorer
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.runtime.progress import show_progress
from dclmdb_ext.training.job import Job
from dclmdb_ext.training.objective import Objective
from dclmdb_ext.training.recipes import Recipe
from dclmdb_ext.training.schedule import EpochRecords, Schedule

Snapshot = dict[str, Tensor]  # "users", "items", "prior", and any tensors that the method adds

# Prefixes of tensor names in snapshots and checkpoints.
MODULE_PREFIX, _BEST_PREFIX = "own.", "best."
_MAX_LOSS_GROWTH = 100  # relative to the loss of the first batch


class DivergenceError(InputError):
    """The loss or the embeddings have overflowed."""

    def __init__(self, lr: float, symptom: str) -> None:
        super().__init__(f"training diverged: {symptom}. Lower `lr`, which is {lr:g}")


class BaseTrainer:
    """The interface between the training loop and a method."""

    settings: EpochSettings
    steps: int  # the number of steps per epoch

    def run_epoch(self, epoch: int, learning_rates: Sequence[float]) -> dict[str, Tensor]:
        """Trains for one epoch.

        Args:
            epoch: The epoch, counting from 0.
            learning_rates: One learning rate per step.

        Returns:
            Scalar metrics, including the mean "loss" and the first batch's "opening_loss". They
            stay on the device, to avoid a synchronisation.
        """
        raise NotImplementedError

    def take_snapshot(self) -> Snapshot:
        """Returns the tensors for inference. They are not copies; the next step may change them."""
        raise NotImplementedError

    def get_state(self) -> dict[str, Tensor]:
        """Returns the tensors that a checkpoint saves, and restores in place."""
        raise NotImplementedError


class Trainer(BaseTrainer):
    """Stores a method's optimiser and modules, for embedding tables."""

    skipped_user_count = 0

    def __init__(self, objective: Objective, recipe: Recipe) -> None:
        self.objective, self.optimizer = objective, recipe.get_optimizer_class(objective)(objective)
        self.modules = objective.collect_modules().to(objective.device, torch.float32)
        vars(objective).update(self.modules.named_parameters(recurse=False))
        self.settings = objective.settings
        self.rng = torch.Generator(objective.device)

    @torch.no_grad()
    def take_snapshot(self) -> Snapshot:
        self.modules.eval()
        users, items = self.objective.ranking_vectors(*self.optimizer.compute_embeddings())
        tensors = {"users": users, "items": items, "prior": self.objective.prior()}
        self.modules.train()
        modules = {MODULE_PREFIX + name: x for name, x in self.modules.state_dict().items()}
        return {name: tensor.detach().float() for name, tensor in tensors.items()} | modules

    def get_state(self) -> dict[str, Tensor]:
        return self.optimizer.get_state()


@dataclasses.dataclass
class TrainingResult:
    best_snapshot: Snapshot = dataclasses.field(default_factory=dict)
    history: EpochRecords = dataclasses.field(default_factory=list)
    best_epoch: int = 0  # counts from 1

    @property
    def validation_scores(self) -> list[float]:
        return [record["validation"] for record in self.history if "validation" in record]


def select_by_prefix(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Returns the tensors whose names start with `prefix`, with the prefix removed."""
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}


def create_snapshot_validator(
    job: Job, settings: EpochSettings, build_scorer: Callable[[Snapshot], BaseScorer]
) -> Callable[[Snapshot], float] | None:
    """Returns the `validate` argument of `run_training_loop`. All ranks get rank 0's score."""
    # A single validation, after the last epoch, could not select an epoch.
    if (validate := job.validate) is None or settings.validate_every >= settings.epochs:
        return None
    return lambda snapshot: job.process_group.broadcast_value(validate(build_scorer(snapshot)))


def run_training_loop(
    trainer: BaseTrainer, schedule: Schedule, job: Job, validate: Callable[[Snapshot], float] | None
) -> TrainingResult:
    """Trains until the schedule ends, starting from the job's checkpoint if there is one.

    Args:
        trainer: Runs each epoch.
        schedule: Provides the learning rates and the stopping rule.
        job: Provides the checkpoint, the process group and the runtime settings.
        validate: Scores a snapshot, where higher is better. None disables validation.

    Returns:
        The history, and the best snapshot, or the last one without validation.

    Raises:
        InputError: If training diverges, or the checkpoint's tensors do not match the trainer's.
    """
    settings, group, result = trainer.settings, job.process_group, TrainingResult()
    if job.checkpoint and (saved := job.checkpoint.load(group)):
        _restore_checkpoint(trainer, result, *saved)
    epochs = schedule.epochs
    title = " on ".join(filter(None, [settings.method, getattr(settings, "backbone", None)]))
    with show_progress(title, epochs, job.runtime.progress and group.is_primary) as update_progress:
        for epoch in range(len(result.history) + 1, epochs + 1):
            learning_rates = schedule.compute_learning_rates(
                epoch - 1, trainer.steps, result.validation_scores
            )
            result.history.append(record := _run_epoch(trainer, learning_rates, epoch))
            _check_loss(result.history, settings.lr)
            if epoch == epochs or (validate and epoch % settings.validate_every == 0):
                _update_best_snapshot(trainer, result, job, validate, epoch == epochs)
            scores = result.validation_scores
            update_progress(
                epoch, f"loss {record['loss']:.4g}" + (f", val {scores[-1]:.4f}" if scores else "")
            )
            if epoch == epochs or (scores and schedule.should_stop(scores)):
                break
            if job.checkpoint:
                best = {_BEST_PREFIX + name: x for name, x in result.best_snapshot.items()}
                metadata = {"history": result.history, "best_epoch": result.best_epoch}
                job.checkpoint.save_if_due(group, epoch, trainer.get_state() | best, metadata)
    return result


def _run_epoch(
    trainer: BaseTrainer, learning_rates: Sequence[float], epoch: int
) -> dict[str, float]:
    start = time.perf_counter()
    metrics = trainer.run_epoch(epoch - 1, learning_rates)
    record = dict(zip(metrics, torch.stack([*metrics.values()]).tolist(), strict=True))
    return {
        "epoch": epoch,
        "lr": max(learning_rates, default=0),
        **record,
        "seconds": time.perf_counter() - start,
    }


def _restore_checkpoint(
    trainer: BaseTrainer,
    result: TrainingResult,
    tensors: dict[str, Tensor],
    metadata: dict[str, Any],
) -> None:
    for name, target in trainer.get_state().items():
        if name not in tensors or tensors[name].shape != target.shape:
            raise InputError(
                f"the checkpoint has no tensor {name!r} of shape {list(target.shape)}; restart the "
                "run with `overwrite=True`"
            )
        target.copy_(tensors[name])
    result.history, result.best_epoch = metadata["history"], metadata["best_epoch"]
    result.best_snapshot = select_by_prefix(tensors, _BEST_PREFIX)


def _update_best_snapshot(
    trainer: BaseTrainer,
    result: TrainingResult,
    job: Job,
    validate: Callable[[Snapshot], float] | None,
    is_last_epoch: bool,
) -> None:
    snapshot = trainer.take_snapshot()
    extremes = torch.stack(
        [
            x
            for name in ("users", "items", "prior")
            if name in snapshot
            for x in snapshot[name].aminmax()
        ]
    )
    if not all(job.process_group.all_gather(bool(extremes.square().isfinite().all()))):
        raise DivergenceError(trainer.settings.lr, "the embeddings are no longer finite")
    if validate:
        result.history[-1]["validation"] = score = validate(snapshot)
        if score < max(result.validation_scores):
            return
    result.best_snapshot = (
        snapshot if is_last_epoch else {name: x.clone() for name, x in snapshot.items()}
    )
    result.best_epoch = len(result.history)


def _check_loss(history: EpochRecords, lr: float) -> None:
    loss, initial = history[-1]["loss"], history[0]["opening_loss"]
    # A first batch without targets has a loss of 0, which cannot serve as the reference.
    has_grown = initial and loss - initial > _MAX_LOSS_GROWTH * max(abs(initial), 1e-3)
    if has_grown or not math.isfinite(loss):
        raise DivergenceError(lr, f"the loss rose from {initial:.3g} to {loss:.3g}")
