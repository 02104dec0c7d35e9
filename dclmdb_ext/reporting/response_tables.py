"""Formats the response to each kind of `recommend` request as chunks of a table."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dclmdb_ext.inference.complements import recommend_complements
from dclmdb_ext.inference.engine import InferenceEngine, Recommendations
from dclmdb_ext.inference.explanations import explain_score
from dclmdb_ext.inference.options import RequestOptions
from dclmdb_ext.inference.pair_scores import find_audience, score_pairs

TableChunks = Iterator[dict[str, np.ndarray]]


class _ExplanationRow(NamedTuple):
    user: str
    item: str
    part: str
    because: str  # an item of the user's history, or "" for a component of the score
    score: float


@dataclasses.dataclass(frozen=True)
class ResponseTableBuilder:
    """Has one method per kind of request, which reads its ids from `arguments`."""

    engine: InferenceEngine
    titles: np.ndarray | None  # one per item
    arguments: dict[str, Any]  # the lists of ids or events, keyed by their flag
    options: RequestOptions
    k: int
    unknown_user_policy: str  # "error" or "popular"

    def build_users_table(self) -> TableChunks:
        """Yields the top k items of the given users, or of all users."""
        batches = self.engine.recommend_users(
            self.arguments.get("users"), self.k, self.options, self.unknown_user_policy
        )
        return (self._convert_to_columns(lists, "user") for lists in batches)

    def build_history_table(self) -> TableChunks:
        """Yields the top k items for a history, appended to the first given user's, if any."""
        user = next(iter(self.arguments.get("users", [])), None)
        query = self.engine.build_query(user, self.arguments["history"])
        lists = self.engine.recommend_for_query(query, self.k, self.options)
        yield self._convert_to_columns(lists, "")

    def build_complements_table(self) -> TableChunks:
        """Yields the top k complements of a basket, for the first given user, if any."""
        engine, user = self.engine, next(iter(self.arguments.get("users", [])), None)
        basket = engine.build_query(None, self.arguments["complements"])
        lists = recommend_complements(
            engine, basket, engine.build_query(user), self.k, self.options
        )
        yield self._convert_to_columns(lists, "")

    def build_similar_to_table(self) -> TableChunks:
        """Yields the k nearest neighbours of each query item."""
        lists = self.engine.find_similar_items(self.arguments["similar_to"], self.k, self.options)
        yield self._convert_to_columns(lists, "query")

    def build_audience_table(self) -> TableChunks:
        """Yields the top k users for each item."""
        lists = find_audience(
            self.engine, self.arguments["audience"], self.k, self.options.get("dial")
        )
        yield lists.to_columns("item", self.engine.model.user_ids, id_column="user")

    def build_score_table(self) -> TableChunks:
        """Yields each (user, item) pair's score in input order, and its rank for that user."""
        engine, user_ids, item_ids = self.engine, self.arguments["users"], self.arguments["score"]
        scores = score_pairs(engine, user_ids, item_ids, self.options.get("dial"))
        users, items = np.broadcast_arrays(
            engine.user_index.find_indices(user_ids), engine.item_index.find_indices(item_ids)
        )
        order, ranks = np.lexsort([-scores, users]), np.empty(len(users), np.int64)
        ranks[order] = np.arange(len(users)) - users[order].searchsorted(users[order]) + 1
        columns = {"user": engine.model.user_ids[users], "rank": ranks}
        columns |= {"item": engine.item_ids[items], "score": scores}
        yield columns if self.titles is None else columns | {"title": self.titles[items]}

    def build_explain_table(self) -> TableChunks:
        """Yields each (user, item) pair's score, its components and history contributions."""
        engine, history = self.engine, self.arguments.get("history", [])
        rows = []
        if not history:
            engine.user_index.find_indices(
                self.arguments.get("users", [])
            )  # raises for an unknown user
        for user in self.arguments.get("users", [None]):
            query = engine.add_context(
                engine.build_query(user, history), self.options.get("context")
            )
            for item in self.arguments["explain"]:
                explanation = explain_score(engine, query, item, self.options.get("dial"))
                for part, value in ({"total": explanation.score} | explanation.parts).items():
                    rows.append(_ExplanationRow(user or "", item, part, "", value))
                for source, value in explanation.items.items():
                    rows.append(_ExplanationRow(user or "", item, "history", str(source), value))
        fields = _ExplanationRow._fields
        columns = dict(zip(fields, np.array(rows, object).reshape(-1, len(fields)).T, strict=True))
        columns["score"] = columns["score"].astype(np.float32)
        if self.titles is not None:
            titled_ids = np.where(columns["because"] == "", columns["item"], columns["because"])
            columns["title"] = self.titles[engine.item_index.find_indices(titled_ids)]
        yield columns

    def _convert_to_columns(self, lists: Recommendations, key_column: str) -> dict[str, np.ndarray]:
        return lists.to_columns(key_column, self.engine.item_ids, self.titles)
