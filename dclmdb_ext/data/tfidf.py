"""TF-IDF vectors of a catalogue's text."""

import re

import numpy as np
from scipy import sparse

from dclmdb_ext.data.attribute_terms import normalize_sparse_rows, split_words
from dclmdb_ext.data.catalogue import TITLE, Catalogue
from dclmdb_ext.data.vocabulary import Vocabulary, fit_tfidf

_NUMBER = re.compile(r"[-+]?[\d.,]*")


def compute_tfidf_vectors(catalogue: Catalogue) -> tuple[sparse.csr_array, tuple[Vocabulary, ...]]:
    """Computes a TF-IDF vector for each item.

    In a column whose values recur, each value is one term. Other text is split into words.

    Args:
        catalogue: The items.

    Returns:
        A matrix of shape [items, terms], and each column's vocabulary. A row has L2 norm 1, or 0 if
        the item shares no term with another item.
    """
    blocks = [sparse.csr_array((len(catalogue.ids), 0), dtype=np.float32)]
    vocabularies = []
    for name, column in catalogue.columns.items():
        tags = catalogue.split_tags(name)
        tag_count = np.array(list(map(len, tags)))[column.codes].sum()
        is_categorical = (
            name != TITLE
            and 2 * len({tag for value_tags in tags for tag in value_tags}) <= tag_count
        )
        has_words = not (is_categorical or all(map(_NUMBER.fullmatch, column.values)))
        cells = map(split_words, column.values) if has_words else tags
        block, vocabulary = fit_tfidf(cells, column.codes, has_words)
        blocks.append(block)
        vocabularies.append(vocabulary)
    return normalize_sparse_rows(sparse.hstack(blocks, "csr")), tuple(vocabularies)


def encode_tfidf_vectors(
    catalogue: Catalogue, items: np.ndarray, vocabularies: tuple[Vocabulary, ...]
) -> sparse.csr_array:
    """Returns the TF-IDF vectors of `items`, using the previously fitted `vocabularies`."""
    sample, blocks = catalogue.take_rows(items), []
    for (name, column), vocabulary in zip(sample.columns.items(), vocabularies, strict=True):
        cells = map(split_words, column.values) if vocabulary.has_words else sample.split_tags(name)
        blocks.append(vocabulary.encode_cells(cells)[column.codes])
    return normalize_sparse_rows(sparse.hstack(blocks, "csr"))
