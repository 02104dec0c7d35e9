"""The records of a comparison: means over seeds, bootstrap intervals and paired tests."""

import json
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.stats

from dclmdb_ext.evaluation.intervals import compute_mean_interval
from dclmdb_ext.experiments.comparison import NO_BACKBONE, ComparisonRow

Record = dict[str, Any]  # one row of table.csv

BASELINE_LABEL, CONTROL_LABEL = "bpr", "bpr-pnsm"
SIGNIFICANCE_LEVEL = 0.05
USER_GROUPS = ("known", "new")
_GROUP_METRICS = ("recall", "hr", "ndcg")
_METRICS = (*_GROUP_METRICS, "iou", "balanced_recall", "coverage", "precision", "map", "mrr")


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Returns the Holm-Bonferroni adjusted p-values, in the order of `p_values`."""
    order = np.argsort(p_values)
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    return np.minimum(np.maximum.accumulate(scaled), 1)[np.argsort(order)].tolist()


def build_records(rows: Sequence[ComparisonRow], cutoffs: Sequence[int]) -> list[Record]:
    """Summarises each row, and tests it against the others.

    Args:
        rows: The results, all on the same test users.
        cutoffs: The list lengths to report. Intervals and tests use the first.

    Returns:
        One record per row. `rival` is the best other row with the same backbone or with no
        backbone, and `wins` is whether the row is significantly better than `rival`. Keys that
        start with "known " contain the same values for known users only.
    """
    is_known = rows[0].runs[0].per_user["is_known"].astype(bool)
    recalls = [row.compute_user_means(f"recall@{cutoffs[0]}") for row in rows]
    tests = _run_paired_tests(rows, recalls)
    known_tests = _run_paired_tests(rows, [values[is_known] for values in recalls])
    baselines = {row.backbone: row for row in rows if row.label == BASELINE_LABEL}
    records = []
    for row, test, known_test in zip(rows, tests, known_tests, strict=True):
        baseline = baselines.get(row.backbone) or next(iter(baselines.values()), None)
        records.append(
            _summarize_metrics(row, None if baseline is row else baseline, cutoffs)
            | test
            | _summarize_user_groups(row, is_known, cutoffs)
            | {f"known {name}": value for name, value in known_test.items()}
        )
    return records


def _run_paired_tests(rows: Sequence[ComparisonRow], recalls: Sequence[np.ndarray]) -> list[Record]:
    """Tests each row against the best other row and the control, with one Holm correction."""
    totals = [float(values.sum()) for values in recalls]
    opponents = []
    for index, row in enumerate(rows):
        others = {i: other for i, other in enumerate(rows) if i != index}
        peers = [
            i for i, x in others.items() if len({x.backbone, row.backbone} - {NO_BACKBONE}) < 2
        ]
        controls = (
            i for i, x in others.items() if (x.backbone, x.label) == (row.backbone, CONTROL_LABEL)
        )
        opponents.append((max(peers, key=totals.__getitem__, default=None), next(controls, None)))
    pairs = sorted(
        {(min(i, j), max(i, j)) for i, both in enumerate(opponents) for j in both if j is not None}
    )
    raw_p_values = [_compute_paired_p_value(recalls[i], recalls[j]) for i, j in pairs]
    p_values: dict[tuple[int, int | None], float] = {}
    for (i, j), p_value in zip(pairs, apply_holm_correction(raw_p_values), strict=True):
        p_values[i, j] = p_values[j, i] = p_value
    return [
        {
            "rival": None if best is None else rows[best].label,
            "p_rival": p_values.get((index, best)),
            "p_control": p_values.get((index, control)),
            "wins": best is not None
            and totals[index] > totals[best]
            and p_values[index, best] < SIGNIFICANCE_LEVEL,
        }
        for index, (best, control) in enumerate(opponents)
    ]


def _compute_paired_p_value(first: np.ndarray, second: np.ndarray) -> float:
    """Returns the p-value of a two-sided paired t-test over users."""
    if len(first) < 2 or (first == second).all():
        return 1.0
    return float(scipy.stats.ttest_rel(first, second).pvalue)


def _summarize_metrics(
    row: ComparisonRow, baseline: ComparisonRow | None, cutoffs: Sequence[int]
) -> Record:
    seed_count, k = len(row.runs), cutoffs[0]
    record: Record = {"backbone": row.backbone, "method": row.label, "seeds": seed_count}
    for metric in (f"{name}@{cutoff}" for cutoff in cutoffs for name in _METRICS):
        values = row.get_seed_values(metric)
        record[metric] = statistics.fmean(values)
        record[f"{metric} sd"] = statistics.stdev(values) if seed_count > 1 else None
    for cutoff in cutoffs:
        reference = baseline and baseline.compute_mean(f"recall@{cutoff}")
        record[f"imp@{cutoff}"] = record[f"recall@{cutoff}"] / reference - 1 if reference else None
    for metric in (f"recall@{k}", f"ndcg@{k}", f"coverage@{k}"):
        record[f"{metric} at dial 0"] = row.compute_mean(metric, at_zero_dial=True)
    for metric in (f"recall@{k}", f"ndcg@{k}", f"recall@{k} at dial 0"):
        user_values = row.compute_user_means(metric)
        # With average="all", users without a test item lower the mean by a constant factor.
        scale = record[metric] / user_values.mean() if user_values.any() else 1
        interval = compute_mean_interval(user_values * scale)
        record |= {f"{metric} low": interval.low, f"{metric} high": interval.high}
        gain = baseline and compute_mean_interval(
            (user_values - baseline.compute_user_means(metric)) * scale
        )
        names = (f"{metric} gain{suffix}" for suffix in ("", " low", " high"))
        record |= zip(names, gain or [None] * 3, strict=True)
    first_run = row.runs[0]
    return record | {
        "dial": first_run.dial,
        "trials": row.trial_count,
        "seconds": statistics.fmean(run.seconds for run in row.runs),
        "l2": first_run.settings.get("l2"),
        **{name: first_run.best_epoch_record.get(name) for name in ("active_u", "active_i")},
        "settings": json.dumps(first_run.settings),
    }


def _summarize_user_groups(
    row: ComparisonRow, is_known: np.ndarray, cutoffs: Sequence[int]
) -> Record:
    record: Record = {}
    for group, is_member in zip(USER_GROUPS, (is_known, ~is_known), strict=True):
        record[f"{group} users"] = user_count = int(is_member.sum())
        for metric in (f"{name}@{k}" for k in cutoffs for name in _GROUP_METRICS):
            mean = row.compute_mean(f"{group}_{metric}") if user_count else None
            record[f"{group} {metric}"] = mean
    return record
