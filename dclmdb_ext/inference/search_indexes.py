"""Matches a model's stored search indexes to its vectors, and installs them in a backend."""

import functools
from collections.abc import Iterable

import numpy as np

from dclmdb_ext.model.approximate_index import ApproximateIndex, SearchSpace
from dclmdb_ext.model.base_scorer import BaseScorer
from dclmdb_ext.model.components import iterate_components
from dclmdb_ext.model.scorer import Scorer
from dclmdb_ext.model.search_index import SearchIndex
from dclmdb_ext.model.vector_index import SearchBackend
from dclmdb_ext.retrieval.content import ColdStartItemModel
from dclmdb_ext.retrieval.sequence import SequenceScorer
from dclmdb_ext.retrieval.sources import EmbeddingRetriever

# The names of the indexes, which model files store.
ITEMS, SEQUENCE, COLD_START = "items", "sequence", "cold_start"
_BIAS_METHODS = "compute_bias", "rank_items", "score_items"


def list_searched_vectors(
    scorer: BaseScorer, cold_start: ColdStartItemModel | None
) -> dict[str, np.ndarray]:
    """Return the arrays of item vectors that can have a search index, by the index's name."""
    embeddings = scorer.get_embedding_scorer()
    # A custom override expects a dense bias, and may not rank by inner product.
    modules = (getattr(type(scorer), name).__module__ for name in _BIAS_METHODS)
    if embeddings is None or not all(x.startswith("dclmdb_ext.") for x in modules):
        return {}
    vectors = {ITEMS: embeddings.items}
    for component in iterate_components(scorer):
        if isinstance(component, SequenceScorer) and component.items is not embeddings.items:
            vectors[SEQUENCE] = component.items
    return vectors | ({COLD_START: cold_start.content.vectors} if cold_start else {})


def align_search_indexes(
    indexes: Iterable[SearchIndex], scorer: BaseScorer, cold_start: ColdStartItemModel | None
) -> tuple[SearchIndex, ...]:
    """Realign `indexes` to the current vectors, dropping any index whose vectors were removed."""
    vectors = list_searched_vectors(scorer, cold_start)
    return tuple(x.replace_vectors(vectors[x.name]) for x in indexes if x.name in vectors)


def install_search_indexes(
    indexes: Iterable[SearchIndex], scorer: BaseScorer, backend: SearchBackend
) -> None:
    """Register the indexes of `scorer`'s vectors with `backend`. They are built on first use."""
    for index in indexes:
        backend.has_lazy_biases = True
        if index.name == COLD_START:
            continue
        if index.scan_share:
            build_space = functools.partial(_build_product_space, index.vectors, scorer)
            backend.set_index(
                index.vectors,
                ApproximateIndex(
                    index, index.scan_share, backend, build_space, index.filter_factor
                ),
            )
        if share := index.similarity_scan_share:
            build_space = functools.partial(_build_cosine_space, index.vectors, scorer)
            backend.cosine_indexes[id(index.vectors)] = ApproximateIndex(
                index, share, backend, build_space, index.similarity_filter_factor
            )


def _build_product_space(vectors: np.ndarray, scorer: BaseScorer) -> SearchSpace:
    if isinstance(scorer, Scorer):
        return SearchSpace(vectors, scorer.prior)
    retrievers = (x for x in iterate_components(scorer) if isinstance(x, EmbeddingRetriever))
    priors = (x.priors[0] for x in retrievers if x.scorer.items is vectors)
    return SearchSpace(vectors, next(priors, scorer.popularity))


def _build_cosine_space(vectors: np.ndarray, scorer: BaseScorer) -> SearchSpace:
    squared_norms = np.einsum("ij,ij->i", vectors, vectors)
    return SearchSpace(vectors, scorer.popularity, 1 / np.sqrt(squared_norms + np.float32(1e-24)))
