"""Commands never overwrite user files, and outputs never expose user histories."""

import os
import stat
import subprocess
import sys

import pytest
from processes import run_command, run_python

from dclmdb_ext import Recommender, analyze, compare, recommend, train
from dclmdb_ext.cli import update

requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs file modes and signals")


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("overwrite", [{}, {"overwrite": True}])
def test_saving_never_replaces_log(model, log, overwrite):
    original_contents = log.read_bytes()
    with pytest.raises(ValueError, match="never replaced"):
        model.save(log, **overwrite)
    assert log.read_bytes() == original_contents


def test_saving_over_unrelated_file_requires_overwrite(model, tmp_path):
    (path := tmp_path / "file").touch()
    model.save(path)
    Recommender.load(path).save(path)
    path.write_text("my thesis")
    with pytest.raises(ValueError, match="overwrite"):
        model.save(path)
    assert path.read_text() == "my thesis"
    model.save(path, overwrite=True)
    assert len(Recommender.load(path).recommend("person-1")) == 10


@pytest.mark.parametrize("file_format", ["csv", "parquet"])
def test_recommend_replaces_only_earlier_recommendations(model, shop, tmp_path, file_format):
    model.save(model_path := tmp_path / "model")
    flags = ["--model", model_path, "--out", out := tmp_path / f"out.{file_format}"]
    assert run_command(recommend, *flags) == run_command(recommend, *flags, "-k", 2) == 0
    getattr(shop.set_axis(["month", "sales"], axis=1), f"to_{file_format}")(out)
    original_contents = out.read_bytes()
    assert run_command(recommend, *flags) == 2
    assert out.read_bytes() == original_contents
    assert run_command(recommend, *flags, "--overwrite") == 0
    getattr(shop, f"to_{file_format}")(out)
    assert run_command(recommend, *flags, "--overwrite") == 2


def test_recommend_never_replaces_file_in_log_directory(tmp_path):
    (directory := tmp_path / "logs").mkdir()
    for name in ("part-0.csv", "part-1.csv"):
        (directory / name).write_text(f"a,{name}\nb,x\n")
    Recommender("popular").fit(directory).save(model_path := tmp_path / "model")
    assert run_command(recommend, "--model", model_path, "--out", directory / "part-1.csv") == 2
    assert (directory / "part-1.csv").read_text() == "a,part-1.csv\nb,x\n"


def test_update_never_replaces_log(model, log, tmp_path):
    model.save(model_path := tmp_path / "model")
    original_contents = log.read_bytes()
    assert (
        run_command(update, "--model", model_path, "--data", log, "--out", log, "--overwrite") == 2
    )
    assert log.read_bytes() == original_contents


def test_compare_never_replaces_its_test_file(log, tmp_path):
    (test := tmp_path / "table.csv").write_text("person-1,299\n")
    flags = "--data", log, "--test", test, "--methods", "popular", "--overwrite"
    assert run_command(compare, *flags, "--out", tmp_path) == 2
    assert test.read_text() == "person-1,299\n"


@pytest.mark.parametrize(
    ("command", "name", "flags"),
    [(compare, "table.csv", "--methods popular --seeds 1"), (analyze, "stages.csv", "--stages 3")],
)
def test_study_overwrites_only_its_own_output_files(shop, tmp_path, command, name, flags):
    shop.assign(rating=5, time=range(len(shop))).to_csv(log := tmp_path / "log.csv")
    flags = ["--data", log, "--out", tmp_path, *flags.split()]
    assert run_command(command, *flags) == run_command(command, *flags) == 0
    (tmp_path / name).write_text("month,sales\n")
    assert run_command(command, *flags) == 2
    assert (tmp_path / name).read_text() == "month,sales\n"


