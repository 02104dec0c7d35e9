"""Middleware that validates each request's Host header, bearer token and body size."""

import hmac
import re

from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dclmdb_ext.serving.options import ServerOptions, is_loopback
from dclmdb_ext.serving.responses import build_error_response

MAX_BODY_BYTES = 1 << 20
STATIC_ASSETS_PATH = "/static-offline-docs"
_PUBLIC_PATHS = {"/", "/docs", "/openapi.json", "/health"}  # these expose no user data
_HOST_PATTERN = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d+)?")
_BODY_TOO_LARGE_MESSAGE = f"the request body exceeds the limit of {MAX_BODY_BYTES:,} bytes"
_SECURITY_HEADERS = [
    (b"cache-control", b"no-store"),
    (b"x-content-type-options", b"nosniff"),
    (b"x-frame-options", b"DENY"),
    (b"cross-origin-resource-policy", b"same-origin"),
]


class SecurityMiddleware:
    """Rejects invalid requests, sets `scope["is_authenticated"]` and adds security headers.

    Args:
        app: The next ASGI application.
        options: Provides the token, the bind address and the allowed host names.
    """

    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self._app, self._token = app, options.token and options.token.encode()
        self._allowed_hosts = {name.lower() for name in options.allowed_hosts}
        # On a non-loopback address the server's DNS names are unknown, but a token is required
        # instead.
        self._validates_host = is_loopback(options.host) or bool(self._allowed_hosts)
        self._last_valid_host: bytes | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        body_size = 0

        async def receive_with_limit() -> Message:
            nonlocal body_size
            message = await receive()
            if (body_size := body_size + len(message.get("body", b""))) > MAX_BODY_BYTES:
                raise HTTPException(413, _BODY_TOO_LARGE_MESSAGE)
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_SECURITY_HEADERS]
            await send(message)

        handler = self._validate_request(scope) or self._app
        await handler(scope, receive_with_limit, send_with_headers)

    def _validate_request(self, scope: Scope) -> Response | None:
        """Returns an error response, or None if the request may proceed."""
        headers, path = dict(scope["headers"]), scope["path"]
        if self._validates_host and not self._is_allowed_host(host := headers.get(b"host", b"")):
            detail = f"the Host header {host[:100].decode('latin-1')!r} is not allowed"
            return build_error_response(f"{detail}; add it with --allow-host", 400)
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        scope["is_authenticated"] = is_authenticated = not self._token or (
            scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), self._token)
        )
        if not (
            is_authenticated or path in _PUBLIC_PATHS or path.startswith(f"{STATIC_ASSETS_PATH}/")
        ):
            detail = "the bearer token is missing or invalid; send `Authorization: Bearer TOKEN`"
            return build_error_response(detail, 401, {"www-authenticate": "Bearer"})
        if int(headers.get(b"content-length", 0)) > MAX_BODY_BYTES:
            return build_error_response(_BODY_TOO_LARGE_MESSAGE, 413)
        return None

    def _is_allowed_host(self, host: bytes) -> bool:
        """Blocks DNS rebinding: a browser always sends the page's own name in the Host header."""
        if host != self._last_valid_host:
            if not (match := _HOST_PATTERN.fullmatch(host.decode("latin-1").lower())):
                return False
            name = match[1] or match[2]
            if not (name in self._allowed_hosts or is_loopback(name)):
                return False
            self._last_valid_host = host
        return True
