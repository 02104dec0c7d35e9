import io
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from processes import build_interrupt_script, read_metrics, run_command, run_python
from samples import write_log

from dclmdb_ext import Recommender, evaluate, recommend, train
from dclmdb_ext.__main__ import COMMANDS
from dclmdb_ext.data.titles import read_titles

FAST_FLAGS = ["--dim", "8", "--epochs", "6", "--no-progress"]


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return write_log(tmp_path_factory.mktemp("data") / "log.csv")


@pytest.fixture(scope="module")
def titles(log):
    rows = "".join(f'i{item};"<b>Title</b>, {item}"\n' for item in range(80))
    log.with_name("titles.csv").write_text("Item ID;Title\n" + rows)
    return log.with_name("titles.csv")


@pytest.fixture(scope="module")
def run_directory(log, titles):
    assert (
        run_command(
            train, "--data", log, "--out", log.parent / "run", "--titles", titles, *FAST_FLAGS
        )
        == 0
    )
    return log.parent / "run"


def test_default_run_beats_popularity_on_simulated_data(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run_command(train) == 0
    (run_directory,) = (tmp_path / "runs").iterdir()
    record = read_metrics(run_directory)
    assert record["test"]["recall@20"] > 5 * record["popular"]["recall@20"]
    assert f"{record['test']['ndcg@50']:.4f}" in capsys.readouterr().out
    assert sorted(path.name for path in run_directory.iterdir()) == [
        "metrics.json",
        "model.safetensors",
        "report.html",
    ]


def test_run_records_torch_backend(log, tmp_path):
    assert (
        run_command(train, "--data", log, "--out", tmp_path, "--backend", "torch", *FAST_FLAGS) == 0
    )
    assert read_metrics(tmp_path)["backend"] == "torch"


def test_evaluate_reproduces_test_metrics(run_directory, capsys):
    assert run_command(evaluate, "--model", run_directory, "--json", "--k", 3) == 0
    reevaluated = json.loads(capsys.readouterr().out)["test"]
    assert {
        name: reevaluated[name] for name in read_metrics(run_directory)["test"]
    } == read_metrics(run_directory)["test"]
    assert 0 < reevaluated["recall@3"] < reevaluated["recall@20"]


def test_evaluate_rejects_mismatched_data(run_directory, log, tmp_path, capsys):
    (tmp_path / "other.csv").write_text(log.read_text() + "u0,new,5,1\n")
    assert run_command(evaluate, "--model", run_directory, "--data", tmp_path / "other.csv") == 2
    assert "does not reproduce the split" in capsys.readouterr().err


def test_tiny_log_has_null_metrics(tmp_path):
    (tmp_path / "tiny.csv").write_text("user,item\na,x\nb,y\n")
    assert (
        run_command(train, "--data", tmp_path / "tiny.csv", "--out", tmp_path / "run", *FAST_FLAGS)
        == 0
    )
    assert read_metrics(tmp_path / "run")["test"]["recall@20"] is None


def test_replacing_finished_run_requires_overwrite(log, tmp_path, capsys):
    flags = ["--data", log, "--out", tmp_path, *FAST_FLAGS]
    assert run_command(train, *flags) == 0
    before = (tmp_path / "model.safetensors").read_bytes()
    assert run_command(train, *flags, "--seed", 1) == run_command(train, *flags, "--resume") == 2
    assert "--overwrite" in capsys.readouterr().err
    assert run_command(train, *flags, "--overwrite", "--method", "bpr", "--lr", 1e9) == 2
    assert (tmp_path / "model.safetensors").read_bytes() == before
    assert run_command(train, *flags, "--seed", 1, "--overwrite") == 0
    assert (tmp_path / "model.safetensors").read_bytes() != before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data", "missing.csv"], "missing.csv"),
        (["--method", "magic"], "method must be one of"),
        (["--batch-size", 0], "--batch-size must be at least 1"),
        (["--method", "bpr", "--lr", 1e9, *FAST_FLAGS], "--lr"),
        (["--resume"], "no run to resume"),
    ],
)
def test_invalid_input_exits_with_code_2_and_writes_no_files(tmp_path, capsys, flags, message):
    assert run_command(train, "--out", tmp_path, *flags) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", COMMANDS)
def test_help_imports_no_heavy_dependencies(command):
    flags = ["-X", "importtime", "-m", f"dclmdb_ext.{command}", "--help"]
    result = subprocess.run([sys.executable, *flags], capture_output=True, text=True, check=True)
    assert f"dclmdb {command}" in result.stdout
    assert not {"torch", "numpy"} & set(result.stderr.split())


@pytest.mark.parametrize(
    ("signal_name", "save_count", "flags"),
    [
        ("SIGKILL", 7, "--method dclmdb"),
        ("SIGINT", 14, "--method dclmdb --backbone lightgcn --batch-size 256"),
        ("SIGTERM", 5, "--method softmax --backbone history"),
        ("SIGKILL", 4, "--method bpr --recipe paper"),
    ],
)
def test_resume_after_signal_is_bitwise_identical(log, tmp_path, signal_name, save_count, flags):
    flags = [
        "--data",
        log,
        "--dim",
        8,
        "--epochs",
        12,
        "--patience",
        99,
        "--no-progress",
        *flags.split(),
    ]
    resumed, uninterrupted = tmp_path / "resumed", tmp_path / "uninterrupted"
    result = run_python(
        build_interrupt_script(save_count, signal_name),
        *flags,
        "--out",
        resumed,
        "--checkpoint-seconds",
        0,
    )
    assert result.returncode == {"SIGKILL": -9, "SIGINT": 130, "SIGTERM": 143}[signal_name], (
        result.stderr
    )
    assert len(list(resumed.glob(".unfinished/*.safetensors"))) > 0
    assert run_command(train, *flags, "--out", resumed) == 2
    assert run_command(train, "--resume", "--out", resumed, "--seed", 5) == 2
    assert (
        run_command(train, "--resume", "--out", resumed)
        == run_command(train, *flags, "--out", uninterrupted)
        == 0
    )
    assert (resumed / "model.safetensors").read_bytes() == (
        uninterrupted / "model.safetensors"
    ).read_bytes()
    assert sorted(path.name for path in resumed.iterdir()) == sorted(
        path.name for path in uninterrupted.iterdir()
    )


