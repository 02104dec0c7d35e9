"""A small JSON record that the parent process shares with its workers, even on a full disk."""

import json
import time
import zlib
from pathlib import Path
from typing import Any

_SIZE_BYTES = 64 * 1024
_READ_ATTEMPTS, _RETRY_SECONDS = 100, 0.01


def write_state(path: Path, state: dict[str, Any]) -> None:
    """Overwrites a file of fixed size in place, so only the first call allocates disk space."""
    payload = json.dumps(state).encode().ljust(_SIZE_BYTES - 4)
    path.touch()
    with path.open("r+b") as file:
        file.write(zlib.crc32(payload).to_bytes(4) + payload)


def read_state(path: Path) -> dict[str, Any]:
    """Reads the record, and retries while its checksum shows a concurrent write.

    Raises:
        OSError: If the file is missing or stays inconsistent.
    """
    for _ in range(_READ_ATTEMPTS):
        contents = path.read_bytes()
        if zlib.crc32(contents[4:]).to_bytes(4) == contents[:4]:
            return json.loads(contents[4:])
        time.sleep(_RETRY_SECONDS)
    raise OSError(f"the checksum of {path} does not match")
