"""`update` and `train` ingest stored events, for every time format of the model's log."""

import runpy
import time

import numpy as np
import pandas as pd
import pytest
import shop
from processes import ROOT

from dclmdb_ext import Recommender, train, update
from dclmdb_ext.persistence.model_file import load_model
from dclmdb_ext.persistence.store.records import LoggedList, NewEvent

event_store = pytest.importorskip("dclmdb_ext.persistence.store.event_store")

NOW = int(time.time())
TIME_COLUMNS = {
    "dates": lambda x: pd.to_datetime(NOW - 9000 + x, unit="s"),
    "milliseconds": lambda x: (NOW - 9000 + x) * 1000,
    "dates of 2011": lambda x: pd.to_datetime(1_300_000_000 + 60 * x, unit="s"),
    "day numbers": lambda x: x // 100,
    "none": lambda x: None,
}


def open_store(directory):
    return event_store.EventStore(directory / "events.sqlite", directory / "model.safetensors")


def write_events(directory, *events):
    with open_store(directory) as store:
        store.write([events])


def get_history_item_ids(model, user):
    rows = model.event_log.take_users((model.user_ids == user).nonzero()[0]).sort_chronologically()
    return model.item_ids[rows.items].tolist()


def run_command(command, tmp_path):
    flags = ["--model", str(tmp_path / "run")]
    if command is train:
        flags = [f"--data={tmp_path}/log.csv", f"--out={tmp_path}/run", "--overwrite"]
        flags += ["--method=trending", "--half-life=1"]
    assert command.main(flags) == 0
    return load_model(tmp_path / "run/model.safetensors")


@pytest.mark.parametrize("times", TIME_COLUMNS)
def test_stored_events_are_ingested_once_and_in_order(times, tmp_path):
    log = shop.generate_orders()
    log = log.assign(time=TIME_COLUMNS[times](log["time"])).dropna(axis=1)
    log.to_csv(tmp_path / "log.csv", index=False)
    fitted = run_command(train, tmp_path)
    events = [NewEvent("new", "i9"), NewEvent("new", "i3", "dislike"), NewEvent("new", "unlisted")]
    write_events(tmp_path / "run", *events)
    assert get_history_item_ids(run_command(update, tmp_path), "new") == ["i9", "i3", "unlisted"]
    write_events(tmp_path / "run", NewEvent("new", "i3", "like"))
    for command in (update, update, train, update):
        model = run_command(command, tmp_path)
        assert get_history_item_ids(model, "new") == ["i9", "i3", "unlisted", "i3"]
        assert len(model.history.positives.items) == len(fitted.history.positives.items) + 3
        if times != "none":  # event timestamps must not stretch the log's time span
            assert np.ptp(model.event_log.times) < 5 * np.ptp(fitted.event_log.times)


@pytest.mark.parametrize("command", [update, train])
def test_event_in_both_store_and_export_is_deduplicated(command, tmp_path):
    log = shop.generate_orders().assign(quantity=2)
    log["time"] = TIME_COLUMNS["dates"](log["time"])
    log.to_csv(tmp_path / "log.csv", index=False)
    row_count, last = len(run_command(train, tmp_path).event_log.items), log.iloc[-1]
    exported = NewEvent(last["user"], last["item"], "purchase", time=last["time"].timestamp())
    write_events(tmp_path / "run", exported, exported._replace(time=exported.time + 1))
    assert len(run_command(command, tmp_path).event_log.items) == row_count + 1


def test_export_row_completes_event_that_was_learnt_first(tmp_path):
    log = shop.generate_orders().assign(quantity=2)
    log["time"] = TIME_COLUMNS["dates"](log["time"])
    log.to_csv(tmp_path / "log.csv", index=False)
    run_command(train, tmp_path)
    write_events(tmp_path / "run", NewEvent("new", "i1", "purchase", time=NOW))
    run_command(update, tmp_path)
    export = log[:1].assign(user="new", item="i1", time=pd.to_datetime(NOW, unit="s"), quantity=4)
    model = Recommender.load(tmp_path / "run").update(export).update(export).model
    rows = model.event_log.take_users((model.user_ids == "new").nonzero()[0])
    assert rows.amounts.tolist() == [4]


def test_deleted_user_is_excluded_after_store_restore(tmp_path):
    shop.generate_orders().to_csv(tmp_path / "log.csv", index=False)
    run_command(train, tmp_path)
    write_events(tmp_path / "run", NewEvent("private-person", "i1"), NewEvent("other", "i1"))
    backup = (store_path := tmp_path / "run/events.sqlite").read_bytes()
    Recommender.load(tmp_path / "run").forget(["private-person"]).save(tmp_path / "run")
    for command in (update, train):
        assert b"private-person" in backup and b"private-person" not in store_path.read_bytes()
        store_path.write_bytes(backup)
        assert {"private-person", "other"} & set(run_command(command, tmp_path).user_ids) == {
            "other"
        }


def test_fit_ingests_explored_impressions_with_propensities(tmp_path):
    log = shop.generate_orders()
    log.assign(time=TIME_COLUMNS["dates"](log["time"])).to_csv(tmp_path / "log.csv", index=False)
    run_command(train, tmp_path)
    impressions = ["i1", "i2", "i3", "i4"], [0.9, 0.5, 0.25, 0.125], [False, True, True, True]
    now = event_store.get_current_time()
    with open_store(tmp_path / "run") as store:
        store.write([], [LoggedList("r", now, "new", 0, "", None, None, "", *impressions)], 600)
    clicks = [NewEvent("new", "i1"), NewEvent("new", "i2"), NewEvent("new", "i3", request_id="r")]
    write_events(tmp_path / "run", *clicks, NewEvent("u0", "i4", request_id="r"))
    model = run_command(train, tmp_path)
    rows = model.event_log.take_users((model.user_ids == "new").nonzero()[0])
    assert model.item_ids[rows.items].tolist() == impressions[0]
    assert rows.propensities.tolist() == [0, 0.5, 0.25, 0.125]
    assert rows.mark_positives(model.preprocessing).tolist() == [True, True, True, False]
    assert np.count_nonzero(model.event_log.propensities) == 3


def test_exploration_increases_coverage_in_simulated_feedback_loop():
    study = runpy.run_path(str(ROOT / "benchmarks/feedback_loop.py"))
    greedy, corrected = (
        study["simulate_policy"](study["POLICIES"][name], 0, 2, 80, 200).iloc[-1]
        for name in ("no exploration", "exploration and correction")
    )
    assert corrected["coverage"] > greedy["coverage"] + 0.05
    assert greedy["explored rows"] == 0 and 100 < corrected["explored rows"] < 200
