"""The fitted map from an item's text to its content features, which updates reuse for new items."""

import dataclasses
import itertools
from typing import Any

import numpy as np

from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.data.vocabulary import Vocabulary
from dclmdb_ext.model.validation import check_csr, check_floats, check_indices

NEIGHBOUR_COUNT = 30
MAX_SIMILARITY_COUNT = 1 << 22  # the number of similarities in memory at once
# Keeps only each term's most popular items, to bound the neighbour search.
_MAX_ITEMS_PER_TERM = 1000


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class TextModel:
    """A ridge regression and an inverted index over the TF-IDF vectors of the warm items.

    Attributes:
        vocabularies: The terms of each catalogue column, in order.
        terms: The int32 indices of the terms that any warm item has.
        coefficients: [terms, d + 1], which predict an item's direction and its log popularity.
        intercept: [d + 1].
        postings: For each of `terms`, its weights for some indices into `items`.
        items: The int32 warm items, the most popular first.
        term_rates: For each term of `ContentProfiles.terms`, its mean weight in a positive.
    """

    vocabularies: tuple[Vocabulary, ...]
    terms: np.ndarray
    coefficients: np.ndarray
    intercept: np.ndarray
    postings: InteractionMatrix
    items: np.ndarray
    term_rates: np.ndarray

    def predict_targets(self, tfidf_vectors: Any) -> np.ndarray:
        """Return the [rows, d + 1] predictions for a sparse matrix over all vocabularies."""
        return tfidf_vectors[:, self.terms] @ self.coefficients + self.intercept

    def find_neighbours(self, tfidf_vectors: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's nearest indices into `items`, and their cosines. The sort is stable."""
        queries, item_count = tfidf_vectors[:, self.terms], len(self.items)
        by_term = self.postings.to_csr(item_count, self.postings.weights)
        width = min(NEIGHBOUR_COUNT, item_count)
        neighbours = np.tile(np.arange(width, dtype=np.int32), (queries.shape[0], 1))
        cosines = np.zeros(neighbours.shape, np.float32)
        chunk_size = MAX_SIMILARITY_COUNT // min(item_count, 8 * _MAX_ITEMS_PER_TERM)
        for first_row in range(0, len(neighbours), chunk_size):
            products = queries[first_row : first_row + chunk_size] @ by_term
            for row, (start, stop) in enumerate(itertools.pairwise(products.indptr), first_row):
                columns, values = products.indices[start:stop], products.data[start:stop]
                keys = columns * 1e-12 - values
                top = (
                    np.arange(len(keys)) if len(keys) <= width else keys.argpartition(width)[:width]
                )
                top = top[keys[top].argsort()]
                neighbours[row, : len(top)], cosines[row, : len(top)] = columns[top], values[top]
        return neighbours, cosines

    def validate(self, item_count: int, dimension: int, profile_term_count: int) -> None:
        """Raise ValueError unless the arrays match the given item, dimension and term counts."""
        for vocabulary in self.vocabularies:
            check_floats("text_model.weights", vocabulary.weights, len(vocabulary.terms))
        check_indices("text_model.terms", self.terms, sum(len(x.terms) for x in self.vocabularies))
        check_indices("text_model.items", self.items, item_count)
        check_floats("text_model.coefficients", self.coefficients, len(self.terms), dimension + 1)
        check_floats("text_model.intercept", self.intercept, dimension + 1)
        check_csr("text_model.postings", self.postings, len(self.terms), len(self.items))
        check_floats("text_model.term_rates", self.term_rates, profile_term_count)


def build_postings(tfidf_vectors: Any) -> InteractionMatrix:
    """Return each term's posting list: its first `_MAX_ITEMS_PER_TERM` rows and their weights."""
    by_term = tfidf_vectors.T.tocsr().sorted_indices()
    ranks = np.arange(by_term.nnz) - np.repeat(by_term.indptr[:-1], np.diff(by_term.indptr))
    postings = InteractionMatrix(
        by_term.indptr.astype(np.int64), by_term.indices.astype(np.int32), by_term.data
    )
    return postings.select(ranks < _MAX_ITEMS_PER_TERM)
