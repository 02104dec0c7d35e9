"""Shifted, rescaled or corrupted timestamps barely change recommendations, or are rejected."""

import warnings

import numpy as np
import pandas as pd
import pytest
from samples import generate_trend_log

from dclmdb_ext import InputError, Recommender
from dclmdb_ext.data.time_checks import find_misdated_rows

DAY = pd.Timedelta(days=1)
LOG = generate_trend_log().sort_values("time", ignore_index=True)
SECONDS = (LOG.time - pd.Timestamp(0)) // pd.Timedelta(seconds=1)


def fit_model(log, method="blend", **settings):
    settings |= {"dim": 16, "epochs": 4} if method == "blend" else {}
    return Recommender(method, progress=False, dial=0, **settings).fit(log)


def compute_overlap(first, second):
    lists = first.recommend(range(100))
    return len(lists.merge(second.recommend(range(100)), on=["user", "item"])) / len(lists)


@pytest.fixture(scope="module")
def clean_model():
    return fit_model(LOG)


@pytest.mark.parametrize(
    "times",
    [
        LOG.time - 3000 * DAY,
        LOG.time + 9000 * DAY,
        SECONDS,
        SECONDS * 1000,
        (SECONDS - SECONDS[0]) / 3600,
    ],
    ids=["earlier", "later", "seconds", "milliseconds", "hours"],
)
def test_recommendations_are_invariant_to_time_shift_and_unit(clean_model, times):
    assert compute_overlap(clean_model, fit_model(LOG.assign(time=times))) > 0.9


@pytest.mark.parametrize("seed", range(2))
def test_accuracy_is_robust_to_one_percent_corrupted_timestamps(seed):
    rng, past, future = np.random.default_rng(seed), LOG[:8400], LOG[8400:]
    corrupted, rows = past.copy(), rng.choice(len(past), 84, replace=False)
    years = [np.full(84, 36), rng.uniform(1, 40, 84), rng.uniform(-40, 40, 84), np.full(84, -50)][
        seed
    ]
    corrupted.loc[rows, "time"] += pd.to_timedelta((years * 365).astype(int), "D")
    with warnings.catch_warnings(action="ignore"):
        hits = [
            len(fit_model(log).recommend().merge(future, on=["user", "item"]))
            for log in (past, corrupted)
        ]
    assert hits[1] > 0.88 * hits[0]


@pytest.mark.parametrize(("share", "spread_seconds"), [(0.9, 0), (0.9, 600), (0.96, 0), (0.7, 0)])
def test_bulk_import_timestamps_keep_hit_count_of_untimed_fit(share, spread_seconds):
    log = generate_trend_log(rows=20_000, users=600).sort_values("time", ignore_index=True)
    log = log.drop_duplicates(["user", "item"], ignore_index=True)
    past, future = log[: len(log) * 9 // 10].copy(), log[len(log) * 9 // 10 :]
    count = int(share * len(past))
    offsets = np.random.default_rng(0).integers(spread_seconds + 1, size=count)
    past.loc[: count - 1, "time"] = past.time[count - 1] - pd.to_timedelta(offsets, "s")
    timed, untimed = (
        len(fit_model(x).recommend().merge(future, on=["user", "item"]))
        for x in (past, past.drop(columns="time"))
    )
    assert timed > 0.9 * untimed  # the hit counts vary by about 5% between seeds


def create_rows(item, time, count=60):
    return pd.DataFrame({"user": range(count), "item": item, "time": time})


@pytest.mark.filterwarnings("ignore:A full fit")
def test_update_rejects_misdated_export_and_accepts_multi_month_gap():
    model, end = fit_model(LOG, "trending", half_life=3.0), LOG.time.max()
    expected = model.recommend_for([], 3)
    for days in (366, 13_000):
        with pytest.raises(InputError, match="max_time_gap"):
            model.update(create_rows(900, end + days * DAY))
    pd.testing.assert_frame_equal(model.recommend_for([], 3), expected)
    assert model.update(create_rows(901, end + 200 * DAY)).recommend_for([], 1).item[0] == 901
    model.update(create_rows(902, end + 1500 * DAY), max_time_gap="none")
    assert model.recommend_for([], 1).item[0] == 902


def test_update_skips_few_misdated_rows_with_warning():
    model, end = fit_model(LOG, "trending", half_life=3.0), LOG.time.max()
    rows = pd.concat([create_rows(900, end + 4000 * DAY, 20), create_rows(901, end + DAY, 250)])
    with pytest.warns(UserWarning, match="20 rows with times"):
        model.update(rows)
    assert model.recommend_for([], 1).item[0] == 901 and 900 not in model.model.item_ids
    assert "20 dated far ahead" in model.notes[-1]


def test_update_rejects_future_timestamps():
    log = LOG.assign(time=LOG.time + (pd.Timestamp.now() - LOG.time.max()))
    with pytest.raises(InputError, match="in the future"):
        fit_model(log, "popular").update(create_rows(900, pd.Timestamp.now() + 40 * DAY))


def test_fit_rejects_large_misdated_export():
    log = pd.concat([LOG, create_rows(900, LOG.time.max() + 3650 * DAY, 900)])
    with pytest.raises(InputError, match="900 rows with times"):
        fit_model(log, "popular")
    assert 900 in fit_model(log, "popular", max_time_gap="none").model.item_ids


@pytest.mark.parametrize("seed", range(5))
def test_irregular_valid_timestamps_are_not_flagged(seed):
    rng = np.random.default_rng(seed)
    days = [
        rng.exponential(200, 5000),  # decaying activity
        np.append(
            rng.uniform(0, 400, 4000), rng.uniform(1200, 1500, 900)
        ),  # a long gap in activity
        np.append(np.zeros(9000), rng.uniform(900, 915, 300)),  # an old import, then live data
        np.append(np.zeros(9900), rng.uniform(0, 900, 100)),
        rng.uniform(0, 9000, 40),
    ][seed]
    assert find_misdated_rows(1.4e9 + days * 86_400, "the log") is None


@pytest.mark.parametrize(
    ("fit_times", "update_time"),
    [(SECONDS, 20200411), (LOG.time.dt.strftime("%Y%m%d").astype(int), 1586563200)],
)
def test_update_rejects_mismatched_time_unit(fit_times, update_time):
    with pytest.raises(InputError, match="another unit"):
        fit_model(LOG.assign(time=fit_times), "popular").update(create_rows(900, update_time))


@pytest.mark.parametrize("row_count", [1, 2, 5, 9, 12])
@pytest.mark.parametrize("split", [None, "time", "last", "leave-one-out"])
def test_fit_succeeds_on_log_too_small_for_validation(row_count, split):
    rows = np.arange(row_count)
    log = pd.DataFrame({"user": rows % 3, "item": rows % 5, "time": rows})
    model = Recommender(split=split, epochs=1, dim=4, progress=False).fit(log)
    assert len(model.positives()) == row_count
