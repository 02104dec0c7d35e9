"""Creates the ASGI application of one worker."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline

from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.experiments.ab_test import VARIANTS
from dclmdb_ext.runtime.errors import InputError, UnknownIdError
from dclmdb_ext.runtime.plugins import import_plugins
from dclmdb_ext.serving.api import add_routes
from dclmdb_ext.serving.api_examples import add_api_docs
from dclmdb_ext.serving.event_routes import add_event_routes
from dclmdb_ext.serving.explorer import add_explorer
from dclmdb_ext.serving.list_policy import ListPolicy
from dclmdb_ext.serving.metrics import LatencyMiddleware, Metrics
from dclmdb_ext.serving.options import ServerOptions
from dclmdb_ext.serving.reloader import ModelReloader
from dclmdb_ext.serving.responses import build_error_response
from dclmdb_ext.serving.router import ModelRouter
from dclmdb_ext.serving.schemas import ErrorResponse
from dclmdb_ext.serving.security import STATIC_ASSETS_PATH, SecurityMiddleware
from dclmdb_ext.serving.snapshots import get_snapshot_sources, poll_in_background
from dclmdb_ext.serving.store_client import READ_TIMEOUT_SECONDS, StoreClient


def create_app(options: ServerOptions, snapshot_directory: Path) -> FastAPI:
    """Loads the published snapshot and builds the application around it.

    Args:
        options: The server's options.
        snapshot_directory: The directory to which a `SnapshotPublisher` has published.

    Raises:
        InputError: If the model cannot run with `options.runtime`.
    """
    import_plugins(options.plugins)
    # The server scales by worker processes, so each request uses one thread by default.
    runtime = RuntimeSettings.from_mapping({"threads": 1} | options.runtime)
    sources = get_snapshot_sources(options, snapshot_directory).items()
    reloaders = {
        variant: ModelReloader(source, directory, runtime)
        for variant, (directory, source) in zip(VARIANTS, sources, strict=False)
    }
    metrics = Metrics(reloaders, options.workers)
    store = StoreClient(options, metrics.unlogged_counter.inc)
    metrics.watch_store(store)
    router = ModelRouter(reloaders, store, options)

    @contextlib.asynccontextmanager
    async def reload_in_background(app: FastAPI) -> AsyncIterator[None]:
        with contextlib.ExitStack() as stack:
            for reloader in reloaders.values():
                stack.enter_context(poll_in_background(reloader.poll))
            stack.enter_context(poll_in_background(store.poll, READ_TIMEOUT_SECONDS))
            stack.callback(store.flush)
            yield

    # Swagger UI is served locally, because a script from a CDN could read recommendations.
    app = FastAPIOffline(
        title="dclmdb",
        docs_url=None,
        redoc_url=None,
        static_url=STATIC_ASSETS_PATH,
        lifespan=reload_in_background,
        # Spans and log records would carry query strings and error messages, with user ids.
        telemetry={"tracing": False, "operation_spans": False, "logs": False},
        # SecurityMiddleware validates the token. This only adds a token field to Swagger UI.
        dependencies=[Depends(HTTPBearer(auto_error=False))] if options.token else [],
        responses={"4XX": {"model": ErrorResponse, "description": "An invalid request"}},
        exception_handlers={
            RequestValidationError: _handle_validation_error,
            InputError: _handle_input_error,
            UnknownIdError: _handle_input_error,
        },
    )
    add_event_routes(app, router, metrics, options)
    add_routes(app, router, ListPolicy(options, store), metrics)
    add_explorer(app, router)
    add_api_docs(app, router)
    app.add_middleware(SecurityMiddleware, options=options)
    if options.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["authorization"],
        )
    app.add_middleware(LatencyMiddleware, metrics=metrics)
    return app


async def _handle_input_error(request: Request, error: Exception) -> Response:
    return build_error_response(str(error)[:500], 404 if isinstance(error, UnknownIdError) else 422)


async def _handle_validation_error(request: Request, error: RequestValidationError) -> Response:
    """Reports the first invalid field. FastAPI's default echoes the input, which may be huge."""
    errors = error.errors()
    if isinstance(error.body, bytes) or errors[0]["type"] == "json_invalid":
        detail = "the body must be JSON, sent with `Content-Type: application/json`"
    else:
        location = errors[0]["loc"][:2]
        # A union type reports one error for each of its alternatives.
        messages = dict.fromkeys(each["msg"] for each in errors[:8] if each["loc"][:2] == location)
        detail = f"{str(location[-1])[:60]}: {'; or '.join(messages)}"
    return build_error_response(detail, 422)
