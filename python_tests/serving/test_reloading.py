"""Model reloading under load, and graceful shutdown."""

import collections
import copy
import re
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import shop
from processes import run_python
from servers import serve_model, wait_until

from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.serving.reloader import ModelReloader
from dclmdb_ext.serving.snapshots import SnapshotPublisher

USERS = [f"u{index}" for index in range(10, 42)]
CLIENT_COUNT, MAX_REQUESTS = 4, 20_000  # for each client


@pytest.fixture(scope="module")
def updated_models(model):
    """Two successive updates, each of which changes the recommendations of all USERS."""
    models = [model]
    for day in range(2):
        rows = models[-1].recommend(USERS, 1)[["user", "item"]].assign(time=10_000 + day)
        models.append(copy.copy(models[-1]).update(rows))
    return models[1:]


@pytest.mark.parametrize("workers", [1, 2])
def test_responses_stay_correct_while_model_is_replaced(model, updated_models, tmp_path, workers):
    model.save(file := tmp_path / "model.safetensors")
    responses_by_version, stop = collections.defaultdict(list), threading.Event()

    def send_requests(server):
        with server.create_client() as client:
            for index in range(MAX_REQUESTS):
                user = USERS[index % len(USERS)]
                # Every eighth request reconnects, so that all workers receive requests.
                headers = {} if index % 8 else {"connection": "close"}
                result = (
                    client.get(f"/recommend?user={user}", headers=headers).raise_for_status().json()
                )
                responses_by_version[result["version"]].append((user, result["items"]))
                if stop.wait(0.002):
                    return

    with (
        serve_model(file, "--workers", workers) as server,
        ThreadPoolExecutor(CLIENT_COUNT) as pool,
    ):
        clients = [pool.submit(send_requests, server) for _ in range(CLIENT_COUNT)]

        def wait_for_responses(version_count, count=100):
            def has_enough_responses():
                assert not any(client.done() and [client.result()] for client in clients)
                return (
                    len(responses_by_version) == version_count
                    and len(list(responses_by_version.values())[-1]) >= count
                )

            wait_until(has_enough_responses)

        try:
            wait_for_responses(1)
            updated_models[0].save(file)
            wait_for_responses(2)
            updated_models[1].save(other := tmp_path / "other.safetensors")
            file.write_bytes(other.read_bytes()[:5000])  # simulates a partial in-place copy
            wait_until(lambda: "damaged" in (server.http.get("/health").json()["problem"] or ""))
            assert "dclmdb_model_file_refused" in server.http.get("/metrics").text
            wait_for_responses(2, len(list(responses_by_version.values())[-1]) + 100)
            shutil.copyfile(other, file)
            wait_for_responses(3)
        finally:
            stop.set()
        for client in clients:
            client.result()
        pattern = r'seconds_count\{route="/recommend",status="200"\} (\d+)'
        total = sum(map(len, responses_by_version.values()))
        wait_until(lambda: int(re.search(pattern, server.http.get("/metrics").text)[1]) == total)
        if (proc := Path(f"/proc/{server.process.pid}")).exists() and workers > 1:
            children = (proc / f"task/{server.process.pid}/children").read_text().split()
            mapping_pattern = rf"r--s .*/{list(responses_by_version)[-1]}\.model"
            maps = [Path(f"/proc/{child}/maps") for child in children]
            wait_until(
                lambda: (
                    sum(bool(re.search(mapping_pattern, x.read_text())) for x in maps) == workers
                )
            )

    for expected_model, responses in zip(
        [model, *updated_models], responses_by_version.values(), strict=True
    ):
        expected = {
            user: expected_model.recommend(user, as_frame=False)[0].tolist() for user in USERS
        }
        assert all(items == expected[user] for user, items in responses)


def test_only_valid_model_file_is_loaded(model, tmp_path):
    (snapshot_directory := tmp_path / "private").mkdir()
    model.save(file := tmp_path / "model.safetensors")
    publisher, reloader = (
        SnapshotPublisher(str(tmp_path), snapshot_directory, True),
        ModelReloader(str(tmp_path), snapshot_directory, RuntimeSettings()),
    )
    initial, valid_contents = reloader.served, file.read_bytes()

    def poll_status():
        publisher.poll(), publisher.poll(), reloader.poll()
        return reloader.served.status

    flipped = valid_contents[:-99] + bytes([valid_contents[-99] ^ 1]) + valid_contents[-98:]
    nested = (10**6).to_bytes(8, "little") + b"[" * 10**6
    corruptions = (flipped, "checksum"), (b"", "empty"), (nested, "damaged"), (None, "no model")
    for content, problem in corruptions:
        file.unlink() if content is None else file.write_bytes(content)
        assert problem in poll_status()["problem"] and reloader.served.engine is initial.engine
    file.write_bytes(valid_contents)
    assert poll_status()["problem"] is None and reloader.served.engine is initial.engine
    shop.fit_model("popular", shop.generate_orders()).save(file)
    assert (
        poll_status()["method"] == "popular" and len(list(snapshot_directory.glob("*.model"))) == 1
    )
    assert (
        initial.engine.recommend_for_query(
            initial.engine.build_query(None, ["i1"]), 3, {}
        ).items.min()
        >= 0
    )


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_drains_requests_and_removes_snapshot(model_file, workers):
    body = b'{"user": "u1"}'
    request_headers = (
        "POST /recommend HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        f"Expect: 100-continue\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    with serve_model(model_file, "--workers", workers) as server:
        wait_until(lambda: server.log.count("startup complete") == workers)
        (snapshot_directory,) = server.temporary_directory.glob("dclmdb-serve-*")
        assert snapshot_directory.stat().st_mode & 0o077 == 0
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall(request_headers.encode())
            assert b"100 Continue" in connection.recv(100)
            server.process.terminate()
            wait_until(lambda: "Waiting for connections" in server.log)
            connection.sendall(body)
            response = connection.makefile("rb").read()
        assert response.startswith(b"HTTP/1.1 200") and b'"items": ["i' in response
        assert server.process.wait() == 0 and not snapshot_directory.exists()


def test_port_in_use_exits_with_code_2(server, model_file):
    script = "import sys; from dclmdb_ext import serve; sys.exit(serve.main())"
    result = run_python(script, "--model", model_file, "--port", server.port)
    assert result.returncode == 2 and "could not serve" in result.stderr
