"""No acknowledged event is lost when processes are killed or the disk fills up."""

import contextlib
import itertools
import os
import resource
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import pytest
from live_requests import get_list, post_events, read_metric
from servers import serve_model, wait_until

from dclmdb_ext.pipeline.live_learning import read_live_data

httpx = pytest.importorskip("httpx")
CLIENT_COUNT = 3


class LoadGenerator:
    """Client threads that post an event, retry until acknowledged, and request recommendations."""

    def __init__(self, server):
        self.server, self.acknowledged, self.errors = server, [], []
        self.refused_count, self._stop = 0, threading.Event()
        self._threads = [
            threading.Thread(target=self._run_client, args=[x]) for x in range(CLIENT_COUNT)
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def wait_for_events(self, count=15):
        target = len(self.acknowledged) + count
        wait_until(lambda: len(self.acknowledged) >= target)

    def _run_client(self, number):
        users = (f"client{number}-{index}" for index in itertools.count())
        user = next(users)
        while not self._stop.wait(0.02):
            with contextlib.suppress(httpx.TransportError):
                event = {"user": user, "item": "i2", "event_id": "1"}
                status = post_events(
                    self.server, event, headers={"connection": "close"}
                ).status_code
                self.refused_count += status == 503
                sent_user, user = user, next(users) if status == 200 else user
                self.acknowledged += [sent_user] * (status == 200)
                response = self.server.http.get("/recommend", params={"user": sent_user})
                is_reflected = response.is_success and (
                    status == 503 or response.json().get("stale") or not response.json()["fallback"]
                )
                if status not in (200, 503) or not is_reflected:
                    self.errors.append((status, response.text))

    def check_store(self, directory, database=None):
        users = [
            x.user_id for x in read_live_data(directory / "model.safetensors", database).events
        ]
        assert not self.errors
        assert set(self.acknowledged) <= set(users) and len(users) == len(set(users))


def find_workers(server):
    pid = server.process.pid
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [int(x) for x in children if b"spawn_main" in Path(f"/proc/{x}/cmdline").read_bytes()]


def test_acknowledged_events_persist_after_sigkill(run_directory):
    with serve_model(run_directory, "--workers", "2") as server, LoadGenerator(server) as load:
        load.wait_for_events(30)
        os.kill(find_workers(server)[0], signal.SIGKILL)
        load.wait_for_events(30)
        for pid in [server.process.pid, *find_workers(server)]:
            os.kill(pid, signal.SIGKILL)
        with serve_model(run_directory) as load.server:
            load.wait_for_events()
            load.__exit__()
            assert not get_list(load.server, load.acknowledged[0])["fallback"]
    load.check_store(run_directory)


def test_server_recommends_while_postgres_is_killed_or_suspended(run_directory, postgres):
    database = postgres.create_database()
    with (
        serve_model(run_directory, DCLMDB_DATABASE=database) as server,
        LoadGenerator(server) as load,
    ):
        load.wait_for_events()
        postgres.kill_server()
        try:
            wait_until(lambda: load.refused_count > 5)
            assert (response := get_list(server, "u1"))["stale"] and len(response["items"]) == 10
            assert read_metric(server, "store_up") == 0
            assert server.http.delete("/users/u2").status_code == 503
        finally:
            postgres.start_server()
        load.wait_for_events()
        assert get_list(server, "u2")["fallback"]

        postgres.send_signal(signal.SIGSTOP)
        try:
            assert get_list(server, "u1")["stale"]
        finally:
            postgres.send_signal(signal.SIGCONT)
        load.wait_for_events()
        wait_until(lambda: read_metric(server, "store_up") == 1)
    load.check_store(run_directory, database)
    assert "u2" in read_live_data(run_directory / "model.safetensors", database).deleted_users


def test_store_at_file_size_limit_rejects_events_and_recovers(run_directory):
    with serve_model(run_directory) as server, LoadGenerator(server) as load:
        load.wait_for_events()
        limits = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        size = (run_directory / "events.sqlite-wal").stat().st_size
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (size + 50_000, limits[1]))
        wait_until(lambda: load.refused_count > 5)
        assert not get_list(server, load.acknowledged[-1])["fallback"]
        assert server.http.get("/health").json()["store_problem"]
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)
        load.wait_for_events()
    load.check_store(run_directory)


@pytest.fixture
def small_disk(run_directory, tmp_path):
    (directory := tmp_path / "disk").mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", directory]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("this account cannot mount a tmpfs")
    try:
        shutil.copy(run_directory / "model.safetensors", directory)
        yield directory
    finally:
        subprocess.run(["umount", directory], check=True)


def test_server_recommends_on_read_only_or_full_disk(small_disk):
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    with serve_model(small_disk) as server:
        assert not get_list(server, "u1")["fallback"]
        response = post_events(server, {"user": "u1", "item": "i2"})
        assert response.status_code == 503 and "Read-only" in response.json()["detail"]

        subprocess.run(["mount", "-o", "remount,rw", small_disk], check=True)
        with LoadGenerator(server) as load:
            wait_until(lambda: load.refused_count > 5)
            assert not get_list(server, load.acknowledged[-1])["fallback"]
            subprocess.run(["mount", "-o", "remount,size=20m", small_disk], check=True)
            load.wait_for_events()
    load.check_store(small_disk)
