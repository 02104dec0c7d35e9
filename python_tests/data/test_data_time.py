"""Temporal splits: the default choice, the held-out rows, and leakage from later rows."""

import numpy as np
import pandas as pd
import pytest
from processes import read_metrics, run_command

from dclmdb_ext import Recommender, train

NO_REFIT = {"progress": False, "refit": False}


def make_log(users=60, each=12, seed=0):
    """Returns a log with `each` rows per user, spread over the whole time range.

    Every (user, item) pair and every timestamp is unique.
    """
    rng = np.random.default_rng(seed)
    items = np.concatenate([rng.choice(50, each, replace=False) for _ in range(users)])
    columns = {"user": np.arange(users).repeat(each), "item": items}
    return pd.DataFrame(columns | {"time": rng.permutation(len(items))})


def train_and_get_metrics(log, directory, *flags):
    log.to_csv(directory / "log.csv", index=False)
    fast_settings = (
        "--method",
        "popular",
        "--no-progress",
        "--overwrite",
        "--out",
        directory / "run",
    )
    assert run_command(train, "--data", directory / "log.csv", *fast_settings, *flags) == 0
    return read_metrics(directory / "run")


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (lambda log: log, "time"),
        (lambda log: log.assign(time=log["user"] * 1000 + log["time"]), "last"),
        (lambda log: log.assign(time=7), "random"),
        (lambda log: log.drop(columns="time"), "random"),
    ],
)
def test_default_split_type_is_inferred_from_timestamps(tmp_path, capsys, change, kind):
    assert train_and_get_metrics(change(make_log()), tmp_path)["split"] == kind
    assert f"{kind} split" in capsys.readouterr().err


def test_last_split_holds_out_latest_rows_and_keeps_training_rows():
    log = pd.concat([make_log(each=10), pd.DataFrame({"user": [99], "item": 1, "time": 999})])
    positives = (
        Recommender("popular", split="last", validation_share=0.3, **NO_REFIT).fit(log).positives()
    )
    earliest = log.sort_values("time").groupby("user").head(7)
    assert sorted(positives["time"]) == sorted(earliest["time"])


@pytest.mark.parametrize("split", ["time", "last"])
@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize(
    ("column", "early", "late"),
    [("quantity", 2, -2), ("quantity", 2, -1), ("rating", 5, 1), ("event", "buy", "dislike")],
)
def test_later_return_or_rating_does_not_leak_before_cutoff(split, repeats, column, early, late):
    log = make_log(each=20).assign(**{column: early})
    reversals = log.nsmallest(150, "time").assign(time=2000, **{column: late})

    def fit_bpr(data, **settings):
        options = {"dim": 4, "epochs": 1, "dial": 0, "split": split, "repeats": repeats} | NO_REFIT
        return Recommender("bpr", **options | settings).fit(data)

    before, after = fit_bpr(log), fit_bpr(pd.concat([log, reversals]))
    assert before.positives().equals(after.positives())
    assert all(map(np.array_equal, before.vectors(), after.vectors()))
    refitted = fit_bpr(pd.concat([log, reversals]), refit=True).positives()
    assert (len(refitted) == len(log)) == (late == -1)


def test_later_repeat_adds_no_weight_before_cutoff():
    log = make_log().assign(quantity=1)
    repeated = log.nsmallest(100, "time").assign(time=2000, quantity=50)
    assert (
        Recommender("popular", **NO_REFIT).fit(pd.concat([log, repeated])).positives().weight.max()
        == 1
    )


def test_cold_start_users_and_items_have_separate_metrics(tmp_path):
    # The test set is the last 20 of 100 positives: 5 known users with the popular item "hit", 5
    # known users with the cold-start item "new", and 10 cold-start users with "hit".
    rows = [(n, "old") for n in range(10)] + [(n, "hit") for n in range(10, 80)]
    rows += [(n, "hit" if n < 5 else "new") for n in range(10)]
    rows += [(n, "hit") for n in range(100, 110)]
    log = pd.DataFrame(rows, columns=["user", "item"]).assign(time=range(100))
    test = train_and_get_metrics(log, tmp_path, "--split", "time")["test"]
    names = ["recall", "known_recall", "new_recall", "known_item_recall", "new_item_recall"]
    assert [test[f"{name}@20"] for name in names] == [0.75, 0.5, 1, 1, 0]
    assert (test["known_users"], test["new_users"], test["cold_share"]) == (10, 10, 0.25)


def test_repeat_purchase_counts_as_hit_when_repeats_enabled(tmp_path):
    weeks = [(user, user % 5, week) for week in range(10) for user in range(30)]
    log = pd.DataFrame(weeks, columns=["user", "item", "time"])
    test = train_and_get_metrics(log, tmp_path, "--repeats")["test"]
    assert (test["users"], test["recall@20"]) == (30, 1)
