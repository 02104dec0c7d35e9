"""The loss of `recurrent` in torch. csrc/cpu/recurrent_step.cpp fuses it with its gradients."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding, silu

from dclmdb_ext.methods.recurrent.batches import MASKED_LOGIT, SequenceBatch
from dclmdb_ext.ops.linear_scan import scan_rows
from dclmdb_ext.retrieval.recurrent import Layer


class BatchTensors(NamedTuple):
    """A `SequenceBatch` on a device, with fixed shapes."""

    offsets: Tensor
    contexts: Tensor
    is_start: Tensor
    weights: Tensor
    is_masked: Tensor  # [rows, candidates]
    noise: Tensor | None

    @classmethod
    def from_batch(cls, batch: SequenceBatch, device: torch.device) -> Self:
        """Expands the masks, and copies the arrays to `device`."""
        is_masked = np.zeros((len(batch.weights), len(batch.offsets) - len(batch.weights)), bool)
        begins, ends, columns = batch.masks.T
        lengths = ends - begins
        rows = np.arange(lengths.sum()) + (ends - lengths.cumsum()).repeat(lengths)
        is_masked[rows, columns.repeat(lengths)] = True
        arrays = (
            batch.offsets,
            batch.contexts,
            batch.is_start,
            batch.weights,
            is_masked,
            batch.noise,
        )
        return cls(*(None if x is None else torch.as_tensor(x, device=device) for x in arrays))  # type: ignore[arg-type]


def _normalize_rows(x: Tensor, length: float) -> Tensor:
    return x * (length * ((x * x).sum(1, keepdim=True) + 1e-12).rsqrt())


def encode_events(
    inputs: Tensor,
    context_table: Tensor,
    layers: list[Layer[Tensor]],
    batch: BatchTensors,
    dropout_threshold: int,
) -> Tensor:
    """Returns the [rows, d] output of the last layer, from the inputs' [rows, d] embeddings."""
    length, unit_count = inputs.shape[1] ** 0.5, 0

    def apply_dropout(x: Tensor) -> Tensor:
        nonlocal unit_count
        if batch.noise is None:
            return x
        noise = batch.noise[:, unit_count : (unit_count := unit_count + x.shape[1])]
        return x * (noise >= dropout_threshold) * (256 / (256 - dropout_threshold))

    x = _normalize_rows(inputs, length) + embedding(batch.contexts, context_table).sum(1)
    x = apply_dropout(x)
    for layer in layers:
        projected = torch.addmm(layer.bias, _normalize_rows(x, length), layer.input_weight)
        values, gates = projected.float().chunk(2, 1)
        if layer.decay_logits.numel():
            decay = layer.decay_logits.sigmoid().expand_as(values)
            weight_sums = scan_rows(decay, torch.ones_like(values), batch.is_start)
            values = scan_rows(decay, values, batch.is_start) / weight_sums
        x = x + apply_dropout(values * silu(gates)) @ layer.output_weight
    return x


def compute_loss(
    item_rows: Tensor,
    context_table: Tensor,
    layers: list[Layer[Tensor]],
    batch: BatchTensors,
    dropout_threshold: int,
    temperature: float,
) -> Tensor:
    """Returns the weighted sum of the rows' sampled softmax losses.

    Args:
        item_rows: The embeddings of `SequenceBatch.items`.
        context_table: The embeddings of time gaps and event types.
        layers: Each layer's weights. A layer has a decay for every channel, or no decay.
        batch: The rest of the batch.
        dropout_threshold: A unit is dropped if its noise is below this.
        temperature: The divisor of the cosine similarities.
    """
    row_count, candidate_count = batch.is_masked.shape
    inputs, targets, candidates = item_rows.split([row_count, row_count, candidate_count])
    outputs = encode_events(inputs, context_table, layers, batch, dropout_threshold)
    queries = _normalize_rows(outputs, 1 / temperature)
    target_logits = (queries * _normalize_rows(targets, 1)).sum(1) + batch.offsets[:row_count]
    logits = queries @ _normalize_rows(candidates, 1).T + batch.offsets[row_count:]
    log_sums = logits.masked_fill(batch.is_masked, MASKED_LOGIT).logsumexp(1)
    return (batch.weights * torch.nn.functional.softplus(log_sums - target_logits)).sum()
