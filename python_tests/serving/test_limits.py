"""The server's resource limits per request and per connection."""

import contextlib
import os
import socket

import pydantic
import pytest
from servers import TIMEOUT_SECONDS, run_server, wait_until

from dclmdb_ext import InputError
from dclmdb_ext.serving.schemas import RecommendRequest

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs resource limits")

GET = b"GET /health HTTP/1.1\r\nHost: localhost\r\n"
POST = b"POST /recommend HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"


def start_server(model_file, setup):
    script = f"import sys\n{setup}\nfrom dclmdb_ext import serve\nsys.exit(serve.main())"
    return run_server("-c", script, "--model", model_file, "--no-token")


@pytest.fixture(scope="module")
def short_timeout_server(model_file):
    setup = "from dclmdb_ext.serving import protocol; protocol.TICK_SECONDS = 0.02"
    with start_server(model_file, setup) as server:
        yield server


def open_connection(server):
    return socket.create_connection(("127.0.0.1", server.port), TIMEOUT_SECONDS)


def read_until_closed(connection):
    received = b""
    with contextlib.suppress(ConnectionError):
        while chunk := connection.recv(1 << 16):
            received += chunk
    return received


@pytest.mark.parametrize(
    "body",
    [
        {"where": {f"column {index}": [None] * 10_000 for index in range(16)}},
        {"where": dict.fromkeys(map(str, range(50_000)))},
        {"max_per": dict.fromkeys(map(str, range(50_000)))},
        {"deny": [None] * 10_000, "items": [None] * 1000},
        dict.fromkeys(map(str, range(50_000))),
    ],
    ids=["values", "where-columns", "max-per-columns", "ids", "fields"],
)
def test_validation_stops_at_first_invalid_value(server, body):
    with pytest.raises((pydantic.ValidationError, InputError)) as error:
        RecommendRequest.model_validate(body).parse_request()
    assert error.type is InputError or error.value.error_count() == 1
    assert server.http.post("/recommend", json=body).status_code == 422


@pytest.mark.parametrize(
    "sent",
    [b"", GET, POST + b"Content-Length: 9\r\n\r\n{", GET + b"\r\n" + GET],
    ids=["idle", "partial-headers", "partial-body", "partial-second-request"],
)
def test_stalled_connection_is_closed(short_timeout_server, sent):
    with open_connection(short_timeout_server) as connection:
        connection.sendall(sent)
        assert read_until_closed(connection).count(b"200 OK") == sent.startswith(GET + b"\r\n")
    assert "Traceback" not in short_timeout_server.log


def test_client_that_never_reads_is_disconnected(short_timeout_server):
    request = b"GET /static-offline-docs/swagger-ui-bundle.js HTTP/1.1\r\nHost: localhost\r\n\r\n"
    with open_connection(short_timeout_server) as connection:
        connection.sendall(request * 20)  # the responses exceed the socket buffers

        def is_reset():
            try:
                connection.sendall(b"\r\n")
            except ConnectionError:
                return True

        wait_until(is_reset)
    assert "Traceback" not in short_timeout_server.log


def test_slow_byte_stream_does_not_extend_timeout(short_timeout_server):
    with open_connection(short_timeout_server) as connection:
        connection.sendall(GET + b"X: ")
        connection.settimeout(0.01)
        with pytest.raises(ConnectionError):
            for _ in range(3000):
                connection.sendall(b"x")
                with contextlib.suppress(TimeoutError):
                    connection.recv(1)


@pytest.mark.parametrize(
    "sent",
    [
        GET + b"X: " + b"x" * 40_000 + b"\r\n\r\n",
        GET + b"X: " + b"x" * 40_000,
        GET + b"X: x\r\n" * 7000 + b"\r\n",
        b"GET /" + b"x" * 40_000,
    ],
    ids=["complete", "partial", "many", "url"],
)
def test_oversized_headers_are_rejected(server, sent):
    with open_connection(server) as connection:
        connection.sendall(sent)
        response = read_until_closed(connection)
    assert response.startswith(b"HTTP/1.1 431") and b"32,768 bytes" in response


def test_body_does_not_count_towards_header_limit(server):
    body = b"{}".ljust(500_000)
    headers = b"Connection: close\r\nX: %s\r\nContent-Length: %d\r\n\r\n" % (
        b"x" * 30_000,
        len(body),
    )
    with open_connection(server) as connection:
        connection.sendall(POST + headers + body)
        assert read_until_closed(connection).startswith(b"HTTP/1.1 200")


def test_idle_connections_cannot_exhaust_file_descriptors(model_file):
    setup = (
        "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))\n"
        "from dclmdb_ext.serving import protocol; protocol.TICK_SECONDS = 3600"
    )
    with start_server(model_file, setup) as server, contextlib.ExitStack() as stack:
        connections = []
        for _ in range(10):
            connections += [stack.enter_context(open_connection(server)) for _ in range(20)]
            response = server.http.get("/health", headers={"connection": "close"})
            assert response.json()["problem"] is None
        assert read_until_closed(connections[0]) == b""
