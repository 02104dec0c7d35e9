"""`dclmdb update`, and the filter, score and explanation flags of `dclmdb recommend`."""

import io
import shutil

import pandas as pd
import pytest
import shop
from processes import run_command, run_python

from dclmdb_ext import Recommender, evaluate, recommend, train, update
from dclmdb_ext.runs.output_directory import lock_output_directory

ORDERS = shop.generate_orders()


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shop")
    for name, rows in {
        "log": ORDERS[:-200],
        "a": ORDERS[-250:-50],
        "b": ORDERS[-100:],
        "items": shop.generate_catalogue(),
    }.items():
        rows.to_csv(directory / f"{name}.csv", index=False)
    flags = (
        "--data",
        directory / "log.csv",
        "--items",
        directory / "items.csv",
        "--out",
        directory / "run",
    )
    assert run_command(train, *flags, "--dim", 16, "--epochs", 8, "--no-progress") == 0
    return directory


@pytest.fixture
def run_copy(data_directory, tmp_path):
    return shutil.copytree(data_directory / "run", tmp_path / "run")


@pytest.fixture
def run_recommend(data_directory, capfd):
    def run_recommend(flags):
        capfd.readouterr()
        assert run_command(recommend, "--model", data_directory / "run", *flags.split()) == 0
        return pd.read_csv(io.StringIO(capfd.readouterr().out))

    return run_recommend


def test_command_line_requests_match_python(data_directory, run_recommend):
    model = Recommender.load(data_directory / "run")
    where = {"category": ["tea", "toys"], "labels": "gift"}
    for flags, expected in {
        "--where category=tea category=toys labels=gift": model.recommend(where=where),
        "--users u1 --max-per brand=1": model.recommend("u1", max_per={"brand": 1}),
        "--users u1 --history i2 i81 -k 3": model.recommend_for(["i2", "i81"], 3, user="u1"),
        "--audience i2 i81 -k 3 --dial 1": model.audience(["i2", "i81"], 3, dial=1),
    }.items():
        pd.testing.assert_frame_equal(run_recommend(flags), expected, check_dtype=False)
    scores = run_recommend("--users u1 u1 u2 --score i0 i1 i0")
    assert scores["score"].tolist() == pytest.approx(
        model.score(scores["user"], scores["item"]).tolist()
    )
    assert scores["rank"].tolist() == [2, 1, 1]

    rows, explanation = run_recommend("--users u1 --explain i81"), model.explain("u1", "i81")
    values = dict(zip(rows["because"].fillna(rows["part"]), rows["score"], strict=True))
    assert values == pytest.approx(
        {"total": explanation.score} | explanation.parts | explanation.items
    )


@pytest.mark.parametrize(
    "flags", ["--users u1 --explain i1", "--users u1 --score i1", "--audience i1"]
)
def test_each_output_type_overwrites_previous_output(data_directory, tmp_path, flags):
    for _ in range(2):
        assert (
            run_command(
                recommend,
                "--model",
                data_directory / "run",
                *flags.split(),
                "--out",
                tmp_path / "x.csv",
            )
            == 0
        )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--audience i1 --where category=tea", "--audience and --where cannot be combined"),
        ("--users u1 u2 --history i1", "at most one id in --users, got 2"),
        ("--explain i1", "needs --users"),
        ("--users nobody --explain i1", "unknown user"),
        ("--where tea", "conditions such as"),
        ("--max-per brand=two", "positive integers"),
    ],
)
def test_invalid_flag_combinations_are_rejected(data_directory, capsys, flags, message):
    assert run_command(recommend, "--model", data_directory / "run", *flags.split()) == 2
    assert message in capsys.readouterr().err


def test_evaluate_rejects_updated_model(data_directory, run_copy, capsys):
    assert run_command(evaluate, "--model", run_copy) == 0
    assert run_command(update, "--model", run_copy, "--data", data_directory / "a.csv") == 0
    assert run_command(evaluate, "--model", run_copy) == 2
    assert "updated" in capsys.readouterr().err


def test_update_writes_overlapping_exports_to_new_directory(data_directory, run_copy, tmp_path):
    before, out = (run_copy / "model.safetensors").read_bytes(), tmp_path / "next"
    (run_copy / "model.safetensors").chmod(0o600)
    flags = (
        "--model",
        run_copy,
        "--data",
        data_directory / "a.csv",
        data_directory / "b.csv",
        "--forget",
        "u3",
    )
    assert run_command(update, *flags, "--out", out) == 0
    assert len(Recommender.load(out).positives()) == (ORDERS["user"] != "u3").sum()
    assert (run_copy / "model.safetensors").read_bytes() == before
    modes = {path.name: path.stat().st_mode & 0o777 for path in out.iterdir()}
    assert modes == {"model.safetensors": 0o600, "deleted_users.json": 0o600}


def test_failed_update_preserves_model_file(data_directory, run_copy, capsys):
    before, rows = (
        (run_copy / "model.safetensors").read_bytes(),
        ("--data", data_directory / "a.csv"),
    )
    for flags, message in [
        ((), "one of --data"),
        ((*rows, data_directory / "items.csv"), "no column 'user'"),
        ((*rows, "--out", data_directory / "a.csv", "--overwrite"), "never replaced"),
        ((*rows, "--out", data_directory / "run"), "contains a run"),
    ]:
        assert run_command(update, "--model", run_copy, *flags) == 2
        assert message in capsys.readouterr().err
    with lock_output_directory(run_copy, "another"):
        assert run_command(update, "--model", run_copy, *rows) == 2
    assert "another run" in capsys.readouterr().err
    assert (run_copy / "model.safetensors").read_bytes() == before


def test_update_avoids_torch_and_reports_due_refit(run_copy, tmp_path, kernels):
    ORDERS.assign(time=ORDERS["time"] + 10_000).to_csv(tmp_path / "year.csv", index=False)
    script = (
        "import sys; from dclmdb_ext import update; print(update.main(), 'torch' in sys.modules)"
    )
    lines = run_python(
        script, "--model", run_copy, "--data", tmp_path / "year.csv"
    ).stdout.splitlines()
    assert lines[0].startswith("A full fit is due") and lines[-1] == "0 False"
