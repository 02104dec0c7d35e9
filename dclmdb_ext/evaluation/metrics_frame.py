"""Builds the DataFrame that `measure` returns."""

import numpy as np
import pandas as pd

from dclmdb_ext.evaluation.intervals import compute_mean_interval
from dclmdb_ext.evaluation.result import EvaluationResult

_AGGREGATES_WITHOUT_TRAINING = ("coverage", "gini")


def build_metrics_frame(
    result: EvaluationResult, baseline: EvaluationResult | None, average: str, has_training: bool
) -> pd.DataFrame:
    """Tabulates metrics with their bootstrap intervals.

    Args:
        result: The metrics of the lists.
        baseline: The metrics of other lists on the same users, for a paired difference.
        average: "held-out" or "all".
        has_training: Whether the metrics that need item popularity are defined.

    Returns:
        One row per metric. An aggregate metric, such as coverage, has NaN for its interval.
    """
    values = result.compute_summary(average)
    baseline_values = baseline.compute_summary(average) if baseline else {}
    rows = {}
    for name, value in values.items():
        is_per_user = name in result.per_user
        is_defined = has_training or is_per_user or name.startswith(_AGGREGATES_WITHOUT_TRAINING)
        if value is None or "@" not in name or not is_defined:
            continue
        if name.startswith("known_") and values[name.replace("known_", "new_")] is None:
            continue  # would duplicate the metric over all users
        includes_all_users = average == "all" and is_per_user and not name.startswith("iou")
        scale = len(result.is_known) / result.population_size if includes_all_users else 1
        user_values = _get_user_values(result, name)
        rows[name] = [value, *_compute_bounds(user_values, scale)]
        if baseline and (baseline_value := baseline_values[name]) is not None:
            differences = (
                None if user_values is None else user_values - _get_user_values(baseline, name)
            )
            rows[name] += [baseline_value, value - baseline_value]
            rows[name] += _compute_bounds(differences, scale)
    columns = ["value", "low", "high"]
    if baseline:
        columns += ["against", "difference", "difference_low", "difference_high"]
    return pd.DataFrame.from_dict(rows, orient="index", columns=columns).rename_axis("metric")


def _get_user_values(result: EvaluationResult, name: str) -> np.ndarray | None:
    """Returns the per-user values of the metric `name`, or None if it is an aggregate."""
    group, _, metric = name.partition("_")
    if group in ("known", "new") and metric in result.per_user:
        return result.per_user[metric][result.is_known == (group == "known")]
    return result.per_user.get(name)


def _compute_bounds(values: np.ndarray | None, scale: float) -> list[float]:
    if values is None:
        return [np.nan, np.nan]
    interval = compute_mean_interval(values)
    return [interval.low * scale, interval.high * scale]
