"""Adds approximate search indexes to a large model, if their recall reaches `MIN_RECALL`."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.data.event_log import EventLog
from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.inference.engine import InferenceEngine
from dclmdb_ext.inference.model import Model
from dclmdb_ext.inference.search_indexes import (
    COLD_START,
    ITEMS,
    SEQUENCE,
    list_searched_vectors,
)
from dclmdb_ext.model.approximate_index import ApproximateIndex
from dclmdb_ext.model.lazy_bias import filter_bias
from dclmdb_ext.model.search_index import SearchIndex
from dclmdb_ext.model.vector_index import SearchBackend
from dclmdb_ext.ranking.indexed_cold_start import IndexedColdStartScorer
from dclmdb_ext.runtime.process_group import SINGLE_PROCESS, ProcessGroup

logger = logging.getLogger(__name__)

MIN_INDEXED_ITEMS = 50_000  # below this, exact search takes well under a millisecond
MIN_RECALL = 0.99  # above the documented 98%, as a margin for sampling error
_LIST_LENGTH, _QUERY_COUNT, _SHORT_HISTORY_LENGTH = 10, 256, 3
_MAX_SCAN_SHARE, _SCAN_SHARE_STEP = 0.5, 2**0.5  # a larger share is no faster than exact search
_MIN_SCANNED_PER_ROOT = 4  # the minimum number of scanned rows, as a multiple of sqrt(row count)
_FILTER_SHARE, _CLUSTER_SHARE, _HIGH_DIAL = 0.3, 0.25, 0.6
# A cold-start index is validated on fewer queries, because exact content scoring of a million
# items takes over 0.1 s per query.
_COLD_START_QUERY_DIVISOR = 2

# Returns [queries, `_LIST_LENGTH`] items of one kind of request.
type _Request = Callable[[InferenceEngine], np.ndarray]


class Selection(NamedTuple):
    """The smallest scan shares that reach `MIN_RECALL`. `scan_share` is None if none does."""

    scan_share: float | None
    distant_scan_share: float
    filter_factor: float
    recall: float  # the minimum over all request types


_EXACT = Selection(None, 1.0, 1.0, 1.0)


class IndexingResult(NamedTuple):
    model: Model
    metrics: dict[str, Any]  # each search's `Selection`, by name


def add_search_indexes(
    model: Model,
    runtime: RuntimeSettings,
    user_ids: np.ndarray | None = None,
    names: Collection[str] = (ITEMS, SEQUENCE, COLD_START),
    group: ProcessGroup = SINGLE_PROCESS,
) -> IndexingResult:
    """Index each large array of item vectors, and select how much of it a request scans.

    Recall is the share of the exact top 10 that a request returns. A search whose recall stays
    below `MIN_RECALL` remains exact.

    Args:
        model: The model, whose indexes with these `names` are replaced.
        runtime: The threads and kernels. Nothing is indexed for exact search or without kernels.
        user_ids: The validation users, whose requests are sampled. None means all.
        names: The indexes to build.
        group: The ranks, which all get the indexes that rank 0 validates on its users.
    """
    indexes = [x for x in model.search_indexes if x.name not in names]
    metrics: dict[str, Any] = {}
    runtime = runtime.replace(device="cpu")
    for name, vectors in list_searched_vectors(model.scorer, model.cold_start).items():
        if name not in names or len(vectors) < MIN_INDEXED_ITEMS:
            continue
        if not SearchBackend(runtime).supports_approximate_search:
            break
        build_index = functools.partial(_build_index, model, name, vectors, runtime, user_ids)
        centroids, assignments, selections = group.run_on_primary(build_index)
        metrics |= {label: selection._asdict() for label, selection in selections.items()}
        user, similarity = selections[name], selections.get(f"{name}_similarity", _EXACT)
        if user.scan_share or similarity.scan_share:
            index = SearchIndex(
                name=name,
                vectors=vectors,
                centroids=centroids,
                assignments=assignments,
                scan_share=user.scan_share,
                similarity_scan_share=similarity.scan_share,
                filter_factor=user.filter_factor,
                similarity_filter_factor=similarity.filter_factor,
                distant_scan_share=max(
                    x.distant_scan_share for x in selections.values() if x.scan_share
                ),
            )
            indexes.append(index)
    if indexes or model.search_indexes:
        model = dataclasses.replace(model, search_indexes=tuple(indexes))
    return IndexingResult(model, metrics)


def _build_index(
    model: Model,
    name: str,
    vectors: np.ndarray,
    runtime: RuntimeSettings,
    user_ids: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray, dict[str, Selection]]:
    """Return the centroids, the assignments and the selections by name."""
    logger.info("Indexing %s vectors for approximate search (%s).", f"{len(vectors):,}", name)
    index = SearchIndex.from_vectors(name, vectors, SearchBackend(runtime).threads)
    selections = _validate_index(model, index, runtime, user_ids)
    for label, selection in selections.items():
        logger.info("%s", _describe_selection(label, selection))
    return index.centroids, index.assignments, selections


def _describe_selection(label: str, selection: Selection) -> str:
    recall = f"{selection.recall:.1%} of the exact top {_LIST_LENGTH}"
    if selection.scan_share is None:
        return f"The {label} search stays exact, as approximate search finds only {recall}."
    return f"The {label} search scans {selection.scan_share:.1%} of its items and finds {recall}."


def _validate_index(
    model: Model, index: SearchIndex, runtime: RuntimeSettings, user_ids: np.ndarray | None
) -> dict[str, Selection]:
    model = dataclasses.replace(model, rules=None, retired_item_ids=None)
    exact, engine = (
        InferenceEngine(dataclasses.replace(model, search_indexes=x), runtime)
        for x in ((), (index,))
    )
    rng, has_history = np.random.default_rng(0), model.history.positives.count_per_user() > 0
    users = np.zeros(0, int)
    if user_ids is not None:
        users = exact.user_index.find_indices(user_ids, missing_ok=True)
    if not len(users := users[(users >= 0) & has_history[users]]):
        users = np.flatnonzero(has_history)
    query_count = _QUERY_COUNT // (_COLD_START_QUERY_DIVISOR if index.name == COLD_START else 1)
    users = np.sort(rng.permutation(users)[:query_count])
    scorer, backend = engine.scorer, engine.backend
    is_indexed = (rows := np.arange(len(engine.item_ids))) < model.shape[1]
    if index.name == COLD_START:
        assert isinstance(scorer, IndexedColdStartScorer) and scorer.search
        is_indexed = (rows := scorer.rows) >= 0
        user_index, similarity_index = scorer.search.user_index, scorer.search.similarity_index
    else:
        user_index = backend.get_index(index.vectors)  # type: ignore[assignment]
        similarity_index = backend.cosine_indexes[id(index.vectors)]  # type: ignore[assignment]
    # Only indexed items are recommended, so that unindexed items cannot inflate the recall.
    masks = [is_indexed, is_indexed & (rng.random(len(is_indexed)) < _FILTER_SHARE)]
    # A filter by category is the hardest, as it can exclude all clusters near the query.
    is_in_cluster = (rng.random(len(index.centroids)) < _CLUSTER_SHARE)[index.assignments]
    masks.append(is_indexed & is_in_cluster.take(rows, mode="clip"))
    assert user_index and similarity_index
    requests = list(_iterate_user_requests(index.name, users, masks))
    # The cold-start search also derives its numbers of links and candidates from `scan_share`.
    select = functools.partial(
        _select_scan_share, engine=engine, exact=exact, has_filter_factor=index.name != COLD_START
    )
    selections = {index.name: select(user_index, requests)}
    if index.name != SEQUENCE:
        positives = model.history.positives.take_users(users)
        items = positives.items[rng.integers(positives.indptr[:-1], positives.indptr[1:])]
        indexed_items = rng.choice(np.flatnonzero(is_indexed), len(users))
        requests = [
            functools.partial(_find_similar_items, x, mask)
            for x, mask in ((indexed_items, masks[0]), (items, masks[1]), (items, masks[2]))
        ]
        selections[f"{index.name}_similarity"] = select(similarity_index, requests)
    return selections


def _iterate_user_requests(
    name: str, users: np.ndarray, masks: list[np.ndarray]
) -> Iterator[_Request]:
    """Yield requests without a filter, then with a random filter, then with one by cluster."""
    is_session = name == SEQUENCE
    yield functools.partial(_recommend_items, users, masks[0], None, is_session)
    if name != COLD_START:  # the dial is the same for all cold-start items
        yield functools.partial(_recommend_items, users, masks[0], _HIGH_DIAL, is_session)
    yield functools.partial(_recommend_items, users, masks[1], None, True)
    yield functools.partial(_recommend_items, users, masks[2], None, is_session)


def _recommend_items(
    users: np.ndarray,
    mask: np.ndarray,
    dial: float | None,
    is_session: bool,
    engine: InferenceEngine,
) -> np.ndarray:
    """Recommend for `users`, or if `is_session`, for anonymous sessions of a few of their items."""
    queries = engine.build_batch(users)
    if is_session:
        positives = queries.positives
        ranks = np.arange(len(positives.items)) - positives.indptr[positives.get_row_indices()]
        positives = positives.select(ranks < _SHORT_HISTORY_LENGTH)
        queries = dataclasses.replace(
            queries,
            history=queries.history._replace(positives=positives),
            users=None,
            request_events=EventLog(positives.indptr, positives.items),
            cache={},
        )
    bias = filter_bias(engine.reranker.compute_dial_bias(dial), mask)
    return engine.scorer.rank_items(queries, _LIST_LENGTH, bias).items[0]


def _find_similar_items(items: np.ndarray, mask: np.ndarray, engine: InferenceEngine) -> np.ndarray:
    index = engine.similarity_index
    assert index is not None
    bias = filter_bias(engine.backend.wrap_bias(index.bias), mask)
    return index.search(
        items, _LIST_LENGTH, bias, InteractionMatrix.from_single_items(items)
    ).items[0]


def _select_scan_share(
    index: ApproximateIndex,
    requests: list[_Request],
    engine: InferenceEngine,
    exact: InferenceEngine,
    has_filter_factor: bool,
) -> Selection:
    """Increase the scan shares until each request reaches `MIN_RECALL`.

    The last two requests have a random filter and a filter by cluster.
    """
    index.scan_share = 1.0
    index.scan_share = min(_MIN_SCANNED_PER_ROOT / index.budget**0.5, _MAX_SCAN_SHARE)
    index.distant_scan_share, recalls = index.scan_share, []
    for request in requests:
        expected = request(exact)
        while (recall := compute_recall(request(engine), expected)) < MIN_RECALL:
            if request is requests[-1] and index.distant_scan_share < _CLUSTER_SHARE:
                index.distant_scan_share = min(
                    2 * max(index.distant_scan_share, index.scan_share), 1
                )
            elif index.scan_share * index.filter_factor * _SCAN_SHARE_STEP > _MAX_SCAN_SHARE:
                return _EXACT._replace(recall=recall)
            elif has_filter_factor and request in requests[-2:]:
                index.filter_factor *= _SCAN_SHARE_STEP
            else:
                index.scan_share *= _SCAN_SHARE_STEP
        recalls.append(recall)
    distant_share = max(index.distant_scan_share, index.scan_share * index.filter_factor)
    return Selection(index.scan_share, distant_share, index.filter_factor, min(recalls))


def compute_recall(items: np.ndarray, expected: np.ndarray) -> float:
    """Return the share of the [queries, k] `expected` items that are in the same row of `items`."""
    is_found = (expected[:, :, None] == items[:, None]).any(2)
    return float(is_found[expected >= 0].mean()) if (expected >= 0).any() else 1.0
