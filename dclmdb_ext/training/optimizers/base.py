"""The optimiser interface. A round is a range of steps that update the same tensors."""

import itertools
from collections.abc import Iterator, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from dclmdb_ext.backbones import Backbone
from dclmdb_ext.runtime.memory import check_memory_limit
from dclmdb_ext.training.objective import Objective, ViewTables


class Optimizer:
    """Allocates and initialises the tables of the objective's views.

    Raises:
        MemoryError: If training on the CPU would exceed the available memory.
    """

    peak_table_copies: ClassVar[int] = 1  # peak memory, as a multiple of the tables' size
    uses_paper_backbone: ClassVar[bool] = False

    def __init__(self, objective: Objective) -> None:
        self._objective, self._views, settings = objective, objective.views(), objective.settings
        self.l2 = settings.l2 * objective.loss_scale  # applied to the rows that a step updates
        self.tables = self._create_tables()
        objective.initialise(self.tables)
        graphs = [
            objective.split.train if view.graph is None else view.graph for view in self._views
        ]
        backbones: dict[int, Backbone] = {  # views with the same graph share a backbone
            key: objective.backbone(settings, graph, objective.device, self.uses_paper_backbone)
            for key, graph in {id(graph): graph for graph in graphs}.items()
        }
        self._backbones = [backbones[id(graph)] for graph in graphs]

    def _create_tables(self) -> dict[str, Tensor]:
        objective = self._objective
        settings, device = objective.settings, objective.device
        user_count, item_count = objective.split.shape
        row_counts: dict[str, int] = {}
        for view in self._views:
            row_counts |= {
                view.user: user_count if objective.backbone.has_user_table else item_count,
                view.item: item_count,
            }
        if device.type == "cpu":
            byte_count = 4 * self.peak_table_copies * settings.dim * sum(row_counts.values())
            advice = "lower `dim`, or drop rare users and items with `k_core`"
            check_memory_limit(byte_count, "the tables", advice)
        rng = torch.Generator(device).manual_seed(settings.seed + objective.process_group.rank)
        return {
            name: torch.empty(row_count, settings.dim, dtype=torch.float32, device=device).normal_(
                0, settings.init_std, generator=rng
            )
            for name, row_count in row_counts.items()
        }

    def iterate_rounds(
        self, learning_rates: Sequence[float], rng: torch.Generator
    ) -> Iterator[tuple[ViewTables, range]]:
        """Splits an epoch into rounds. Resuming the iterator applies the last round's updates.

        Args:
            learning_rates: One learning rate per step of the epoch.
            rng: The generator for the backbone's dropout.

        Yields:
            The tables that the round's steps must update, and the indices of those steps.
        """
        raise NotImplementedError

    def _embed_view(self, index: int, rng: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
        view, backbone = self._views[index], self._backbones[index]
        return backbone.compute_embeddings(self.tables[view.user], self.tables[view.item], rng)

    @torch.no_grad()
    def compute_embeddings(self) -> tuple[Tensor, Tensor]:
        """Returns the first view's user and item embeddings, which may alias the tables."""
        users, items = self._embed_view(0)
        return users.detach(), items.detach()

    def get_state(self) -> dict[str, Tensor]:
        """Returns every tensor that persists between epochs, by name."""
        raise NotImplementedError


def split_into_rounds(step_count: int, round_count: int) -> Iterator[range]:
    """Splits `range(step_count)` into `round_count` consecutive ranges of nearly equal length."""
    boundaries = (step_count * index // round_count for index in range(round_count + 1))
    return itertools.starmap(range, itertools.pairwise(boundaries))
