"""Runs a private PostgreSQL server on a Unix socket, so that tests can also kill it."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
from servers import TIMEOUT_SECONDS, wait_until

PROGRAMS_VARIABLE = "DCLMDB_POSTGRES_BIN"  # the directory of initdb and postgres
USER, PASSWORD = "shop", "s3cret@pass/word"


class Postgres:
    def __init__(self, programs, directory):
        self.programs, self.directory, self.process = programs, directory, None
        self._numbers = itertools.count()
        # PostgreSQL refuses to run as root.
        self._account = {"user": "nobody"} if os.geteuid() == 0 else {}
        (directory / "password").write_text(PASSWORD)
        if self._account:
            shutil.chown(directory, **self._account)
        flags = f"-D data -U {USER} -A scram-sha-256 --pwfile password -E UTF8 --no-sync".split()
        subprocess.run(
            [programs / "initdb", *flags],
            cwd=directory,
            check=True,
            capture_output=True,
            **self._account,
        )

    def start_server(self):
        import psycopg

        def is_ready():
            if self.process is None or self.process.poll() is not None:
                # postgres exits on startup while a killed server's children hold shared memory.
                command = [self.programs / "postgres", "-D", "data", "-k", self.directory, "-h", ""]
                with (self.directory / "log").open("a") as log:
                    self.process = subprocess.Popen(
                        command, cwd=self.directory, stderr=log, **self._account
                    )
            with contextlib.suppress(psycopg.OperationalError), self.open_connection("postgres"):
                return True

        wait_until(is_ready)

    def open_connection(self, name):
        import psycopg

        return psycopg.connect(
            host=str(self.directory), user=USER, password=PASSWORD, dbname=name, autocommit=True
        )

    def send_signal(self, number):
        """Signals the server and each of its children."""
        pid = self.process.pid
        for child in [pid, *Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(child), number)

    def kill_server(self):
        self.send_signal(signal.SIGKILL)
        self.process.wait(TIMEOUT_SECONDS)

    def create_database(self):
        """Returns the URL of a new database, with the password not percent-encoded."""
        with self.open_connection("postgres") as connection:
            connection.execute(f"create database {(name := f'test{next(self._numbers)}')}")
        return f"postgresql://{USER}:{PASSWORD}@/{name}?host={self.directory}"


@contextlib.contextmanager
def run_postgres():
    pytest.importorskip("psycopg")
    if not (programs := os.environ.get(PROGRAMS_VARIABLE)):
        pytest.skip(f"${PROGRAMS_VARIABLE} is not set to PostgreSQL's bin directory")
    with tempfile.TemporaryDirectory(prefix="postgres-") as directory:
        server = Postgres(Path(programs), Path(directory))
        try:
            server.start_server()
            yield server
        finally:
            if server.process:
                server.process.send_signal(signal.SIGQUIT)
                server.process.wait(TIMEOUT_SECONDS)
