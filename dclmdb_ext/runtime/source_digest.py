"""Hashes the kernel sources to detect stale builds. setup.py runs it, so it must not use torch."""

import hashlib
from pathlib import Path

DIGEST_FILE_NAME = "sources.sha256"


def compute_source_digest(csrc: Path) -> str:
    """Returns the SHA-256 of the paths and contents of the C++ and CUDA files under `csrc`."""
    digest = hashlib.sha256()
    for path in sorted(csrc.rglob("*")):
        if path.suffix in (".h", ".cpp", ".cuh", ".cu"):
            digest.update(path.relative_to(csrc).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()
