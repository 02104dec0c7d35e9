"""The embedding scorer: a vector for each user and for each item."""

import dataclasses
import math
from typing import TYPE_CHECKING, Self

import numpy as np

from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.model.base_scorer import (
    NO_POSITIVES_PENALTY,
    SIMILARITY_TEMPERATURE,
    BaseScorer,
    SimilarityIndex,
)
from dclmdb_ext.model.components import UserRemoval, replace_fields
from dclmdb_ext.model.embedding_updates import compute_retained_shares, update_embeddings
from dclmdb_ext.model.lazy_bias import Bias, LazyBias
from dclmdb_ext.model.queries import QueryBatch
from dclmdb_ext.model.user_encoders import UserEncoder, normalize_rows
from dclmdb_ext.model.validation import check_floats
from dclmdb_ext.model.vector_index import SearchBackend, TopKResult

if TYPE_CHECKING:
    from dclmdb_ext.model.delta import InteractionDelta

_MIN_USERS_FOR_SIMILARITY = 5


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Scorer(BaseScorer):
    """An embedding scorer: `score = dot(user, item) + prior - the dial's term`.

    Attributes:
        users: [users, d] vectors. Like the other arrays, they are converted to float32.
        items: [items, d] vectors.
        prior: [items], the method's own term, which is the same for every user.
        popularity: [items], each item's number of users in the training data.
        user_encoder: Computes a vector from a history. If a method leaves it out, the fit adds
            one that reproduces the trained vectors.
    """

    is_exhaustive = True

    users: np.ndarray
    items: np.ndarray
    prior: np.ndarray
    popularity: np.ndarray
    user_encoder: UserEncoder | None = None

    def __post_init__(self) -> None:
        for name in ("users", "items", "prior", "popularity"):
            object.__setattr__(self, name, np.ascontiguousarray(getattr(self, name), np.float32))

    def encode_users(self, queries: QueryBatch) -> np.ndarray:
        """Return the [queries, d] vectors of the users, given their current histories."""
        if queries.users is not None and queries.stored_history is None:
            return self.users[queries.users]
        return queries.get_cached(id(self), lambda: self._encode_changed_users(queries))

    def _encode_changed_users(self, queries: QueryBatch) -> np.ndarray:
        positives = queries.history.positives
        vectors = self._encode_histories(positives, queries.backend)
        if queries.stored_history is None:
            return vectors
        # A known user keeps their residual: the trained vector minus the fold-in estimate.
        stored = queries.stored_history.positives
        residuals = self.users[queries.users] - self._encode_histories(stored, queries.backend)
        shares = compute_retained_shares(stored.count_per_user(), positives.count_per_user())
        return vectors + shares * residuals

    def _encode_histories(self, positives: InteractionMatrix, backend: SearchBackend) -> np.ndarray:
        if self.user_encoder is None:
            return np.zeros((positives.user_count, self.items.shape[1]), np.float32)
        return self.user_encoder.encode_users(positives, self.items, backend)

    def rank_items(self, queries: QueryBatch, k: int, biases: Bias) -> TopKResult:
        index = queries.backend.get_index(self.items)
        return index.search(self.encode_users(queries), k, biases, queries.history.excluded_items)

    def compute_contributions(
        self, queries: QueryBatch, items: np.ndarray
    ) -> dict[str, np.ndarray]:
        taste = np.einsum("qd,qnd->qn", self.encode_users(queries), self.items[items])
        return {"taste": taste, "popularity": self.prior[items]}

    def get_embedding_scorer(self) -> "Scorer":
        return self

    def estimate_similarity(self, item: int, other_items: np.ndarray) -> np.ndarray:
        return normalize_rows(self.items[other_items]) @ self.items[item]

    def build_similarity_index(self, backend: SearchBackend) -> SimilarityIndex:
        return CosineSimilarityIndex(self.items, self.popularity, backend)

    def apply_update(self, delta: "InteractionDelta") -> Self:
        users, items, encoder = update_embeddings(self.users, self.items, self.user_encoder, delta)
        popularity = delta.dataset.popularity
        prior = delta.extrapolate_values(self.prior) + np.float32(NO_POSITIVES_PENALTY) * (
            popularity == 0
        )
        return replace_fields(
            self, users=users, items=items, prior=prior, popularity=popularity, user_encoder=encoder
        )

    def remove_users(self, removal: UserRemoval) -> Self:
        return replace_fields(self, users=self.users[removal.kept_users])

    def validate(self, user_count: int, item_count: int) -> None:
        dim = self.items.shape[-1]
        check_floats("users", self.users, user_count, dim)
        check_floats("items", self.items, item_count, max(dim, 1))
        super().validate(user_count, item_count)
        if self.user_encoder:
            self.user_encoder.validate(item_count, dim)


class CosineSimilarityIndex:
    """Cosine similarity of item vectors. Items with few users are noisy, so they rank last."""

    boost_scale = SIMILARITY_TEMPERATURE

    def __init__(self, items: np.ndarray, popularity: np.ndarray, backend: SearchBackend) -> None:
        min_users = min(_MIN_USERS_FOR_SIMILARITY, math.ceil(popularity.max() / 4))
        penalties = np.select([popularity == 0, popularity < min_users], [-np.inf, -2], 0)
        self.bias = penalties.astype(np.float32)[None]
        self._items, self._directions = items, None
        if (index := backend.cosine_indexes.get(id(items))) is None:
            self._directions = normalize_rows(items)
            index = backend.get_index(self._directions)
        self._index = index

    def search(
        self, items: np.ndarray, k: int, bias: Bias, excluded: InteractionMatrix
    ) -> TopKResult:
        if self._directions is None:
            return self.search_vectors(normalize_rows(self._items[items]), k, bias, excluded)
        return self._index.search(self._directions.take(items, 0), k, bias, excluded)

    def search_vectors(
        self, queries: np.ndarray, k: int, bias: Bias, excluded: InteractionMatrix
    ) -> TopKResult:
        """Like `search`, by the inner product of [queries, d] vectors with the unit vectors."""
        # An approximate cosine index has no exact search, which a dense bias would request.
        assert self._directions is not None or isinstance(bias, LazyBias)
        return self._index.search(queries, k, bias, excluded)
