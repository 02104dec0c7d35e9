"""The sparse row-wise optimiser: sums each row's gradients in a fixed order and applies them."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from dclmdb_ext.ops.backend import should_use_native
from dclmdb_ext.ops.native import kernels


class Table(NamedTuple):
    """A float32 embedding table, and the destination of its gradients.

    Attributes:
        values: [rows, d] embeddings.
        buffer: If `update`, the [rows, 2] second moments and their bias corrections. Otherwise a
            [rows, d] buffer that receives the gradients, L2 term included, for a dense optimiser.
        update: Whether gradients are applied to `values` in place.
    """

    values: Tensor
    buffer: Tensor
    update: bool

    @classmethod
    def create_updatable(cls, values: Tensor) -> Self:
        """Returns a table whose rows are updated in place, with a new optimiser state."""
        return cls(values, values.new_zeros(len(values), 2), True)

    @classmethod
    def create_with_gradient_buffer(cls, values: Tensor) -> Self:
        """Returns a table whose gradients are written to a zeroed buffer."""
        return cls(values.detach(), torch.zeros_like(values), False)

    def mark_modified(self) -> None:
        """Increments autograd's version counters, which a kernel's in-place write does not."""
        modified = (self.values, self.buffer) if self.update else self.buffer
        torch.autograd.graph.increment_version(modified)


def update_rows(table: Table, rows: Tensor, gradients: Tensor, lr: float, l2: float) -> None:
    """Sums the gradients of each row, and applies them to `table` or writes them to its buffer.

    Args:
        table: The embedding table.
        rows: [n] int64 row indices, which may repeat. An index of -1 is skipped.
        gradients: [n, d] gradient for each entry of `rows`.
        lr: The learning rate.
        l2: The L2 coefficient, applied once for each occurrence of a row.
    """
    if should_use_native(rows.device):
        kernels.row_update.default(*table, rows, gradients.contiguous(), lr, l2)
    else:
        _update_in_torch(table, rows, gradients, lr, l2)
    table.mark_modified()


def _update_in_torch(table: Table, rows: Tensor, gradients: Tensor, lr: float, l2: float) -> None:
    positions = (rows >= 0).nonzero().squeeze(1)
    rows, order = rows[positions].sort(stable=True)
    rows, counts = rows.unique_consecutive(return_counts=True)
    offsets = counts.cumsum(0) - counts
    gradient = torch.nn.functional.embedding_bag(positions[order], gradients, offsets, mode="sum")
    x, decay = table.values[rows], l2 * counts[:, None].to(gradient.dtype)
    if not table.update:
        table.buffer[rows] = gradient + decay * x
        return
    mean_square = gradient.square().mean(1, keepdim=True)
    state = 0.99 * table.buffer[rows] + 0.01 * torch.cat(
        [mean_square, torch.ones_like(x[:, :1])], 1
    )
    moment, bias_correction = state.split(1, 1)
    step_size = lr / ((moment / bias_correction).sqrt() + 1e-8)
    table.buffer[rows] = state
    table.values[rows] = (x - step_size * gradient) / (1 + step_size * decay)
