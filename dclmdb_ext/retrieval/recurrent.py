"""Inference for `recurrent`, with a fixed-size state per user that each new event updates.

The NumPy code is the reference for csrc/requests/recurrent.cpp, and runs without the kernels.
"""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import numpy as np

from dclmdb_ext.data.event_log import EventLog
from dclmdb_ext.model.queries import QueryBatch
from dclmdb_ext.model.sequences import Sequences, get_last_times
from dclmdb_ext.model.user_encoders import normalize_rows
from dclmdb_ext.model.validation import check_floats
from dclmdb_ext.model.vector_index import SearchBackend
from dclmdb_ext.retrieval.sequence import SequenceScorer


class Layer[T](NamedTuple):
    """x += (values * silu(gates)) @ output_weight, where [values, gates] = rms_norm(x) @ W + bias.

    Each of the first `recurrent` values is replaced with its exponential moving average.
    """

    input_weight: T  # [d, 2 * hidden]
    bias: T  # [2 * hidden]
    decay_logits: T  # [recurrent]
    output_weight: T  # [hidden, d]


def list_parameter_shapes(
    layer_sizes: np.ndarray, context_count: int, d: int
) -> list[tuple[int, ...]]:
    """Return the shape of the context table, then those of each layer's fields."""
    shapes: list[tuple[int, ...]] = [(context_count, d)]
    for hidden, recurrent in layer_sizes.tolist():
        shapes += [(d, 2 * hidden), (2 * hidden,), (recurrent,), (hidden, d)]
    return shapes


def split_parameters(
    parameters: Any, layer_sizes: np.ndarray, context_count: int, d: int
) -> tuple[Any, list[Layer[Any]]]:
    """Return views of the context table and of the layers in a flat array or tensor."""
    views, start = [], 0
    for shape in list_parameter_shapes(layer_sizes, context_count, d):
        views.append(parameters[start : (start := start + math.prod(shape))].reshape(shape))
    return views[0], [Layer(*views[index : index + 4]) for index in range(1, len(views), 4)]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class RecurrentScorer(SequenceScorer):
    """The item vectors have length 1, and the user vectors 1 / temperature.

    Attributes:
        parameters: The flat float32 weights; see `split_parameters`.
        layer_sizes: [layers, 2] int64: each layer's hidden channels, and how many are recurrent.
        temperature: The divisor of the cosine similarities.
        states: [users, 2, recurrent channels] float16: the moving averages, and their weight sums.
        last_times: [users] float64; see `get_last_times`.
    """

    user_fields: ClassVar[tuple[str, ...]] = ("users", "states", "last_times")

    parameters: np.ndarray
    layer_sizes: np.ndarray
    temperature: float
    states: np.ndarray
    last_times: np.ndarray

    def encode_sequences(self, events: EventLog, backend: SearchBackend) -> dict[str, np.ndarray]:
        vectors = np.zeros((events.user_count, self.items.shape[1]), np.float32)
        states = np.zeros((events.user_count, *self.states.shape[1:]), np.float32)
        self._advance_states(self.event_encoder.encode_events(events), states, vectors, backend)
        return {"users": vectors, "states": states, "last_times": get_last_times(events)}

    def _encode_changed_users(self, queries: QueryBatch) -> np.ndarray:
        if (events := queries.request_events) is None:
            return super()._encode_changed_users(queries)
        if (users := queries.users) is None:
            vectors = self.encode_sequences(events, queries.backend)["users"]
        else:
            vectors, states = self.users[users].copy(), self.states[users].astype(np.float32)
            sequences = self.event_encoder.encode_events(events, self.last_times[users])
            self._advance_states(sequences, states, vectors, queries.backend)
        # An event cannot be removed from a recurrent state, so re-encode every query whose history
        # lost an event to a dislike or an ablation.
        if len(rows := _find_queries_with_removals(queries, events)):
            vectors[rows] = super()._encode_changed_users(queries.take(rows))
        return vectors

    def _advance_states(
        self, sequences: Sequences, states: np.ndarray, vectors: np.ndarray, backend: SearchBackend
    ) -> None:
        """Overwrite the rows of `states` and `vectors` whose sequences are not empty."""
        if backend.kernels is None:
            return self._advance_states_in_numpy(sequences, states, vectors)
        return backend.kernels.advance_recurrent_states(
            *(self.items, self.parameters, self.layer_sizes, self.temperature),
            *(*sequences, states, vectors, backend.threads),
        )

    def _advance_states_in_numpy(
        self, sequences: Sequences, states: np.ndarray, vectors: np.ndarray
    ) -> None:
        d, lengths = self.items.shape[1], np.diff(sequences.indptr)
        contexts, layers = split_parameters(
            self.parameters, self.layer_sizes, self.event_encoder.context_count, d
        )
        for step in range(lengths.max(initial=0)):
            rows = sequences.indptr[active := np.flatnonzero(lengths > step)] + step
            x = self.items[sequences.items[rows]] * d**0.5
            x, start = x + contexts[sequences.gaps[rows]] + contexts[sequences.types[rows]], 0
            for layer in layers:
                projected = normalize_rows(x) * d**0.5 @ layer.input_weight + layer.bias
                values, gates = np.split(projected, 2, 1)
                channels = slice(start, start := start + (count := len(layer.decay_logits)))
                means, sums = states[active, :, channels].swapaxes(0, 1)
                sums = sums * _compute_sigmoid(layer.decay_logits) + 1
                values[:, :count] = means + (values[:, :count] - means) / sums
                states[active, :, channels] = np.stack([values[:, :count], sums], 1)
                x += (values * gates * _compute_sigmoid(gates)) @ layer.output_weight
            vectors[active] = normalize_rows(x) / self.temperature

    def validate(self, user_count: int, item_count: int) -> None:
        super().validate(user_count, item_count)
        sizes = self.layer_sizes
        is_valid = sizes.dtype == np.int64 and sizes.shape[1:] == (2,) and len(sizes)
        if not is_valid or sizes.min() < 0 or (sizes[:, 1] > sizes[:, 0]).any():
            raise ValueError(f"layer_sizes must be int64 (hidden, recurrent) pairs, got {sizes}")
        shapes = list_parameter_shapes(sizes, self.event_encoder.context_count, self.items.shape[1])
        check_floats("parameters", self.parameters, sum(map(math.prod, shapes)))
        expected = {"states": (user_count, 2, int(sizes[:, 1].sum())), "last_times": (user_count,)}
        for name, shape in expected.items():
            if (actual := getattr(self, name).shape) != shape:
                raise ValueError(f"{name} must have shape {shape}, got {actual}")
        if not 0 < self.temperature < math.inf:
            raise ValueError(f"temperature must be positive, got {self.temperature}")


def _compute_sigmoid(x: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def _find_queries_with_removals(queries: QueryBatch, events: EventLog) -> np.ndarray:
    """Return the queries whose history is missing a stored positive or an item of `events`."""
    positives = queries.history.positives
    stored = (queries.stored_history or queries.history).positives
    if (kernels := queries.backend.kernels) is not None:
        return kernels.find_rows_with_removals(positives, stored, events)
    positives, subsets = queries.positives, (stored.compact(), events.to_interactions())
    return np.union1d(*(x.get_row_indices()[~positives.contains(x)] for x in subsets))
