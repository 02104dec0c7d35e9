"""Stateless NumPy inference for `sasrec`, which re-encodes the latest events per request."""

import dataclasses

import numpy as np

from dclmdb_ext.data.event_log import EventLog
from dclmdb_ext.model.user_encoders import compute_softmax
from dclmdb_ext.model.validation import check_floats
from dclmdb_ext.model.vector_index import SearchBackend
from dclmdb_ext.retrieval.sequence import SequenceScorer

LAYER_NORM_EPSILON = 1e-8
_LOGITS_PER_CHUNK = 1 << 18


def list_weight_shapes(d: int, block_count: int, max_length: int) -> dict[str, tuple[int, ...]]:
    """Return the shapes of all weights except the item table.

    The last row of a linear map is its bias. A layer norm has a row of gains and one of biases.
    """
    return {
        "positions": (max_length, d),
        "attention_norm": (block_count, 2, d),
        "attention_input": (block_count, d + 1, 3 * d),
        "attention_output": (block_count, d + 1, d),
        "feedforward_norm": (block_count, 2, d),
        "feedforward_input": (block_count, d + 1, d),
        "feedforward_output": (block_count, d + 1, d),
        "output_norm": (2, d),
    }


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class AttentionScorer(SequenceScorer):
    """A causal transformer with one head. `weights` has the arrays of `list_weight_shapes`."""

    weights: dict[str, np.ndarray]

    def encode_sequences(self, events: EventLog, backend: SearchBackend) -> dict[str, np.ndarray]:
        lengths = np.diff(events.indptr)
        vectors = np.zeros((len(lengths), self.items.shape[1]), np.float32)
        for length in np.unique(lengths[lengths > 0]).tolist():
            rows = np.flatnonzero(lengths == length)
            for chunk in np.array_split(
                rows, min(len(rows) * length**2 // _LOGITS_PER_CHUNK + 1, len(rows))
            ):
                items = events.items[events.indptr[chunk, None] + np.arange(length)]
                vectors[chunk] = self._run_transformer(items)
        return {"users": vectors}

    def _run_transformer(self, items: np.ndarray) -> np.ndarray:
        """Return the [sequences, d] last outputs for [sequences, length] items."""
        weights, length, d = self.weights, items.shape[1], self.items.shape[1]
        x = self.items[items] * d**0.5 + weights["positions"][-length:]
        mask = np.triu(np.full((length, length), -np.inf, np.float32), 1)
        for block in range(block_count := len(weights["attention_norm"])):
            normalized = _apply_layer_norm(x, weights["attention_norm"][block])
            projected = _apply_linear(normalized, weights["attention_input"][block])
            queries, keys, values = np.split(projected, 3, -1)
            if block == block_count - 1:  # only the last position is needed
                x, queries, mask = x[:, -1:], queries[:, -1:], mask[-1:]
            attended = compute_softmax(queries @ keys.swapaxes(1, 2) / d**0.5 + mask) @ values
            x = x + _apply_linear(attended, weights["attention_output"][block])
            normalized = _apply_layer_norm(x, weights["feedforward_norm"][block])
            hidden = _apply_linear(normalized, weights["feedforward_input"][block])
            x = x + _apply_linear(np.maximum(hidden, 0), weights["feedforward_output"][block])
        return _apply_layer_norm(x[:, -1], weights["output_norm"])

    def validate(self, user_count: int, item_count: int) -> None:
        super().validate(user_count, item_count)
        block_count = len(self.weights["attention_norm"])
        shapes = list_weight_shapes(self.items.shape[1], block_count, self.max_length)
        for name, shape in shapes.items():
            check_floats(f"weights.{name}", self.weights[name], *shape)


def _apply_linear(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return x @ weight[:-1] + weight[-1]


def _apply_layer_norm(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    centred = x - x.mean(-1, keepdims=True)
    deviations = np.sqrt((centred * centred).mean(-1, keepdims=True) + LAYER_NORM_EPSILON)
    return centred / deviations * weight[0] + weight[1]
