"""Saved files are durable, keep their owner, and inherit their sources' read restrictions."""

import contextlib
import os
import stat
import tempfile
from pathlib import Path

import pytest
from processes import run_python

from dclmdb_ext import Recommender
from dclmdb_ext.runtime.files import write_text

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs file modes")
requires_root = pytest.mark.skipif(
    os.name != "posix" or os.geteuid() != 0, reason="needs to change owners"
)
OWNER, OTHER_ACCOUNT, GROUP = 61001, 61002, 61003


@pytest.fixture(autouse=True)
def _default_umask():
    previous = os.umask(0o022)
    yield
    os.umask(previous)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def get_owner(path):
    return path.stat().st_uid, path.stat().st_gid


@contextlib.contextmanager
def switch_account(user, group):
    os.setegid(group), os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0), os.setegid(0)


@pytest.mark.parametrize(
    ("directory_mode", "expected"), [(0o700, 0o600), (0o750, 0o640), (0o711, 0o644)]
)
def test_model_inherits_permissions_of_log_directories(shop, tmp_path, directory_mode, expected):
    (log := tmp_path / "exports" / "2026" / "log.csv").parent.mkdir(parents=True)
    shop.to_csv(log, index=False)
    (tmp_path / "exports").chmod(directory_mode)
    (link := tmp_path / "link.csv").symlink_to(log)
    model = Recommender("popular", progress=False).fit(link)
    model.save(outside := tmp_path / "model")
    model.save(inside := tmp_path / "exports" / "model")
    with inside.open("rb") as file:
        Recommender.load(file).save(copy := tmp_path / "copy")
    assert [get_mode(path) for path in (outside, copy, inside)] == [expected, expected, 0o644]


def test_model_trained_from_stdin_has_private_mode(log, tmp_path):
    script = """
        import sys
        from dclmdb_ext import Recommender
        Recommender("popular").fit("-").save(sys.argv[1])"""
    assert run_python(script, tmp_path / "model", input=log.read_text()).returncode == 0
    assert get_mode(tmp_path / "model") == 0o600


@requires_root
def test_replaced_model_and_deletion_list_preserve_owner(model, tmp_path):
    model.save(path := tmp_path / "model.safetensors")
    os.chown(path, OWNER, GROUP)
    path.chmod(0o640)
    Recommender.load(path).forget("person-1").save(path)
    for written in (path, tmp_path / "deleted_users.json"):
        assert (get_owner(written), get_mode(written)) == ((OWNER, GROUP), 0o640)


@requires_root
def test_unprivileged_writer_cannot_revoke_owner_access():
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o777)
        write_text(path := Path(directory, "file"), "old")
        os.chown(path, OWNER, GROUP)
        path.chmod(0o600)
        with switch_account(OTHER_ACCOUNT, GROUP), pytest.raises(PermissionError, match="owner"):
            write_text(path, "new")
        assert path.read_text() == "old"
        path.chmod(0o660)
        with switch_account(OTHER_ACCOUNT, GROUP), pytest.warns(UserWarning, match="now belongs"):
            write_text(path, "new")
        assert (get_owner(path), get_mode(path)) == ((OTHER_ACCOUNT, GROUP), 0o660)


def test_save_syncs_file_then_renames_then_syncs_directory(model, tmp_path, monkeypatch):
    path, calls = tmp_path / "new" / "model", []
    monkeypatch.setattr(os, "fsync", lambda fd: calls.append((os.fstat(fd).st_ino, path.exists())))
    model.save(path)
    expected = (tmp_path, False), (path, False), (path.parent, True)
    assert calls == [(synced.stat().st_ino, exists) for synced, exists in expected]
