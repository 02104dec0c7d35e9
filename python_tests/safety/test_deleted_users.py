"""A deleted user stays deleted in a run directory, whichever process writes there next."""

import hashlib
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from processes import run_command

from dclmdb_ext import InputError, Recommender, evaluate, recommend, train, update
from dclmdb_ext.data.deleted_users import DeletedUsers
from dclmdb_ext.pipeline import model_store
from dclmdb_ext.training.checkpoint import Checkpoint

USER, OTHER_USER = "person-1", "person-2"
pytestmark = pytest.mark.filterwarnings("ignore:A full fit is due")
POPULAR = "--method", "popular", "--no-progress"
BPR = "--method", "bpr", "--dim", 4, "--epochs", 3, "--checkpoint-seconds", 0, "--no-progress"


@pytest.fixture(autouse=True)
def _skip_charts(monkeypatch):
    monkeypatch.setattr(
        "matplotlib.figure.Figure.savefig", lambda _, file, **__: file.write("<svg/>")
    )


@pytest.fixture
def directory(log, tmp_path):
    assert run_command(train, "--data", log, *POPULAR, "--out", tmp_path / "run") == 0
    return tmp_path / "run"


def fit_popular(data):
    return Recommender("popular", progress=False).fit(data)


def get_users(model):
    return set(model.positives()["user"])


def read_stored_users(path):
    """Returns the model file's user ids, without applying `deleted_users.json`."""
    with (path / "model.safetensors" if path.is_dir() else path).open("rb") as file:
        return get_users(Recommender.load(file))


def forget_user(directory, user=USER):
    assert run_command(update, "--model", directory, "--forget", user) == 0


@pytest.mark.parametrize("has_list", [True, False], ids=["list", "hashes-only-in-the-model"])
def test_retraining_drops_deleted_users(shop, log, directory, has_list, capsys):
    log.write_text(f"{log.read_text()}{USER},engraved\n")
    forget_user(directory)
    assert USER not in (directory / "deleted_users.json").read_text()
    if not has_list:
        (directory / "deleted_users.json").unlink()
    assert run_command(train, "--data", log, *POPULAR, "--out", directory, "--overwrite") == 0
    row_count = (shop["user"] == USER).sum() + 1
    assert f"Dropped {row_count} rows of 1 deleted users" in capsys.readouterr().err
    expected = shop[shop["user"] != USER].astype(str)
    actual = Recommender.load(directory).positives()[["user", "item"]]
    assert sorted(actual.to_numpy().tolist()) == sorted(expected.to_numpy().tolist())
    assert b"engraved" not in (directory / "model.safetensors").read_bytes()
    assert (directory / "deleted_users.json").exists()
    assert run_command(evaluate, "--model", directory) == 0

    shutil.copyfile(directory / "model.safetensors", copy := directory.parent / "copy")
    assert USER not in get_users(Recommender.load(copy).update(log))


def test_hashes_match_those_of_release_0_2():
    digest = hashlib.blake2b(b"17850", digest_size=8, salt=b"abc").digest()
    deleted_users = DeletedUsers(
        {"abc": frozenset([int.from_bytes(digest, "little", signed=True)])}
    )
    assert [user in deleted_users for user in (17850, "17850.0", "17851")] == [True, True, False]


@pytest.mark.parametrize("restores_checkpoints", [False, True])
def test_resume_restarts_without_deleted_users(
    log, directory, tmp_path, monkeypatch, restores_checkpoints
):
    def save_and_interrupt(*arguments, save=Checkpoint.save_if_due):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "save_if_due", save_and_interrupt)
        assert run_command(train, "--data", log, *BPR, "--out", directory, "--overwrite") == 130
    unfinished = directory / ".unfinished"
    assert list(unfinished.glob("*.safetensors"))
    shutil.copytree(unfinished, tmp_path / "backup")
    forget_user(directory)
    assert not list(unfinished.glob("*.safetensors"))
    if restores_checkpoints:  # simulates checkpoints that remain on another rank's host
        shutil.copytree(tmp_path / "backup", unfinished, dirs_exist_ok=True)

    assert run_command(train, "--resume", "--out", directory) == 0
    assert USER not in read_stored_users(directory)
    resumed = (directory / "model.safetensors").read_bytes()
    assert run_command(train, "--data", log, *BPR, "--out", directory, "--overwrite") == 0
    assert (directory / "model.safetensors").read_bytes() == resumed


def test_deletion_during_training_applies_to_its_result(shop, log, directory, monkeypatch):
    def delete_user(*_):
        Recommender.load(directory).forget(USER).save(directory)

    monkeypatch.setattr(Checkpoint, "save_if_due", delete_user)
    assert run_command(train, "--data", log, *BPR, "--out", directory, "--overwrite") == 0
    assert Recommender.load(directory).model.settings["method"] == "bpr"
    assert read_stored_users(directory) == set(shop["user"]) - {USER}


