"""Runs an epoch of `recurrent`: AdamW for the layers, and sparse row updates for the items."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding

from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.methods.families.sequential import (
    SequenceTrainer,
    TrainingSequences,
    summarize_losses,
)
from dclmdb_ext.methods.recurrent.batches import DIMENSION_UNIT, WINDOW, BatchSampler, SequenceBatch
from dclmdb_ext.methods.recurrent.network import BatchTensors, compute_loss
from dclmdb_ext.methods.recurrent.settings import RecurrentSettings
from dclmdb_ext.methods.softmax.spectral import compute_spectral_embeddings
from dclmdb_ext.ops.backend import should_use_cpu_kernels
from dclmdb_ext.ops.native import kernels
from dclmdb_ext.ops.row_update import Table, update_rows
from dclmdb_ext.retrieval.recurrent import list_parameter_shapes, split_parameters
from dclmdb_ext.training.job import Job
from dclmdb_ext.training.optimizers.adam import FlatAdam

_CPU = torch.device("cpu")
_ITEM_INIT_STD, _ITEM_LR_FACTOR = 0.1, 6.0
# The fraction of the random initialisation that is kept, so that no row is zero.
_INITIAL_NOISE = 0.1
_COOCCURRENCE_LENGTH = 12
_WEIGHT_DECAY = 0.01
_ITEM_L2 = 0.0
_DECAY_LOGIT_RANGE = -2.0, 4.5  # half-lives from a third of an event to 63 events


class RecurrentTrainer(SequenceTrainer):
    """Uses the fused CPU kernel wherever it applies, and otherwise autograd on the job's device.

    Under torchrun each rank computes the gradients of its own windows of a batch, and all ranks
    apply their sum.
    """

    settings: RecurrentSettings

    def __init__(self, settings: RecurrentSettings, data: TrainingSequences, job: Job) -> None:
        self.settings, self._data, self._group = settings, data, data.process_group
        self._is_fused = (
            job.runtime.route == "auto"
            and settings.dim % DIMENSION_UNIT == 0
            and should_use_cpu_kernels(_CPU)
        )
        self._device = _CPU if self._is_fused else job.device
        self.sampler = BatchSampler(settings, data)
        self.steps = self.sampler.step_count
        self._layer_sizes = settings.layer_sizes
        self._dropout_threshold = round(256 * settings.dropout)

        rng = np.random.default_rng(settings.seed)
        items = rng.standard_normal((len(data.popularity), settings.dim), np.float32)
        self._items = Table.create_updatable(self._to_device(items * _ITEM_INIT_STD))
        self._parameters = self._to_device(self._create_parameters(rng))
        self._optimizer = FlatAdam(self._parameters, _WEIGHT_DECAY)

    def _to_device(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self._device)

    def _create_parameters(self, rng: np.random.Generator) -> np.ndarray:
        sizes = self._layer_sizes, self._data.context_count, self.settings.dim
        parameters = np.zeros(sum(map(math.prod, list_parameter_shapes(*sizes))), np.float32)
        for layer in split_parameters(parameters, *sizes)[1]:
            for weight, gain in ((layer.input_weight, 1), (layer.output_weight, 0.5)):
                weight[:] = rng.uniform(-gain, gain, weight.shape) / len(weight) ** 0.5
            layer.decay_logits[:] = np.linspace(*_DECAY_LOGIT_RANGE, len(layer.decay_logits))
        return parameters

    def initialize_items(self) -> None:
        """Initialises item vectors from the SVD of item co-occurrence in short event spans."""
        sequences, table = self._data.sequences, self._items.values
        if not self._group.is_true_on_any(count := len(sequences.items)):
            return
        starts = np.union1d(sequences.indptr, np.arange(0, count, _COOCCURRENCE_LENGTH))
        runs = InteractionMatrix(starts, sequences.items.copy()).to_csr(len(table))
        popularity = self._to_device(self._group.compute_sum(runs.sum(0).astype(np.float32)))
        directions = compute_spectral_embeddings(runs, popularity, table, self._group)[1]
        table.mul_(_INITIAL_NOISE).add_(directions, alpha=_ITEM_INIT_STD * table.shape[1] ** 0.5)

    def get_weights(self) -> dict[str, Tensor]:
        return {"items": self._items.values, "parameters": self._parameters}

    def get_state(self) -> dict[str, Tensor]:
        items = {"items": self._items.values, "item_moments": self._items.buffer}
        return items | self._optimizer.get_state()

    def run_epoch(self, epoch: int, learning_rates: Sequence[float]) -> dict[str, Tensor]:
        totals, batches = [], self.sampler.iterate_batches(epoch)
        for step, (batch, lr) in enumerate(zip(batches, learning_rates, strict=True)):
            if self._group.size == 1:
                loss = self.run_step(batch, lr)
            else:
                loss = self._run_shared_step(batch, lr, self.sampler.window_counts[step])
            totals.append(torch.stack([loss, loss.new_tensor(batch.weights.sum())]))
        return summarize_losses(
            self._group.all_reduce(torch.stack(totals)).unbind() if totals else []
        )

    def run_step(self, batch: SequenceBatch, lr: float) -> Tensor:
        """Updates the weights from one batch, and returns its summed loss."""
        loss, parameter_gradient, item_gradients = self.compute_gradients(batch)
        self._apply_gradients(parameter_gradient, self._to_device(batch.items), item_gradients, lr)
        return loss

    def _apply_gradients(
        self, parameter_gradient: Tensor, items: Tensor, item_gradients: Tensor, lr: float
    ) -> None:
        update_rows(self._items, items, item_gradients, lr * _ITEM_LR_FACTOR, _ITEM_L2)
        self._optimizer.apply_gradient(parameter_gradient, lr)

    def compute_gradients(self, batch: SequenceBatch) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the summed loss and the gradients of the flat parameters and of the item rows."""
        settings, table = self.settings, self._items.values
        if self._is_fused:
            outputs = (
                table.new_empty(()),
                torch.empty_like(self._parameters),
                table.new_empty(len(batch.items), settings.dim),
            )
            kernels.recurrent_step.default(
                *(table, self._parameters, torch.from_numpy(self._layer_sizes)),
                *(None if array is None else torch.from_numpy(array) for array in batch),
                *(self._data.context_count, WINDOW, self._dropout_threshold),
                *(settings.temperature, settings.rounding, *outputs),
            )
            return outputs
        parameters = self._parameters.detach().requires_grad_()
        item_rows = embedding(self._to_device(batch.items), table).requires_grad_()
        loss = compute_loss(
            item_rows,
            *split_parameters(
                parameters, self._layer_sizes, self._data.context_count, settings.dim
            ),
            BatchTensors.from_batch(batch, self._device),
            self._dropout_threshold,
            settings.temperature,
        )
        parameter_gradient, item_gradients = torch.autograd.grad(loss, (parameters, item_rows))
        return loss.detach(), parameter_gradient, item_gradients

    def _run_shared_step(
        self, batch: SequenceBatch, lr: float, window_counts: np.ndarray
    ) -> Tensor:
        """Applies the gradients of all ranks' windows, and returns this rank's summed loss.

        Each rank fills its own rows of the whole batch, so one all-reduce gathers the rows of the
        inputs and targets, and sums the rows of the candidates.
        """
        group, own_count = self._group, 2 * len(batch.weights)
        begin, end = (
            2 * WINDOW * int(x.sum()) for x in (window_counts[: group.rank], window_counts)
        )
        own_rows, own_items = slice(begin, begin + own_count), self._to_device(batch.items)
        items = torch.cat([own_items.new_zeros(end), own_items[own_count:]])
        items[own_rows] = own_items[:own_count]
        sizes = [len(self._parameters), len(items) * self.settings.dim]
        gradients, loss = self._parameters.new_zeros(sum(sizes)), self._parameters.new_zeros(())
        parameter_gradient, item_gradients = gradients.split(sizes)
        item_gradients = item_gradients.view(len(items), -1)
        if own_count:
            loss, parameter_gradient[:], own = self.compute_gradients(batch)
            item_gradients[own_rows], item_gradients[end:] = own[:own_count], own[own_count:]
        group.all_reduce(items[:end])
        group.all_reduce(gradients)
        self._apply_gradients(parameter_gradient, items, item_gradients, lr)
        return loss
