"""The lifecycle of the parent process and its workers."""

import os
import re
import shutil
import signal
import socket
import time
from pathlib import Path

import pytest
from processes import run_python
from servers import TIMEOUT_SECONDS, serve_model, wait_until

from dclmdb_ext import Recommender
from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.serving.reloader import ModelReloader
from dclmdb_ext.serving.snapshots import SnapshotPublisher

requires_proc = pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="needs /proc")


def wait_for_workers(server, count):
    """Returns the process ids of the first `count` workers that started."""
    wait_until(lambda: server.log.count("startup complete") == count)
    return [int(pid) for pid in re.findall(r"Started server process \[(\d+)\]", server.log)]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@requires_proc
def test_workers_tolerate_sigstop_restart_on_death_and_exit_with_parent(model_file):
    with serve_model(model_file, "--workers", 2) as server:
        paused, killed = wait_for_workers(server, 2)
        os.kill(paused, signal.SIGSTOP)  # simulates a worker that holds the GIL
        os.kill(killed, signal.SIGKILL)
        time.sleep(6)  # exceeds the 5-second timeout of uvicorn's default supervisor
        os.kill(paused, signal.SIGCONT)
        replacement = wait_for_workers(server, 3)[-1]
        assert is_running(paused) and server.http.get("/health").is_success

        server.process.kill()
        wait_until(lambda: not is_running(paused) and not is_running(replacement))
        assert not list(server.temporary_directory.glob("dclmdb-serve-*"))
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", server.port))


@requires_proc
@pytest.mark.parametrize("worker_count", [1, 2])
def test_sighup_stops_server_cleanly(model_file, worker_count):
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    try:
        with serve_model(model_file, "--workers", worker_count) as server:
            workers = wait_for_workers(server, worker_count)
            server.process.send_signal(signal.SIGHUP)
            assert server.process.wait(TIMEOUT_SECONDS) == 0 and not any(map(is_running, workers))
            assert not list(server.temporary_directory.glob("dclmdb-serve-*"))
    finally:
        signal.signal(signal.SIGHUP, previous)


def test_worker_startup_failure_exits_with_code_2(model_file):
    script = "import sys; from dclmdb_ext import serve; sys.exit(serve.main())"
    flags = "--port", 0, "--workers", 2, "--device", "cuda:99"
    result = run_python(script, "--model", model_file, *flags)
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert re.search("a worker could not start: .*(cuda|CUDA)", result.stderr)


@pytest.mark.parametrize("failure", ["full disk", "out of memory"])
def test_failed_reload_is_reported_logged_once_and_retried(
    model_file, tmp_path, monkeypatch, caplog, failure
):
    def fail_to_allocate(*_, **__):
        raise MemoryError("out of memory")

    def poll_health():
        for _ in range(5):
            publisher.poll(), reloader.poll()
        return reloader.served.status

    (directory := tmp_path / "snapshots").mkdir()
    shutil.copyfile(model_file, path := tmp_path / "model.safetensors")
    publisher = SnapshotPublisher(str(path), directory, allow_private=True)
    reloader = ModelReloader(str(path), directory, RuntimeSettings())
    Recommender.load(path).forget("u12").save(path)
    monkeypatch.setattr("dclmdb_ext.serving.reloader.RETRY_SECONDS", 0)
    state_before = (directory / "state").stat()
    with monkeypatch.context() as patch:
        if failure == "full disk":
            usage = shutil.disk_usage(directory)._replace(free=0)
            patch.setattr(shutil, "disk_usage", lambda _: usage)
        else:
            patch.setattr("dclmdb_ext.serving.reloader.InferenceEngine", fail_to_allocate)
        health = poll_health()
    assert re.search("no space .* in .TMPDIR|out of memory", health["problem"])
    assert health["users"] == 240 and reloader.served.find_user("u12") == -1
    assert caplog.text.count("Keeping model") == 1
    # Reporting the problem must not allocate disk space, so the state file is rewritten in place.
    state_after = (directory / "state").stat()
    assert (state_after.st_ino, state_after.st_size) == (state_before.st_ino, state_before.st_size)
    health = poll_health()
    assert (health["problem"], health["users"]) == (None, 239)
