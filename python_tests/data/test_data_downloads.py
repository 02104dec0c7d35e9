"""Named data sets, downloaded from a loopback server."""

import hashlib
import io
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from rich.progress import Progress
from samples import SplitMatrices

from dclmdb_ext.data.io import datasets


def load_matrices(name="tiny"):
    return SplitMatrices(name)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path.endswith(".md5"):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(f"MD5 (tiny.zip) = {self.server.md5}".encode())
            return
        self.server.requests += 1
        self.send_response(self.server.status)
        if self.server.length is not None:
            self.send_header("Content-Length", str(self.server.length))
        self.end_headers()
        self.wfile.write(self.server.body)

    def log_message(self, *arguments):
        """Suppresses request logging, so that stderr has only the progress output."""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DCLMDB_DATA", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def server(cache, monkeypatch):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as files:
        files.writestr("tiny/train.txt", "0 1 2\n")
        files.writestr("tiny/test.txt", "0 0\n")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.body, server.status, server.requests = archive.getvalue(), 200, 0
        server.length, server.md5 = len(server.body), hashlib.md5(server.body).hexdigest()
        monkeypatch.setattr(datasets, "URLS", {"tiny": f"http://127.0.0.1:{server.server_port}/"})
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("length_is_known", [True, False])
def test_named_dataset_downloads_once_with_progress_on_stderr(
    server, cache, capsys, length_is_known
):
    server.length = server.length if length_is_known else None
    assert load_matrices().train.nnz == load_matrices().train.nnz == 2
    assert server.requests == 1
    assert [file.name for file in cache.iterdir()] == ["tiny.zip"]
    printed = capsys.readouterr()
    assert (printed.out, "Downloading tiny" in printed.err) == ("", True)


@pytest.mark.parametrize(
    "failure", ["cut short", "not found", "login page", "another zip", "offline"]
)
def test_failed_download_writes_no_file_and_reports_cache_path(server, cache, failure):
    if failure == "cut short":
        server.body = server.body[:-30]
    elif failure == "another zip":
        server.md5 = hashlib.md5(b"the real one").hexdigest()
    elif failure == "not found":
        server.status = 404
    elif failure == "login page":
        server.body, server.length = b"<html>", 6
    else:
        server.shutdown()
        server.server_close()
    with pytest.raises(ValueError, match=r"could not download tiny.*127\.0\.0\.1") as error:
        load_matrices()
    assert str(cache / "tiny.zip") in str(error.value)
    assert list(cache.glob("*")) == []


def test_repository_file_is_verified_by_its_blob_id(server, cache, monkeypatch):
    monkeypatch.setattr(datasets, "GIT_BLOB_IDS", {"tiny": "0" * 40})
    with pytest.raises(ValueError, match="checksum"):
        load_matrices()
    datasets.GIT_BLOB_IDS["tiny"] = hashlib.sha1(
        b"blob %d\0" % server.length + server.body
    ).hexdigest()
    assert load_matrices().train.nnz == 2


def test_interrupted_download_leaves_no_partial_file(server, cache, monkeypatch):
    def raise_interrupt(*arguments, **keywords):
        raise KeyboardInterrupt

    monkeypatch.setattr(Progress, "update", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        load_matrices()
    assert list(cache.glob("*")) == []


def test_downloaded_file_has_default_mode(server, cache):
    load_matrices()
    (reference := cache / "reference").touch()
    assert (cache / "tiny.zip").stat().st_mode == reference.stat().st_mode


@pytest.mark.skipif(sys.platform != "linux", reason="checks the XDG directories")
def test_default_download_directory_is_in_user_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("DCLMDB_DATA", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert datasets.get_data_directory() == tmp_path / "dclmdb"


def test_cached_dataset_directory_is_not_downloaded(server, cache):
    (cache / "tiny").mkdir(parents=True)
    (cache / "tiny" / "ratings.csv").write_text("user,item\na,b\n")
    assert (load_matrices().train.nnz, server.requests) == (1, 0)


def test_unknown_dataset_error_lists_valid_names(server):
    with pytest.raises(ValueError, match=r"tinny is not a file or directory.*simulated, tiny"):
        load_matrices("tinny")
