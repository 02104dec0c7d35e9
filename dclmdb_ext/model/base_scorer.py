"""The scorer interface. A scorer scores and ranks items for a batch of queries."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol

import numpy as np

from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.model.components import Retriever
from dclmdb_ext.model.lazy_bias import Bias, filter_bias
from dclmdb_ext.model.queries import QueryBatch
from dclmdb_ext.model.validation import check_floats
from dclmdb_ext.model.vector_index import SearchBackend, TopKResult
from dclmdb_ext.runtime.errors import InputError

if TYPE_CHECKING:
    from dclmdb_ext.model.scorer import Scorer

NO_POSITIVES_PENALTY = -100.0  # added to the prior of an item without positives, to rank it last
SIMILARITY_TEMPERATURE = 0.1  # the difference in similarity that counts as one unit of log odds


class Dial(NamedTuple):
    """Subtracts gamma * log(popularity + offset) from every score."""

    gamma: float = 0.0
    offset: float = 1.0


class SimilarityIndex(Protocol):
    """Finds the items that are most similar to given items."""

    bias: np.ndarray  # [1, items]: the per-item bias that is added to each similarity
    boost_scale: float  # the change in `bias` that counts as one unit of log odds

    def search(
        self, items: np.ndarray, k: int, bias: Bias, excluded: InteractionMatrix
    ) -> TopKResult:
        """Return each item's k nearest neighbours. `bias` is `self.bias`, with -inf to exclude."""


class BaseScorer(Retriever):
    """The scorer interface: score = personalised term + prior - the dial's popularity penalty.

    Any scorer can serve as a retriever.

    Attributes:
        prior: [items] float32, the term that is the same for every user.
        popularity: [items] float32, each item's number of users in the training data.
    """

    # Whether `rank_items` scores every item. If not, long lists need `ranking.blocks`.
    is_exhaustive: ClassVar[bool] = False

    if TYPE_CHECKING:  # subclasses have these as fields or as properties

        @property
        def prior(self) -> np.ndarray: ...
        @property
        def popularity(self) -> np.ndarray: ...

    @property
    def item_count(self) -> int:
        return len(self.popularity)

    def compute_bias(self, dial: Dial) -> np.ndarray:
        """Return the [items] prior minus the dial's term."""
        log_popularity = np.log(self.popularity + np.float32(dial.offset))
        return self.prior - np.float32(dial.gamma) * log_popularity

    def rank_items(self, queries: QueryBatch, k: int, biases: Bias) -> TopKResult:
        """Return each query's k best items that are not excluded.

        Args:
            queries: The users to rank for.
            k: The length of a list, at most `item_count`.
            biases: [biases, items] terms that replace the prior, with one result list per row.
                Minus infinity filters an item out, and must do so in every row.
        """
        raise NotImplementedError

    def compute_contributions(
        self, queries: QueryBatch, items: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return named [queries, n] terms that sum to the score of `items` at dial 0."""
        raise NotImplementedError

    def score_items(self, queries: QueryBatch, items: np.ndarray, bias: Bias) -> np.ndarray:
        """Return the `rank_items` scores of [queries, n] `items` under the [items] `bias`."""
        contributions = self.compute_contributions(queries, items).values()
        return sum(contributions, bias[items] - self.prior[items])

    def retrieve_candidates(self, queries: QueryBatch, k: int) -> np.ndarray:
        biases = filter_bias(self.prior[None], queries.item_filter)
        return self.rank_items(queries, min(k, self.item_count), biases).items[0]

    def compute_cold_user_scores(self) -> np.ndarray:
        """Return the [items] scores for a user with no history."""
        return np.log1p(self.popularity)

    @property
    def context_names(self) -> tuple[str, ...]:
        """The context columns and user attributes that affect a score."""
        return ()

    def compute_cold_user_terms(self, context: Mapping[str, str]) -> dict[str, np.ndarray]:
        """Return named [items] terms that `context` adds to `compute_cold_user_scores`."""
        return {}

    def get_embedding_scorer(self) -> "Scorer | None":
        """Return the underlying embedding scorer, or None if this scorer has no embeddings."""
        return None

    def export_vectors(
        self, user_count: int, dial: Dial
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return user vectors, item vectors and an item bias, or raise InputError if absent."""
        if (embeddings := self.get_embedding_scorer()) is None:
            raise InputError(
                f"{type(self).__name__} has no vectors; choose a `method` that learns embeddings"
            )
        return embeddings.users, embeddings.items, embeddings.compute_bias(dial)

    def estimate_similarity(self, item: int, other_items: np.ndarray) -> np.ndarray:
        """Return a cheap estimate of how much each of `other_items` affects the score of `item`."""
        embeddings = self.get_embedding_scorer()
        if embeddings is None:
            return np.zeros(len(other_items), np.float32)
        return embeddings.estimate_similarity(item, other_items)

    def build_similarity_index(self, backend: SearchBackend) -> SimilarityIndex | None:
        """Return an index of similar items, or None if this scorer learns no similarity."""
        embeddings = self.get_embedding_scorer()
        return embeddings.build_similarity_index(backend) if embeddings else None

    def validate(self, user_count: int, item_count: int) -> None:
        check_floats("popularity", self.popularity, item_count)
        if self.popularity.min() < 0:
            raise ValueError(f"popularity must not be negative, got {self.popularity.min()}")
        check_floats("prior", self.prior, item_count)
