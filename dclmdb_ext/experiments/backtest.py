"""Replays a log in rolling periods: each is predicted from the rows before it."""

import dataclasses
import logging
from typing import Any, NamedTuple

import numpy as np

from dclmdb_ext.data.history import build_history
from dclmdb_ext.data.ids import IdIndex
from dclmdb_ext.data.interactions import count_occurrences
from dclmdb_ext.data.recency import subtract_times
from dclmdb_ext.data.split import Split
from dclmdb_ext.data.split_builder import draw_split
from dclmdb_ext.data.time_checks import infer_time_unit
from dclmdb_ext.evaluation.evaluator import sample_users
from dclmdb_ext.evaluation.future_rows import GroundTruth, measure_model
from dclmdb_ext.evaluation.intervals import compute_mean_interval
from dclmdb_ext.inference.model import Model
from dclmdb_ext.pipeline.config import FitConfig
from dclmdb_ext.pipeline.fitting import fit_model
from dclmdb_ext.pipeline.live_events import SECONDS_PER_DAY, convert_to_epoch_seconds
from dclmdb_ext.pipeline.updates import learn_split_rows
from dclmdb_ext.runtime.durations import parse_duration
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.training.job import Job

logger = logging.getLogger(__name__)

MODEL, BASELINES = "model", ("repeat", "trending")
MAX_PERIOD_COUNT, _MAX_USER_COUNT = 1000, 20_000


class BacktestPlan(NamedTuple):
    period_count: int
    period: str  # such as "7d", or a number in the unit of the log's times
    strategy: str  # "update", "refit" or "frozen"
    k: int


class _PeriodScores(NamedTuple):
    users: np.ndarray  # indices in the whole log
    ndcg: dict[str, np.ndarray]  # by method, for each of `users`


def run_backtest(log: Split, plan: BacktestPlan, config: FitConfig, job: Job) -> dict[str, Any]:
    """Measures a method and the baselines on each of the log's last periods.

    Args:
        log: All rows. Their split part labels are ignored.
        plan: The periods, and the strategy for refreshing the model between them.
        config: The settings of each fit. The baselines are always refitted.
        job: The device to run on.

    Returns:
        A JSON record with each period's NDCG and coverage, and the paired gains.

    Raises:
        InputError: If the log has no times, is too short, or has no known user in any period.
    """
    periods, starts = _assign_periods(log, plan)
    records, scores, model, learnt_period = [], [], None, 0
    for period, start in enumerate(starts):
        past, ground_truth = (
            _select_rows(log, periods < period),
            _find_targets(log, periods, period),
        )
        logger.info("Period %d, from %s: %d users", period + 1, start, len(ground_truth.user_ids))
        records.append({"start": start, "users": len(ground_truth.user_ids)})
        if not len(ground_truth.user_ids):
            continue
        split = draw_split(past, config.data, np.random.default_rng(config.seed), False, "the log")
        if model is None or plan.strategy == "refit":
            model = fit_model(split, config, job, with_test=False).model
        elif plan.strategy == "update":
            is_new = (periods >= learnt_period) & (periods < period)
            model = learn_split_rows(model, log, is_new, config.runtime)
        learnt_period = period
        models = {MODEL: model} | {
            name: _fit_baseline(name, split, config, job) for name in BASELINES
        }
        results = {
            name: measure_model(x, ground_truth, plan.k, config.runtime)
            for name, x in models.items()
        }
        users = IdIndex(log.user_ids, "user").find_indices(ground_truth.user_ids)
        scores.append(_PeriodScores(users, {name: x.ndcg for name, x in results.items()}))
        records[-1] |= _summarize_scores(scores[-1:])
        records[-1]["coverage"] = {name: x.coverage for name, x in results.items()}
    if model is None:
        raise InputError(
            f"cannot backtest with `period={plan.period!r}`: no period has a user with positives "
            "both in and before it"
        )
    summary = {"method": model.settings["method"], "strategy": plan.strategy, "k": plan.k}
    return summary | {"period": plan.period, "periods": records, "all": _summarize_scores(scores)}


