"""Candidates and features from the attributes of items."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.data.interactions import mark_run_starts
from dclmdb_ext.features.history_weights import get_history_weights
from dclmdb_ext.features.item_statistics import ItemStatistics
from dclmdb_ext.features.item_terms import ItemTerms, VectorProjection
from dclmdb_ext.features.reference_kernels import get_kernels
from dclmdb_ext.model.components import Feature, FeatureSet, Retriever
from dclmdb_ext.model.queries import QueryBatch
from dclmdb_ext.model.user_encoders import normalize_rows, sum_rows
from dclmdb_ext.model.validation import check_floats, check_indices
from dclmdb_ext.runtime.row_buffers import replace_rows

if TYPE_CHECKING:
    from dclmdb_ext.model.delta import InteractionDelta

VECTOR_GROUP = "item vectors"
_AFFINITY_SMOOTHING = np.float32(0.25)  # added to an observed and to an expected count
_WEIGHT_NORM = np.float32(300)  # the norm of a row of `HistoryWeights`
_VECTOR_DIMENSION, _MAX_COMPARED_ITEMS = 64, 128
_TERMS_PER_ITEM, _ITEMS_PER_TERM = 3, 12  # limits on the retriever's item-term links


def get_attribute_group(name: str) -> str:
    """Return the feature group name for the item attribute `name`."""
    return f"item {name}"


class TermStatistics(NamedTuple):
    """Per-term sums over items, which are sufficient to compute any item's attribute features."""

    rates: np.ndarray  # [terms], sums each item's share of the positives
    trends: np.ndarray  # [terms], sums each item's deviation from the mean trend
    counts: np.ndarray  # [terms], sums 1 for each item with positives
    demands: np.ndarray  # [terms], sums each item's decayed count
    total_demand: float
    top_items: np.ndarray  # [terms + 1, n] int32, by demand; the last row is padding
    top_shares: np.ndarray  # [terms + 1, n], each top item's share of `demands`


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class AttributeFeatures(Retriever, FeatureSet):
    """A user's affinity to each attribute of a candidate, and the trend of items that share it.

    As a retriever, it returns the trending items that share a rare term with the history.

    Attributes:
        terms: The encoded attributes.
        statistics: The items' trends.
        base_rates: [items, attributes], the mean cosine with a positive of any user.
        trends: [items, attributes], the mean trend of the other items that share a value.
        link_targets: [items, width] int32, the candidates retrieved for each item.
        link_weights: [items, width] float32; padded with 0.
        term_statistics: Used to compute the per-item arrays for new items. None for a small
            catalogue.
    """

    candidate_count = 30

    terms: ItemTerms
    statistics: ItemStatistics
    base_rates: np.ndarray
    trends: np.ndarray
    link_targets: np.ndarray
    link_weights: np.ndarray
    term_statistics: TermStatistics | None = None

    @classmethod
    def from_terms(cls, terms: ItemTerms, statistics: ItemStatistics) -> Self:
        """Aggregate `statistics` over the items that share terms."""
        counts, trend = np.expm1(statistics.log_popularity), statistics.compute_mean_trend()
        is_active = (counts > 0).astype(np.float32)
        deviations = (trend - np.average(trend, weights=is_active)) * is_active
        demand = np.exp(trend) * is_active
        sums = map(terms.sum_by_term, (counts / counts.sum(), deviations, is_active, demand))
        rates, trends, active_counts, demands = sums
        totals = TermStatistics(
            *(rates, trends, active_counts, demands + 1e-9, float(demand.sum())),
            *_find_top_items(terms, demand, demands + 1e-9),
        )
        return cls(
            terms=terms,
            statistics=statistics,
            term_statistics=None if terms.vocabularies is None else totals,
            **_compute_item_rows(terms, totals, deviations, is_active, demand),
        )

    @functools.cached_property
    def features(self) -> tuple[Feature, ...]:
        names, numeric = self.terms.names, [self.terms.names[i] for i in self._numeric_indices]
        kinds = [(name, x) for name in names for x in ("affinity", "recent_affinity")]
        kinds += [(name, "trend") for name in names]
        kinds += [(name, kind) for kind in ("level", "level_distance") for name in numeric]
        return tuple(Feature(f"{kind}:{name}", get_attribute_group(name)) for name, kind in kinds)

    @functools.cached_property
    def _numeric_indices(self) -> np.ndarray:
        return np.flatnonzero(self.terms.is_numeric)

    @functools.cached_property
    def _levels(self) -> np.ndarray:
        return np.ascontiguousarray(self.terms.quantiles[:, self._numeric_indices])

    def retrieve_candidates(self, queries: QueryBatch, k: int) -> np.ndarray:
        return get_kernels(queries.backend).retrieve_by_history(
            queries.positives,
            get_history_weights(queries, self.statistics).recent,
            (self.link_targets, self.link_weights),
            *(queries.history.excluded_items, queries.item_filter),
            *(len(self.base_rates), k, queries.backend.threads),
        )

    def compute_features(self, queries: QueryBatch, candidates: np.ndarray) -> np.ndarray:
        positives, weights = queries.positives, get_history_weights(queries, self.statistics)
        # Normalise both weightings to unit norm, so a history of one matching item sums to 1.
        both = weights.uniform / _WEIGHT_NORM, weights.recent / _WEIGHT_NORM
        totals = np.array([np.bincount(weights.rows, x, len(queries)) for x in both], np.float32).T
        sums = self.terms.sum_shared_terms(positives, both, candidates, queries.backend)
        expected = self.base_rates.take(candidates, 0)[..., None] * totals[:, None, None]
        lifts = np.log((sums + _AFFINITY_SMOOTHING) / (expected + _AFFINITY_SMOOTHING))
        blocks = [
            lifts.reshape(*candidates.shape, 2 * len(self.terms.names)),
            self.trends.take(candidates, 0),
        ]
        if len(self._numeric_indices):
            levels, lengths = self._levels.take(candidates, 0), positives.count_per_user()
            means = sum_rows(self._levels, positives.drop_values()) / (lengths[:, None] + 0.5)
            blocks += [levels, abs(levels - means[:, None].astype(np.float32))]
        return np.concatenate(blocks, -1)

    def apply_update(self, delta: "InteractionDelta") -> Self:
        terms, statistics = delta.apply(self.terms), delta.apply(self.statistics)
        if (totals := self.term_statistics) is None or (items := delta.edited_items) is None:
            return self.from_terms(terms, statistics)
        encoded = dataclasses.replace(
            terms, matrix=terms.matrix.take_users(items), quantiles=terms.quantiles[items]
        )
        zeros = np.zeros(len(items), np.float32)  # the totals do not include these items
        arrays = {
            name: replace_rows(getattr(self, name), items, rows, delta.item_count)
            for name, rows in _compute_item_rows(encoded, totals, zeros, zeros, zeros).items()
        }
        return dataclasses.replace(self, terms=terms, statistics=statistics, **arrays)

    def validate(self, user_count: int, item_count: int) -> None:
        for name in ("base_rates", "trends"):
            check_floats(name, getattr(self, name), item_count, len(self.terms.names))
        check_indices("link_targets", self.link_targets, item_count)
        width = self.link_targets.shape[-1]
        check_floats("link_weights", self.link_weights, item_count, width, is_signed=False)
        if self.link_targets.shape != self.link_weights.shape:
            raise ValueError(
                f"link_targets must have shape {(item_count, width)}, got {self.link_targets.shape}"
            )


