"""The methods `transitions` and `repeat`, and the leave-one-out split."""

import json

import numpy as np
import pandas as pd
import pytest
from processes import run_command
from visits import generate_visits

from dclmdb_ext import Recommender
from dclmdb_ext.cli import train
from dclmdb_ext.config.data import DataSettings
from dclmdb_ext.data.loading import load_split
from dclmdb_ext.data.splitting import Part


def build_log(*sequences):
    rows = [(user, item) for user, items in enumerate(sequences) for item in items]
    return pd.DataFrame(rows, columns=["user", "item"])


def get_parts(log, with_test=True, **settings):
    """Returns the item ids of the validation and test parts, each concatenated in user order."""
    split = load_split(log, DataSettings(split="leave-one-out", **settings), 0, with_test=with_test)
    items = split.item_ids[split.event_log.items]
    return {x: "".join(items[split.labels == x]) for x in (Part.VALIDATION, Part.TEST)}


@pytest.mark.parametrize("times", [None, 5])
def test_leave_one_out_breaks_timestamp_ties_by_file_order(times):
    log = build_log("dcba", "abdc", "ef", "g")
    log = log if times is None else log.assign(time=times)
    assert get_parts(log) == {Part.VALIDATION: "bd", Part.TEST: "acf"}
    assert get_parts(log, with_test=False) == {Part.VALIDATION: "acf", Part.TEST: ""}


def test_leave_one_out_orders_by_time_and_counts_pair_once():
    log = build_log("abcda").assign(time=[1, 4, 3, 2, 5])
    # The second "a" repeats a (user, item) pair, and is assigned to the test part with "b".
    assert get_parts(log) == {Part.VALIDATION: "c", Part.TEST: "ab"}
    assert get_parts(log, repeats=True) == {Part.VALIDATION: "b", Part.TEST: "a"}


def test_first_order_transitions_rank_by_count():
    log = build_log("ab", "ab", "ab", "ac", "ac", "ad", "cd", "ea")
    model = Recommender("transitions", window=1, decay=0, dial=0, progress=False).fit(log)
    assert model.recommend_for(["e", "a"], 3)["item"].tolist() == ["b", "c", "d"]
    # "d" is the only successor of "c"; the remaining items are ranked by popularity.
    assert model.recommend_for(["a", "c"], 2)["item"].tolist() == ["d", "b"]
    assert model.recommend(7, 2, deny=["b"])["item"].tolist() == ["c", "d"]
    model.update(pd.DataFrame({"user": [7], "item": ["c"]}))
    assert model.recommend(7, 1)["item"].tolist() == ["d"]


@pytest.mark.parametrize(("half_life", "expected"), [(1000, "abcd"), (1, "cbad")])
def test_repeat_weighs_frequency_against_recency(half_life, expected):
    log = build_log("aaabbc", "d", "d", "e").assign(time=[1, 2, 3, 10, 11, 20, 1, 1, 1])
    model = Recommender("repeat", repeats=True, half_life=half_life, progress=False).fit(log)
    assert "".join(model.recommend(0, 4)["item"]) == expected


def test_run_reports_next_click_metric_and_repeat_baseline(tmp_path, capsys):
    log = generate_visits(100)
    pd.concat([log, log.assign(time=log["time"] + 86_400)]).to_csv(tmp_path / "a.csv", index=False)
    flags = f"--data {tmp_path}/a.csv --out {tmp_path}/run --method transitions --repeats"
    run_command(train, *flags.split(), "--no-progress")
    output, metrics = capsys.readouterr(), json.loads((tmp_path / "run/metrics.json").read_text())
    assert "the repeat list" in output.out + output.err and "next-click ndcg@10" in output.out
    assert metrics["test"]["next_click_ndcg@10"] > 0.3 > metrics["trending"]["next_click_ndcg@10"]
    assert np.isfinite(metrics["gains"]["test"]["repeat"]["low"])
