"""Fold-in: computes a user's vector from their history alone.

An encoder consists of arrays, so a saved model does not depend on its method's code.
"""

import dataclasses
from typing import ClassVar

import numpy as np

from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.model.validation import check_floats
from dclmdb_ext.model.vector_index import SearchBackend

_NEGATIVE_COUNT, _POOL_SCALE_STEPS = 256, 3
MIN_POOL_SIZE = 1024
_STEP_SIZES = (0.12 * 0.8 ** np.arange(6)).astype(np.float32)


class UserEncoder:
    # Fields with a row for each item, which an update must extend.
    item_fields: ClassVar[tuple[str, ...]] = ()

    def encode_users(
        self, positives: InteractionMatrix, item_vectors: np.ndarray, backend: SearchBackend
    ) -> np.ndarray:
        """Return a [users, d] float32 vector for each row of `positives`."""
        raise NotImplementedError

    def approximate_users(
        self, positives: InteractionMatrix, item_vectors: np.ndarray, backend: SearchBackend
    ) -> np.ndarray:
        """Like `encode_users` but cheaper; accurate enough for the effect of a small change."""
        return self.encode_users(positives, item_vectors, backend)

    def validate(self, item_count: int, dim: int) -> None:
        """Raise ValueError if an array's shape or values are invalid for `item_count` and `dim`."""


def sum_rows(table: np.ndarray, positives: InteractionMatrix) -> np.ndarray:
    """Return each user's weighted sum of the rows of `table` for their items."""
    if positives.user_count == 1:
        entries = slice(*positives.indptr.tolist())
        rows = table.take(positives.items[entries], 0)
        if positives.weights is None:
            return rows.sum(0, keepdims=True)
        return positives.weights[None, entries] @ rows
    weights = positives.weights
    weights = np.ones(len(positives.items), np.float32) if weights is None else weights
    return positives.to_csr(len(table), weights) @ table


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    """Scale the last dimension to length 1. A zero vector stays zero."""
    squared_norms = np.einsum("...d,...d->...", vectors, vectors)[..., None]
    return vectors / np.sqrt(squared_norms + np.float32(1e-24))


def subtract_history_direction(
    users: np.ndarray, history_sums: np.ndarray, history_penalty: float, norm: float
) -> np.ndarray:
    """Subtract the history direction from user vectors, and rescale them to `norm`.

    History items are excluded from recommendations, so similarity to them is not useful.
    """
    rotated = normalize_rows(users) - np.float32(history_penalty) * normalize_rows(history_sums)
    return normalize_rows(rotated) * np.float32(norm)


def compute_softmax(logits: np.ndarray) -> np.ndarray:
    """Return the softmax over the last dimension."""
    terms = np.exp(logits - logits.max(-1, keepdims=True))
    return terms / terms.sum(-1, keepdims=True)