def _find_top_items(
    terms: ItemTerms, demand: np.ndarray, totals: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each term's highest-`demand` items, and each item's share of the term's total."""
    rows, columns = terms.matrix.get_row_indices(), terms.matrix.items
    demands = terms.matrix.weights * demand[rows]
    top_items = np.zeros((len(totals) + 1, _ITEMS_PER_TERM), np.int32)
    shares = np.zeros(top_items.shape, np.float32)
    entries, ranks = _rank_within_groups(columns, demands, _ITEMS_PER_TERM)
    top_items[columns[entries], ranks] = rows[entries]
    shares[columns[entries], ranks] = demands[entries] / totals[columns[entries]]
    return top_items, shares


def _compute_item_rows(
    terms: ItemTerms,
    totals: TermStatistics,
    trends: np.ndarray,
    counts: np.ndarray,
    demand: np.ndarray,
) -> dict[str, Any]:
    """Return the per-item arrays of `AttributeFeatures`, given each item's share of `totals`.

    An item is linked to the items with the highest demand that share its rarest terms.
    """
    rows, columns, values = terms.matrix.get_row_indices(), terms.matrix.items, terms.matrix.weights
    assert values is not None
    has_terms = terms.sum_term_values(np.ones(len(totals.rates))) > 0
    other_trends = terms.sum_term_values(totals.trends) - has_terms * trends[:, None]
    other_counts = terms.sum_term_values(totals.counts) - has_terms * counts[:, None]

    item_terms = np.full((len(demand), _TERMS_PER_ITEM), len(totals.rates))
    strengths, demands = np.zeros(item_terms.shape, np.float32), totals.demands[columns]
    specificities = (
        values * np.log1p(totals.total_demand / demands) * (demands > values * demand[rows])
    )
    entries, ranks = _rank_within_groups(rows, specificities, _TERMS_PER_ITEM)
    item_terms[rows[entries], ranks] = columns[entries]
    strengths[rows[entries], ranks] = values[entries]
    shape = len(demand), _TERMS_PER_ITEM * _ITEMS_PER_TERM
    return {
        "base_rates": terms.sum_term_values(totals.rates),
        "trends": (other_trends / (other_counts.clip(0) + 2)).astype(np.float32),
        "link_targets": totals.top_items[item_terms].reshape(shape),
        "link_weights": (totals.top_shares[item_terms] * strengths[..., None]).reshape(shape),
    }


def _rank_within_groups(
    groups: np.ndarray, values: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of each group's `count` largest values, and their ranks."""
    order = np.lexsort([-values, groups])
    positions = np.arange(len(order))
    ranks = positions - np.maximum.accumulate(positions * mark_run_starts(groups[order]))
    return order[ranks < count], ranks[ranks < count]


@dataclasses.dataclass(frozen=True, eq=False)
class VectorFeatures(FeatureSet):
    """The mean and maximum cosine between a candidate's content vector and the history's."""

    features = Feature("vector_affinity", VECTOR_GROUP), Feature("vector_max_cosine", VECTOR_GROUP)

    vectors: np.ndarray  # [items, d] unit vectors
    projection: VectorProjection | None = None  # maps a catalogue vector to its row of `vectors`

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        """Build the features from the catalogue's content vectors, reduced by PCA."""
        assert dataset.catalogue and dataset.catalogue.vectors is not None
        vectors = dataset.catalogue.vectors[: dataset.shape[1]]
        projection = VectorProjection.from_vectors(vectors, _VECTOR_DIMENSION)
        return cls(projection.project_vectors(vectors), projection)

    @functools.cached_property
    def _inverse_norms(self) -> np.ndarray:
        return np.ones(len(self.vectors), np.float32)

    def compute_features(self, queries: QueryBatch, candidates: np.ndarray) -> np.ndarray:
        profiles = normalize_rows(sum_rows(self.vectors, queries.positives))
        return get_kernels(queries.backend).compute_embedding_features(
            *(queries.positives, profiles, self.vectors, self._inverse_norms),
            *(candidates, _MAX_COMPARED_ITEMS, queries.backend.threads),
        )

    def apply_update(self, delta: "InteractionDelta") -> Self:
        if len(delta.changed_users) and delta.item_count == len(self.vectors):
            return self
        if self.projection is None or (items := delta.edited_items) is None:
            return self.from_dataset(delta.dataset)
        assert delta.dataset.catalogue and delta.dataset.catalogue.vectors is not None
        rows = self.projection.project_vectors(delta.dataset.catalogue.vectors[items])
        return type(self)(
            replace_rows(self.vectors, items, rows, delta.item_count), self.projection
        )

    def validate(self, user_count: int, item_count: int) -> None:
        check_floats("item vectors", self.vectors, item_count, self.vectors.shape[-1])
