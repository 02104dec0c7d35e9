"""The explorer page at `/`, and its private routes.

These routes return ids as strings, because JavaScript rounds integers above 2**53.
"""

import base64
import collections
import hashlib
import itertools
import re
import weakref
from collections.abc import Iterable
from importlib import resources
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import Body, FastAPI, Query, Response
from fastapi.responses import HTMLResponse

from dclmdb_ext.inference.catalogue_index import ColumnIndex
from dclmdb_ext.inference.described_explanations import describe_score
from dclmdb_ext.inference.engine import InferenceEngine, Recommendations
from dclmdb_ext.pipeline.rules import describe_rules
from dclmdb_ext.serving import schemas
from dclmdb_ext.serving.api import compute_complements, compute_recommendations, find_unknown_items
from dclmdb_ext.serving.reloader import ServedModel
from dclmdb_ext.serving.responses import build_json_response
from dclmdb_ext.serving.router import ModelRouter
from dclmdb_ext.serving.title_search import TitleSearch

_MAX_SEARCH_RESULTS, _HISTORY_PAGE_SIZE, _MAX_EXPLAINED_ITEMS = 8, 500, 5
_MAX_EXAMPLE_VALUES, _MAX_EXAMPLE_ROWS = 30, 10_000


def _load_page() -> str:
    """Returns page.html with page.css and page.js inlined."""
    page, style, script = (
        resources.files(__package__).joinpath(f"page.{suffix}").read_text("utf-8")
        for suffix in ("html", "css", "js")
    )
    return page.replace("<style>", f"<style>{style}").replace("<script>", f"<script>{script}")


def _build_content_security_policy(page: str) -> str:
    """Returns a policy that allows only `page`'s inline script and style.

    This prevents markup in an item title from executing.
    """

    def hash_element(tag: str) -> str:
        (text,) = re.findall(rf"<{tag}>(.*?)</{tag}>", page, re.DOTALL)
        return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"

    return (
        f"default-src 'none'; script-src {hash_element('script')}; "
        f"style-src {hash_element('style')}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"
    )


def _describe_items(engine: InferenceEngine, indices: Iterable[int]) -> list[dict[str, Any]]:
    titles, popularity = engine.titles, engine.scorer.popularity
    return [
        {
            "id": str(engine.item_ids[index]),
            "title": "" if titles is None else titles[index],
            "users": int(popularity[index]),
            "is_new": bool(index >= engine.model.shape[1]),  # a cold-start item, which has no rows
        }
        for index in indices
    ]


def _describe_column(index: ColumnIndex) -> dict[str, Any]:
    items = range(min(len(index.column.codes), _MAX_EXAMPLE_ROWS))
    counts = collections.Counter(x for item in items for x in index.get_groups(item) if len(x) < 80)
    examples = [value for value, _ in counts.most_common(_MAX_EXAMPLE_VALUES)]
    return {"name": index.name, "type": index.column.type, "examples": examples}


def _search_users(served: ServedModel, text: str) -> list[dict[str, Any]]:
    model, exact_index, part = served.engine.model, served.find_user(text), text.strip().casefold()
    user_ids, item_counts = model.user_ids, model.history.positives.count_per_user()
    matches = (
        index
        for index in np.flatnonzero(item_counts)
        if part in str(user_ids[index]).casefold()
        and index != exact_index
        and user_ids[index] not in served.deleted_users
    )
    indices = itertools.chain([exact_index] * (exact_index >= 0), matches)
    return [
        {"id": str(user_ids[index]), "items": int(item_counts[index])}
        for index in itertools.islice(indices, _MAX_SEARCH_RESULTS)
    ]


def _build_list_response(
    served: ServedModel, request: schemas.ListRequest, result: Recommendations, **fields: object
) -> Response:
    items = _describe_items(served.engine, result.strip_padding()[0])
    return build_json_response({"items": items, **fields, **find_unknown_items(served, request)})