def _assign_periods(log: Split, plan: BacktestPlan) -> tuple[np.ndarray, list[str]]:
    """Returns each row's period index, and each period's start.

    The index is negative for a row before the first period.
    """
    if (times := log.event_log.times) is None:
        raise InputError(
            "a backtest needs timestamps, but the log has none; set `time_column` to their column"
        )
    unit = infer_time_unit(times)
    if unit.day_length and not unit.is_epoch:  # YYYYMMDD numbers
        import pandas as pd

        times = pd.to_datetime(times.astype(np.int64), format="%Y%m%d").to_numpy()
        unit = infer_time_unit(times)
    if unit.day_length:
        seconds = parse_duration(plan.period, "period")
        length = seconds * unit.day_length / SECONDS_PER_DAY
    elif not (plan.period.replace(".", "", 1).isdecimal() and (length := float(plan.period))):
        raise InputError(
            f"the log's times are plain numbers such as {times[0]}, so `period` must be a positive "
            f"number in their unit, got {plan.period!r}"
        )
    end = times[[times.argmax()]]
    ages = subtract_times(end, times) / length
    periods = (
        plan.period_count - 1 - np.floor(np.minimum(ages + 1e-9, MAX_PERIOD_COUNT)).astype(int)
    )
    if not log.event_log.mark_positives(log.preprocessing)[periods < 0].any():
        raise InputError(
            f"the log spans {ages.max():.1f} periods of {plan.period}, so "
            f"`periods={plan.period_count}` leaves no earlier rows to fit on"
        )
    counts = np.arange(plan.period_count, 0, -1)
    if not unit.day_length:
        return periods, [f"{x:.10g}" for x in end - counts * length]
    end_seconds = convert_to_epoch_seconds(end, unit)
    starts = (end_seconds - counts * seconds).astype(np.int64).astype("M8[s]")
    return periods, [str(x).replace("T", " ").removesuffix(" 00:00:00") for x in starts]


def _select_rows(log: Split, mask: np.ndarray) -> Split:
    """Returns the selected rows, without the users and items that occur only in later rows."""
    rows = log.event_log.select(mask)
    users = np.flatnonzero(np.diff(rows.indptr))
    is_known = count_occurrences(rows.items, len(log.item_ids)) > 0
    rows = rows.take_users(users)
    return dataclasses.replace(
        log,
        event_log=rows._replace(items=(is_known.cumsum(dtype=np.int32) - 1)[rows.items]),
        labels=np.zeros(len(rows.items), np.uint8),
        user_ids=log.user_ids[users],
        item_ids=log.item_ids[is_known],
        titles=None if log.titles is None else log.titles[is_known],
    )


def _find_targets(log: Split, periods: np.ndarray, period: int) -> GroundTruth:
    """Returns the period's positives for users with earlier positives, minus excluded items."""
    history = build_history(log.event_log.select(periods < period), log.preprocessing)
    targets = build_history(log.event_log.select(periods == period), log.preprocessing).positives
    targets = targets.drop_values().select(~history.excluded_items.contains(targets))
    users = np.flatnonzero(
        (targets.count_per_user() > 0) & (history.positives.count_per_user() > 0)
    )
    ground_truth = GroundTruth(targets, log.user_ids, log.item_ids)
    return ground_truth.take_users(sample_users(users, _MAX_USER_COUNT))


def _fit_baseline(name: str, split: Split, config: FitConfig, job: Job) -> Model:
    settings = config.data.to_dict() | config.runtime.to_dict() | {"method": name, "goal": "logged"}
    return fit_model(split, FitConfig(settings), job, with_test=False).model


def _summarize_scores(scores: list[_PeriodScores]) -> dict[str, Any]:
    """Summarises the scores, averaging per user first because a user's periods are correlated."""
    users = np.unique(np.concatenate([x.users for x in scores]), return_inverse=True)[1]
    means = {
        name: np.bincount(users, np.concatenate([x.ndcg[name] for x in scores]))
        / np.bincount(users)
        for name in scores[0].ndcg
    }
    return {
        "users": len(means[MODEL]),
        "ndcg": {name: float(values.mean()) for name, values in means.items()},
        "gains": {x: compute_mean_interval(means[MODEL] - means[x])._asdict() for x in BASELINES},
    }
