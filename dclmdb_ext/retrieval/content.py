"""Scores for cold-start items, from the similarity of their attributes to those of warm items."""

import dataclasses
import functools
from typing import Any, Self

import numpy as np

from dclmdb_ext.data.interactions import InteractionMatrix, gather_rows
from dclmdb_ext.features.cold_items import FeatureImputer
from dclmdb_ext.features.item_attributes import VECTOR_GROUP, get_attribute_group
from dclmdb_ext.features.item_terms import ItemTerms
from dclmdb_ext.model.base_scorer import BaseScorer
from dclmdb_ext.model.components import Component, Feature, get_fields
from dclmdb_ext.model.user_encoders import normalize_rows, sum_rows
from dclmdb_ext.model.validation import check_floats, check_indices
from dclmdb_ext.model.vector_index import SearchBackend
from dclmdb_ext.retrieval.text_model import TextModel

# Describes the signals that `ContentFeatures.compute_signals` returns.
_CONTENT_SIGNALS = (
    Feature("neighbour_similarity", "similar text", 0.3),
    Feature("neighbour_share", "similar text", 1.0),
    Feature("neighbour_lift", "similar text", 0.3),
    Feature("expected_taste", "taste"),
    Feature("taste_cosine", "taste", 3.0),
    Feature("expected_popularity", "popularity", 0.5),
)
_AFFINITY_SMOOTHING = np.float32(0.25)  # added to an observed and to an expected count


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ContentFeatures:
    """Features that are predicted from item text, with one row per item."""

    vectors: np.ndarray  # the expected unit vector; a smaller norm means more uncertainty
    log_popularity: np.ndarray
    neighbours: np.ndarray  # [items, n]: the warm items with the most similar text, best first
    cosines: np.ndarray  # [items, n]: their similarities

    def take_rows(self, rows: np.ndarray) -> Self:
        """Return the content features of the items at `rows`."""
        return type(self)(**{name: array[rows] for name, array in get_fields(self).items()})

    @functools.cached_property
    def _similarities(self) -> Any:
        """[warm items, items] similarities, cubed to favour variants over one-word matches."""
        from scipy.sparse import csc_array

        row_count, width = self.neighbours.shape
        arrays = (
            self.cosines.ravel() ** 3,
            self.neighbours.ravel(),
            np.arange(row_count + 1) * width,
        )
        return csc_array(arrays, (self.neighbours.max() + 1, row_count)).tocsr()

    @functools.cached_property
    def normalizers(self) -> tuple[np.ndarray, np.ndarray]:
        """Each item's smoothed sum of similarities, and the norm of its vector."""
        norms = np.sqrt(np.einsum("ij,ij->i", self.vectors, self.vectors))
        totals = np.einsum("ij,ij,ij->i", *[self.cosines] * 3)
        return totals + np.float32(0.05), norms + np.float32(1e-12)

    def _gather_similarities(self, items: np.ndarray, warm_count: int) -> np.ndarray:
        """Like `_sum_similarities` for one history, without building the matrix."""
        is_positive = np.zeros(warm_count, bool)
        is_positive[items] = True
        cosines = self.cosines * is_positive.take(self.neighbours)
        return np.einsum("ij,ij,ij->i", cosines, cosines, cosines)[None]

    def _sum_similarities(self, positives: InteractionMatrix) -> np.ndarray:
        matrix = self._similarities
        if positives.user_count > 1:
            linked = positives.select(positives.items < matrix.shape[0])
            history = linked.to_csr(matrix.shape[0], np.ones(len(linked.items), np.float32))
            return (history @ matrix).toarray()
        # For one request, building SciPy matrices would take longer than the product.
        _, entries = gather_rows(matrix.indptr, positives.items[positives.items < matrix.shape[0]])
        sums = np.bincount(matrix.indices[entries], matrix.data[entries], matrix.shape[1])
        return sums.astype(np.float32)[None][: positives.user_count]

    def compute_signals(
        self, positives: InteractionMatrix, directions: np.ndarray, is_subset: bool = False
    ) -> list[np.ndarray]:
        """Return [users, items] or [items] signals, given the warm items' unit vectors.

        `is_subset` is true if these features come from `take_rows`, and are used only once.
        """
        positives, (totals, norms) = positives.compact().drop_values(), self.normalizers
        if is_subset and positives.user_count == 1:
            similarity = self._gather_similarities(positives.items, len(directions))
        else:
            similarity = self._sum_similarities(positives)
        base_rate = np.maximum(positives.count_per_user(), 1).astype(np.float32)[:, None] / len(
            directions
        )
        taste = normalize_rows(sum_rows(directions, positives)) @ self.vectors.T
        signals = compute_neighbour_signals(similarity, totals, base_rate)
        return [*signals, taste, taste / norms, self.log_popularity]

    def validate(self, row_count: int, scorer: BaseScorer) -> None:
        """Raise ValueError if an array is invalid for `row_count` cold-start items and `scorer`."""
        embeddings = scorer.get_embedding_scorer()
        dimension = embeddings.items.shape[1] if embeddings else 1
        check_indices("cold_start.neighbours", self.neighbours, scorer.item_count)
        check_floats("cold_start.vectors", self.vectors, row_count, dimension)
        check_floats("cold_start.cosines", self.cosines, row_count, self.neighbours.shape[1])
        check_floats("cold_start.log_popularity", self.log_popularity, row_count)


