"""Keeps one worker's model current.

Each worker reads the list of deleted users itself, so a deletion takes effect even if the new
snapshot cannot be published or loaded.
"""

import contextlib
import logging
import mmap
from collections.abc import Iterator, Mapping
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.data.deleted_users import DeletedUsers
from dclmdb_ext.data.ids import IdIndex, strip_float_suffix
from dclmdb_ext.inference.engine import InferenceEngine, UserQuery
from dclmdb_ext.inference.explored_lists import ListExplorer
from dclmdb_ext.persistence.model_file import resolve_model_path
from dclmdb_ext.persistence.run_directory import get_deleted_users_path, read_deleted_users
from dclmdb_ext.persistence.store.records import StoredEvent
from dclmdb_ext.pipeline.event_decoder import EventDecoder
from dclmdb_ext.serving.snapshots import (
    COVERAGE_SUFFIX,
    STATE_FILE,
    FileSignature,
    describe_error,
    map_model,
    read_signature,
)
from dclmdb_ext.serving.state_file import read_state

RETRY_SECONDS = 5.0  # the delay before a failed snapshot is loaded again

logger = logging.getLogger("uvicorn.error")


class LiveUser(NamedTuple):
    """The live events and impression counts of one request's user."""

    user_id: str
    variant: str | None  # the model's variant in an A/B test
    events: list[StoredEvent]  # events that are newer than the model, in order of receipt
    impression_counts: Mapping[str, int]  # by item id
    is_stale: bool  # the store was unreadable, so `events` and `impression_counts` are empty


class ServedModel(NamedTuple):
    """One consistent view of the model. Routes must look up users through its methods."""

    engine: InferenceEngine
    status: dict[str, Any]  # the body of /health
    decoder: EventDecoder
    explorer: ListExplorer
    is_listed: np.ndarray  # [items] bool, shared by the workers
    deleted_users: DeletedUsers = DeletedUsers()  # may include users that the model still contains
    user: LiveUser | None = None  # None if the request has no user, or a deleted one

    def find_user(self, user: str | int) -> int:
        """Returns the user's index, or -1 if the user is unknown or deleted."""
        return -1 if user in self.deleted_users else self.engine.user_index.find_index(user)

    def normalize_user(self, user: str | int) -> str:
        """Returns the user's id in the normalised form that the store uses."""
        return normalize_id(user, self.engine.user_index, self.engine.model.user_ids)

    def encode_query(self, user: str | int | None, items: Any) -> UserQuery:
        """Returns the query for a user, their live events and then the request's `items`."""
        if self.user is None:
            return self.engine.build_query(None, items)
        if events := self.user.events:
            items = [*self.decoder.decode_events(events), *items]
        return self.engine.build_query(user, items)


def normalize_id(value: str | int, index: IdIndex, known_ids: np.ndarray) -> str:
    """Returns `value` as written in `known_ids`, or without padding if it is an unknown id."""
    text = str(value)
    if (position := index.find_index(text)) < 0:
        position = index.find_index(text := strip_float_suffix(text.strip()))
    return text if position < 0 else str(known_ids[position])


class ModelReloader:
    """Runs in each worker, and keeps `served` current. A request reads that attribute once.

    Args:
        source: The model file or its run directory.
        directory: The directory that the publisher writes to.
        runtime: The device, backend and thread count for requests.
    """

    def __init__(self, source: str, directory: Path, runtime: RuntimeSettings) -> None:
        self._source, self._directory, self._runtime = source, directory, runtime
        self._signatures: list[FileSignature] = []
        self._errors: dict[str, str] = {}  # the current error of each step of `poll`
        self._failed_version, self._retry_time = "", 0.0
        deleted_users = self._read_deleted_users()
        while not (loaded := self._load_snapshot(self._read_state())):
            pass
        self.served = loaded._replace(deleted_users=deleted_users)

    def poll(self) -> None:
        """Applies new deletions, then loads any new snapshot.

        An error is reported in the `problem` field of /health.
        """
        with self._record_error("deletions"):
            if deleted_users := self._read_deleted_users():
                deleted_users |= self.served.deleted_users
                self.served = self.served._replace(deleted_users=deleted_users)
        state: dict[str, Any] = {}
        with self._record_error("state"):
            state = self._read_state()
        if state and (state["version"] != self._failed_version or monotonic() > self._retry_time):
            with self._record_error("model"):
                self._refresh_model(state)
        problem = "; ".join(filter(None, [state.get("problem"), *self._errors.values()])) or None
        self.served = self.served._replace(status=self.served.status | {"problem": problem})

    @contextlib.contextmanager
    def _record_error(self, step: str) -> Iterator[None]:
        try:
            yield
            self._errors.pop(step, None)
        except Exception as error:  # the current model is still valid
            if (problem := describe_error(error)) != self._errors.get(step):
                logger.warning("Keeping model %s: %s", self.served.status["version"], problem)
            self._errors[step] = problem

    def _refresh_model(self, state: dict[str, Any]) -> None:
        if state["version"] == self.served.status["version"]:
            status = self.served.status | {
                name: state[name] for name in ("model", "saved", "loaded")
            }
            self.served = self.served._replace(status=status)
            return
        try:
            loaded = self._load_snapshot(state)
        except Exception:
            self._failed_version, self._retry_time = state["version"], monotonic() + RETRY_SECONDS
            raise
        if loaded:
            self.served = loaded._replace(deleted_users=self.served.deleted_users)

    def _read_deleted_users(self) -> DeletedUsers:
        """Returns the deleted users, or an empty set if their files have not changed."""
        path = resolve_model_path(self._source)
        signatures = [read_signature(path), read_signature(get_deleted_users_path(path))]
        if signatures == self._signatures:
            return DeletedUsers()
        deleted_users, self._signatures = read_deleted_users(path), signatures
        return deleted_users

    def _load_snapshot(self, state: dict[str, Any]) -> ServedModel | None:
        """Returns the snapshot's model, or None if a newer snapshot has replaced it."""
        try:
            model = map_model(path := self._directory / f"{state['version']}.model", state["model"])
            with path.with_suffix(COVERAGE_SUFFIX).open("r+b") as file:
                is_listed = np.frombuffer(mmap.mmap(file.fileno(), 0), bool)
        except FileNotFoundError:
            if self._read_state()["version"] == state["version"]:
                raise
            return None
        # Responses list the unknown ids, so warnings are redundant.
        engine = InferenceEngine(model, self._runtime, warn=lambda message: None)
        engine.warm_up()
        logger.info("Serving model %s from %s", state["version"], state["model"])
        status = state | {
            "method": model.settings["method"],
            "users": model.shape[0],
            "items": len(engine.item_ids),
            "dial": model.dial.gamma,
            "updates": model.update_state.update_count if model.update_state else 0,
            "columns": list(model.catalogue.columns) if model.catalogue else [],
        }
        return ServedModel(engine, status, EventDecoder(model), ListExplorer(engine), is_listed)

    def _read_state(self) -> dict[str, Any]:
        return read_state(self._directory / STATE_FILE)