def test_save_rejects_file_modified_since_load(shop, directory):
    stale = Recommender.load(directory)
    (directory / "model.safetensors").touch()
    stale.save(directory)
    stale.forget(OTHER_USER).save(directory)
    forget_user(directory)
    contents = (directory / "model.safetensors").read_bytes()
    with pytest.raises(InputError, match="has changed since"):
        stale.save(directory)
    assert (directory / "model.safetensors").read_bytes() == contents
    with pytest.warns(UserWarning, match="removed 1 users"):
        stale.save(directory, overwrite=True)
    expected = set(shop["user"]) - {USER, OTHER_USER}
    assert read_stored_users(directory) == get_users(stale) == expected


def test_one_of_several_concurrent_saves_succeeds(shop, directory, monkeypatch):
    monkeypatch.setattr("dclmdb_ext.recommender._UPDATE_LOCK", threading.Semaphore(4))
    users, barrier = [f"person-{index}" for index in range(4)], threading.Barrier(4)

    def forget_and_save(user):
        model = Recommender.load(directory).forget(user)
        barrier.wait()
        model.save(directory)
        return user

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(forget_and_save, user) for user in users]
    (saved_user,) = (future.result() for future in futures if not future.exception())
    assert sum(isinstance(future.exception(), InputError) for future in futures) == 3
    assert read_stored_users(directory) == set(shop["user"]) - {saved_user}


def test_saving_to_run_directory_removes_deleted_users(shop, directory, tmp_path):
    forget_user(directory)
    for target in (directory, directory / "candidate.safetensors"):
        with pytest.warns(UserWarning, match="removed 1 users"):
            fit_popular(shop).save(target)
        assert read_stored_users(target) == set(shop["user"]) - {USER}

    fit_popular(shop).forget(OTHER_USER).save(other := tmp_path / "other.safetensors")
    assert (
        run_command(update, "--model", other, "--forget", "x", "--out", directory, "--overwrite")
        == 0
    )
    expected = set(shop["user"]) - {USER, OTHER_USER}
    assert read_stored_users(directory) == expected
    assert get_users(Recommender.load(directory, progress=False).fit(shop)) == expected
    assert USER in read_stored_users(other)


def test_unrelated_model_files_have_separate_deletion_lists(shop, tmp_path):
    fit_popular(shop).forget(USER).save(tmp_path / "films.safetensors")
    fit_popular(shop).save(tmp_path / "books.safetensors")
    assert USER in get_users(Recommender.load(tmp_path / "books.safetensors"))
    with pytest.warns(UserWarning, match="removed 1 users"):
        fit_popular(shop).save(tmp_path / "films.safetensors")


def test_deletion_persists_when_model_write_fails(directory, monkeypatch):
    def fail_to_save(*_):
        raise OSError("no space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(model_store, "save_model", fail_to_save)
        assert run_command(update, "--model", directory, "--forget", USER) == 2
    assert USER in read_stored_users(directory)
    with pytest.warns(UserWarning, match="removed 1 users"):
        assert USER not in get_users(Recommender.load(directory))
    assert [
        run_command(recommend, "--model", directory, "--users", x) for x in (USER, OTHER_USER)
    ] == [
        2,
        0,
    ]
    forget_user(directory, OTHER_USER)
    assert not read_stored_users(directory) & {USER, OTHER_USER}


@pytest.mark.parametrize("contents", ["", "[]", '{"format": 9, "hashes": {}}'])
def test_corrupted_deletion_list_raises_error(log, directory, contents):
    (directory / "deleted_users.json").write_text(contents)
    with pytest.raises(InputError, match=r"deleted_users\.json is damaged"):
        Recommender.load(directory)
    assert run_command(train, "--data", log, *POPULAR, "--out", directory, "--overwrite") == 2


def test_deletion_removes_other_files_with_user_data(log, directory):
    forget_user(directory, OTHER_USER)
    assert (directory / "report.html").exists()
    flags = "--out", directory, "--overwrite", "--report-users"
    assert run_command(train, "--data", log, *POPULAR, *flags) == 0
    (leftover := directory / ".dclmdb-draft-model.safetensors-abcd1234").mkdir()
    shutil.copy(directory / "model.safetensors", leftover)
    forget_user(directory)
    assert not (directory / "report.html").exists() and not leftover.exists()


@pytest.mark.parametrize(("deleted", "kept"), [("7", "7.0"), ("7.0", "7")])
def test_deletion_removes_only_exact_id_when_variants_exist(tmp_path, deleted, kept):
    rows = pd.DataFrame({"user": ["7", "7.0", "ann", "ann"], "item": list("abab")})
    fit_popular(rows).forget([deleted]).save(tmp_path)
    model = Recommender.load(tmp_path, progress=False)
    assert get_users(model) == get_users(model.forget(deleted)) == {kept, "ann"}
    model.update(pd.DataFrame({"user": [deleted, kept], "item": ["c", "d"]}))
    assert set(model.positives()["item"]) == {"a", "b", "d"}
    assert get_users(model.fit(rows)) == {kept, "ann"}


def test_id_padded_with_spaces_is_deleted(shop):
    assert get_users(fit_popular(shop).forget(f" {USER} ")) == set(shop["user"]) - {USER}
