"""A recipe combines an optimiser, a learning-rate schedule and a PNSM variant."""

import math
from typing import ClassVar

from torch import Tensor

from dclmdb_ext.config.fitting import TrainingSettings
from dclmdb_ext.data.interactions import count_occurrences
from dclmdb_ext.nn import PNSMSampler
from dclmdb_ext.ops.csr import to_tensor
from dclmdb_ext.training.objective import Objective
from dclmdb_ext.training.optimizers.base import Optimizer
from dclmdb_ext.training.optimizers.paper import PaperOptimizer
from dclmdb_ext.training.optimizers.propagating import PropagatingOptimizer
from dclmdb_ext.training.optimizers.sparse import SparseOptimizer
from dclmdb_ext.training.schedule import PlateauSchedule, Schedule


class Recipe:
    """The default recipe: sparse updates with a linearly decaying learning rate."""

    schedule_class: ClassVar[type[Schedule]] = Schedule

    def get_default_overrides(self, settings: TrainingSettings) -> dict[str, float]:
        """Returns default settings that take precedence over the method's."""
        return {}

    def get_optimizer_class(self, objective: Objective) -> type[Optimizer]:
        """Returns the optimiser for the objective's backbone."""
        return PropagatingOptimizer if objective.backbone.is_graph_based else SparseOptimizer

    def get_sampler_popularity(self, objective: Objective) -> Tensor:
        """Returns the item counts, [items], that define PNSM's pools."""
        return objective.popularity

    def set_pools(self, sampler: PNSMSampler, margin: float) -> None:
        """Sets the sampler's pool boundaries for the current epoch's `margin`."""
        sampler.margin = margin


class PaperRecipe(Recipe):
    """The DCLMDB paper's recipe, with the sampler from DICE's code."""

    schedule_class = PlateauSchedule

    def get_default_overrides(self, settings: TrainingSettings) -> dict[str, float]:
        return {
            "epochs": 500,
            "batch_size": 128,
            "lr": 1e-3,
            "l2": 0.0,
            "init_std": 1 / math.sqrt(3 * settings.dim),
            "validate_every": 1,
        }

    def get_optimizer_class(self, objective: Objective) -> type[Optimizer]:
        return PaperOptimizer

    def get_sampler_popularity(self, objective: Objective) -> Tensor:
        if (intervened := objective.split.intervened) is None:
            return objective.popularity
        return objective.popularity - to_tensor(
            count_occurrences(intervened.indices, intervened.shape[1]), objective.device
        )

    def set_pools(self, sampler: PNSMSampler, margin: float) -> None:
        """Sets the pools. The less popular pool has items below half the positive's count."""
        sampler.set_pools((sampler.popularity + 1) // 2, sampler.popularity + int(margin))


RECIPES = {"default": Recipe(), "paper": PaperRecipe()}
