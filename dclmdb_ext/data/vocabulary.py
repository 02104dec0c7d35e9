"""The stored vocabulary of a catalogue column, used to encode new items without a refit."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from scipy import sparse

# A catalogue of up to this many items stores no vocabulary, and is encoded again at every change.
MAX_REENCODED_ITEMS = 2048


class Vocabulary(NamedTuple):
    """The terms of one column. A binned column has bins instead, and no `terms`."""

    terms: np.ndarray  # strings
    weights: np.ndarray  # [terms] float32 inverse document frequencies
    has_words: bool = False  # whether a cell is split into words instead of tags
    numbers: np.ndarray | None = None  # a sorted sample of a numeric column's distinct values
    quantiles: np.ndarray | None = None  # the quantile of each of `numbers`
    is_binned: bool = False

    def encode_cells(self, cells: Iterable[list[str]]) -> "sparse.csr_array":
        """Return the [cells, terms] TF-IDF weights of lists of terms. Unknown terms are dropped."""
        from scipy import sparse

        matrix, terms = encode_multi_hot(cells)
        indices = {term: index for index, term in enumerate(terms)}
        is_used = np.fromiter(map(indices.__contains__, self.terms), bool, len(self.terms))
        columns = np.flatnonzero(is_used)
        rows = np.array([indices[term] for term in self.terms[columns]], np.int64)
        shape = len(terms), len(self.terms)
        mapping = sparse.csr_array((self.weights[columns], (rows, columns)), shape)
        return (matrix @ mapping).sorted_indices()


def encode_multi_hot(rows: Iterable[list[str]]) -> tuple["sparse.csr_array", np.ndarray]:
    """Return a float32 matrix with a 1 for each distinct term of each row, and its terms."""
    from scipy import sparse

    term_indices: dict[str, int] = {}
    row_terms = [
        sorted({term_indices.setdefault(term, len(term_indices)) for term in row}) for row in rows
    ]
    indices = np.array([index for row in row_terms for index in row], np.int32)
    indptr, shape = np.cumsum([0, *map(len, row_terms)]), (len(row_terms), len(term_indices))
    matrix = sparse.csr_array((np.ones(len(indices), np.float32), indices, indptr), shape)
    return matrix, np.array(list(term_indices), object)


def fit_tfidf(
    cells: Iterable[list[str]], codes: np.ndarray, has_words: bool, max_count: float = np.inf
) -> tuple["sparse.csr_array", Vocabulary]:
    """Return the [items, terms] TF-IDF weights of a column, and its vocabulary.

    Args:
        cells: The terms of each distinct cell.
        codes: [items], each item's cell.
        has_words: Whether the terms are words.
        max_count: The maximum document frequency. Terms of only one item are also dropped.
    """
    matrix, terms = encode_multi_hot(cells)
    counts = (matrix := matrix[codes]).sum(0)
    is_kept = (counts > 1) & (counts <= max_count)
    weights = (np.log((1 + len(codes)) / (1 + counts[is_kept])) + 1).astype(np.float32)
    matrix = matrix[:, is_kept]
    matrix.data *= weights[matrix.indices]
    return matrix, Vocabulary(terms[is_kept], weights, has_words)