def test_concurrent_run_in_same_directory_is_rejected(log, train_on_log, tmp_path):
    script = """
import sys
from dclmdb_ext import train
from dclmdb_ext.methods import register
from dclmdb_ext.methods.bpr import BPR

@register
class BlockingBPR(BPR):
    name = "bpr"
    def weights(self, batch):
        print("training", flush=True)
        sys.stdin.read()

train.main(["--method", "bpr", "--epochs", "2", *sys.argv[1:]])"""
    command = [sys.executable, "-c", script, "--data", log, "--out", tmp_path / "run"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        assert first.stdout.readline().strip() == b"training"
        exit_codes = (
            train_on_log("--overwrite"),
            run_command(train, "--resume", "--out", tmp_path / "run"),
        )
        first.kill()
    assert exit_codes == (2, 2)
    assert run_command(train, "--resume", "--out", tmp_path / "run") == 0


def test_cleanup_preserves_unrelated_files(train_on_log, tmp_path):
    (tmp_path / "run" / ".unfinished").mkdir(parents=True)
    user_files = [tmp_path / "run" / name for name in (".notes.draft.md", ".unfinished/novel.txt")]
    for path in user_files:
        path.write_text("mine")
    assert train_on_log() == 0
    assert [path.exists() for path in user_files] == [True, True]


@requires_posix
def test_sigterm_during_save_leaves_no_temporary_file(model, tmp_path):
    model.save(path := tmp_path / "model")
    script = """
        import os, signal, sys
        from dclmdb_ext import Recommender
        model = Recommender.load(sys.argv[1])
        os.fsync = lambda file: signal.raise_signal(signal.SIGTERM)
        model.save(sys.argv[1])"""
    assert run_python(script, path).returncode == -15
    assert list(tmp_path.iterdir()) == [path]


def test_report_failure_preserves_saved_model(train_on_log, tmp_path, monkeypatch, capsys):
    def raise_error(*arguments, **keywords):
        raise RuntimeError("error: 400")

    monkeypatch.setattr("matplotlib.figure.Figure.savefig", raise_error)
    assert train_on_log() == 0
    assert "report could not be drawn" in capsys.readouterr().err
    assert len(Recommender.load(tmp_path / "run").recommend("person-1")) == 10


@requires_posix
def test_outputs_inherit_log_file_permissions(log, train_on_log, tmp_path):
    log.chmod(0o600)
    assert train_on_log() == 0
    assert run_command(recommend, "--model", tmp_path / "run", "--out", tmp_path / "lists.csv") == 0
    Recommender("popular").fit(log).save(tmp_path / "fitted")
    Recommender.load(tmp_path / "run").save(tmp_path / "copy")
    names = ("run/model.safetensors", "lists.csv", "fitted", "copy")
    assert [get_mode(tmp_path / name) for name in names] == [0o600] * 4


@requires_posix
def test_private_validation_or_update_data_makes_model_private(model, log, tmp_path):
    (private := tmp_path / "private.csv").write_text("user,item\nperson-1,299\nperson-2,298\n")
    private.chmod(0o600)
    Recommender("popular").fit(log, private).save(tmp_path / "validated")
    model.save(model_path := tmp_path / "model")
    Recommender.load(model_path).update(private).save(tmp_path / "updated")
    assert (
        run_command(update, "--model", model_path, "--data", private, "--out", tmp_path / "next")
        == 0
    )
    names = ("validated", "updated", "next/model.safetensors")
    assert [get_mode(tmp_path / name) for name in names] == [0o600] * 3


@requires_posix
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664])
def test_replaced_file_preserves_mode_and_symlink(model, tmp_path, mode):
    model.save(path := tmp_path / "model")
    path.chmod(mode)
    (link := tmp_path / "latest").symlink_to(path)
    model.save(link)
    assert (get_mode(path), link.is_symlink()) == (mode, True)


def test_report_shows_users_only_with_report_users(log, train_on_log, tmp_path):
    # The user id "PERSON-1" triggers a note about near-duplicate ids, which quotes them.
    log.write_text(log.read_text() + "PERSON-1,5\n")
    assert train_on_log() == 0
    assert "person-" not in (tmp_path / "run" / "report.html").read_text().lower()
    assert train_on_log("--overwrite", "--report-users") == 0
    assert ">person-" in (tmp_path / "run" / "report.html").read_text()


def test_corrupted_embedding_fails_checksum(model, tmp_path):
    model.save(path := tmp_path / "model")
    contents, first = bytearray(path.read_bytes()), model.vectors()[1][0, :4].tobytes()
    contents[contents.index(first)] ^= 1
    path.write_bytes(contents)
    with pytest.raises(ValueError, match="damaged"):
        Recommender.load(path)