def compute_neighbour_signals(
    similarity: np.ndarray, totals: np.ndarray, base_rate: np.ndarray
) -> list[np.ndarray]:
    """Return the similarity, share and lift signals, which are 0 where `similarity` is 0.

    Args:
        similarity: An item's summed similarity to a history.
        totals: The item's summed similarity to all warm items.
        base_rate: The history's share of the warm items.
    """
    share = similarity / totals
    return [np.log1p(4 * similarity), share, np.log1p(share / (np.float32(0.3) * base_rate))]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ContentProfiles:
    """Computes the per-attribute similarity between an item and a user's entire history.

    Attributes:
        terms: The attributes of every item of the catalogue.
        base_rates: [catalogue items, attributes], the mean cosine with a positive of any user.
        vectors: [catalogue items, d] given or encoded unit vectors, if there are any.
        vector_content: The cold-start items' content features, predicted from `vectors`.
    """

    terms: ItemTerms
    base_rates: np.ndarray
    vectors: np.ndarray | None
    vector_content: ContentFeatures | None

    @functools.cached_property
    def signals(self) -> tuple[Feature, ...]:
        """Describes the results of `compute_signals`."""
        signals = list(_CONTENT_SIGNALS)
        if self.vector_content:
            signals += [Feature(f"vector_{x.name}", VECTOR_GROUP) for x in _CONTENT_SIGNALS]
        if self.vectors is not None:
            signals.append(Feature("vector_affinity", VECTOR_GROUP, 1.0))
        for kind, weight in (("share", 0.0), ("lift", 0.3)):
            signals += [
                Feature(f"{kind}:{name}", get_attribute_group(name), weight)
                for name in self.terms.names
            ]
        return tuple(signals)

    def take_rows(self, rows: np.ndarray) -> Self:
        """Return the profiles of the cold-start items at `rows`."""
        content = self.vector_content
        return (
            dataclasses.replace(self, vector_content=content.take_rows(rows)) if content else self
        )

    def compute_affinities(
        self, positives: InteractionMatrix, items: np.ndarray, backend: SearchBackend
    ) -> list[np.ndarray]:
        """Return [users, items] signals, for histories and `items` in catalogue indices."""
        positives, signals = positives.drop_values(), []
        if self.vectors is not None:
            signals.append(
                normalize_rows(sum_rows(self.vectors, positives)) @ self.vectors[items].T
            )
        weights = np.ones(len(positives.items), np.float32)
        candidates = items.astype(np.int32)[None].repeat(positives.user_count, 0)
        sums = self.terms.sum_shared_terms(positives, (weights, weights), candidates, backend)
        sums = np.ascontiguousarray(sums[..., 0].transpose(2, 0, 1))
        lengths = positives.count_per_user().clip(1).astype(np.float32)[:, None]
        expected = self.base_rates.take(items, 0).T[:, None] * lengths
        lifts = np.log((sums + _AFFINITY_SMOOTHING) / (expected + _AFFINITY_SMOOTHING))
        return [*signals, *(sums / lengths), *lifts]


