"""Period splitting and input validation of `dclmdb backtest`."""

import json

import numpy as np
import pandas as pd
import pytest

from dclmdb_ext import backtest


@pytest.fixture
def run_backtest(tmp_path):
    def run_on_log(log, *flags):
        log.to_csv(tmp_path / "log.csv", index=False)
        arguments = ["--data", str(tmp_path / "log.csv"), "--out", str(tmp_path / "out"), "-k", "1"]
        exit_code = backtest.main(
            [*arguments, "--method=trending", "--half-life=0.2", "--repeats", *flags]
        )
        return exit_code or json.loads((tmp_path / "out/backtest.json").read_text())

    return run_on_log


def build_log():
    """Returns a six-day log of 40 users.

    On days 1 to 4, each user buys a user-specific item once a day. On days 5 and 6, every user buys
    the item "new" twice a day.
    """
    days = [1, 2, 3, 4, 5, 5.25, 6, 6.25]
    log = pd.DataFrame({"user": np.tile(np.arange(40), len(days)), "day": np.repeat(days, 40)})
    items = np.where(log["day"] < 5, "own" + log["user"].astype(str), "new")
    times = pd.Timestamp("2026-03-01") + pd.to_timedelta(log.pop("day"), "D")
    return log.assign(item=items, time=times)


@pytest.mark.parametrize(("strategy", "expected"), [("update", 1), ("refit", 1), ("frozen", 0)])
def test_backtest_period_uses_only_earlier_rows(run_backtest, strategy, expected, tmp_path):
    record = run_backtest(build_log(), "--periods", "2", "--period", "1d", "--strategy", strategy)
    first, second = record["periods"]
    assert (first["start"], second["start"]) == ("2026-03-05 06:00:00", "2026-03-06 06:00:00")
    assert first["ndcg"] == {"model": 0, "repeat": 0, "trending": 0}  # "new" is not yet in the log
    assert (second["ndcg"]["model"], second["ndcg"]["trending"]) == (expected, 1)
    assert record["all"]["users"] == 40
    assert set(record["all"]["gains"]["trending"].values()) == {(expected - 1) / 2}
    assert (tmp_path / "out/backtest.png").stat().st_size > 10_000


@pytest.mark.parametrize(
    ("columns", "period", "message"),
    [
        ({}, "7d", "--periods 4 leaves no earlier rows"),
        ({}, "7", "such as 7d"),
        ({"time": np.arange(320)}, "7d", "plain numbers"),
        ({"time": None}, "1d", "needs times"),
    ],
)
def test_invalid_period_exits_with_descriptive_error(
    run_backtest, columns, period, message, capsys
):
    assert run_backtest(build_log().assign(**columns).dropna(axis=1), "--period", period) == 2
    assert message in capsys.readouterr().err
