"""Builds JSON responses."""

import json
from collections.abc import Mapping

from starlette.responses import Response


def build_json_response(
    content: object, status_code: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """Serialises `content` as ASCII JSON, so that an id with a lone surrogate still encodes."""
    return Response(json.dumps(content), status_code, headers, "application/json")


def build_error_response(
    detail: str, status_code: int, headers: Mapping[str, str] | None = None
) -> Response:
    """Returns a response whose body matches `schemas.ErrorResponse`."""
    return build_json_response({"detail": detail}, status_code, headers)