def compute_signals(
    content: ContentFeatures,
    profiles: ContentProfiles | None,
    items: np.ndarray,
    positives: InteractionMatrix,
    learnt_positives: InteractionMatrix,
    directions: np.ndarray,
    backend: SearchBackend,
    is_subset: bool = False,
) -> list[np.ndarray]:
    """Return every content signal of the cold-start `items`, each [users, items] or [items].

    Args:
        content: Content features, with a row for each of `items`.
        profiles: Content profiles of `items`, or None for a model of format 2.
        items: The catalogue indices of the cold-start items.
        positives: The histories, in catalogue indices.
        learnt_positives: The histories, with cold-start items replaced by warm items.
        directions: The warm items' unit vectors.
        backend: The kernels.
        is_subset: Whether `content` and `profiles` come from `take_rows`, and are used only once.
    """
    signals = content.compute_signals(learnt_positives, directions, is_subset)
    if profiles is None:
        return signals
    if profiles.vector_content:
        signals += profiles.vector_content.compute_signals(learnt_positives, directions, is_subset)
    return signals + profiles.compute_affinities(positives, items, backend)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ColdStartItemModel(Component):
    """A linear model over the content signals, calibrated to the main scorer's scores.

    Attributes:
        items: The catalogue indices of the cold-start items. An update leaves them unsorted.
        content: The content features of `items`.
        weights: One weight per signal.
        intercept: Added to every score.
        typical_popularity: The popularity that the dial assumes for these items.
        crowding_penalty: Subtracted from every score, so that cold-start items do not dominate the
            lists.
        learnt_shares: [items], the weight of the main scorer for items with a few positives.
        dislike_penalties: [items], subtracted for dislikes, low ratings and returns.
        profiles: Provides attribute signals. None for a model of format 2.
        imputer: Estimates the items' features if the main scorer's ranker scores them.
        text_model: Computes `content` for new items. None for a small catalogue.
    """

    items: np.ndarray
    content: ContentFeatures
    weights: np.ndarray
    intercept: float
    typical_popularity: float
    crowding_penalty: float
    learnt_shares: np.ndarray
    dislike_penalties: np.ndarray
    profiles: ContentProfiles | None = None
    imputer: FeatureImputer | None = None
    text_model: TextModel | None = None

    @property
    def signals(self) -> tuple[Feature, ...]:
        return self.profiles.signals if self.profiles else _CONTENT_SIGNALS

    @functools.cached_property
    def prior(self) -> np.ndarray:
        return np.float32(self.intercept - self.crowding_penalty) - self.dislike_penalties

    def validate_against(self, scorer: BaseScorer, catalogue_size: int) -> None:
        """Raise ValueError if an array is invalid for `scorer` and `catalogue_size`."""
        size = len(self.items)
        check_indices("cold_start.items", self.items, catalogue_size)
        self.content.validate(size, scorer)
        if profiles := self.profiles:
            profiles.terms.validate(0, catalogue_size)
            shape = profiles.terms.quantiles.shape
            check_floats("cold_start.base_rates", profiles.base_rates, *shape)
            if (vectors := profiles.vectors) is not None:
                check_floats("cold_start.profiles", vectors, catalogue_size, vectors.shape[-1])
            if profiles.vector_content:
                profiles.vector_content.validate(size, scorer)
            if self.text_model:
                sizes = self.content.vectors.shape[1], len(profiles.terms.term_attributes)
                self.text_model.validate(scorer.item_count, *sizes)
        if self.imputer:
            self.imputer.validate(len(getattr(scorer, "features", ())), scorer.item_count)
        check_floats("cold_start.weights", self.weights, len(self.signals))
        check_floats("cold_start.dislike_penalties", self.dislike_penalties, size)
        check_floats("cold_start.learnt_shares", self.learnt_shares, size)
        check_indices("cold_start.items", self.items[self.learnt_shares != 0], scorer.item_count)


def compute_item_directions(scorer: BaseScorer) -> np.ndarray:
    """Return the scorer's unit item vectors, or a column of zeros if it has none."""
    if embeddings := scorer.get_embedding_scorer():
        return normalize_rows(embeddings.items)
    return np.zeros((scorer.item_count, 1), np.float32)
