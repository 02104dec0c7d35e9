"""The HTTP routes.

Fast routes are coroutines and run on the event loop, because a switch to a thread would cost about
as much as the request. FastAPI runs the other routes in its thread pool.
"""

from collections.abc import Callable

import numpy as np
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool

from dclmdb_ext.inference.complements import recommend_complements
from dclmdb_ext.inference.engine import Recommendations
from dclmdb_ext.inference.explanations import explain_score
from dclmdb_ext.inference.explored_lists import score_query_items
from dclmdb_ext.inference.options import ID_OPTION_NAMES, parse_options
from dclmdb_ext.inference.pair_scores import score_pairs
from dclmdb_ext.runtime.errors import UnknownIdError
from dclmdb_ext.serving import schemas
from dclmdb_ext.serving.list_policy import ListPolicy
from dclmdb_ext.serving.metrics import Metrics
from dclmdb_ext.serving.reloader import ServedModel
from dclmdb_ext.serving.responses import build_json_response
from dclmdb_ext.serving.router import ModelRouter
from dclmdb_ext.serving.schemas import ListRequest

_MAX_INLINE_DEPTH = 1000  # the maximum offset + k that is ranked on the event loop


def find_unknown_items(served: ServedModel, request: ListRequest) -> dict[str, list[schemas.Id]]:
    """Returns the `unknown_<name>` response fields, which list the ignored ids of `request`."""
    find_item, options = served.engine.item_index.find_index, dict(request.options)
    fields = {"items": [event.item for event in request.items]}
    if options:
        fields |= {
            name: ids for name in ID_OPTION_NAMES if isinstance(ids := options.get(name), list)
        }
        if boosts := request.options.get("boost"):
            fields["boost"] = [item for boost in boosts for item in boost.get("items", ())]
    return {f"unknown_{name}": [x for x in ids if find_item(x) < 0] for name, ids in fields.items()}


def compute_recommendations(
    served: ServedModel, request: ListRequest
) -> tuple[Recommendations, bool]:
    """Returns the requested page, and whether it is from the cold-start fallback."""
    query = served.encode_query(request.user, request.items)
    return served.engine.recommend_for_query(query, request.k, request.options), query.batch is None


def compute_complements(served: ServedModel, request: ListRequest) -> Recommendations:
    """Returns the requested page of items that are bought together with `request.items`."""
    engine = served.engine
    basket, user = engine.build_query(None, request.items), served.encode_query(request.user, [])
    return recommend_complements(engine, basket, user, request.k, request.options)


def _is_slow(served: ServedModel, request: ListRequest) -> bool:
    """Returns whether the request is too slow for the event loop.

    `max_per` and a large `offset` can need many searches, and the first `diversity` request builds
    item vectors.
    """
    return bool(options := request.options) and (
        "max_per" in options
        or (options.get("offset") or 0) + request.k > _MAX_INLINE_DEPTH
        or ("diversity" in options and "directions" not in vars(served.engine.reranker))
    )


def _build_items_response(
    served: ServedModel, items: np.ndarray, scores: np.ndarray, **extra_fields: object
) -> Response:
    engine = served.engine
    content = {"items": engine.item_ids[items].tolist(), "scores": scores.tolist()}
    if engine.titles is not None:
        content["titles"] = engine.titles[items].tolist()
    return build_json_response({**content, **extra_fields, "version": served.status["version"]})


