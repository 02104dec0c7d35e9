"""The sparse optimiser: kernels update only a batch's rows, in place.

Under torchrun each rank has a shard of the users and a replica of the item tables. Ranks train
independently for a round, and then merge their item updates.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from dclmdb_ext.ops.row_update import Table
from dclmdb_ext.training.objective import Objective, ViewTables
from dclmdb_ext.training.optimizers.base import Optimizer, split_into_rounds

_MERGES_PER_RUN, _MIN_MERGES_PER_EPOCH = 100, 4


class SparseOptimizer(Optimizer):
    def __init__(self, objective: Objective) -> None:
        super().__init__(objective)
        self._updatable = {
            name: Table.create_updatable(table) for name, table in self.tables.items()
        }
        names = dict.fromkeys(view.item for view in self._views if objective.process_group.size > 1)
        self._replicas = [self.tables[name] for name in names]
        for table in self._replicas:
            objective.process_group.broadcast(table)

    def iterate_rounds(
        self, learning_rates: Sequence[float], rng: torch.Generator
    ) -> Iterator[tuple[ViewTables, range]]:
        views = [(self._updatable[view.user], self._updatable[view.item]) for view in self._views]
        merge_count = max(_MERGES_PER_RUN // self._objective.settings.epochs, _MIN_MERGES_PER_EPOCH)
        # Allocating these buffers in every round would fragment the heap.
        initial_values = [table.clone() for table in self._replicas]
        messages = [x.new_empty(len(x), x.shape[1] + 1) for x in self._replicas]
        for steps in split_into_rounds(len(learning_rates), merge_count if self._replicas else 1):
            yield views, steps
            for table, initial, message in zip(
                self._replicas, initial_values, messages, strict=True
            ):
                self._merge_updates(table, initial, message)

    def _merge_updates(self, table: Tensor, initial: Tensor, message: Tensor) -> None:
        """Sums the ranks' updates, clipping each row's norm to sqrt(sum of squared norms).

        Without clipping, the sum overshoots if the ranks' updates point in the same direction.
        The result is written to both `table` and `initial`. `message` is scratch space for each
        row's update and squared norm.
        """
        delta, squared_norms = message.split([table.shape[1], 1], 1)
        torch.sub(table, initial, out=delta)
        squared_norms.copy_(torch.linalg.vector_norm(delta, dim=1, keepdim=True).square_())
        self._objective.process_group.all_reduce(message)
        norms = torch.linalg.vector_norm(delta, dim=1, keepdim=True).clamp_(min=1e-15)
        table.copy_(initial.addcmul_(delta, (squared_norms.sqrt() / norms).clamp_(max=1)))

    def get_state(self) -> dict[str, Tensor]:
        return self.tables | {f"{name}.moment": x.buffer for name, x in self._updatable.items()}
