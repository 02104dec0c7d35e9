"""The server exposes no deleted user, no private model and no user id."""

import asyncio
import os
import re
import shutil
import stat
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from servers import serve_model, wait_until

from dclmdb_ext import Recommender
from dclmdb_ext.serving.app import create_app
from dclmdb_ext.serving.options import ServerOptions, read_or_create_token
from dclmdb_ext.serving.snapshots import SnapshotPublisher, is_private

requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs file modes")


def test_deleted_user_is_unknown_even_if_present_in_model_file(model_file, tmp_path):
    shutil.copyfile(model_file, path := tmp_path / "model.safetensors")
    (other := tmp_path / "other").mkdir()
    shutil.copy(model_file, other)
    Recommender.load(other).forget("u12").save(other)
    with serve_model(path) as server:
        get, post = server.http.get, server.http.post
        assert not get("/recommend?user=u12").json()["fallback"]
        # Simulates a deletion that wrote deleted_users.json but failed to write the model file.
        shutil.copy(other / "deleted_users.json", tmp_path)
        wait_until(lambda: get("/recommend?user=u12").json()["fallback"])

        assert get("/health").json()["users"] == 240
        for route, body in [
            ("/recommend", {"items": ["i1"]}),
            ("/explain", {"item": "i1"}),
            ("/explore/list", {}),
            ("/explore/why", {"item": "i1"}),
        ]:
            expected = post(route, json=body).raise_for_status().json()
            assert post(route, json=body | {"user": "u12"}).json() == expected
        assert post("/score", json={"user": "u12", "items": ["i1"]}).status_code == 404
        matches = [user["id"] for user in get("/explore/find?kind=user&text=u12").json()]
        assert "u120" in matches and "u12" not in matches

        (tmp_path / "deleted_users.json").write_text("{")
        wait_until(lambda: "deleted users" in (get("/health").json()["problem"] or ""))
        assert get("/recommend?user=u12").json()["fallback"]
        assert not get("/recommend?user=u13").json()["fallback"]


@requires_posix
def test_server_generates_token_for_private_model(model_file):
    with serve_model(model_file, no_token=False) as server:
        token_file = Path(re.search(r"token in (\S+)", server.log)[1])
        token = token_file.read_text().strip()
        assert stat.S_IMODE(token_file.stat().st_mode) == 0o600 and token not in server.log
        assert server.http.get("/recommend?user=u1").status_code == 401
        headers = {"authorization": f"Bearer {token}"}
        assert server.http.get("/recommend?user=u1", headers=headers).status_code == 200


def test_missing_token_file_is_generated_once(tmp_path):
    token = read_or_create_token(tmp_path / "token")
    assert len(token) == 32 and read_or_create_token(tmp_path / "token") == token
    assert read_or_create_token(tmp_path / "other") != token


@requires_posix
def test_unauthenticated_server_rejects_reload_of_private_model(model, tmp_path, caplog):
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        model.save(path := Path(name, "model.safetensors"))
        path.chmod(0o644)
        assert is_private(path)
        path.parent.chmod(0o755)
        publisher = SnapshotPublisher(name, tmp_path, allow_private=False)
        path.chmod(0o640)
        publisher.poll(), publisher.poll()
    assert "has no token" in caplog.text


def test_configured_tracer_and_logger_receive_no_request_data(model_file, tmp_path, monkeypatch):
    import httpx

    tracer_provider, logger_provider = mock.MagicMock(), mock.MagicMock()
    monkeypatch.setattr("opentelemetry.trace._TRACER_PROVIDER", tracer_provider)
    monkeypatch.setattr("opentelemetry.logs._internal._LOGGER_PROVIDER", logger_provider)
    SnapshotPublisher(str(model_file), tmp_path, allow_private=True)
    transport = httpx.ASGITransport(create_app(ServerOptions(str(model_file)), tmp_path))

    async def send_requests():
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            return [(await client.get(f"/recommend?user=u17&k={k}")).status_code for k in (1, 0)]

    assert asyncio.run(send_requests()) == [200, 422]
    assert tracer_provider.mock_calls == logger_provider.mock_calls == []