def add_explorer(app: FastAPI, router: ModelRouter) -> None:
    """Registers the page and its routes, which the OpenAPI schema omits.

    Args:
        app: The application to extend.
        router: Provides each request's model.
    """
    page, title_searches = _load_page(), weakref.WeakKeyDictionary[InferenceEngine, TitleSearch]()
    headers = {"content-security-policy": _build_content_security_policy(page)}

    @app.get("/", include_in_schema=False)
    async def get_page() -> Response:
        return HTMLResponse(page, headers=headers)

    @app.get("/explore/about", include_in_schema=False)
    def describe_model() -> Response:
        engine = (served := router.served).engine
        columns = engine.reranker.catalogue_index.build_indexes()
        return build_json_response(
            served.status
            | {
                "columns": [_describe_column(x) for x in columns if x.column.type != "text"],
                "rules": describe_rules(engine.model) if engine.model.rules else "",
                "max_user_count": int(engine.scorer.popularity.max()),
            }
        )

    @app.get("/explore/find", include_in_schema=False)
    def search_ids(
        kind: Literal["user", "item"], text: Annotated[str, Query(max_length=200)] = ""
    ) -> Response:
        engine = (served := router.served).engine
        if kind == "user":
            return build_json_response(_search_users(served, text))
        if (search := title_searches.get(engine)) is None:
            search = TitleSearch(engine.item_ids, engine.titles, engine.scorer.popularity)
            title_searches[engine] = search
        matches = search.find_items(text, engine.item_index.find_index(text), _MAX_SEARCH_RESULTS)
        return build_json_response(_describe_items(engine, matches))

    @app.post("/explore/items", include_in_schema=False)
    def describe_items(items: Annotated[schemas.IdList, Body(embed=True)]) -> Response:
        indices = (engine := router.served.engine).item_index.find_indices(items, missing_ok=True)
        return build_json_response(_describe_items(engine, indices[indices >= 0]))

    @app.post("/explore/history", include_in_schema=False)
    def list_history(user: Annotated[str, Body()], offset: Annotated[int, Body(ge=0)]) -> Response:
        served, items, times = router.route_user_from_thread(user), np.zeros(0, np.int32), None
        if (batch := served.encode_query(user, []).batch) is not None:
            items, times = batch.positives.items, batch.positives.times
        items = items if times is None else items[times.argsort(kind="stable")[::-1]]
        described = _describe_items(served.engine, items[offset : offset + _HISTORY_PAGE_SIZE])
        return build_json_response(
            {"items": described, "count": len(items), "is_sorted": times is not None}
        )

    @app.post("/explore/list", include_in_schema=False)
    def list_recommendations(body: schemas.RecommendRequest) -> Response:
        served = router.route_user_from_thread((request := body.parse_request()).user)
        result, is_fallback = compute_recommendations(served, request)
        return _build_list_response(served, request, result, fallback=is_fallback)

    @app.post("/explore/similar", include_in_schema=False)
    def list_similar_items(body: schemas.SimilarRequest) -> Response:
        served, request = router.served, body.parse_request()
        result = served.engine.find_similar_to_item(request.item, request.k, request.options)
        return _build_list_response(served, request, result)

    @app.post("/explore/complements", include_in_schema=False)
    def list_complements(body: schemas.ComplementRequest) -> Response:
        served = router.route_user_from_thread((request := body.parse_request()).user)
        return _build_list_response(served, request, compute_complements(served, request))

    @app.post("/explore/why", include_in_schema=False)
    def explain_with_titles(body: schemas.ExplorerExplainRequest) -> Response:
        served = router.route_user_from_thread((request := body.parse_request()).user)
        engine, query = served.engine, served.encode_query(request.user, request.items)
        explanation = describe_score(engine, query, request.item, request.options)
        losses = dict(itertools.islice(explanation.items.items(), _MAX_EXPLAINED_ITEMS))
        return build_json_response(
            {
                "summary": explanation.summary,
                "parts": explanation.relative_parts,
                "items": _describe_items(engine, engine.item_index.find_indices(list(losses))),
                "losses": list(losses.values()),
                **find_unknown_items(served, request),
            }
        )