def add_routes(app: FastAPI, router: ModelRouter, policy: ListPolicy, metrics: Metrics) -> None:
    """Registers the documented routes. Their docstrings appear in the OpenAPI schema.

    Args:
        app: The application to extend.
        router: Provides each request's model.
        policy: Builds and logs the lists of `/recommend`.
        metrics: Counts lists and renders `/metrics`.
    """

    def add_list_route(
        path: str,
        schema: type[schemas.ListBody],
        response_model: type[schemas.ListResponse],
        respond: Callable[[ServedModel, ListRequest], Response],
        is_slow: Callable[[ServedModel, ListRequest], bool] = _is_slow,
    ) -> None:
        """Registers `respond` for GET with a query string, and for POST with a body."""

        async def handle_query(http_request: Request) -> Response:
            pairs = http_request.query_params.multi_items()
            return await handle_request(schemas.parse_query_string(pairs, schema))

        async def handle_body(body: schema) -> Response:  # type: ignore[valid-type]
            return await handle_request(schemas.ListBody.parse_request(body))

        async def handle_request(request: ListRequest) -> Response:
            if is_slow(served := await router.route_user(request.user), request):
                return await run_in_threadpool(respond, served, request)
            return respond(served, request)

        for method, endpoint, extra in (
            ("GET", handle_query, schemas.describe_query_parameters(schema)),
            ("POST", handle_body, None),
        ):
            app.add_api_route(
                path,
                endpoint,
                methods=[method],
                name=respond.__name__,
                description=respond.__doc__,
                response_model=response_model,
                openapi_extra=extra,
            )

    def recommend_items(served: ServedModel, request: ListRequest) -> Response:
        """Recommends items for a user, recent items or both; otherwise trending or popular ones."""
        items, scores, fields = policy.build_list(served, request)
        metrics.record_list(served, items, bool(fields["fallback"]))
        unknown = find_unknown_items(served, request)
        return _build_items_response(served, items, scores, **fields, **unknown)

    def find_similar_items(served: ServedModel, request: ListRequest) -> Response:
        """Returns the `k` items that are most similar to `item`."""
        result = served.engine.find_similar_to_item(request.item, request.k, request.options)
        unknown = find_unknown_items(served, request)
        return _build_items_response(served, *result.strip_padding(), **unknown)

    def find_complements(served: ServedModel, request: ListRequest) -> Response:
        """Returns the `k` items that are most often bought together with the basket `items`."""
        items, scores = compute_complements(served, request).strip_padding()
        return _build_items_response(served, items, scores, **find_unknown_items(served, request))

    add_list_route(
        "/recommend", schemas.RecommendRequest, schemas.RecommendResponse, recommend_items
    )
    add_list_route("/similar", schemas.SimilarRequest, schemas.ListResponse, find_similar_items)
    add_list_route(
        "/complements",
        schemas.ComplementRequest,
        schemas.ListResponse,
        find_complements,
        lambda served, request: not served.engine.has_complement_index or _is_slow(served, request),
    )

    @app.post("/score", response_model=schemas.ItemsResponse)
    def score_items(body: schemas.ScoreRequest) -> Response:
        """Returns a known user's score for each of `items`, in the same order."""
        engine = (served := router.route_user_from_thread(body.user)).engine
        if served.user and served.user.events and body.items:
            items, query = (
                engine.item_index.find_indices(body.items),
                served.encode_query(body.user, []),
            )
            options = engine.reranker.resolve_options(parse_options({"dial": body.dial}))
            return _build_items_response(
                served, items, score_query_items(engine, query, items, options)
            )
        if served.find_user(body.user) < 0:
            raise UnknownIdError(f"unknown user {str(body.user)!r}")
        scores = score_pairs(engine, [body.user], body.items, body.dial)
        return _build_items_response(served, engine.item_index.find_indices(body.items), scores)

    @app.post("/explain", response_model=schemas.ExplainResponse)
    def explain_item_score(body: schemas.ExplainRequest) -> Response:
        """Returns the components of an item's score, and the history items that raise it most."""
        request = body.parse_request()
        engine = (served := router.route_user_from_thread(request.user)).engine
        query = served.encode_query(request.user, request.items)
        query = engine.add_context(query, request.options.get("context"))
        explanation = explain_score(engine, query, request.item, request.options.get("dial"))
        return _build_items_response(
            served,
            engine.item_index.find_indices(list(explanation.items)),
            np.array(list(explanation.items.values())),
            score=explanation.score,
            parts=explanation.parts,
            fallback=query.batch is None,
            **find_unknown_items(served, request),
        )

    @app.get("/health")
    async def get_health(request: Request) -> Response:
        """Describes the current model. An unauthenticated request gets only `status`."""
        model_status = router.describe_status() if request.scope["is_authenticated"] else {}
        return build_json_response({"status": "ok"} | model_status)

    @app.get("/metrics", response_class=Response)
    def get_metrics() -> Response:
        """Returns metrics in the Prometheus text format."""
        return metrics.render_response()
