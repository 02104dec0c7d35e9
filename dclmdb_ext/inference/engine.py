"""Serves recommendation requests. Requests are read-only, so an engine is thread-safe."""

import collections
import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.data.baskets import find_baskets
from dclmdb_ext.data.ids import IdIndex, Ids, to_id_list
from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.data.recency import find_reference_time
from dclmdb_ext.inference.fallback_ranking import SortedRanking
from dclmdb_ext.inference.history_windows import HistoryWindows
from dclmdb_ext.inference.list_builder import ScoredItems
from dclmdb_ext.inference.model import Model
from dclmdb_ext.inference.options import RequestOptions
from dclmdb_ext.inference.rankings import NO_ITEMS, FixedRanking, PersonalRanking, SimilarityRanking
from dclmdb_ext.inference.request_context import resolve_context
from dclmdb_ext.inference.request_events import apply_events, parse_events
from dclmdb_ext.inference.reranker import Reranker, ResolvedOptions
from dclmdb_ext.inference.search_indexes import COLD_START, install_search_indexes
from dclmdb_ext.model.base_scorer import BaseScorer, SimilarityIndex
from dclmdb_ext.model.components import FIRST_BLOCK_SIZE
from dclmdb_ext.model.lazy_bias import Bias, LazyBias
from dclmdb_ext.model.queries import QueryBatch
from dclmdb_ext.model.vector_index import SearchBackend
from dclmdb_ext.ranking.blocks import rank_in_blocks
from dclmdb_ext.ranking.cold_start import ColdStartScorer, ColdStartSimilarityIndex
from dclmdb_ext.ranking.indexed_cold_start import IndexedColdStartScorer
from dclmdb_ext.retrieval.complements import ComplementIndex
from dclmdb_ext.runtime.errors import InputError, warn

MAX_CHUNK_ENTRIES = 2**20  # the maximum number of list entries per chunk
_DISLIKE_PENALTY = 3.0  # the log-odds penalty for the nearest neighbour of a disliked item
_DISLIKE_NEIGHBOUR_COUNT = 50
# The number of most recent rows used to build the complement index.
_MAX_BASKET_ROW_COUNT = 5_000_000
_SINGLE_ENTRY_INDPTR = np.arange(2)


