"""Routes each request to a model, with the user's live events and the latest deletions."""

import collections
from typing import TYPE_CHECKING

from anyio import from_thread

from dclmdb_ext.data.deleted_users import DeletedUsers
from dclmdb_ext.experiments.ab_test import CHALLENGER, CONTROL, assign_variant
from dclmdb_ext.persistence.store.records import StoredEvent
from dclmdb_ext.serving.options import ServerOptions
from dclmdb_ext.serving.reloader import LiveUser, ModelReloader, ServedModel
from dclmdb_ext.serving.store_client import StoreClient

if TYPE_CHECKING:
    from dclmdb_ext.persistence.store.event_store import EventStore

_NO_ACTIVITY: tuple[list[StoredEvent], collections.Counter[str]] = [], collections.Counter()


class ModelRouter:
    """Selects the model for each request. Routes must use this class instead of a reloader.

    Args:
        reloaders: The reloaders of the control model and of any challenger, by variant name.
        store: The source of live events.
        options: The experiment and the limit on impressions.
    """

    def __init__(
        self, reloaders: dict[str, ModelReloader], store: StoreClient, options: ServerOptions
    ) -> None:
        self.reloaders, self.store, self._options = reloaders, store, options
        self._deletions: tuple[list[DeletedUsers], DeletedUsers] = [], DeletedUsers()

    @property
    def served(self) -> ServedModel:
        """The control model, for requests that name no user."""
        return self.reloaders[CONTROL].served._replace(deleted_users=self._merge_deleted_users())

    def describe_status(self) -> dict[str, object]:
        """Returns the body of /health."""
        status = self.reloaders[CONTROL].served.status | {"store_problem": self.store.problem}
        if CHALLENGER in self.reloaders:
            status[CHALLENGER] = self.reloaders[CHALLENGER].served.status
        return status

    def _merge_deleted_users(self) -> DeletedUsers:
        sources = [x.served.deleted_users for x in self.reloaders.values()]
        sources.append(self.store.deleted_users)
        previous_sources, merged = self._deletions
        if sources != previous_sources:  # identical objects are not compared by value
            merged = DeletedUsers()
            for deleted_users in sources:
                merged |= deleted_users
        self._deletions = sources, merged
        return merged

    async def route_user(self, user: str | int | None) -> ServedModel:
        """Returns the user's model, with the live events that are newer than that model."""
        if user is None:
            return self.served
        served, options, variant = self.reloaders[CONTROL].served, self._options, None
        user_id = served.normalize_user(user)
        if options.experiment is not None:
            variant = assign_variant(options.experiment, user_id, options.challenger_share)
            served = self.reloaders[CHALLENGER].served if variant == CHALLENGER else served
        offsets = served.engine.model.event_offsets

        def read_activity(
            store: "EventStore",
        ) -> tuple[list[StoredEvent], collections.Counter[str]]:
            events = store.read_user_events(user_id, offsets.get(store.store_id, 0))
            if options.max_impressions is None:
                return events, _NO_ACTIVITY[1]
            return events, store.count_user_impressions(user_id)

        activity = _NO_ACTIVITY
        if is_storable := is_valid_text(user_id):
            activity = await self.store.read(read_activity, _NO_ACTIVITY)  # type: ignore[assignment]
        deleted_users = self._merge_deleted_users()
        if not is_storable or user_id in deleted_users:
            return served._replace(deleted_users=deleted_users)
        user_state = LiveUser(user_id, variant, *(activity or _NO_ACTIVITY), activity is None)
        return served._replace(deleted_users=deleted_users, user=user_state)

    def route_user_from_thread(self, user: str | int | None) -> ServedModel:
        """Like `route_user`, for a route that runs in the thread pool."""
        return from_thread.run(self.route_user, user)


def is_valid_text(text: str) -> bool:
    """Returns whether a database can store `text`, which excludes NUL and lone surrogates."""
    return "\0" not in text and (text.isascii() or text.encode(errors="ignore").decode() == text)
