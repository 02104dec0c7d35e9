"""The interface of a ranker, which scores a candidate from its features."""

from typing import Self

import numpy as np

from dclmdb_ext.model.components import Component
from dclmdb_ext.model.vector_index import SearchBackend


class Ranker(Component):
    """The ranker interface. Scores are log odds among the candidates of one query.

    Attributes:
        feature_names: The name of each input column, which must match the feature sets.
    """

    feature_names: tuple[str, ...]

    def predict_scores(self, features: np.ndarray, backend: SearchBackend) -> np.ndarray:
        """Return [queries, n] float32 scores for [queries, n, features] inputs."""
        raise NotImplementedError

    def compute_contributions(self, features: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the baseline score, and the contribution of each of the [..., features] inputs."""
        raise NotImplementedError

    def fine_tune(self, features: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> Self:
        """Return the ranker fine-tuned on an update's examples, or unchanged if unsupported.

        Args:
            features: [queries, n, features].
            scores: [queries, n] current scores, with minus infinity for padding.
            labels: [queries, n] weights of the chosen candidates. Each query has at least one
                positive.
        """
        return self
