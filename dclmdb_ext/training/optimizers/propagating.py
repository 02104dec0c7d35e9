"""Trains LightGCN at close to the cost of MF, by propagating once per round instead of per step.

The embeddings are M x, for the tables x and a symmetric M. In a round, sparse updates are applied
to a copy of the embeddings. Their total change approximates the negative gradient, and is
back-propagated to x by multiplying with M.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from dclmdb_ext.ops.row_update import Table
from dclmdb_ext.training.objective import Objective, ViewTables
from dclmdb_ext.training.optimizers.base import Optimizer, split_into_rounds

_ROUNDS_PER_RUN, _MIN_ROUNDS_PER_EPOCH = 100, 2
_DECAY_SCALE = 1000  # per epoch and unit of lr * l2; makes `l2` comparable to its value for MF


class PropagatingOptimizer(Optimizer):
    peak_table_copies = 6

    def __init__(self, objective: Objective) -> None:
        super().__init__(objective)
        # Weight decay is applied to the tables instead, which favours embeddings that are smooth
        # over the graph.
        self.l2 = 0.0
        node_count = sum(objective.split.shape)
        self._moments = [objective.popularity.new_zeros(node_count, 2) for _ in self._views]

    def _split_nodes(self, nodes: Tensor) -> list[Tensor]:
        """Returns the user rows and the item rows."""
        return list(nodes.split(self._objective.split.shape))

    def iterate_rounds(
        self, learning_rates: Sequence[float], rng: torch.Generator
    ) -> Iterator[tuple[ViewTables, range]]:
        settings, step_count = self._objective.settings, len(learning_rates)
        views = list(zip(self._views, self._backbones, strict=True))
        round_count = max(_ROUNDS_PER_RUN // settings.epochs, _MIN_ROUNDS_PER_EPOCH)
        for steps in split_into_rounds(step_count, min(round_count, step_count)):
            initial = [
                backbone.propagate(torch.cat([self.tables[view.user], self.tables[view.item]]))
                for view, backbone in views
            ]
            updated = [embeddings.clone() for embeddings in initial]
            yield list(map(self._wrap_as_tables, updated, self._moments)), steps
            lr_sum = sum(learning_rates[steps.start : steps.stop])
            for table in self.tables.values():
                table.mul_(math.exp(-_DECAY_SCALE * settings.l2 * lr_sum / step_count))
            for view, backbone in views:
                delta = backbone.propagate(updated.pop(0).sub_(initial.pop(0)))
                parts = self._split_nodes(delta)
                for name, part in zip((view.user, view.item), parts, strict=True):
                    self.tables[name].add_(part, alpha=backbone.update_scale)

    def _wrap_as_tables(self, embeddings: Tensor, moments: Tensor) -> tuple[Table, Table]:
        users, items = map(
            Table, self._split_nodes(embeddings), self._split_nodes(moments), [True] * 2
        )
        return users, items

    def get_state(self) -> dict[str, Tensor]:
        return self.tables | {f"view{index}.moment": x for index, x in enumerate(self._moments)}