class Recommendations(NamedTuple):
    """The recommended items, with one row per query. Short lists are padded with item -1."""

    query_ids: np.ndarray | None
    items: np.ndarray  # [queries, k] indices
    scores: np.ndarray
    offset: int = 0  # the number of earlier items in each list

    def to_columns(
        self,
        query_column: str,
        ids: np.ndarray,
        titles: np.ndarray | None = None,
        id_column: str = "item",
    ) -> dict[str, np.ndarray]:
        """Return a table with a row for each list entry."""
        rows, ranks = np.nonzero(self.items >= 0)
        items = self.items[rows, ranks]
        columns = {} if self.query_ids is None else {query_column: self.query_ids[rows]}
        columns |= {
            "rank": ranks + (self.offset + 1),
            id_column: ids[items],
            "score": self.scores[rows, ranks],
        }
        return columns if titles is None else columns | {"title": titles[items]}

    def strip_padding(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the first query's item indices and scores, without padding."""
        items, scores = self.items[0], self.scores[0]
        return (items, scores) if items[-1] >= 0 else (items[items >= 0], scores[items >= 0])


class UserQuery(NamedTuple):
    """One user, with the events of a request applied."""

    batch: QueryBatch | None  # None if the user has no positives and gets the fallback list
    excluded_items: InteractionMatrix | None = None  # items to exclude from the fallback list
    penalties: np.ndarray | None = None  # [1, items], for similarity to disliked items
    named_items: np.ndarray = NO_ITEMS  # the items in the request's events
    # The request context, including the attributes of a user without interactions.
    context: Mapping[str, str] | None = None


class InferenceEngine:
    def __init__(
        self, model: Model, runtime: RuntimeSettings, warn: Callable[[str], None] = warn
    ) -> None:
        self.model, self.item_ids, self.titles = model, model.catalogue_ids, model.titles
        self.backend = SearchBackend(runtime)
        if self.backend.supports_approximate_search:
            install_search_indexes(model.search_indexes, model.scorer, self.backend)
        self.scorer = self._create_scorer()
        self.user_index, self.item_index = (
            IdIndex(model.user_ids, "user"),
            IdIndex(self.item_ids, "item"),
        )
        self.reranker = Reranker(model, self.scorer, self.item_index, self.backend, warn)
        self.cold_user_scores = self.scorer.compute_cold_user_scores()

    def _create_scorer(self) -> BaseScorer:
        model, size = self.model, len(self.item_ids)
        if not model.cold_start:
            return model.scorer
        if not self.backend.has_lazy_biases:
            return ColdStartScorer(model.scorer, model.cold_start, size)
        index = next((x for x in model.search_indexes if x.name == COLD_START), None)
        return IndexedColdStartScorer(model.scorer, model.cold_start, size, index, self.backend)

    def warm_up(self) -> None:
        """Build the lazily initialised indexes and caches, to avoid first-request latency."""
        self.reranker.catalogue_index.build_indexes()
        self.user_index.find_index("")
        self.find_user_attributes("")
        self.recommend_for_query(self.build_query(None, self.item_ids[:1]), 1, {})
        self.recommend_for_query(UserQuery(self.build_batch(slice(0, 1))), 1, {})
        self.recommend_for_query(UserQuery(None), 1, {})
        if self._has_learnt_similarity:
            self.find_similar_items(self.item_ids[:1], 1, {})

    def build_batch(self, users: np.ndarray | slice) -> QueryBatch:
        """Return a `QueryBatch` for the user indices in `users`."""
        model = self.model
        batch = QueryBatch(
            self.backend, model.history.take_users(users), users, None, model.event_log
        )
        if (windows := self._history_windows) is not None:
            batch.windows = windows
            batch.apply_windows(model.history)
        return batch

    @functools.cached_property
    def _history_windows(self) -> HistoryWindows | None:
        """The long-history windows. None without a long history, an event log or embeddings."""
        model = self.model
        if not (model.event_log and model.preprocessing and model.scorer.get_embedding_scorer()):
            return None
        return HistoryWindows(model.history.positives, model.event_log, model.preprocessing) or None

    def build_query(self, user: Any, events: Any = ()) -> UserQuery:
        """Return the query for the id `user`, which may be None or unknown, after `events`."""
        index = -1 if user is None else self.user_index.find_index(user)
        if index < 0 and user is not None and self.model.sharding:
            self.model.sharding.check_user(user)
        query = self._build_history_query(index, events)
        if self.model.user_attributes and (index < 0 or query.batch is None) and user is not None:
            return _merge_context(query, self.find_user_attributes(user))
        return query

    def find_user_attributes(self, user: Any) -> dict[str, str] | None:
        """Return the stored attributes of `user`, or None if the model has none for that user."""
        attributes = self.model.user_attributes
        row = self._attribute_index.find_index(user) if attributes else -1
        return attributes.get_row(row) if attributes and row >= 0 else None

    @functools.cached_property
    def _attribute_index(self) -> IdIndex:
        assert self.model.user_attributes
        return IdIndex(self.model.user_attributes.ids, "user")

    def add_context(self, query: UserQuery, context: Mapping[str, str] | None) -> UserQuery:
        """Return `query` with a parsed `context`. Raises InputError for an unknown column."""
        return _merge_context(query, context and resolve_context(context, self.model))

    def compute_fallback_terms(self, query: UserQuery) -> dict[str, np.ndarray]:
        """Return the named [items] terms that sum to the scores of the fallback list."""
        terms = self.scorer.compute_cold_user_terms(query.context) if query.context else {}
        return {"popularity": self.cold_user_scores} | terms

    def _build_history_query(self, index: int, events: Any) -> UserQuery:
        batch = None if index < 0 else self.build_batch(slice(index, index + 1))
        parsed = parse_events(events)
        items = (
            self.reranker.find_known_items([x.item for x in parsed], "history").tolist()
            if parsed
            else []
        )
        if -1 in items:
            parsed, items = (
                [x for x, i in zip(parsed, items, strict=True) if i >= 0],
                [i for i in items if i >= 0],
            )
        if not items:
            return UserQuery(batch)
        stored = None if batch is None else batch.history
        history, sequence, disliked = apply_events(
            stored, parsed, items, self.model.preprocessing, self._reference_time
        )
        penalties = self._compute_dislike_penalties(disliked) if disliked else None
        if not len(history.positives.items):
            return UserQuery(None, history.excluded_items, penalties, np.array(items))
        users, windows = (None, None) if batch is None else (batch.users, batch.windows)
        if disliked and windows and index in windows:
            omitted = np.setdiff1d(windows[index].omitted_items, disliked, assume_unique=True)
            windows = {index: windows[index]._replace(omitted_items=omitted)}
        batch = QueryBatch(self.backend, history, users, stored, self.model.event_log, sequence)
        batch.windows = windows
        return UserQuery(batch, None, penalties, np.array(items))

    @functools.cached_property
    def _reference_time(self) -> np.ndarray | None:
        times = self.model.history.positives.times
        return None if times is None else find_reference_time(times)

    def _compute_dislike_penalties(self, disliked_items: list[int]) -> np.ndarray | None:
        """Return penalties for the neighbours of disliked items, which are linear in similarity."""
        if (index := self.similarity_index) is None:
            return None
        items, count = np.array(disliked_items), min(_DISLIKE_NEIGHBOUR_COUNT, len(self.item_ids))
        bias = self.backend.wrap_bias(index.bias)
        result = index.search(items, count, bias, InteractionMatrix.from_single_items(items))
        penalties = np.zeros((1, len(self.item_ids)), np.float32)
        for neighbours, scores in zip(result.items[0], result.scores[0], strict=True):
            neighbours, scores = neighbours[is_similar := scores > 0], scores[is_similar]
            floor = scores[-1] if len(scores) == count else 0
            weights = (scores - floor) / (scores[:1] - floor + 1e-9)
            penalties[0, neighbours] = np.maximum(
                penalties[0, neighbours], _DISLIKE_PENALTY * weights
            )
        return penalties

    def recommend_users(
        self, users: Ids | None, k: int, options: RequestOptions, unknown: str
    ) -> Iterator[Recommendations]:
        """Yield recommendations in chunks for the ids in `users`, or for all users if None."""
        if unknown not in ("error", "popular"):
            raise InputError(f"`unknown` must be error or popular, got {unknown!r}")
        ids, k = self.model.user_ids, self.check_list_length(k)
        resolved = self.reranker.resolve_options(options)
        if users is None:
            indices, attributes = np.arange(len(ids)), {}
        else:
            indices = self.user_index.find_indices(requested := to_id_list(users), True)
            attributes = {
                row: self.find_user_attributes(requested[row])
                for row in np.flatnonzero(indices < 0).tolist()
            }
            if sharding := self.model.sharding:
                for row in attributes:
                    sharding.check_user(requested[row])
            if unknown == "error":
                self.user_index.find_indices(
                    [requested[x] for x in attributes if not attributes[x]]
                )
            ids = _insert_unknown_ids(ids[indices], indices < 0, requested)
        depth = min(resolved.offset + k, len(self.item_ids))
        chunk_size = MAX_CHUNK_ENTRIES // (max(depth, FIRST_BLOCK_SIZE) if options else depth) or 1
        for start in range(0, max(len(indices), 1), chunk_size):
            chunk = indices[start : start + chunk_size]
            query, context = (
                UserQuery(self.build_batch(np.maximum(chunk, 0))),
                options.get("context"),
            )
            items, scores = self._select_page(self.add_context(query, context), k, resolved)
            groups = collections.defaultdict(list)
            for row in np.flatnonzero(chunk < 0).tolist():
                groups[tuple((attributes[start + row] or {}).items())].append(row)
            for cells, rows in groups.items():
                query = self.add_context(UserQuery(None, context=dict(cells)), context)
                items[rows], scores[rows] = self._select_page(query, k, resolved)
            yield Recommendations(ids[start : start + chunk_size], items, scores, resolved.offset)

    def recommend_user(
        self, user: Any, k: int, options: RequestOptions, unknown: str
    ) -> Recommendations:
        """Like `recommend_users` for one id, with less overhead."""
        index = self.user_index.find_index(user)
        if index < 0 or unknown not in ("error", "popular"):
            return next(self.recommend_users([user], k, options, unknown))
        batch, reranker = self.build_batch(slice(index, index + 1)), self.reranker
        if options or reranker.has_boosts:
            return self.recommend_for_query(UserQuery(batch), k, options)
        k = self.check_list_length(k)
        scores, items = rank_in_blocks(self.scorer, batch, k, reranker.default_bias)
        return Recommendations(None, items[0], scores[0])

    def recommend_for_query(
        self, query: UserQuery, k: int, options: RequestOptions
    ) -> Recommendations:
        """Return the list for a query from `build_query`, given parsed `options`."""
        k, reranker, batch = self.check_list_length(k), self.reranker, query.batch
        if options or batch is None or query.penalties is not None or reranker.has_boosts:
            resolved = reranker.resolve_options(options)
            query = self.add_context(query, options.get("context"))
            return Recommendations(None, *self._select_page(query, k, resolved), resolved.offset)
        scores, items = rank_in_blocks(self.scorer, batch, k, reranker.default_bias)
        return Recommendations(None, items[0], scores[0])

    def _select_page(self, query: UserQuery, k: int, options: ResolvedOptions) -> ScoredItems:
        if (batch := query.batch) is None:
            return self._select_fallback_page(query, k, options)
        if options.offsets.boosts is not None:
            batch = dataclasses.replace(batch, item_boosts=options.offsets.boosts, cache={})
        named_items = query.named_items
        if options.max_repeats is not None:
            batch = batch.replace_exclusions(find_exclusions(batch, options.max_repeats))
            named_items = np.setdiff1d(named_items, batch.positives.items)
        bias = options.offsets.add_to(self.reranker.compute_dial_bias(options.dial))
        if query.penalties is not None:
            bias = bias - query.penalties
        ranking = PersonalRanking(self.scorer, batch, named_items)
        return self.reranker.select_page(ranking, bias, k, options)

    def _select_fallback_page(
        self, query: UserQuery, k: int, options: ResolvedOptions
    ) -> ScoredItems:
        """Select one page of the non-personalised fallback list, which ignores the dial."""
        terms = self.compute_fallback_terms(query)
        scores = functools.reduce(np.add, terms.values())[None]
        excluded = query.excluded_items or InteractionMatrix.create_empty(1)
        fields = self.backend, scores, excluded, query.named_items, NO_ITEMS
        if self.backend.has_lazy_biases and len(terms) == 1:
            ranking: FixedRanking = SortedRanking(*fields, order=self._fallback_order)
            bias: Bias = LazyBias(scores.shape)
        else:
            ranking, bias = FixedRanking(*fields), np.zeros_like(scores)
        bias = bias if query.penalties is None else bias - query.penalties
        return self.reranker.select_page(ranking, options.offsets.add_to(bias), k, options)

    @functools.cached_property
    def _fallback_order(self) -> np.ndarray:
        return np.argsort(-self.cold_user_scores, kind="stable")

    @functools.cached_property
    def similarity_index(self) -> SimilarityIndex | None:
        return self.scorer.build_similarity_index(self.backend)

    @functools.cached_property
    def _has_learnt_similarity(self) -> bool:
        index = self.similarity_index
        return (index.learnt if isinstance(index, ColdStartSimilarityIndex) else index) is not None

    def find_similar_items(self, items: Ids, k: int, options: RequestOptions) -> Recommendations:
        """Return each item's nearest neighbours. Raises InputError if the method has none."""
        indices, k = self.item_index.find_indices(items), self.check_list_length(k)
        index, cold_start = self.similarity_index, self.model.cold_start
        if index is None or not (
            self._has_learnt_similarity or (cold_start and np.isin(indices, cold_start.items).all())
        ):
            raise InputError(
                f"method {self.model.settings['method']} learns no vectors, so it supports "
                "no `similar_items` requests"
            )
        resolved = self.reranker.resolve_options(options)
        bias = resolved.offsets.add_to(self.backend.wrap_bias(index.bias), index.boost_scale)
        page = self.reranker.select_page(SimilarityRanking(index, indices), bias, k, resolved)
        return Recommendations(self.item_ids.take(indices), *page, resolved.offset)

    @functools.cached_property
    def _similarity_bias(self) -> Bias:
        index = self.similarity_index
        assert index is not None
        return self.reranker.rule_offsets.add_to(
            self.backend.wrap_bias(index.bias), index.boost_scale
        )

    def find_similar_to_item(self, item: Any, k: int, options: RequestOptions) -> Recommendations:
        """Like `find_similar_items` for one id, with less overhead."""
        item_index, index = self.item_index.find_index(item), self.similarity_index
        if item_index < 0 or index is None or options or not self._has_learnt_similarity:
            return self.find_similar_items([item], k, options)
        query, bias = np.array([item_index], np.int32), self._similarity_bias
        if (k := self.check_list_length(k)) > FIRST_BLOCK_SIZE:
            scores, items = SimilarityRanking(index, query).rank_items(bias, k)
        else:
            excluded = InteractionMatrix(_SINGLE_ENTRY_INDPTR, query)
            scores, items = index.search(query, k, bias, excluded)
        return Recommendations(None, items[0], scores[0])

    @property
    def complement_index(self) -> ComplementIndex:
        """The complement index, built lazily. Raises InputError if the log has no baskets."""
        if (index := self._complement_index) is None:
            raise InputError(
                "complements require baskets, but no two items in the training log share an order "
                "id or a time; fit the model on a log with times, or set `order_column`"
            )
        return index

    @property
    def has_complement_index(self) -> bool:
        return "_complement_index" in vars(self)

    @functools.cached_property
    def _complement_index(self) -> ComplementIndex | None:
        log, preprocessing = self.model.event_log, self.model.preprocessing
        baskets = log and preprocessing and find_baskets(log, preprocessing, _MAX_BASKET_ROW_COUNT)
        if not baskets or baskets.items.count_per_user().max() < 2:
            return None
        return ComplementIndex(baskets, len(self.item_ids), self.backend)

    def check_list_length(self, k: int, limit: int | None = None) -> int:
        """Return `k` clipped to `limit` or the item count. Raises InputError unless `k` is >= 1."""
        if (type(k) is not int and not isinstance(k, numbers.Integral)) or k < 1:
            raise InputError(f"`k` must be a positive integer, got {k!r}")
        return min(int(k), limit or len(self.item_ids))


def _merge_context(query: UserQuery, cells: Mapping[str, str] | None) -> UserQuery:
    if not cells:
        return query
    context, batch = {**(query.context or {}), **cells}, query.batch
    if batch is not None:
        batch = dataclasses.replace(batch, contexts=[context] * len(batch), cache={})
    return query._replace(batch=batch, context=context)


def find_exclusions(queries: QueryBatch, max_repeats: int) -> InteractionMatrix:
    """Return the excluded items: dislikes, plus all positives if `max_repeats` is 0."""
    excluded, positives = queries.history.excluded_items.compact(), queries.collect_all_positives()
    if max_repeats == 0:
        return excluded.merge(positives)
    return excluded.select(~positives.contains(excluded))


def _insert_unknown_ids(
    ids: np.ndarray, is_unknown: np.ndarray, requested: list[Any]
) -> np.ndarray:
    """Insert unknown ids into `ids`. The result has integers if all ids do, and otherwise text."""
    if not (unknown_ids := [requested[index] for index in np.flatnonzero(is_unknown)]):
        return ids
    is_numeric = ids.dtype != object and np.asarray(unknown_ids).dtype == ids.dtype
    ids = ids if is_numeric else np.array(list(map(str, ids)), object)
    ids[is_unknown] = unknown_ids if is_numeric else list(map(str, unknown_ids))
    return ids
