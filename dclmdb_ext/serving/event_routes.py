"""The routes that write: `POST /events` and `DELETE /users/{user}`."""

import asyncio
import math
import time

from fastapi import FastAPI, Request, Response

from dclmdb_ext.persistence.store.records import StoreError, WriteCounts
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.serving import event_schemas
from dclmdb_ext.serving.background import DaemonExecutor
from dclmdb_ext.serving.deletion import delete_user
from dclmdb_ext.serving.metrics import Metrics
from dclmdb_ext.serving.options import ServerOptions
from dclmdb_ext.serving.responses import build_error_response, build_json_response
from dclmdb_ext.serving.router import ModelRouter, is_valid_text

_DELETE_TIMEOUT_SECONDS = 60
_RETRY_HEADERS = {"retry-after": "1"}


class TokenBucket:
    """A rate limiter whose burst size is one second of tokens or one full batch."""

    def __init__(self, rate: float) -> None:
        self._rate, self._capacity = rate, max(rate, event_schemas.MAX_BATCH_EVENTS)
        self._tokens, self._time = self._capacity, time.monotonic()

    def take_tokens(self, count: int) -> float:
        """Takes `count` tokens and returns 0, or returns the seconds until enough are available."""
        previous, self._time = self._time, time.monotonic()
        self._tokens = min(self._tokens + (self._time - previous) * self._rate, self._capacity)
        if count > self._tokens:
            return (count - self._tokens) / self._rate
        self._tokens -= count
        return 0


def _find_foreign_origin(request: Request, options: ServerOptions) -> str | None:
    """Returns the Origin header of a disallowed cross-origin request, or None.

    Browsers send Origin with every write. A cross-origin write requires CORS and the token.
    """
    origin = request.headers.get("origin")
    if origin is None or origin.partition("://")[2] == request.headers.get("host"):
        return None
    return None if options.token and {origin, "*"} & set(options.allowed_origins) else origin[:100]


def _describe_request_body() -> dict[str, object]:
    schema = event_schemas.BATCH_ADAPTER.json_schema()
    schema["properties"]["events"]["items"] = schema.pop("$defs")["LiveEvent"]
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def add_event_routes(
    app: FastAPI, router: ModelRouter, metrics: Metrics, options: ServerOptions
) -> None:
    """Registers the write routes, which `SecurityMiddleware` authenticates like all others."""
    bucket, deletions = TokenBucket(options.max_event_rate), DaemonExecutor()

    def reject_origin(request: Request) -> Response | None:
        if (origin := _find_foreign_origin(request, options)) is None:
            return None
        return build_error_response(
            f"write requests from the origin {origin!r} are not allowed", 403
        )

    @app.post(
        "/events",
        response_model=event_schemas.EventsResponse,
        openapi_extra=_describe_request_body(),
    )
    async def store_events(request: Request) -> Response:
        """Stores a batch of events atomically and durably. They affect each user's next list."""
        if response := reject_origin(request):
            return response
        media_type = request.headers.get("content-type", "").partition(";")[0].strip()
        if media_type.lower() != "application/json":
            raise InputError(
                "the body must be JSON with `Content-Type: application/json`, got "
                f"{media_type[:60]!r}"
            )
        events = event_schemas.parse_event_batch(await request.body(), served := router.served)
        if delay_seconds := bucket.take_tokens(len(events)):
            detail = f"the limit of {options.max_event_rate:,g} events a second is exceeded"
            return build_error_response(detail, 429, {"retry-after": str(math.ceil(delay_seconds))})
        allowed = [event for event in events if event.user_id not in served.deleted_users]
        try:
            counts = await router.store.write_events(allowed) if allowed else WriteCounts()
        except StoreError as error:
            return build_error_response(f"{error}; send the events again", 503, _RETRY_HEADERS)
        metrics.event_counter.inc(counts.stored)
        find_item = served.engine.item_index.find_index
        unknown_items = dict.fromkeys(x.item_id for x in allowed if find_item(x.item_id) < 0)
        deleted_count = counts.of_deleted_users + len(events) - len(allowed)
        return build_json_response(
            counts._asdict()
            | {"of_deleted_users": deleted_count, "unknown_items": list(unknown_items)}
        )

    @app.delete("/users/{user:path}")
    async def delete_user_data(user: str, request: Request) -> Response:
        """Deletes a user immediately and permanently. A background task rewrites model files."""
        if response := reject_origin(request):
            return response
        if not (user.strip() and is_valid_text(user)):
            raise InputError(f"`user` must not be blank or contain NUL, got {user[:40]!r}")
        future = deletions.submit(
            lambda: delete_user(user, router.served, router.store.handle, options)
        )
        try:
            is_writable = await asyncio.wait_for(
                asyncio.wrap_future(future), _DELETE_TIMEOUT_SECONDS
            )
        except OSError as error:
            detail = f"the deletion is not complete: {str(error) or 'it timed out'}; send it again"
            return build_error_response(detail, 503, _RETRY_HEADERS)
        model_state = "being erased" if is_writable else "read-only"
        return build_json_response({"deleted": True, "model_files": model_state})
