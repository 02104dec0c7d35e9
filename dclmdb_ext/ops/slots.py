"""Item scores and their gradients, without a [B, slots, d] copy of the rows on the CPU.

`items` is [B, slots]: each example's positive, followed by its negatives.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag

from dclmdb_ext.ops.backend import should_use_cpu_kernels
from dclmdb_ext.ops.native import kernels
from dclmdb_ext.ops.row_update import Table, update_rows


def compute_block_scores(users: Tensor, rows: Tensor, parts: int) -> Tensor:
    """Splits the vectors into equal blocks and computes the dot product of each block.

    Args:
        users: [B, d] user vectors.
        rows: [B, slots, d] item vectors.
        parts: The number of blocks, which divides d.

    Returns:
        [B, slots, parts] dot products.
    """
    return (users[:, None] * rows).unflatten(2, (parts, -1)).sum(3)


class SlotScores(torch.autograd.Function):
    """Block dot products with rows of `table`. `SlotGradient` carries the table's gradient."""

    @staticmethod
    def forward(ctx: Any, users: Tensor, table: Tensor, items: Tensor, parts: int) -> Tensor:
        ctx.save_for_backward(table, items)
        if should_use_cpu_kernels(users.device):
            return kernels.slot_scores.default(table, items, users, parts)
        return compute_block_scores(users, embedding(items, table), parts)

    @staticmethod
    def backward(ctx: Any, score_gradients: Tensor) -> tuple[Tensor | None, ...]:
        (table, items), parts = ctx.saved_tensors, score_gradients.shape[2]
        # The table is viewed as [rows * parts, d / parts], with one bag per user block.
        rows = items[:, None] * parts + torch.arange(parts, device=items.device)[:, None]
        sums = embedding_bag(
            rows.flatten(0, 1),
            table.view(len(table) * parts, -1),
            mode="sum",
            per_sample_weights=score_gradients.mT.flatten(0, 1),
        )
        return sums.view(len(items), -1), None, None, None


class SlotGradient(NamedTuple):
    """An item gradient in factored form: each block is its score gradient times the user's."""

    items: Tensor
    users: Tensor
    score_gradients: Tensor  # [B, slots, parts]
    positive_gradient: Tensor | None  # [B, d], added to the first slot

    def to_rows(self) -> tuple[Tensor, Tensor]:
        """Returns the [B * slots] row indices and their dense [B * slots, d] gradients."""
        parts = self.users.unflatten(1, (self.score_gradients.shape[2], -1))
        gradients = (self.score_gradients[..., None] * parts[:, None]).flatten(2)
        if self.positive_gradient is not None:
            gradients[:, 0] += self.positive_gradient
        return self.items.flatten(), gradients.flatten(0, 1)

    def apply_update(self, table: Table, lr: float, l2: float) -> None:
        """Applies the gradient to `table`, with learning rate `lr` and L2 coefficient `l2`."""
        if not should_use_cpu_kernels(self.users.device):
            return update_rows(table, *self.to_rows(), lr, l2)
        tensors = (x if x is None else x.contiguous() for x in self)
        kernels.slot_update.default(*table, *tensors, lr, l2)
        table.mark_modified()
