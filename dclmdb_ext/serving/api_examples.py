"""The OpenAPI schema, with examples that run as given on the current model, and its Swagger UI."""

import copy
from typing import Any

import numpy as np
from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import HTMLResponse

from dclmdb_ext.serving.reloader import ServedModel
from dclmdb_ext.serving.responses import build_json_response
from dclmdb_ext.serving.router import ModelRouter
from dclmdb_ext.serving.security import STATIC_ASSETS_PATH

# Only an authenticated request gets ids, so the page loads the schema again after "Authorize".
_RELOAD_SCRIPT = """<script>
let schemaToken;
ui.getStore().subscribe(async () => {
  const token = ui.authSelectors.authorized()?.getIn(["HTTPBearer", "value"]);
  if (!token || token === schemaToken) return;
  schemaToken = token;
  const response = await fetch("openapi.json", { headers: { authorization: `Bearer ${token}` } });
  ui.specActions.updateSpec(await response.text());
});
</script>"""


def _build_examples(served: ServedModel | None) -> dict[str, dict[str, Any]]:
    """Returns a request for each route. Without a model, the ids are placeholders."""
    user, items = "USER", ["ITEM"]
    if served:
        model = served.engine.model
        items = model.item_ids[np.argsort(-model.scorer.popularity, kind="stable")[:2]].tolist()
        users = (
            model.user_ids.item(x) for x in np.flatnonzero(model.history.positives.count_per_user())
        )
        user = next((x for x in users if x not in served.deleted_users), user)
    return {
        "/recommend": {"user": user, "k": 5},
        "/similar": {"item": items[0], "k": 5},
        "/complements": {"items": items[:1], "k": 5},
        "/score": {"user": user, "items": items},
        "/explain": {"user": user, "item": items[0]},
        # Use a fictitious user, so that running the example changes no real user's list.
        "/events": {"events": [{"user": "example-user", "item": items[0]}]},
    }


def add_api_docs(app: FastAPI, router: ModelRouter) -> None:
    """Registers `/openapi.json` and `/docs`. The app must serve Swagger UI's assets."""
    page = get_swagger_ui_html(
        openapi_url="openapi.json",
        title=app.title,
        swagger_js_url=f"{STATIC_ASSETS_PATH}/swagger-ui-bundle.js",
        swagger_css_url=f"{STATIC_ASSETS_PATH}/swagger-ui.css",
        swagger_favicon_url=f"{STATIC_ASSETS_PATH}/favicon.png",
        swagger_ui_parameters={"validatorUrl": None},
    )
    html = bytes(page.body).decode().replace("</body>", f"{_RELOAD_SCRIPT}</body>")
    # Remove FastAPI's default route, which would take precedence and has no examples.
    app.router.routes[:] = [x for x in app.routes if getattr(x, "path", "") != app.openapi_url]

    @app.get("/docs", include_in_schema=False)
    async def get_docs() -> Response:
        return HTMLResponse(html)

    @app.get("/openapi.json", include_in_schema=False)
    def get_schema(request: Request) -> Response:
        schema = copy.deepcopy(app.openapi())
        examples = _build_examples(router.served if request.scope["is_authenticated"] else None)
        for path in examples.keys() & schema["paths"].keys():
            operations, example = schema["paths"][path], examples[path]
            operations["post"]["requestBody"]["content"]["application/json"]["example"] = example
            for parameter in operations.get("get", {}).get("parameters", ()):
                if (name := parameter["name"]) in example:
                    value = example[name]
                    is_list = isinstance(value, list)
                    parameter["example"] = list(map(str, value)) if is_list else value
        return build_json_response(schema)
