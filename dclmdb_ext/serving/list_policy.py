"""Builds and logs a user's list, applying the impression cap and exploration."""

import json
import secrets
import time
from typing import NamedTuple

import numpy as np

from dclmdb_ext.inference.explored_lists import ExploredList
from dclmdb_ext.inference.options import RequestOptions
from dclmdb_ext.persistence.store.records import LoggedList
from dclmdb_ext.serving.options import ServerOptions
from dclmdb_ext.serving.reloader import ServedModel
from dclmdb_ext.serving.schemas import ListRequest
from dclmdb_ext.serving.store_client import StoreClient


class ServedList(NamedTuple):
    items: np.ndarray
    scores: np.ndarray
    fields: dict[str, object]  # extra fields of the response


class ListPolicy:
    """Applies the impression cap and exploration to lists. Instances are thread-safe.

    Args:
        options: The exploration rate, the limit on impressions, and whether to log.
        store: Receives the logged lists.
    """

    def __init__(self, options: ServerOptions, store: StoreClient) -> None:
        self._options, self._store, self._rng = options, store, np.random.default_rng()

    def build_list(self, served: ServedModel, request: ListRequest) -> ServedList:
        """Returns the list for `request`. `served` must come from `ModelRouter.route_user`."""
        query = served.encode_query(request.user, request.items)
        fields: dict[str, object] = {"fallback": query.batch is None}
        if served.user and served.user.is_stale:
            fields["stale"] = True
        if not self._options.logs_impressions:
            result = served.engine.recommend_for_query(query, request.k, request.options)
            return ServedList(*result.strip_padding(), fields)
        options = self._deny_overexposed_items(served, request.options)
        explored = served.explorer.build_list(
            query, request.k, options, self._options.exploration or 0, self._rng
        )
        logged = self._describe_list(served, request._replace(options=options), explored)
        if served.user or request.user is None:  # a deleted user's lists are not logged
            self._store.log_list(logged)
        fields |= {"request_id": logged.request_id, "explored": logged.explored}
        if logged.variant:
            fields["variant"] = logged.variant
        return ServedList(explored.sample.items, explored.scores, fields)

    def _deny_overexposed_items(
        self, served: ServedModel, options: RequestOptions
    ) -> RequestOptions:
        """Denies the items that the user has been shown too often, unless they are pinned."""
        limit, find_item = self._options.max_impressions, served.engine.item_index.find_index
        if limit is None or served.user is None or "offset" in options:
            return options
        exempt = {-1, *map(find_item, options.get("pin") or ())}
        counts = served.user.impression_counts
        denied = [x for x, count in counts.items() if count >= limit and find_item(x) not in exempt]
        return options | {"deny": [*(options.get("deny") or ()), *denied]} if denied else options

    def _describe_list(
        self, served: ServedModel, request: ListRequest, explored: ExploredList
    ) -> LoggedList:
        user, sample = served.user, explored.sample
        record = {"k": request.k, "options": request.options, "items": request.items}
        return LoggedList(
            request_id=secrets.token_hex(16),
            time=time.time_ns() // 1000,
            user_id=user and user.user_id,
            event_sequence=user.events[-1].sequence if user and user.events else 0,
            version=served.status["version"],
            experiment=self._options.experiment if user else None,
            variant=user and user.variant,
            request=json.dumps(record, default=str),
            items=list(map(str, served.engine.item_ids[sample.items].tolist())),
            propensities=sample.propensities.tolist(),
            explored=sample.is_explored.tolist(),
        )