def test_recommend_writes_stdout_csv_and_parquet(run_directory, titles, tmp_path, capfd):
    (tmp_path / "deny.txt").write_bytes(b"\xef\xbb\xbfi0\r\n\r\n i4 \r\n")
    expected = Recommender.load(run_directory).recommend(k=3, deny=["i0", "i4", "i8"], dial=1.0)
    expected["title"] = "<b>Title</b>, " + expected["item"].str[1:]
    flags = ["--model", run_directory, "-k", 3, "--dial", 1, "--titles", titles, "--deny", "i8"]
    flags += ["--deny-file", tmp_path / "deny.txt"]
    assert run_command(recommend, *flags) == 0
    frames = [pd.read_csv(io.StringIO(capfd.readouterr().out))]
    for name, read in (("a.csv", pd.read_csv), ("a.parquet", pd.read_parquet)):
        assert run_command(recommend, *flags, "--out", tmp_path / name) == 0
        frames.append(read(tmp_path / name))
        assert set(frames[-1].pop("version")) == {Recommender.load(run_directory).version}
    for frame in frames:
        pd.testing.assert_frame_equal(frame, expected, check_dtype=False)


def test_recommend_reports_unknown_user_and_writes_no_output(run_directory, tmp_path, capsys):
    assert (
        run_command(
            recommend, "--model", run_directory, "--users", "u1", "who", "--out", tmp_path / "a.csv"
        )
        == 2
    )
    assert "unknown user 'who'" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_report_is_self_contained_and_escapes_titles(run_directory):
    page = (run_directory / "report.html").read_text()
    assert "&lt;b&gt;Title&lt;/b&gt;" in page
    assert "<b>" not in page
    assert "src=" not in page
    assert page.count("<svg") == 2


def test_csv_output_preserves_ids_and_escapes_formulas(tmp_path):
    (tmp_path / "log.csv").write_text("user,item\nnan,007\nNA,=1+1\n-5,@x\n")
    assert run_command(train, "--data", tmp_path / "log.csv", "--out", tmp_path, *FAST_FLAGS) == 0
    assert run_command(recommend, "--model", tmp_path, "--out", tmp_path / "a.csv") == 0
    sheet = pd.read_csv(tmp_path / "a.csv", dtype=str, keep_default_na=False)
    assert set(sheet["user"]) == {"nan", "NA", "-5"}
    assert set(sheet["item"]) == {"007", "'=1+1", "'@x"}


def test_id_flags_accumulate_and_accept_quoted_files(run_directory, tmp_path, capfd):
    (tmp_path / "users.csv").write_text('"u3",\n')
    flags = ["--users", "u1", "--users", "u2", "--users-file", tmp_path / "users.csv"]
    assert run_command(recommend, "--model", run_directory, "-k", 1, *flags) == 0
    assert pd.read_csv(io.StringIO(capfd.readouterr().out))["user"].tolist() == ["u1", "u2", "u3"]
    (tmp_path / "users.csv").write_text("u1\nu2,Bob\n")
    assert run_command(recommend, "--model", run_directory, *flags) == 2
    assert "line 2" in capfd.readouterr().err


def test_recommend_never_replaces_log(run_directory, log):
    before = log.read_bytes()
    assert run_command(recommend, "--model", run_directory, "--out", log) == 2
    assert log.read_bytes() == before


@pytest.mark.parametrize(
    ("header", "row"),
    [
        (",id,title", "{n},{id},{title}"),
        ("Unnamed: 0,movieId,title", "{n},{id},{title}"),
        ("sku,description,title", "{id},long,{title}"),
        ("id,brand_name,product_name", "{id},acme,{title}"),
        ("", "{id}::{title}::Drama"),
    ],
)
def test_title_file_columns_are_inferred(tmp_path, header, row):
    rows = [row.format(n=n, id=n + 1, title=f"Film {n + 1}") for n in range(5)]
    (tmp_path / "items.csv").write_text("\n".join([header, *rows]))
    titles = read_titles(tmp_path / "items.csv", np.array([3, 1, 9]), None, print)
    assert titles.tolist() == ["Film 3", "Film 1", ""]


def test_item_file_without_titles_is_rejected(tmp_path):
    (tmp_path / "items.csv").write_text("movieId,genres\n1,Drama\n2,Comedy\n")
    with pytest.raises(ValueError, match=r"id and title.*'genres'"):
        read_titles(tmp_path / "items.csv", np.array([1]), None, print)


def test_memory_error_preserves_checkpoint(log, tmp_path, monkeypatch):
    def raise_memory_error(*_):
        raise MemoryError("out of memory")

    with monkeypatch.context() as patch:
        patch.setattr("dclmdb_ext.pipeline.method_run.MethodRun.refit", raise_memory_error)
        assert (
            run_command(
                train, "--data", log, "--out", tmp_path, "--checkpoint-seconds", 0, *FAST_FLAGS
            )
            == 2
        )
    assert run_command(train, "--resume", "--out", tmp_path) == 0
