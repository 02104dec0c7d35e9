"""Runs an epoch of a method that trains on (user, positive, negatives) examples.

A step returns statistics of shape [examples, 3]: the loss, and whether the user and item
triplet losses (L_u and L_i) were nonzero.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from dclmdb_ext.ops.row_update import Table, update_rows
from dclmdb_ext.ops.session import use_seed
from dclmdb_ext.training.lazy_rows import Gradient, LazyRows
from dclmdb_ext.training.objective import Batch, Objective, Rows, ViewTables
from dclmdb_ext.training.optimizers.paper import AMSGrad
from dclmdb_ext.training.recipes import Recipe
from dclmdb_ext.training.sampling import ExampleSampler
from dclmdb_ext.training.seeds import derive_generator_seed
from dclmdb_ext.training.trainer import MODULE_PREFIX, Trainer

LossFunction = Callable[[Batch, list[Rows]], Tensor]
# Runs all steps of a chunk. The floats are the first learning rate, its change per step, and l2.
FusedSteps = Callable[[ViewTables, Batch, float, float, float], Tensor]

_HINGE_COLUMNS = {"user": 1, "positive": 2}  # columns of the step statistics


class PairwiseTrainer(Trainer):
    """Trains with `fused_steps` if it is given, and otherwise by autograd on `loss`."""

    def __init__(
        self,
        objective: Objective,
        recipe: Recipe,
        loss: LossFunction,
        fused_steps: FusedSteps | None,
    ) -> None:
        self._examples = ExampleSampler(objective, recipe)
        self._loss, self._fused_steps = loss, fused_steps
        super().__init__(objective, recipe)
        self.steps = self._examples.steps
        self.skipped_user_count = self._examples.skipped_user_count
        self._is_hinged = [view.hinged for view in objective.views()]
        self._parameters = {
            name: x for name, x in self.modules.named_parameters() if x.requires_grad
        }
        self._amsgrad = AMSGrad(self._parameters) if self._parameters else None

    def run_epoch(self, epoch: int, learning_rates: Sequence[float]) -> dict[str, Tensor]:
        objective, settings = self.objective, self.objective.settings
        objective.epoch, seed = epoch, derive_generator_seed(settings.seed, epoch)
        self.rng.manual_seed(seed)
        self._examples.start_epoch(epoch)
        # The totals share one buffer, so that a single all-reduce covers them.
        totals = objective.popularity.new_zeros(6)
        statistic_sums, example_count, first_loss, first_count = totals.split([3, 1, 1, 1])
        with use_seed(seed, objective.device) if self._amsgrad else contextlib.nullcontext():
            for views, steps in self.optimizer.iterate_rounds(learning_rates, self.rng):
                for step, chunk in self._examples.iterate_chunks(steps):
                    outputs = self._train_chunk(views, chunk, learning_rates, step)
                    for index, statistics in enumerate(outputs):
                        statistic_sums += statistics.sum(0)
                        if step == index == 0:
                            losses = statistics[: settings.batch_size, 0]
                            first_loss += losses.contiguous().sum()
                            first_count += len(losses)
        example_count += self._examples.count
        objective.process_group.all_reduce(totals)
        loss, active_u, active_i = statistic_sums / example_count
        metrics = {"loss": loss, "opening_loss": (first_loss / first_count.clamp(min=1))[0]}
        if any(self._is_hinged):
            metrics |= {"active_u": active_u, "active_i": active_i}
        return metrics

    def _train_chunk(
        self, views: ViewTables, chunk: Batch, learning_rates: Sequence[float], first_step: int
    ) -> Iterator[Tensor]:
        """Runs the chunk's steps and yields their statistics."""
        if self._fused_steps:
            # The learning rate is linear within an epoch, so one kernel call can run many steps.
            lr_change = (learning_rates[-1] - learning_rates[0]) / max(len(learning_rates) - 1, 1)
            lr = learning_rates[first_step]
            yield self._fused_steps(views, chunk, lr, lr_change, self.optimizer.l2)
            return
        for step, batch in enumerate(chunk.split(self.objective.settings.batch_size), first_step):
            yield self._run_autograd_step(views, batch, learning_rates[step])

    def _run_autograd_step(self, views: ViewTables, batch: Batch, lr: float) -> Tensor:
        """Gathers rows, differentiates the loss, and updates the rows."""
        rows = [
            LazyRows(*tables, batch, is_hinged)
            for tables, is_hinged in zip(views, self._is_hinged, strict=True)
        ]
        loss, weights = self._loss(batch, list(rows)), self.objective.sample_weights
        weights = None if weights is None else weights.index_select(0, batch.pairs)
        if loss.dim():
            loss, weights = (loss if weights is None else loss * weights).sum(), None
        inputs = [tensor for view in rows for tensor in view.loss_inputs.values()]
        gradients = torch.autograd.grad(
            loss, [*inputs, *self._parameters.values()], allow_unused=True
        )
        if self._amsgrad:
            self._amsgrad.step(gradients[len(inputs) :], lr)

        statistics = loss.new_zeros(len(batch.users), 3)
        statistics[:, 0] = loss.detach() / len(batch.users)
        pending: dict[int, tuple[Table, list[Gradient]]] = {}
        remaining = iter(gradients)
        for view, is_hinged in zip(rows, self._is_hinged, strict=True):
            by_input = {name: x for name in view.loss_inputs if (x := next(remaining)) is not None}
            if weights is not None:  # the loss was already summed, so weight its gradients instead
                by_input = {
                    name: x * weights.view(-1, *[1] * (x.dim() - 1)) for name, x in by_input.items()
                }
            for name in by_input.keys() & _HINGE_COLUMNS.keys() if is_hinged else ():
                statistics[:, _HINGE_COLUMNS[name]] = by_input[name].any(1)
            for table, gradient in view.build_table_gradients(by_input):
                pending.setdefault(id(table), (table, []))[1].append(gradient)
        for table, parts in pending.values():
            if len(parts) == 1:
                parts[0].apply_update(table, lr, self.optimizer.l2)
            else:
                indices, values = zip(*(part.to_rows() for part in parts), strict=True)
                update_rows(table, torch.cat(indices), torch.cat(values), lr, self.optimizer.l2)
        return statistics

    def get_state(self) -> dict[str, Tensor]:
        tensors = self.modules.state_dict() | (self._amsgrad.get_state() if self._amsgrad else {})
        return super().get_state() | {MODULE_PREFIX + name: x for name, x in tensors.items()}