@dataclasses.dataclass(frozen=True, eq=False)
class GradientFoldIn(UserEncoder):
    """Starts from a sum of table rows, and takes gradient steps on the history's likelihood.

    The likelihood is a softmax of score + offset, with negatives sampled once at the start.
    """

    item_fields = ("table", "offsets")

    table: np.ndarray  # [items, d]
    offsets: np.ndarray  # [items]
    norms: np.ndarray  # the vector's norm by history length; longer histories use the last entry
    history_penalty: float = 0.0  # see `subtract_history_direction`
    pool_size: int | None = None  # negatives come from about this many items; None means all

    def encode_users(
        self, positives: InteractionMatrix, item_vectors: np.ndarray, backend: SearchBackend
    ) -> np.ndarray:
        pool, offsets = item_vectors, self.offsets
        if self.pool_size:
            pool, offsets = backend.get_cached(
                (self, pool), lambda: self._sample_pool(item_vectors)
            )
        if (index := backend.get_index(pool).native) is not None:
            return index.fold_in_users(
                *(positives.indptr, positives.items, positives.weights, item_vectors),
                *(self.table, offsets, self.norms, _STEP_SIZES, _NEGATIVE_COUNT),
                *(self.history_penalty, backend.threads),
            )
        positives = positives.compact()
        vectors = np.zeros((positives.user_count, item_vectors.shape[1]), np.float32)
        starts = normalize_rows(sum_rows(self.table, positives))
        sums = sum_rows(item_vectors, positives)
        total_weights = sum_rows(np.ones((len(item_vectors), 1), np.float32), positives)
        for user in np.flatnonzero(counts := positives.count_per_user()):
            norm, mean = (
                self.norms.take(counts[user], mode="clip"),
                sums[user] / total_weights[user],
            )
            vectors[user] = self._optimize_vector(starts[user], mean, norm, pool, offsets)
        return vectors

    def _sample_pool(self, item_vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the pool's vectors, and offsets that keep its softmax an unbiased estimate.

        An item is included with a probability proportional to exp(offset), capped at 1. Each
        item's random draw depends only on its index, so the pool is mostly stable across updates.
        """
        assert self.pool_size
        weights = np.exp(np.maximum(self.offsets - self.offsets.max(), -60))
        scale = self.pool_size / weights.sum()
        for _ in range(_POOL_SCALE_STEPS):
            scale *= self.pool_size / np.minimum(weights * scale, 1).sum()
        probabilities = np.minimum(weights * scale, 1)
        items = np.flatnonzero(np.random.default_rng(0).random(len(weights)) < probabilities)
        return item_vectors[items], self.offsets[items] - np.log(probabilities[items])

    def approximate_users(
        self, positives: InteractionMatrix, item_vectors: np.ndarray, backend: SearchBackend
    ) -> np.ndarray:
        sums = sum_rows(self.table, positives), sum_rows(item_vectors, positives)
        directions = subtract_history_direction(*sums, self.history_penalty, 1)
        return directions * self.norms.take(positives.count_per_user(), mode="clip")[:, None]

    def _optimize_vector(
        self,
        start: np.ndarray,
        history_mean: np.ndarray,
        norm: float,
        pool: np.ndarray,
        offsets: np.ndarray,
    ) -> np.ndarray:
        probabilities = compute_softmax(pool @ start * norm + offsets)
        quantiles = (np.arange(_NEGATIVE_COUNT) + 0.5) / _NEGATIVE_COUNT
        samples = probabilities.cumsum(dtype=np.float64).searchsorted(quantiles)
        negatives, vector = pool.take(samples, 0, mode="clip"), start
        for step_size in _STEP_SIZES:
            gradient = (
                history_mean - compute_softmax(negatives @ (vector - start) * norm) @ negatives
            )
            tangent = normalize_rows(gradient - (gradient @ vector) * vector)
            vector = normalize_rows(vector + step_size * tangent)
        return subtract_history_direction(vector, history_mean, self.history_penalty, norm)

    def validate(self, item_count: int, dim: int) -> None:
        check_floats("user_encoder.table", self.table, item_count, dim)
        check_floats("user_encoder.offsets", self.offsets, item_count)
        check_floats("user_encoder.norms", self.norms, max(len(self.norms), 1))
        if self.pool_size is not None and not MIN_POOL_SIZE <= self.pool_size <= item_count:
            raise ValueError(
                f"user_encoder.pool_size must be from {MIN_POOL_SIZE} to {item_count}, got "
                f"{self.pool_size}"
            )


@dataclasses.dataclass(frozen=True, eq=False)
class SumPoolingEncoder(UserEncoder):
    """A user's vector is the normalised sum of table rows, as in the `history` backbone."""

    item_fields = ("table",)

    table: np.ndarray  # [items, d]
    history_penalty: float
    norm: float

    def encode_users(
        self, positives: InteractionMatrix, item_vectors: np.ndarray, backend: SearchBackend
    ) -> np.ndarray:
        sums = sum_rows(self.table, positives), sum_rows(item_vectors, positives)
        return subtract_history_direction(*sums, self.history_penalty, self.norm)

    def validate(self, item_count: int, dim: int) -> None:
        check_floats("user_encoder.table", self.table, item_count, dim)
