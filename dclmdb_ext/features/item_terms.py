"""The encoded attributes of items, which several components share."""

import dataclasses
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from dclmdb_ext.data.catalogue import Catalogue
from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.data.splicing import splice_rows
from dclmdb_ext.data.vocabulary import MAX_REENCODED_ITEMS, Vocabulary
from dclmdb_ext.features.reference_kernels import get_kernels
from dclmdb_ext.model.components import Component
from dclmdb_ext.model.user_encoders import normalize_rows
from dclmdb_ext.model.validation import check_csr, check_floats, check_indices
from dclmdb_ext.model.vector_index import SearchBackend
from dclmdb_ext.runtime.row_buffers import replace_rows

if TYPE_CHECKING:
    from dclmdb_ext.data.attribute_terms import EncodedAttribute
    from dclmdb_ext.model.delta import InteractionDelta


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ItemTerms(Component):
    """The terms of each item; see `data.attribute_terms`.

    Attributes:
        names: The attributes.
        matrix: Items x terms, with the terms' values as weights.
        term_attributes: [terms] int32, each term's index into `names`.
        quantiles: [items, attributes] float32, centred on 0. Missing values are 0.
        is_numeric: Whether each attribute was a number or a date at training time.
        vocabularies: One for each attribute, or None for a small catalogue.
    """

    names: tuple[str, ...]
    matrix: InteractionMatrix
    term_attributes: np.ndarray
    quantiles: np.ndarray
    is_numeric: tuple[bool, ...]
    vocabularies: tuple[Vocabulary, ...] | None = None

    @classmethod
    def from_catalogue(
        cls, catalogue: Catalogue, item_count: int, names: Collection[str] | None = None
    ) -> Self:
        """Encode the first `item_count` items. By default, every usable attribute is encoded."""
        from dclmdb_ext.data.attribute_terms import encode_attributes

        attributes = encode_attributes(catalogue, names)
        terms = cls._from_attributes(attributes, item_count)
        if len(catalogue.ids) <= MAX_REENCODED_ITEMS:
            return terms
        return dataclasses.replace(
            terms, vocabularies=tuple(x.vocabulary for x in attributes.values())
        )

    def encode_items(self, catalogue: Catalogue, items: np.ndarray) -> Self:
        """Encode `items` of `catalogue` with `vocabularies`, producing one row per item."""
        from dclmdb_ext.data.attribute_terms import encode_with_vocabularies

        vocabularies = dict(zip(self.names, self.vocabularies or (), strict=True))
        attributes = encode_with_vocabularies(catalogue, items, vocabularies)
        encoded = self._from_attributes(attributes, len(items))
        if (count := len(encoded.term_attributes)) != len(self.term_attributes):
            raise ValueError(
                f"the vocabularies have {count} terms, but term_attributes has "
                f"{len(self.term_attributes)} entries"
            )
        return encoded

    def replace_items(self, items: np.ndarray, encoded: "ItemTerms", item_count: int) -> Self:
        """Return a copy with `item_count` rows, in which `encoded` replaces the sorted `items`."""
        return dataclasses.replace(
            self,
            matrix=splice_rows(self.matrix.pad_users(item_count), items, encoded.matrix),
            quantiles=replace_rows(self.quantiles, items, encoded.quantiles, item_count),
        )

    @classmethod
    def _from_attributes(cls, attributes: dict[str, "EncodedAttribute"], item_count: int) -> Self:
        from scipy import sparse

        blocks = [x.terms[:item_count] for x in attributes.values()]
        terms = sparse.hstack([sparse.csr_array((item_count, 0), dtype=np.float32), *blocks], "csr")
        quantiles = np.zeros((item_count, len(attributes)), np.float32)
        for index, attribute in enumerate(attributes.values()):
            if attribute.quantiles is not None:
                quantiles[:, index] = np.nan_to_num(attribute.quantiles[:item_count] - 0.5)
        return cls(
            names=tuple(attributes),
            matrix=InteractionMatrix(
                terms.indptr.astype(np.int64), terms.indices.astype(np.int32), terms.data
            ),
            term_attributes=np.arange(len(blocks), dtype=np.int32).repeat(
                [x.shape[1] for x in blocks]
            ),
            quantiles=quantiles,
            is_numeric=tuple(x.quantiles is not None for x in attributes.values()),
        )

    def to_csr(self) -> Any:
        """Return the [items, terms] SciPy matrix."""
        return self.matrix.to_csr(len(self.term_attributes), self.matrix.weights)

    def sum_shared_terms(
        self,
        history: InteractionMatrix,
        weights: tuple[np.ndarray, np.ndarray],
        candidates: np.ndarray,
        backend: SearchBackend,
    ) -> np.ndarray:
        """Return [queries, n, attributes, 2] sums of the cosines with each entry of `history`.

        Args:
            history: A compact matrix with a row for each query.
            weights: Two float32 weights per entry of `history`, one for each index of the
                result's last dimension.
            candidates: [queries, n] int32 items.
            backend: The kernels.
        """
        return get_kernels(backend).sum_shared_terms(
            *(history, *weights, self.matrix, self.matrix.weights, self.term_attributes),
            *(len(self.names), candidates, backend.threads),
        )

    def sum_over_items(self, item_weights: np.ndarray) -> np.ndarray:
        """Return [items, attributes] weighted sums of each item's cosines with all items."""
        return self.sum_term_values(self.sum_by_term(item_weights))

    def sum_by_term(self, item_weights: np.ndarray) -> np.ndarray:
        """Return the [terms] sums of each term's values, weighted by their items."""
        matrix = self.matrix
        values = matrix.weights * item_weights.repeat(matrix.count_per_user())
        return np.bincount(matrix.items, values, len(self.term_attributes))

    def sum_term_values(self, totals: np.ndarray) -> np.ndarray:
        """Return the [items, attributes] inner products of each item's terms with `totals`."""
        matrix, shape = self.matrix, self.quantiles.shape
        rows, values = matrix.get_row_indices().astype(np.int64), matrix.weights
        cells = rows * shape[1] + self.term_attributes[matrix.items]
        sums = np.bincount(cells, values * totals[matrix.items], shape[0] * shape[1])
        return sums.reshape(shape).astype(np.float32)

    def average_over_similar_items(
        self, values: np.ndarray, counts: np.ndarray, smoothing: float
    ) -> np.ndarray:
        """Return [items, attributes] ratios of the `values` to the `counts` of similar items."""
        own = self.sum_over_items(np.ones(len(values))) > 0
        others = (self.sum_over_items(x) - own * x[:, None] for x in (values, counts))
        return (next(others) / (next(others).clip(0) + smoothing)).astype(np.float32)

    def apply_update(self, delta: "InteractionDelta") -> Self:
        assert delta.dataset.catalogue
        if self.vocabularies is not None and (items := delta.edited_items) is not None:
            if not len(items):
                return self
            encoded = self.encode_items(delta.dataset.catalogue, items)
            return self.replace_items(items, encoded, delta.item_count)
        is_unchanged = len(delta.changed_users) and delta.item_count == len(self.quantiles)
        if is_unchanged and self.vocabularies is None:
            return self  # an attribute-only update changes no user's rows
        encoded = self.from_catalogue(delta.dataset.catalogue, delta.item_count, self.names)
        return dataclasses.replace(encoded, is_numeric=self.is_numeric)

    def validate(self, user_count: int, item_count: int) -> None:
        check_csr("item terms", self.matrix, item_count, len(self.term_attributes))
        check_floats("item terms' values", self.matrix.weights, len(self.matrix.items))
        check_indices("term_attributes", self.term_attributes, len(self.names))
        check_floats("quantiles", self.quantiles, item_count, len(self.names))


class VectorProjection(NamedTuple):
    """Centres content vectors, and projects them onto their top principal components."""

    mean: np.ndarray  # [d], of the unit vectors
    components: np.ndarray | None  # [d, dimension]; None if d <= dimension

    @classmethod
    def from_vectors(cls, vectors: np.ndarray, dimension: int) -> Self:
        """Fit the projection to the non-zero rows of `vectors`."""
        is_present, directions = vectors.any(1, keepdims=True), normalize_rows(vectors)
        mean = (directions.sum(0) / max(is_present.sum(), 1)).astype(np.float32)
        if vectors.shape[1] <= dimension:
            return cls(mean, None)
        centred = (directions - mean) * is_present
        return cls(mean, np.linalg.eigh(centred.T @ centred)[1][:, -dimension:].copy())

    def project_vectors(self, vectors: np.ndarray) -> np.ndarray:
        """Return the projected unit vectors. Zero rows stay zero."""
        centred = (normalize_rows(vectors) - self.mean) * vectors.any(1, keepdims=True)
        projected = centred if self.components is None else centred @ self.components
        return np.ascontiguousarray(normalize_rows(projected), np.float32)
