"""The off-policy estimators, on a small version of benchmarks/off_policy_coverage.py."""

import runpy

import numpy as np
import pandas as pd
import pytest
from processes import ROOT

from dclmdb_ext.evaluation.off_policy import estimate_click_rate


@pytest.fixture(scope="module")
def study():
    return runpy.run_path(str(ROOT / "benchmarks/off_policy_coverage.py"))


@pytest.fixture(scope="module")
def users(study):
    """The logging policy's scores correlate with clicks, which biases the naive estimate."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"user": np.arange(500).repeat(20), "item": np.tile(np.arange(20), 500)})
    tastes = rng.normal(size=len(rows))
    rows["click"] = tastes + rows["item"] / 10 + rng.normal(size=len(rows)) > 2
    scores = {"logging": tastes, "target": rows["item"].to_numpy()}
    return study["build_users"](rows, scores, np.arange(20))


@pytest.mark.parametrize("decay", [0, 0.7])
def test_intervals_cover_true_click_rate(study, users, decay):
    row = study["measure_coverage"](users, "logging", 0.4, decay, ["target"], 20, 500).iloc[0]
    assert row["naive"] > 1.3 * row["truth"]
    for name in ("SNIPS", "DR"):
        assert row[name] == pytest.approx(row["truth"], rel=0.1)
        assert row[f"{name} coverage"] >= 0.85 and row[f"{name} width"] < row["truth"]


def test_log_without_exploration_yields_wide_confidence_interval(study, users):
    log = study["log_impressions"](users, "logging", 0, 0, np.random.default_rng(0))
    lists = np.array([user.items[user.rankings["target"][:5]] for user in users])
    result = estimate_click_rate(log, lists, np.arange(len(users)))
    assert result.support == pytest.approx(0.25, abs=0.03)
    truth = study["compute_true_rate"](users, "target", 0)
    assert result.snips.low < truth < result.snips.value - 0.1

    unmatched = estimate_click_rate(log, lists + 100, np.arange(len(users)))
    assert np.isnan(unmatched.snips.value) and unmatched.snips[1:] == (0, 1)


def test_logging_policy_estimate_equals_observed_click_rate(study, users):
    log = study["log_impressions"](users, "logging", 0, 0, np.random.default_rng(0))
    result = estimate_click_rate(log, log.items.reshape(-1, 5), np.arange(len(users)))
    values = result.logged.value, result.snips.value, result.doubly_robust.value
    assert values == pytest.approx([log.clicks.mean()] * 3)
    assert result.effective_sample_size == len(log.items)
