"""Starts servers as subprocesses, on free ports of 127.0.0.1."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from processes import ROOT

TIMEOUT_SECONDS = 120


def wait_until(condition):
    """Polls `condition`, and returns its first truthy result."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition not met within {TIMEOUT_SECONDS} seconds"
        time.sleep(0.02)
    return result


class Server:
    def __init__(self, process, temporary_directory):
        import httpx

        self.process, self.temporary_directory = process, temporary_directory

        def find_port():
            assert process.poll() is None, self.log
            is_started = "startup complete" in self.log
            return is_started and re.search(r"running on http://127\.0\.0\.1:(\d+)", self.log)

        self.port = int(wait_until(find_port)[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.create_client = lambda: httpx.Client(
            base_url=self.url, trust_env=False, timeout=TIMEOUT_SECONDS
        )
        self.http = self.create_client()

    @property
    def log(self):
        return (self.temporary_directory / "log").read_text()


@contextlib.contextmanager
def run_server(*command, **environment_variables):
    """Runs `python *command`, which must start uvicorn, with a private $TMPDIR."""
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        Path(temporary_directory, "log").open("w") as log,
    ):
        environment = os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": temporary_directory}
        environment.pop("DCLMDB_TOKEN", None)
        arguments = [sys.executable, *map(str, command), "--port", "0"]
        process = subprocess.Popen(
            arguments, env=environment | environment_variables, stdout=log, stderr=log
        )
        try:
            server = Server(process, Path(temporary_directory))
            with contextlib.closing(server.http):
                yield server
        finally:
            process.terminate()
            process.wait(TIMEOUT_SECONDS)


def serve_model(model, *flags, no_token=True, **environment_variables):
    """Runs `dclmdb serve` on `model`.

    `no_token` adds `--no-token`. It defaults to true because pytest's directories are private.
    """
    if no_token and "DCLMDB_TOKEN" not in environment_variables:
        flags = *flags, "--no-token"
    return run_server(
        "-m", "dclmdb_ext", "serve", "--model", model, *flags, **environment_variables
    )
