"""The input and the result of one fit."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.model.base_scorer import BaseScorer
from dclmdb_ext.runtime.process_group import SINGLE_PROCESS, ProcessGroup
from dclmdb_ext.training.checkpoint import Checkpoint


@dataclasses.dataclass(frozen=True)
class Fitted:
    """The result of `BaseMethod.fit`.

    Attributes:
        scorer: The trained scorer.
        history: One record of metrics per epoch.
        best_epoch: The epoch that the scorer comes from, counting from 1.
        choices: The settings that the method selected on validation data.
        parameters: Additional arrays to save in the model file.
        notes: Lines for the training log.
        excluded_validation_users: Users whose validation data the method trained on.
        refit_state: State that the method passes to its own refit.
    """

    scorer: BaseScorer
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)
    best_epoch: int = 0
    choices: dict[str, Any] = dataclasses.field(default_factory=dict)
    parameters: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    notes: tuple[str, ...] = ()
    excluded_validation_users: np.ndarray | None = None
    refit_state: Any = None


@dataclasses.dataclass(frozen=True)
class Job:
    """The context of one call of `BaseMethod.fit`.

    Attributes:
        runtime: The runtime settings.
        device: The training device.
        process_group: The ranks, each of which trains on its own users.
        checkpoint: Where to save and resume training, if anywhere.
        validate: Returns a scorer's validation score, where higher is better. None in a refit.
        earlier: In a refit, the result of the first fit.
    """

    runtime: RuntimeSettings
    device: torch.device
    process_group: ProcessGroup = SINGLE_PROCESS
    checkpoint: Checkpoint | None = None
    validate: Callable[[BaseScorer], float] | None = None
    earlier: Fitted | None = None

    def create_stage(self, name: str, earlier: Fitted | None) -> "Job":
        """Returns the job of an inner fit, which has its own checkpoint and no validation."""
        checkpoint = self.checkpoint
        checkpoint = checkpoint and checkpoint.copy_for_stage(f"{checkpoint.stage}-{name}")
        return dataclasses.replace(self, checkpoint=checkpoint, validate=None, earlier=earlier)
