"""The paper's optimiser: dense AMSGrad, with a forward pass of the backbone in every step."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dclmdb_ext.ops.row_update import Table
from dclmdb_ext.training.objective import Objective, ViewTables
from dclmdb_ext.training.optimizers.base import Optimizer


class AMSGrad:
    """Wraps `torch.optim.Adam`, allocating its state eagerly so a checkpoint can load in place."""

    def __init__(self, tensors: Mapping[str, Tensor], **options: Any) -> None:
        self._tensors = tensors
        self._adam = torch.optim.Adam(tensors.values(), 0.0, amsgrad=True, fused=True, **options)
        for tensor in tensors.values():
            moments = {
                name: torch.zeros_like(tensor)
                for name in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
            }
            self._adam.state[tensor] = moments | {"step": tensor.new_zeros(())}

    def step(self, gradients: Iterable[Tensor | None], lr: float) -> None:
        """Updates each tensor from its gradient. A gradient of None skips the tensor."""
        for tensor, gradient in zip(self._tensors.values(), gradients, strict=True):
            tensor.grad = None if gradient is None else gradient.contiguous()
        self._adam.param_groups[0]["lr"] = lr
        self._adam.step()
        self._adam.zero_grad()

    def get_state(self) -> dict[str, Tensor]:
        """Returns the tensors and their moments, by name."""
        state = {name: tensor.detach() for name, tensor in self._tensors.items()}
        for name, tensor in self._tensors.items():
            state |= {f"{name}.{key}": value for key, value in self._adam.state[tensor].items()}
        return state


class PaperOptimizer(Optimizer):
    peak_table_copies = 7
    uses_paper_backbone = True

    def __init__(self, objective: Objective) -> None:
        super().__init__(objective)
        for table in self.tables.values():
            table.requires_grad_()
        # The paper's eps and weight decay assume a mean loss, and the loss here is a sum.
        eps, decay = (x * objective.settings.batch_size for x in (1e-8, 5e-8))
        self._amsgrad = AMSGrad(self.tables, betas=(0.5, 0.99), eps=eps, weight_decay=decay)

    def iterate_rounds(
        self, learning_rates: Sequence[float], rng: torch.Generator
    ) -> Iterator[tuple[ViewTables, range]]:
        for step, lr in enumerate(learning_rates):
            views = [self._embed_view(index, rng) for index in range(len(self._views))]
            tables = {
                vectors: Table.create_with_gradient_buffer(vectors)
                for view in views
                for vectors in view
            }
            yield [(tables[users], tables[items]) for users, items in views], range(step, step + 1)
            gradients = [x.buffer for x in tables.values()]
            self._amsgrad.step(
                torch.autograd.grad(list(tables), list(self.tables.values()), gradients), lr
            )

    def get_state(self) -> dict[str, Tensor]:
        return self._amsgrad.get_state()
