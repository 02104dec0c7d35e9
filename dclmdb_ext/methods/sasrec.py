"""SASRec (Kang and McAuley, 2018), trained with the full softmax at every position."""

import math
import shutil
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn import functional

from dclmdb_ext.config.fitting import DATA_DEPENDENT_DEFAULT
from dclmdb_ext.methods import Job, register, setting
from dclmdb_ext.methods.families.gradient import round_to_power_of_two, scale_by_data_size
from dclmdb_ext.methods.families.sequential import (
    SequenceMethod,
    SequenceSettings,
    SequenceTrainer,
    TrainingSequences,
    Weights,
    choose_dropout,
    summarize_losses,
)
from dclmdb_ext.ops.session import use_seed
from dclmdb_ext.retrieval.attention import LAYER_NORM_EPSILON, AttentionScorer, list_weight_shapes
from dclmdb_ext.training.batch_division import divide_batches
from dclmdb_ext.training.optimizers.adam import FlatAdam
from dclmdb_ext.training.seeds import derive_generator_seed

_INIT_STD = 0.02
_IGNORED_TARGET = -100
# The event count over all epochs below which compiling takes more time than it saves.
_MIN_EVENTS_TO_COMPILE = 50_000_000
# Sequences are sorted by length within this many batches, to reduce padding.
_BATCHES_PER_BUCKET = 16


class SASRecSettings(SequenceSettings):
    batch_size: int = setting(None, f"users per step {DATA_DEPENDENT_DEFAULT}", least=1, most=2**16)
    max_length: int = setting(200, "the number of latest events that it reads", least=1, most=4096)
    compile: bool = setting(None, "use torch.compile (default: on for a long fit, if g++ is found)")


def run_transformer(
    weights: dict[str, Tensor], items: Tensor, positions: Tensor, dropout: float
) -> Tensor:
    """Returns the [B, L, d] outputs for [B, L] `items`, which are padded on the right."""
    d = weights["items"].shape[1]

    def apply_linear(x: Tensor, weight: Tensor) -> Tensor:
        return functional.linear(x, weight[:-1].T, weight[-1])

    def apply_layer_norm(x: Tensor, weight: Tensor) -> Tensor:
        return functional.layer_norm(x, (d,), weight[0], weight[1], LAYER_NORM_EPSILON)

    x = functional.embedding(items, weights["items"]) * d**0.5
    x = functional.dropout(x + functional.embedding(positions, weights["positions"]), dropout)
    for block in range(len(weights["attention_norm"])):
        normalized = apply_layer_norm(x, weights["attention_norm"][block])
        projected = apply_linear(normalized, weights["attention_input"][block])[:, None]
        queries, keys, values = projected.chunk(3, -1)
        # Dropout on the attention weights would rule out the fused kernel on a CPU.
        attended = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        output = apply_linear(attended[:, 0], weights["attention_output"][block])
        x = x + functional.dropout(output, dropout)
        normalized = apply_layer_norm(x, weights["feedforward_norm"][block])
        hidden = apply_linear(normalized, weights["feedforward_input"][block]).relu()
        x = x + functional.dropout(
            apply_linear(hidden, weights["feedforward_output"][block]), dropout
        )
    return apply_layer_norm(x, weights["output_norm"])


