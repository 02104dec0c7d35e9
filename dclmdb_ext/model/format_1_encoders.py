"""The fold-in encoders of models that were saved in format 1."""

import dataclasses
import math

import numpy as np

from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.model.user_encoders import (
    UserEncoder,
    compute_softmax,
    normalize_rows,
    subtract_history_direction,
)
from dclmdb_ext.model.vector_index import SearchBackend

_HISTORY_PENALTY, _PAIR_COUNT = 0.2, 2048


class _PerUserEncoder(UserEncoder):
    def encode_users(
        self, positives: InteractionMatrix, item_vectors: np.ndarray, backend: SearchBackend
    ) -> np.ndarray:
        vectors = np.zeros((positives.user_count, item_vectors.shape[1]), np.float32)
        for user, history in enumerate(np.split(positives.items, positives.indptr)[1:-1]):
            if 0 < len(history) < len(item_vectors):
                vectors[user] = self.encode_user(history, item_vectors)
        return vectors

    def encode_user(self, history: np.ndarray, item_vectors: np.ndarray) -> np.ndarray:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, eq=False)
class FullSoftmaxFoldIn(_PerUserEncoder):
    """Takes gradient steps on the unit sphere, on the full softmax loss."""

    temperature: float
    prior: np.ndarray

    def encode_user(self, history: np.ndarray, item_vectors: np.ndarray) -> np.ndarray:
        mean, vector = item_vectors[history].mean(0), np.zeros(item_vectors.shape[1], np.float32)
        for step in range(15):
            probabilities = compute_softmax(item_vectors @ vector / self.temperature + self.prior)
            gradient = mean - probabilities @ item_vectors
            tangent = normalize_rows(gradient - (gradient @ vector) * vector)
            vector = normalize_rows(vector + tangent * 0.5 * 0.8**step)
        return subtract_history_direction(vector, mean, _HISTORY_PENALTY, 1 / self.temperature)


@dataclasses.dataclass(frozen=True, eq=False)
class NewtonFoldIn(_PerUserEncoder):
    """Runs Newton's method on BPR, with about 2,048 pairs of the method's own negatives."""

    margin: float | None  # the PNSM margin; None for uniform negatives
    min_pool_size: int
    l2: float
    seed: int
    popularity: np.ndarray

    def encode_user(self, history: np.ndarray, item_vectors: np.ndarray) -> np.ndarray:
        negatives, dim = self._sample_negatives(history), item_vectors.shape[1]
        differences = item_vectors[history, None] - item_vectors[negatives]
        differences = differences.reshape(-1, dim).astype(float)
        l2, vector = max(self.l2, 1e-3) * len(differences), np.zeros(dim)
        for _ in range(6):
            errors = (1 - np.tanh(differences @ vector / 2)) / 2
            hessian = differences.T @ (differences * (errors * (1 - errors))[:, None])
            vector += np.linalg.solve(
                hessian + l2 * np.eye(dim), errors @ differences - l2 * vector
            )
        return vector

    def _sample_negatives(self, history: np.ndarray) -> np.ndarray:
        from dclmdb_ext.nn import PNSMSampler
        from dclmdb_ext.ops.csr import to_tensor
        from dclmdb_ext.ops.session import use_runtime

        margin = math.inf if self.margin is None else self.margin
        row = InteractionMatrix(np.array([0, len(history)]), history.copy())
        with use_runtime(RuntimeSettings(device="cpu")):
            matrix, popularity = row.to_csr(len(self.popularity)), to_tensor(self.popularity)
            sampler = PNSMSampler(matrix, margin, self.seed, self.min_pool_size, popularity)
            positives = to_tensor(history).long()
            return sampler(positives * 0, positives, math.ceil(_PAIR_COUNT / len(history))).numpy()
