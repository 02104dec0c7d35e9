"""Computes the content signals of cold-start items from the warm items of a catalogue."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from dclmdb_ext.data.catalogue import Catalogue
from dclmdb_ext.data.tfidf import compute_tfidf_vectors
from dclmdb_ext.features.item_terms import ItemTerms, VectorProjection
from dclmdb_ext.model.base_scorer import BaseScorer
from dclmdb_ext.model.ridge import fit_ridge
from dclmdb_ext.retrieval.content import ContentFeatures, ContentProfiles, compute_item_directions
from dclmdb_ext.retrieval.text_model import (
    MAX_SIMILARITY_COUNT,
    NEIGHBOUR_COUNT,
    TextModel,
    build_postings,
)

_RIDGE_L2, _VECTOR_DIMENSION = 2.0, 128
_MAX_VECTOR_NEIGHBOURS = 50_000  # bounds the number of items in a neighbour search by vectors


class FittedContent(NamedTuple):
    content: ContentFeatures
    profiles: ContentProfiles
    text_model: TextModel  # unused if the items have only vectors


class ContentEncoder:
    """Encodes a catalogue once, for reuse across different warm/cold item partitions."""

    def __init__(
        self, catalogue: Catalogue, scorer: BaseScorer, names: Collection[str] | None = None
    ) -> None:
        size, self._scorer = len(catalogue.ids), scorer
        self._terms = terms = ItemTerms.from_catalogue(catalogue, size, names)
        popularity = np.pad(scorer.popularity, (0, size - scorer.item_count))
        self._term_rates = terms.sum_by_term(popularity / popularity.sum()).astype(np.float32)
        self._base_rates = terms.sum_term_values(self._term_rates)
        self._vectors = catalogue.vectors
        if self._vectors is not None:
            projection = VectorProjection.from_vectors(self._vectors, _VECTOR_DIMENSION)
            self._vectors = projection.project_vectors(self._vectors)
        self._matrix, self._vocabularies = compute_tfidf_vectors(catalogue)

    def compute_content(self, learnt_items: np.ndarray, cold_items: np.ndarray) -> FittedContent:
        """Return the content features of `cold_items`, predicted from the warm `learnt_items`."""
        popularity = self._scorer.popularity
        learnt_items = learnt_items[np.argsort(-popularity[learnt_items], kind="stable")]
        directions = compute_item_directions(self._scorer)
        targets = np.column_stack([directions[learnt_items], np.log1p(popularity[learnt_items])])
        text_model, by_vectors = self._fit_text_model(learnt_items, targets), None
        if self._vectors is not None:
            learnt, cold = self._vectors[learnt_items], self._vectors[cold_items]
            predictions = fit_ridge(learnt, targets, l2=_RIDGE_L2).predict(cold)
            by_vectors = _build_features(predictions, learnt_items, *_search_dense(cold, learnt))
        profiles = ContentProfiles(
            terms=self._terms,
            base_rates=self._base_rates,
            vectors=self._vectors,
            vector_content=by_vectors if self._terms.names else None,
        )
        if by_vectors and not self._terms.names:
            return FittedContent(by_vectors, profiles, text_model)
        content = predict_text_features(text_model, self._matrix[cold_items])
        return FittedContent(content, profiles, text_model)

    def _fit_text_model(self, items: np.ndarray, targets: np.ndarray) -> TextModel:
        matrix = self._matrix[items]
        terms = np.flatnonzero(np.bincount(matrix.indices)).astype(np.int32)
        regression = fit_ridge(matrix := matrix[:, terms], targets, l2=_RIDGE_L2)
        return TextModel(
            vocabularies=self._vocabularies,
            terms=terms,
            coefficients=regression.coefficients.astype(np.float32, copy=False),
            intercept=regression.intercept.astype(np.float32),
            postings=build_postings(matrix),
            items=items.astype(np.int32),
            term_rates=self._term_rates,
        )


def predict_text_features(model: TextModel, tfidf_vectors: Any) -> ContentFeatures:
    """Return the content features that `model` predicts from the sparse `tfidf_vectors`."""
    predictions = model.predict_targets(tfidf_vectors)
    return _build_features(predictions, model.items, *model.find_neighbours(tfidf_vectors))


def _build_features(
    predictions: np.ndarray, items: np.ndarray, neighbours: np.ndarray, cosines: np.ndarray
) -> ContentFeatures:
    return ContentFeatures(
        vectors=np.ascontiguousarray(predictions[:, :-1], np.float32),
        log_popularity=predictions[:, -1].astype(np.float32),
        neighbours=items.astype(np.int32)[neighbours],
        cosines=cosines,
    )


def _search_dense(queries: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each query's nearest rows, and their cosines, which are clipped at 0."""
    rows = rows[:_MAX_VECTOR_NEIGHBOURS]
    width, results = min(NEIGHBOUR_COUNT, len(rows)), []
    for chunk in np.array_split(queries, len(queries) * len(rows) // MAX_SIMILARITY_COUNT + 1):
        products = chunk @ rows.T
        top = np.argpartition(-products, width - 1, 1)[:, :width]
        top = np.take_along_axis(top, np.argsort(-np.take_along_axis(products, top, 1), 1), 1)
        results.append((top, np.take_along_axis(products, top, 1).clip(0)))
    neighbours, cosines = map(np.concatenate, zip(*results, strict=True))
    return neighbours, cosines