class SASRecTrainer(SequenceTrainer):
    """Trains SASRec. Under torchrun, each batch spans all ranks, and the gradients are summed."""

    settings: SASRecSettings

    def __init__(self, settings: SASRecSettings, data: TrainingSequences, job: Job) -> None:
        self.settings, self._data, self._job = settings, data, job
        self._shapes = list_weight_shapes(settings.dim, settings.blocks, settings.max_length)
        self._shapes["items"] = len(data.popularity), settings.dim
        rng, arrays = np.random.default_rng(settings.seed), []
        for name, shape in self._shapes.items():
            arrays.append(array := rng.normal(0, _INIT_STD, shape).astype(np.float32))
            if name.endswith("norm"):
                array[..., 0, :], array[..., 1, :] = 1, 0
        flat = np.concatenate([array.ravel() for array in arrays])
        self._optimizer = FlatAdam(torch.as_tensor(flat, device=job.device), weight_decay=0.0)
        self._lengths = (np.diff(data.sequences.indptr) - 1).clip(max=settings.max_length)
        group = data.process_group
        counts = divide_batches(group.all_gather(len(self._lengths)), settings.batch_size)
        self._batch_sizes, self.steps = counts[:, group.rank], len(counts)
        self._run_transformer = (
            torch.compile(run_transformer, dynamic=True) if settings.compile else run_transformer
        )

    def _split_weights(self, flat: Tensor) -> dict[str, Tensor]:
        parts = flat.split([math.prod(shape) for shape in self._shapes.values()])
        return {
            name: x.view(self._shapes[name]) for name, x in zip(self._shapes, parts, strict=True)
        }

    def get_weights(self) -> dict[str, Tensor]:
        return self._split_weights(self._optimizer.parameters)

    def get_state(self) -> dict[str, Tensor]:
        return self._optimizer.get_state()

    def _iterate_batches(self, rng: np.random.Generator) -> Iterator[np.ndarray]:
        order, sizes = rng.permutation(len(self._lengths)), self._batch_sizes
        buckets = np.arange(self.steps).repeat(sizes) // _BATCHES_PER_BUCKET
        order = order[np.lexsort([self._lengths[order], buckets])]
        batches = np.split(order, sizes.cumsum())
        return (batches[step] for step in rng.permutation(self.steps))

    def run_epoch(self, epoch: int, learning_rates: Sequence[float]) -> dict[str, Tensor]:
        group, totals = self._data.process_group, []
        seed = derive_generator_seed(self.settings.seed, epoch) % 2**62
        batches = self._iterate_batches(np.random.default_rng(seed))
        with use_seed(seed + group.rank, self._job.device):
            for users, lr in zip(batches, learning_rates, strict=True):
                total, gradient = self._compute_gradient(users)
                self._optimizer.apply_gradient(group.all_reduce(gradient), lr)
                totals.append(group.all_reduce(total))
        return summarize_losses(totals)

    def _compute_gradient(self, users: np.ndarray) -> tuple[Tensor, Tensor]:
        """Returns the summed loss with the number of targets, and the gradient of that sum."""
        flat, sequences = self._optimizer.parameters.detach(), self._data.sequences
        if not len(users):
            return flat.new_zeros(2), torch.zeros_like(flat)
        lengths, last_inputs = self._lengths[users, None], sequences.indptr[users + 1, None] - 2
        # The number of inputs after each position. Padding repeats the last input.
        remaining = lengths - 1 - np.arange(lengths.max())
        events = last_inputs - remaining.clip(min=0)
        is_target = (remaining >= 0) & (self._data.target_weights[events + 1] > 0)
        items, positions, targets = (
            torch.as_tensor(array, dtype=torch.int64, device=flat.device)
            for array in (
                sequences.items[events],
                self.settings.max_length - 1 - remaining.clip(min=0),
                np.where(is_target, sequences.items[events + 1], _IGNORED_TARGET),
            )
        )
        weights = self._split_weights(flat.requires_grad_())
        outputs = self._run_transformer(weights, items, positions, self.settings.dropout)
        loss = torch.ops.dclmdb.softmax_loss(outputs, weights["items"], targets, reduction="sum")
        total = torch.stack([loss.detach(), loss.new_tensor(int(is_target.sum()))])
        return total, torch.autograd.grad(loss, flat)[0]


@register
class SASRec(SequenceMethod[SASRecSettings]):
    name = "sasrec"
    default_goal = "safe"
    search_factors = {"lr": 3, "dropout": 1.7}
    trainer_class = SASRecTrainer

    class Settings(SASRecSettings):
        pass

    @classmethod
    def defaults(cls, settings: SASRecSettings, train: csr_array) -> dict[str, Any]:
        epochs = settings.epochs or round(scale_by_data_size(train, 25, -0.1, 2, 40))
        event_count = epochs * int(np.diff(train.indptr).clip(max=settings.max_length).sum())
        return {
            "compile": event_count >= _MIN_EVENTS_TO_COMPILE and shutil.which("g++") is not None,
            "dim": 64,
            "blocks": 2,
            "epochs": epochs,
            "batch_size": round_to_power_of_two(
                4096 * train.shape[0] / train.nnz, 8, min(max(train.shape[0] // 32, 8), 512)
            ),
            "lr": 0.004,
            "dropout": choose_dropout(train, 0.5),
        }

    def create_scorer(self, weights: Weights, **fields: Any) -> AttentionScorer:
        return AttentionScorer(
            users=np.zeros((0, self.settings.dim)),
            items=weights["items"],
            prior=np.zeros(self.split.shape[1]),
            max_length=self.settings.max_length,
            weights={name: x for name, x in weights.items() if name != "items"},
            **fields,
        )
