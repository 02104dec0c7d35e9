"""A batch's embeddings in one view, gathered only when the loss reads them."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding

from dclmdb_ext.ops.row_update import Table, update_rows
from dclmdb_ext.ops.slots import SlotGradient, SlotScores
from dclmdb_ext.training.objective import Batch, Rows


class RowGradient(NamedTuple):
    """A sparse gradient: [n] row indices and their [n, dim] gradients."""

    rows: Tensor
    gradients: Tensor

    def to_rows(self) -> tuple[Tensor, Tensor]:
        """Returns the row indices and their gradients."""
        return self.rows, self.gradients

    def apply_update(self, table: Table, lr: float, l2: float) -> None:
        """Applies one optimiser step with this gradient to `table`."""
        update_rows(table, *self, lr, l2)


Gradient = RowGradient | SlotGradient


class LazyRows(Rows):
    """Records in `loss_inputs` each tensor that the loss has read, for differentiation."""

    def __init__(self, users: Table, items: Table, batch: Batch, hinged: bool) -> None:
        self._users, self._items, self._hinged = users, items, hinged
        self._batch = batch._replace(negatives=batch.negatives[:, :0]) if hinged else batch
        self.loss_inputs: dict[str, Tensor] = {}

    def _gather_rows(self, name: str, table: Table, rows: Tensor) -> Tensor:
        self.loss_inputs[name] = embedding(rows, table.values).requires_grad_()
        return self.loss_inputs[name]

    @functools.cached_property
    def user(self) -> Tensor:
        return self._gather_rows("user", self._users, self._batch.users)

    @functools.cached_property
    def positive(self) -> Tensor:
        return self._gather_rows("positive", self._items, self._batch.positives)

    @functools.cached_property
    def negatives(self) -> Tensor:
        return self._gather_rows("negatives", self._items, self._batch.negatives)

    @functools.cached_property
    def _item_indices(self) -> Tensor:
        return torch.cat([self._batch.positives[:, None], self._batch.negatives], 1)

    def part_scores(self, parts: int) -> tuple[Tensor, Tensor]:
        if self._hinged or "scores" in self.loss_inputs:
            return super().part_scores(parts)
        scores = SlotScores.apply(self.user, self._items.values, self._item_indices, parts)
        if scores.requires_grad:
            self.loss_inputs["scores"] = scores
        return scores[:, 0].clone(), scores[:, 1:].clone()  # a loss may modify them in place

    def build_table_gradients(
        self, gradients: Mapping[str, Tensor]
    ) -> list[tuple[Table, Gradient]]:
        """Converts gradients of the loss inputs to sparse gradients of the tables.

        Args:
            gradients: The gradient of each entry of `loss_inputs` that the loss depends on.

        Returns:
            Pairs of a table and a gradient. A table can occur more than once.
        """
        batch, result = self._batch, list[tuple[Table, Gradient]]()
        gathered = {
            "user": (self._users, batch.users),
            "positive": (self._items, batch.positives),
            "negatives": (self._items, batch.negatives),
        }
        if "scores" in gradients:
            item_gradient: Gradient = SlotGradient(
                self._item_indices,
                self.user.detach(),
                gradients["scores"],
                gradients.get("positive"),
            )
            if "negatives" in gradients:
                item_gradient = RowGradient(*item_gradient.to_rows())
                by_example = item_gradient.gradients.unflatten(0, self._item_indices.shape)
                by_example[:, 1:] += gradients["negatives"]
            result.append((self._items, item_gradient))
            del gathered["positive"], gathered["negatives"]
        for name, (table, rows) in gathered.items():
            if name in gradients:
                if self._hinged and name != "negatives":
                    rows = rows.where(gradients[name].any(1), -1)  # index -1 skips the row
                result.append((table, RowGradient(rows.flatten(), gradients[name].flatten(0, -2))))
        return result
