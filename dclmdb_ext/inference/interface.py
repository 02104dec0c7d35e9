"""The Python request API, which takes ids and keywords and returns DataFrames or arrays."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from dclmdb_ext.data.ids import Ids, to_id_list
from dclmdb_ext.inference.complements import recommend_complements
from dclmdb_ext.inference.described_explanations import DescribedExplanation, describe_score
from dclmdb_ext.inference.engine import InferenceEngine, Recommendations
from dclmdb_ext.inference.model import Model
from dclmdb_ext.inference.options import (
    SIMILARITY_OPTION_NAMES,
    RequestOptions,
    SimilarityOptions,
    parse_options,
)
from dclmdb_ext.inference.pair_scores import find_audience, score_pairs
from dclmdb_ext.inference.request_events import parse_events
from dclmdb_ext.runtime.errors import InputError

if TYPE_CHECKING:
    import pandas as pd


class RequestInterface:
    """The request methods of `Recommender`.

    Results have a `title` column if the model has titles. Filters apply before top-k selection.
    """

    _engine: InferenceEngine | None = None

    @property
    def engine(self) -> InferenceEngine:
        if self._engine is None:
            raise InputError("this Recommender has not been fitted: call fit or load first")
        return self._engine

    @property
    def model(self) -> Model:
        return self.engine.model

    @property
    def version(self) -> str:
        raise NotImplementedError

    def recommend(
        self,
        users: Ids | None = None,
        k: int = 10,
        *,
        unknown: str = "error",
        as_frame: bool = True,
        **options: Unpack[RequestOptions],
    ) -> Any:
        """Recommend each user's k best items.

        Args:
            users: One user id or several. None means all users.
            k: The length of a list.
            unknown: "error", or "popular" to serve unknown users the fallback list.
            as_frame: False returns one user's items and scores as two arrays.
            **options: `allow`, `deny`, `where`, `boost`, `pin`, `max_per`, `diversity`, `offset`,
                `dial`, `max_repeats` and `context`, as described in docs/requests.md.

        Returns:
            A DataFrame with the columns user, rank, item and score.

        Raises:
            UnknownIdError: For an unknown user, or an allow list with no known item.
            InputError: For an invalid option.
        """
        engine, options = self.engine, options and parse_options(options)
        if not as_frame:
            return _to_arrays(
                engine.recommend_user(_get_single_id(users), k, options, unknown), engine
            )
        import pandas as pd

        frames = [
            _to_frame(x, "user", engine) for x in engine.recommend_users(users, k, options, unknown)
        ]
        return frames[0] if len(frames) == 1 else pd.concat(frames, ignore_index=True)

    def stream(
        self,
        users: Ids | None = None,
        k: int = 10,
        *,
        unknown: str = "error",
        **options: Unpack[RequestOptions],
    ) -> Iterator["pd.DataFrame"]:
        """Yield the result of `recommend` in chunks of about a million rows.

        Each chunk has the model's version in `attrs["version"]`, which `to_parquet` stores.
        """
        engine, options, version = self.engine, parse_options(options), self.version
        for chunk in engine.recommend_users(users, k, options, unknown):
            frame = _to_frame(chunk, "user", engine)
            frame.attrs["version"] = version
            yield frame

    def recommend_for(
        self,
        items: Any,
        k: int = 10,
        *,
        user: Any = None,
        as_frame: bool = True,
        **options: Unpack[RequestOptions],
    ) -> Any:
        """Recommend the next items after some recent events, excluding the items in those events.

        Args:
            items: The events, oldest first: item ids, or records or a table with an `item` and
                optionally an `event`, a `rating` and a `time`. A mapping is from item id to rating.
            k: The length of the list.
            user: The id whose stored history precedes the events. An unknown id has none.
            as_frame: False returns the items and scores as two arrays.
            **options: As in `recommend`. With `max_repeats`, the events' positives count as items
                in the user's history, and may be listed.

        Returns:
            A DataFrame with the columns rank, item and score. With no positive at all, it is the
            fallback list.

        Raises:
            InputError: For an event or an option that the model cannot interpret.
        """
        engine, options = self.engine, options and parse_options(options)
        query = engine.build_query(None if user is None else _get_single_id(user), items)
        result = engine.recommend_for_query(query, k, options)
        return _to_frame(result, "", engine) if as_frame else _to_arrays(result, engine)

    def recommend_complements(
        self,
        items: Any,
        k: int = 10,
        *,
        user: Any = None,
        as_frame: bool = True,
        **options: Unpack[RequestOptions],
    ) -> Any:
        """Recommend items that are bought together with a basket, excluding the basket's items.

        Args:
            items: The basket: item ids, or events as in `recommend_for`.
            k: The length of the list.
            user: The id of the basket's owner, whose earlier purchases then count.
            as_frame: False returns the items and scores as two arrays.
            **options: As in `recommend`.

        Returns:
            A DataFrame with the columns rank, item and score.

        Raises:
            InputError: If the model's log has neither order ids nor items with the same time, or
                for an invalid option.
        """
        engine, options = self.engine, parse_options(options)
        owner = engine.build_query(None if user is None else _get_single_id(user))
        result = recommend_complements(engine, engine.build_query(None, items), owner, k, options)
        return _to_frame(result, "", engine) if as_frame else _to_arrays(result, engine)

    def similar_items(
        self,
        items: Ids,
        k: int = 10,
        *,
        as_frame: bool = True,
        **options: Unpack[SimilarityOptions],
    ) -> Any:
        """Find each item's k nearest neighbours.

        The options are those of `recommend`, except `dial`, `max_repeats` and `context`.

        Returns:
            A DataFrame with the columns query, rank, item and score.

        Raises:
            UnknownIdError: For an unknown item.
            InputError: If the method learns no similarity, as with `popular` and `trending`.
        """
        engine, parsed = self.engine, parse_options(options, SIMILARITY_OPTION_NAMES)
        if not as_frame:
            return _to_arrays(engine.find_similar_to_item(_get_single_id(items), k, parsed), engine)
        return _to_frame(engine.find_similar_items(items, k, parsed), "query", engine)

    def score(self, users: Ids, items: Ids, *, dial: float | None = None) -> np.ndarray:
        """Return the ranking score of each (user, item) pair. A single user or item is broadcast.

        Raises:
            UnknownIdError: For an unknown user or item.
        """
        return score_pairs(self.engine, users, items, dial)

    def audience(self, items: Ids, k: int = 100, *, dial: float | None = None) -> "pd.DataFrame":
        """Find each item's k highest-scoring users, among the users who are eligible for it.

        Returns:
            A DataFrame with the columns item, rank, user and score.
        """
        result = find_audience(engine := self.engine, items, k, dial)
        return _build_frame(result.to_columns("item", engine.model.user_ids, id_column="user"))

    def explain(
        self,
        user: Any,
        item: Any,
        *,
        items: Any = (),
        dial: float | None = None,
        context: Mapping[str, Any] | None = None,
    ) -> DescribedExplanation:
        """Explain the score of one pair.

        Args:
            user: A known user id. It may be None or unknown if `items` is given.
            item: The item id.
            items: Recent events, as in `recommend_for`.
            dial: As in `recommend`.
            context: As in `recommend`.

        Returns:
            The `score`, its additive `parts`, and the user's `items` that raise it most. It
            also has a `summary` in words, and displays with titles in a notebook.

        Raises:
            UnknownIdError: For an unknown user or item.
        """
        engine, events = self.engine, parse_events(items)
        user = None if user is None else _get_single_id(user)
        if user is not None and not events and not engine.find_user_attributes(user):
            engine.user_index.find_indices([user])  # raises for an unknown user
        query, options = (
            engine.build_query(user, events),
            parse_options({"dial": dial, "context": context}),
        )
        return describe_score(engine, query, _get_single_id(item), options)

    def positives(self) -> "pd.DataFrame":
        """Return the training positives: user, item, weight and any latest time.

        Raises:
            InputError: For a model of format 1 that also stored other rows.
        """
        model = self.model
        positives = model.history.positives
        if (
            model.event_log is None
            and (positives.count_per_item(model.shape[1]) != model.scorer.popularity).any()
        ):
            raise InputError(
                "a model of format 1 does not store its positives separately; fit it again"
            )
        weights = positives.weights
        columns = {
            "user": model.user_ids[positives.get_row_indices()],
            "item": model.item_ids[positives.items],
            "weight": np.ones(len(positives.items), np.float32)
            if weights is None
            else weights.copy(),
        }
        return _build_frame(
            columns if positives.times is None else columns | {"time": positives.times.copy()}
        )

    def vectors(
        self, dial: float | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Export vectors whose inner product is the score, or for `blend` the retrieval score.

        Returns:
            `user_ids`, [users, d] float32 vectors, `item_ids` and [items, d] vectors. If the score
            has an item bias, it is the items' last column, and the users' is all ones.

        Raises:
            InputError: If the method learns item-to-item weights.
        """
        model = (engine := self.engine).model
        users, items, bias = model.scorer.export_vectors(
            model.shape[0], engine.reranker.resolve_dial(dial)
        )
        if bias.any():
            users = np.column_stack([users, np.ones(len(users), np.float32)])
            return (
                model.user_ids.copy(),
                users,
                model.item_ids.copy(),
                np.column_stack([items, bias]),
            )
        return model.user_ids.copy(), users.copy(), model.item_ids.copy(), items.copy()


def _get_single_id(ids: Ids | None) -> Any:
    if type(ids) is str or type(ids) is int:
        return ids
    if len(values := [] if ids is None else to_id_list(ids)) != 1:
        raise InputError(f"this request accepts exactly one query id, got {len(values)} ids")
    return values[0]


def _to_arrays(result: Recommendations, engine: InferenceEngine) -> tuple[np.ndarray, np.ndarray]:
    items, scores = result.strip_padding()
    return engine.item_ids[items], scores


def _to_frame(
    result: Recommendations, query_column: str, engine: InferenceEngine
) -> "pd.DataFrame":
    return _build_frame(result.to_columns(query_column, engine.item_ids, engine.titles))


def _build_frame(columns: dict[str, np.ndarray]) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(columns, copy=False)
