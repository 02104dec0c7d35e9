"""The server's options, their validation, and its bearer token."""

import ipaddress
import math
import os
import re
import secrets
import sys
from pathlib import Path
from typing import Any, NamedTuple

from dclmdb_ext.runtime.errors import InputError

TOKEN_VARIABLE, METRICS_VARIABLE = "DCLMDB_TOKEN", "PROMETHEUS_MULTIPROC_DIR"
_MIN_TOKEN_LENGTH, _MAX_WORKERS = 16, 256
_MAX_RETENTION_DAYS = 36_500


class ServerOptions(NamedTuple):
    """The flags of `dclmdb serve`."""

    model: str
    host: str = "127.0.0.1"
    port: int = 8000
    workers: int = 1
    token: str | None = None
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()
    runtime: dict[str, Any] = {}  # noqa: RUF012
    no_token: bool = False  # serves a private model to every local account
    plugins: tuple[str, ...] = ()  # modules that each worker imports
    database: str | None = None
    max_event_rate: float = 10_000  # events per second, per worker
    exploration: float | None = None  # None logs nothing, and 0 logs without sampling
    max_impressions: int | None = None
    retention_seconds: float = 30 * 86_400
    challenger: str | None = None
    challenger_share: float = 0.5
    experiment: str | None = None  # set if and only if there is a challenger

    @property
    def logs_impressions(self) -> bool:
        return (self.exploration, self.max_impressions, self.challenger) != (None, None, None)

    def _validate_live_options(self) -> None:
        for name in ("exploration", "challenger_share"):
            if (value := getattr(self, name)) is not None and not 0 <= value <= 1:
                raise InputError(f"`{name}` must be from 0 to 1, got {value}")
        for name in ("max_event_rate", "max_impressions"):
            if (value := getattr(self, name)) is not None and not 1 <= value < math.inf:
                raise InputError(f"`{name}` must be at least 1, got {value}")
        if self.retention_seconds > _MAX_RETENTION_DAYS * 86_400:
            raise InputError(
                f"`retention` must be at most {_MAX_RETENTION_DAYS}d, got "
                f"{self.retention_seconds / 86_400:g}d"
            )

    def validate(self) -> None:
        """Raises InputError if an option is out of range or would expose user data."""
        self._validate_live_options()
        hint = f"set ${TOKEN_VARIABLE} or pass --token-file"
        if not 0 <= self.port < 2**16:
            raise InputError(f"--port must be from 0 to 65535, got {self.port}")
        if not 1 <= self.workers <= _MAX_WORKERS:
            raise InputError(f"--workers must be from 1 to {_MAX_WORKERS}, got {self.workers}")
        if self.token is None:
            if not is_loopback(self.host):
                raise InputError(
                    f"--host {self.host!r} is not a loopback address, so it needs a bearer token, "
                    f"because recommendations reveal user histories; {hint}"
                )
            if "*" in self.allowed_origins:
                raise InputError(
                    f"--allow-origin '*' without a token would let any web page read "
                    f"recommendations; {hint}"
                )
        elif self.no_token:
            raise InputError(f"--no-token conflicts with --token-file and ${TOKEN_VARIABLE}")
        elif not re.fullmatch(f"[!-~]{{{_MIN_TOKEN_LENGTH},}}", self.token):
            raise InputError(
                f"the token must be at least {_MIN_TOKEN_LENGTH} printable ASCII characters "
                f"without spaces, got {len(self.token)} characters; `openssl rand -hex 16` "
                "generates a valid one"
            )


def read_or_create_token(path: Path) -> str:
    """Returns the token in `path`. If the file is missing, creates it with mode 0600 first."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        return path.read_text("latin-1").strip()
    with os.fdopen(descriptor, "w") as file:
        file.write(f"{(token := secrets.token_hex(16))}\n")
    print(f"Generated a bearer token in {path}", file=sys.stderr)
    return token


def is_loopback(host: str) -> bool:
    """Returns whether `host` is a loopback address or "localhost". DNS is not trusted."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
