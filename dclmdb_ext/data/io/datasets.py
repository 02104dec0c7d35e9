"""Named data sets, which are looked up in $DCLMDB_DATA and downloaded into it once."""

import hashlib
import io
import os
import re
from pathlib import Path

from dclmdb_ext.runtime.errors import InputError

_DICE_URL = (
    "https://raw.githubusercontent.com/tsinghua-fib-lab/DICE/"
    "591b883cd62bf0d88c906d12ed2ab88ff8fccc36/data"
)
_MOVIELENS_URL = "https://files.grouplens.org/datasets/movielens"
_MOVIELENS_SIZES = ("100k", "1m", "10m", "20m", "25m", "32m", "latest-small", "latest")

URLS = {
    "dice-ml10m": f"{_DICE_URL}/ml10m.zip",
    "dice-netflix": f"{_DICE_URL}/netflix.zip",
    **{f"ml-{size}": f"{_MOVIELENS_URL}/ml-{size}.zip" for size in _MOVIELENS_SIZES},
}
# The Git blob ids of the files at the pinned commit. GroupLens files have a published MD5 instead.
GIT_BLOB_IDS = {
    "dice-ml10m": "bebb85ca844a6553f8765647e2600dab5be06c7f",
    "dice-netflix": "5678ee4caf6316bea8cbed7600ea5c65adbb807c",
}
_TIMEOUT_SECONDS = 30
_CHUNK_BYTES = 1 << 16


def get_data_directory() -> Path:
    """Returns $DCLMDB_DATA, or else the user's cache directory for this package."""
    if configured := os.environ.get("DCLMDB_DATA"):
        return Path(configured).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("dclmdb", appauthor=False)


def resolve_data_path(data: str) -> Path:
    """Returns the file or directory at a path, or else the data set of that name.

    Args:
        data: A path or a data set name. A name in `URLS` is downloaded if it is absent.

    Raises:
        InputError: There is no such path or name, or the download failed.
    """
    if not data:
        raise InputError("`data` must be a file, a directory or a data set name, got ''")
    if (path := Path(data).expanduser()).exists():
        return path
    directory = get_data_directory()
    for path in (directory / data, archive := directory / f"{data}.zip"):
        if path.exists():
            return path
    if data not in URLS:
        raise InputError(
            f"{data} is not a file or directory in the working directory or in {directory}; `data` "
            f"must be a path or one of the data set names: simulated, {', '.join(URLS)}"
        )
    try:
        _download_archive(data, archive)
    except (OSError, ValueError) as error:  # pooch raises ValueError for a wrong checksum
        raise InputError(
            f"could not download {data} ({error}); download {URLS[data]} manually and save it as "
            f"{archive}, or set DCLMDB_DATA to a directory that contains it"
        ) from error
    return archive


def _download_archive(name: str, archive: Path) -> None:
    """Downloads to a temporary file with pooch, which renames it only if the checksum matches."""
    import pooch  # type: ignore[import-untyped]
    from rich.console import Console
    from rich.progress import Progress

    class ProgressBar:
        """The subset of tqdm's interface that pooch calls."""

        total = 0

        def update(self, byte_count: int) -> None:
            progress.update(task, total=self.total or None, advance=byte_count)

        def reset(self) -> None:
            progress.update(task, completed=0)

        def close(self) -> None:
            progress.stop()

    def download_file(url: str, temp_path: str, _: object) -> None:
        # pooch creates the file with mode 0600, but a shared cache needs the umask's mode.
        (path := Path(temp_path)).unlink()
        with path.open("xb") as file:
            pooch.HTTPDownloader(ProgressBar(), _CHUNK_BYTES, timeout=_TIMEOUT_SECONDS)(
                url, file, _
            )
        if name in GIT_BLOB_IDS and (blob_id := _compute_blob_id(path)) != GIT_BLOB_IDS[name]:
            raise ValueError(f"the archive's checksum is {blob_id}, expected {GIT_BLOB_IDS[name]}")

    known_hash = None
    if name not in GIT_BLOB_IDS:
        md5_file = io.BytesIO()
        pooch.HTTPDownloader(timeout=_TIMEOUT_SECONDS)(f"{URLS[name]}.md5", md5_file, None)
        digests = re.findall(rb"\b[0-9a-f]{32}\b", md5_file.getvalue()[:1000].lower())
        known_hash = f"md5:{b''.join(digests).decode()}"
    cache = pooch.Pooch(archive.parent, "", {archive.name: known_hash}, {archive.name: URLS[name]})
    with Progress(console=Console(stderr=True)) as progress:
        task = progress.add_task(f"Downloading {name}", total=None)
        cache.fetch(archive.name, downloader=download_file)


def _compute_blob_id(path: Path) -> str:
    digest = hashlib.sha1(b"blob %d\0" % path.stat().st_size, usedforsecurity=False)
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: digest).hexdigest()
