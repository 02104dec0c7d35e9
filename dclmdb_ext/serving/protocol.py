"""Adds connection limits to uvicorn: timeouts, a header size and a connection count."""

import asyncio
import contextlib
import functools
import json
import sys
from typing import Any

from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

MAX_HEADER_BYTES = 32 * 1024
MAX_CONNECTIONS = 4096  # per worker
MAX_PIPELINED_REQUESTS = 1024
HEADER_TIMEOUT_TICKS, TRANSFER_TIMEOUT_TICKS = 10, 30
TICK_SECONDS = 1.0
_RESERVED_DESCRIPTORS = 256  # descriptors reserved for files and for bursts of accepted connections

# This worker's connections, from the least to the most recently active. The values are unused.
_connections: dict["LimitedHttpProtocol", None] = {}


@functools.cache
def reserve_connection_limit() -> int:
    """Raises the soft limit on open files, and returns how many connections fit within it."""
    if sys.platform == "win32":
        return MAX_CONNECTIONS
    import resource

    required = MAX_CONNECTIONS + _RESERVED_DESCRIPTORS
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    available = required if hard == resource.RLIM_INFINITY else min(required, hard)
    if 0 <= soft < available:
        resource.setrlimit(resource.RLIMIT_NOFILE, (available, hard))
    return max(available - _RESERVED_DESCRIPTORS, available // 2)


class LimitedHttpProtocol(HttpToolsProtocol):
    """Closes a connection whose client stalls or sends oversized headers.

    One periodic timer per connection counts ticks, so a request sets no timer of its own, and a
    pause of the event loop does not count against the client. Only a complete request resets the
    count, so sending a byte at a time does not extend a timeout.
    """

    _stalled_ticks = 0
    _header_bytes = 0  # bytes received since the last header block or body chunk ended
    _is_reading_body = False
    _has_oversized_headers = False
    _running_cycle: RequestResponseCycle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(TICK_SECONDS, self._check_timeout)
        _connections[self] = None
        if len(_connections) > reserve_connection_limit():
            # Evict the oldest idle connection, so that idle clients cannot block new connections.
            next(each for each in _connections if not each._is_processing)._abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        _connections.pop(self, None)
        # uvicorn marks only the last pipelined request as disconnected, so also mark the running
        # request, whose write would fail.
        if self._running_cycle and not self._running_cycle.response_complete:
            self._running_cycle.disconnected = True
        super().connection_lost(exc)

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running_cycle = cycle
        super()._start_asgi_task(cycle, app)

    def data_received(self, data: bytes | memoryview) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self._reject_headers()
        elif len(self.pipeline) > MAX_PIPELINED_REQUESTS:
            self._abort()

    def on_headers_complete(self) -> None:
        # `_header_bytes` is an upper bound, because one read can also contain the body.
        if self._header_bytes > MAX_HEADER_BYTES:
            size = len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers)
            if size > MAX_HEADER_BYTES:
                self._has_oversized_headers = True
                raise ValueError  # stops the parser, and uvicorn calls `send_400_response`
        self._header_bytes, self._is_reading_body = 0, True
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._stalled_ticks, self._header_bytes, self._is_reading_body = 0, 0, False
        with contextlib.suppress(KeyError):
            _connections[self] = _connections.pop(self)
        super().on_message_complete()

    def send_400_response(self, msg: str) -> None:
        if self._has_oversized_headers:
            self._reject_headers()
        else:
            super().send_400_response(msg)

    def _reject_headers(self) -> None:
        detail = f"the URL and headers exceed the limit of {MAX_HEADER_BYTES:,} bytes"
        body = json.dumps({"detail": detail})
        headers = f"content-type: application/json\r\ncontent-length: {len(body)}\r\n"
        self.transport.write(
            STATUS_LINE[431] + f"{headers}connection: close\r\n\r\n{body}".encode()
        )
        self.transport.close()

    @property
    def _is_processing(self) -> bool:
        """Whether the connection is waiting for the application and not for the client."""
        if self.cycle is None or self.cycle.response_complete:
            return False
        return not (self._is_reading_body or self.flow.write_paused)

    def _check_timeout(self) -> None:
        self._stalled_ticks = 0 if self._is_processing else self._stalled_ticks + 1
        is_transferring = self._is_reading_body or self.transport.get_write_buffer_size()
        timeout_ticks = TRANSFER_TIMEOUT_TICKS if is_transferring else HEADER_TIMEOUT_TICKS
        if self._stalled_ticks >= timeout_ticks:
            self._abort()
        else:
            self._timer = self.loop.call_later(TICK_SECONDS, self._check_timeout)

    def _abort(self) -> None:
        """Aborts the transport, because `close` waits for the client to read pending output."""
        _connections.pop(self, None)
        self.transport.abort()
