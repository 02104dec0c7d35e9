"""Model version retention, rollback and the quality gate."""

import json
import shutil
import stat

import numpy as np
import pandas as pd
import pytest
import shop

from dclmdb_ext import Recommender, rollback, train, update
from dclmdb_ext.persistence.model_file import load_model
from dclmdb_ext.persistence.store.records import NewEvent
from dclmdb_ext.persistence.versions import list_versions

NEIGHBOURS = "--method itemknn --neighbours 30 --damping 0.3 --dial 0".split()
POPULAR = ["--method", "popular"]


def run_train(data, *flags):
    return train.main(["--data", data, "--out", "run", "--no-progress", "--overwrite", *flags])


def run_update(*flags):
    return update.main(["--model", "run", *flags])


def add_user(name, *flags):
    pd.DataFrame({"user": [name], "item": "i1", "time": len(shop.generate_orders())}).to_csv(
        "new.csv", index=False
    )
    assert run_update("--data", "new.csv", *flags) == 0


def get_users(path):
    return set(map(str, load_model(path).user_ids))


def get_statuses(path):
    return [(version.number, version.status) for version in list_versions(path)]


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory):
    directory, orders = tmp_path_factory.mktemp("versions"), shop.generate_orders()
    orders.to_csv(directory / "all.csv", index=False)
    orders[: len(orders) * 9 // 10].to_csv(directory / "early.csv", index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        assert run_train("early.csv", *NEIGHBOURS) == 0
    return directory


@pytest.fixture
def model_path(trained_directory, tmp_path, monkeypatch):
    shutil.copytree(trained_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "run" / "model.safetensors"


def test_each_rollback_restores_previous_version(model_path, capsys):
    original = model_path.read_bytes()
    add_user("first")
    add_user("second")
    assert rollback.main(["--model", "run"]) == 0
    assert get_users(model_path) & {"first", "second"} == {"first"}
    assert rollback.main(["--model", "run"]) == 0
    assert model_path.read_bytes() == original
    assert rollback.main(["--model", "run"]) == 2
    assert "3 (rolled-back), 4 (rolled-back)" in capsys.readouterr().err
    assert rollback.main(["--model", "run", "--to", "3"]) == 0
    assert {"first", "second"} <= get_users(model_path)
    assert rollback.main(["--model", "run", "--list"]) == 0
    assert "itemknn" in capsys.readouterr().out


def test_only_latest_versions_are_kept(model_path):
    for index in range(3):
        add_user(f"new{index}", "--keep-versions", "2")
    add_user("new2", "--keep-versions", "2")  # a no-op update evicts no version
    assert get_statuses(model_path) == [(2, "replaced"), (3, "replaced")]


def test_corrupted_version_is_not_restored(model_path):
    add_user("first")
    current = model_path.read_bytes()
    list_versions(model_path)[0].path.write_bytes(current[:500])
    assert rollback.main(["--model", "run"]) == 2
    assert model_path.read_bytes() == current


@pytest.mark.parametrize("interface", ["shell", "python"])
def test_user_deletion_applies_to_every_version(model_path, interface):
    add_user("private-person")
    add_user("second")
    shutil.copy(list_versions(model_path)[-1].path, "backup.safetensors")
    if interface == "shell":
        assert run_update("--forget", "private-person") == 0
    else:
        Recommender.load("run").forget(["private-person"]).save("run")
    files = [path for path in model_path.parent.rglob("*") if path.is_file()]
    assert not [path for path in files if b"private-person" in path.read_bytes()]
    assert len(list_versions(model_path)) == 2

    shutil.copy("backup.safetensors", list_versions(model_path)[-1].path)
    assert rollback.main(["--model", "run"]) == 0
    assert "private-person" not in get_users(model_path)


def test_version_files_inherit_model_file_mode(model_path):
    model_path.chmod(0o644)
    add_user("first")
    model_path.chmod(0o600)
    add_user("second")
    assert {stat.S_IMODE(x.path.stat().st_mode) for x in list_versions(model_path)} == {0o600}


@pytest.mark.parametrize("data", ["early.csv", "all.csv"])
def test_quality_gate_rejects_worse_refit_unless_forced(model_path, data, capsys):
    original, metrics_path = model_path.read_bytes(), model_path.with_name("metrics.json")
    assert run_train(data, *POPULAR) == 2
    assert "clearly worse" in (errors := capsys.readouterr().err) and "--force" in errors
    assert model_path.read_bytes() == original
    assert get_statuses(model_path) == [(1, "rejected")]
    assert json.loads(metrics_path.read_text())["method"] == "itemknn"

    assert run_train(data, *POPULAR, "--force") == 0
    assert json.loads(metrics_path.read_text())["method"] == "popular"
    assert rollback.main(["--model", "run"]) == 0
    assert model_path.read_bytes() == original
    assert json.loads(metrics_path.read_text())["method"] == "itemknn"


@pytest.mark.parametrize("method", [NEIGHBOURS, "--dim 16 --epochs 8 --items items.csv".split()])
def test_quality_gate_accepts_refit_on_more_data(model_path, method, capsys):
    shop.generate_catalogue().to_csv("items.csv", index=False)
    assert run_train("all.csv", *method) == 0
    assert "neither model has learnt" in capsys.readouterr().err
    assert get_statuses(model_path) == [(1, "replaced")]


def test_quality_gate_rejects_shuffled_items_and_accepts_rolling_window(model_path, capsys):
    add_user("first")
    log = pd.read_csv("early.csv")
    log.assign(item=np.random.default_rng(0).permutation(log["item"])).to_csv(
        "bad.csv", index=False
    )
    assert run_train("bad.csv", *NEIGHBOURS) == 2
    assert "that --data lacks" in capsys.readouterr().err
    log[len(log) * 2 // 3 :].to_csv("window.csv", index=False)
    assert run_train("window.csv", *NEIGHBOURS) == 0


def test_quality_gate_rejects_update_dominated_by_bot_traffic(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"user": rng.integers(300, size=3000), "item": rng.zipf(1.3, 3000) % 200})
    log = log.assign(time=np.arange(3000))
    log[:2200].to_csv("early.csv", index=False)
    log[2200:].to_csv("clean.csv", index=False)
    bots = {"user": np.arange(1000, 1200).repeat(30), "item": np.tile(np.arange(500, 530), 200)}
    pd.concat([log[2200:], pd.DataFrame(bots).assign(time=3000)]).to_csv("flood.csv", index=False)
    assert run_train("early.csv", *POPULAR) == 0

    assert run_update("--data", "flood.csv", "--forget", "7") == 2
    assert "clearly worse" in capsys.readouterr().err
    assert not {"7", "1000"} & get_users(tmp_path / "run/model.safetensors")
    assert run_update("--data", "clean.csv") == 0
    assert "neither model has learnt" in capsys.readouterr().err
    assert rollback.main(["--model", "run", "--to", "1"]) == 0
    assert get_users(tmp_path / "run/model.safetensors") & {"7", "1000"} == {"1000"}


def test_quality_gate_accepts_refit_after_clicks_on_old_models_lists(model_path):
    event_store = pytest.importorskip("dclmdb_ext.persistence.store.event_store")
    lists = Recommender.load("run").recommend(k=1)
    with event_store.EventStore(model_path.with_name("events.sqlite"), model_path) as store:
        store.write([list(map(NewEvent, lists["user"], lists["item"]))])
    assert run_train("early.csv", "--method", "ease", "--l2", "1", "--dial", "0") == 0
