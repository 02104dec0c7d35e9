"""The base class of methods that train embedding tables by gradient descent."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from torch import Tensor

from dclmdb_ext.backbones import BACKBONES, Backbone
from dclmdb_ext.config.declare import SettingGroup
from dclmdb_ext.config.fitting import TrainingSettings
from dclmdb_ext.methods.families.base import BaseMethod
from dclmdb_ext.methods.families.fold_in import fit_user_encoder
from dclmdb_ext.model.scorer import Scorer
from dclmdb_ext.model.user_encoders import UserEncoder
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.training.job import Fitted, Job
from dclmdb_ext.training.objective import Objective
from dclmdb_ext.training.recipes import RECIPES, Recipe
from dclmdb_ext.training.trainer import (
    MODULE_PREFIX,
    Snapshot,
    Trainer,
    TrainingResult,
    create_snapshot_validator,
    run_training_loop,
    select_by_prefix,
)


def round_to_power_of_two(value: float, minimum: int, maximum: int) -> int:
    """Clips `value` to the bounds, and rounds it to the nearest power of two on a log scale."""
    return 2 ** round(math.log2(min(max(value, minimum), maximum)))


def scale_by_data_size(
    train: csr_array, value_at_million: float, exponent: float, minimum: float, maximum: float
) -> float:
    """Evaluates a power law in the number of interactions.

    Args:
        train: The training matrix.
        value_at_million: The value for one million interactions.
        exponent: The exponent of the power law.
        minimum: The lower bound of the result.
        maximum: The upper bound of the result.

    Returns:
        The value, rounded to two significant digits.
    """
    value = value_at_million * (train.nnz / 1e6) ** exponent
    return float(f"{min(max(value, minimum), maximum):.2g}")


def to_numpy(tensor: Tensor) -> np.ndarray:
    """Returns a contiguous array, which shares memory with a contiguous CPU tensor."""
    return tensor.cpu().contiguous().numpy()


class GradientMethod[S: TrainingSettings](BaseMethod[S], Objective):
    """Trains embedding tables through a backbone, in one process or under torchrun."""

    class Settings(TrainingSettings):
        pass

    settings: S

    def create_trainer(self, job: Job) -> Trainer:
        """Creates the trainer that runs this method's epochs."""
        raise NotImplementedError

    def fit_user_encoder(self, scorer: Scorer, snapshot: Snapshot, job: Job) -> UserEncoder:
        """Returns the fold-in encoder, which embeds a user who is not in the training data."""
        return fit_user_encoder(
            scorer, self.split.history.positives, job.runtime, group=self.process_group
        )

    @property
    def recipe(self) -> Recipe:
        """The optimiser and schedule to train with."""
        return RECIPES["default"]

    @classmethod
    def supports_backbone(cls, backbone: type[Backbone]) -> bool:
        """Returns whether the method can train on `backbone`."""
        return backbone.has_user_table

    @classmethod
    def get_setting_groups(cls, values: Mapping[str, Any] | None) -> list[type[SettingGroup]]:
        supported = {name: x for name, x in BACKBONES.items() if cls.supports_backbone(x)}
        if values is None:
            return [cls.Settings, *(backbone.Settings for backbone in supported.values())]
        name = values.get("backbone", cls.Settings.get_fields()["backbone"].default)
        if not isinstance(name, str) or name not in supported:
            raise InputError(
                f"method {cls.name} does not run on backbone {name!r}; `backbone` must be "
                f"{' or '.join(supported)}"
            )
        return [cls.Settings, supported[name].Settings]

    @classmethod
    def resolve_defaults(cls, settings: S, train: csr_array) -> S:
        settings = super().resolve_defaults(settings, train)
        return settings.replace(
            validate_every=settings.validate_every or math.ceil(settings.epochs / 10)
        )

    @classmethod
    def supports_sharding(cls, settings: S) -> bool:
        backbone, recipe = BACKBONES[settings.backbone], getattr(settings, "recipe", "default")
        return backbone.has_user_table and not backbone.is_graph_based and recipe == "default"

    def fit(self, job: Job) -> Fitted:
        if self.process_group.size > 1 and self.collect_modules().state_dict():
            raise InputError(
                f"{self.settings.method} has parameters besides its embedding tables, so it "
                f"trains in one process only, got {self.process_group.size} ranks"
            )
        result, skipped_count = self._train_tables(job)
        snapshot, history = result.best_snapshot, result.history
        scorer = self._build_scorer(snapshot)
        notes = [f"skipped {skipped_count:,} users who have every item"] if skipped_count else []
        notes.append(f"kept epoch {result.best_epoch} of {len(history)}")
        if "active_u" in (best := history[result.best_epoch - 1]):
            notes[-1] += (
                f", where L_u was active on {best['active_u']:.1%} of pairs and L_i on "
                f"{best['active_i']:.1%}"
            )
        parameters = select_by_prefix(snapshot, MODULE_PREFIX)
        return Fitted(
            dataclasses.replace(scorer, user_encoder=self.fit_user_encoder(scorer, snapshot, job)),
            history,
            result.best_epoch,
            parameters={name: to_numpy(tensor) for name, tensor in parameters.items()},
            notes=tuple(notes),
        )

    def _train_tables(self, job: Job) -> tuple[TrainingResult, int]:
        """Returns the training result and the number of users that training skipped."""
        schedule = self.recipe.schedule_class(self.settings)
        if job.earlier:
            schedule.prepare_refit(job.earlier.history[: job.earlier.best_epoch])
        trainer = self.create_trainer(job)
        validate = create_snapshot_validator(job, self.settings, self._build_scorer)
        return run_training_loop(trainer, schedule, job, validate), trainer.skipped_user_count

    def _build_scorer(self, snapshot: Snapshot) -> Scorer:
        """Build the scorer. Users without training interactions get the mean user embedding."""
        users, items, prior = (to_numpy(snapshot[name]) for name in ("users", "items", "prior"))
        if not (counts := self.split.history.positives.count_per_user()).all():
            trained = np.flatnonzero(counts)
            users[counts == 0] = users[trained[:: math.ceil(len(trained) / 4096)]].mean(0)
        return Scorer(users=users, items=items, prior=prior, popularity=self.split.popularity)
