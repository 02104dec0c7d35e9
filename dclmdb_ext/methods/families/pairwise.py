"""The base class of methods that train on (user, positive, negatives) examples."""

from collections.abc import Mapping
from typing import Any, ClassVar

from scipy.sparse import csr_array
from torch import Tensor

from dclmdb_ext.backbones import BACKBONES
from dclmdb_ext.config.declare import SettingGroup, setting
from dclmdb_ext.config.fitting import PairwiseSettings
from dclmdb_ext.methods.families.gradient import (
    GradientMethod,
    round_to_power_of_two,
    scale_by_data_size,
)
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.training.job import Job
from dclmdb_ext.training.objective import Batch, Rows
from dclmdb_ext.training.pairwise_trainer import FusedSteps, PairwiseTrainer
from dclmdb_ext.training.recipes import RECIPES, Recipe
from dclmdb_ext.training.sampling import PNSMSettings


class Method[S: Method.Settings](GradientMethod[S]):
    """A pairwise method. A subclass implements `loss`.

    Attributes:
        uses_pnsm: Whether negatives are sampled by PNSM instead of uniformly.
        default_factors: Multipliers for the default "l2", "lr" and "epochs".
    """

    uses_pnsm: ClassVar[bool] = False
    embedding_part_count: ClassVar[int] = 1  # the loss splits embeddings into this many slices
    default_factors: ClassVar[Mapping[str, float]] = {}
    intervened_dial = 0.0  # as in the paper's experiments
    search_factors = {"l2": 5, "lr": 4, "init_std": 4}

    class Settings(PairwiseSettings, GradientMethod.Settings):
        recipe: str = setting(
            "default", "paper is the original optimiser and schedule", choices=list(RECIPES)
        )

    def loss(self, batch: Batch, rows: list[Rows]) -> Tensor:
        """Computes the training loss.

        Args:
            batch: The indices of B examples.
            rows: The batch's embeddings, with one entry per view.

        Returns:
            Each example's loss, [B], or their sum. It must not be their mean.
        """
        raise NotImplementedError(f"{type(self).__name__} does not implement loss")

    def get_fused_steps(self) -> FusedSteps | None:
        """Returns a function that runs complete steps of this loss in a kernel, if there is one."""
        return None

    def create_trainer(self, job: Job) -> PairwiseTrainer:
        fused_steps = self.get_fused_steps() if job.runtime.route == "auto" else None
        return PairwiseTrainer(self, self.recipe, self.loss, fused_steps)

    @property
    def recipe(self) -> Recipe:
        return RECIPES[self.settings.recipe]

    @classmethod
    def get_setting_groups(cls, values: Mapping[str, Any] | None) -> list[type[SettingGroup]]:
        return super().get_setting_groups(values) + [PNSMSettings] * cls.uses_pnsm

    @classmethod
    def build_settings(cls, values: Mapping[str, Any]) -> S:
        if (settings := super().build_settings(values)).dim % cls.embedding_part_count:
            raise InputError(
                f"`dim` must be a multiple of {cls.embedding_part_count} for the method "
                f"{cls.name}, got {settings.dim}"
            )
        return settings

    @classmethod
    def defaults(cls, settings: S, train: csr_array) -> dict[str, Any]:
        """Scales the defaults with the data's size, by rules selected on validation data."""
        factors, is_graph_based = cls.default_factors, BACKBONES[settings.backbone].is_graph_based
        l2 = scale_by_data_size(train, 0.0094 if is_graph_based else 0.0075, -0.35, 0.001, 0.017)
        epochs = scale_by_data_size(train, 70, -0.35, 10, 50)
        return {
            "epochs": round(epochs * factors.get("epochs", 1)),
            "batch_size": round_to_power_of_two(train.nnz / 120, 64, 2**14),
            # Propagation attenuates an update in both the backward and the forward pass.
            "lr": (0.05 if is_graph_based else 0.015) * factors.get("lr", 1),
            "l2": round(l2 * factors.get("l2", 1), 6),
            "init_std": 0.02 if is_graph_based else 0.05,
        } | RECIPES[settings.recipe].get_default_overrides(settings)
