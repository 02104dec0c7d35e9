"""Runs methods x backbones x seeds on one split, with the same search budget for each row."""

import dataclasses
import logging
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dclmdb_ext.evaluation.search import (
    CoordinateSearch,
    GridSearch,
    Parameters,
    SearchStrategy,
    run_search,
)
from dclmdb_ext.experiments.run_cache import RunCache, RunResult
from dclmdb_ext.experiments.search_space import build_search_space
from dclmdb_ext.methods import BaseMethod, find_method
from dclmdb_ext.pipeline.config import configure_method
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.training.trainer import DivergenceError

logger = logging.getLogger(__name__)

NO_BACKBONE = "-"


class MethodSpec(NamedTuple):
    """A method as the user names it, such as `dclmdb:beta=0.01`."""

    label: str
    method_name: str
    settings: dict[str, Any]


class RowSpec(NamedTuple):
    """The specification of one row of the comparison table, before training."""

    label: str
    method: type[BaseMethod]
    fixed_settings: dict[str, Any]
    seed_count: int


class SearchBudget(NamedTuple):
    max_trials: int
    l2_factors: Sequence[float] | None = None  # if set, a grid over l2 replaces the search

    def format_description(self) -> str:
        trials = f"{self.max_trials} trials over its own search space, including its defaults"
        if self.max_trials == 1:
            trials = "its default settings"
        if self.l2_factors:
            factors = ", ".join(f"{factor:g}" for factor in self.l2_factors)
            trials = f"trials of {factors} times its default l2"
        return f"Each row had {trials}, and chose its dial on validation unless it was given one."


@dataclasses.dataclass(frozen=True)
class ComparisonRow:
    """The test results of one method and backbone at its best settings."""

    label: str
    backbone: str
    runs: list[RunResult]  # one per seed
    average: str
    trial_count: int = 1

    def get_seed_values(self, metric: str, at_zero_dial: bool = False) -> list[float]:
        """Returns a test metric, such as "recall@20", for each seed."""
        results = (x.zero_dial_metrics if at_zero_dial else x.test_metrics for x in self.runs)
        return [metrics[self.average][metric] or 0.0 for metrics in results]

    def compute_mean(self, metric: str, at_zero_dial: bool = False) -> float:
        """Returns the mean of a test metric over seeds."""
        return statistics.fmean(self.get_seed_values(metric, at_zero_dial))

    def compute_user_means(self, metric: str) -> np.ndarray:
        """Returns each test user's mean of `metric` over seeds, with shape [test users]."""
        return np.mean([run.per_user[metric] for run in self.runs], 0, float)


def plan_rows(
    methods: Sequence[MethodSpec],
    backbones: Sequence[str | None],
    seed_counts: Sequence[int],
    shared_settings: Mapping[str, Any],
) -> list[RowSpec]:
    """Expands methods and backbones into distinct rows, and validates their settings.

    Args:
        methods: The methods to compare.
        backbones: The backbones to repeat them on; None is each method's default.
        seed_counts: One count, or one per backbone.
        shared_settings: Settings that apply to every row whose method has them.

    Returns:
        The rows, grouped by backbone.

    Raises:
        InputError: If a setting is invalid or applies to no row.
    """
    if len(seed_counts) not in (1, len(backbones)) or min(seed_counts) < 1:
        raise InputError(
            f"`seeds` must be one positive count, or one for each of the {len(backbones)} "
            f"backbones, got {list(seed_counts)}"
        )
    rows: dict[tuple[str, str | None], RowSpec] = {}
    unused_names = set(shared_settings)
    for backbone, seed_count in zip(backbones, [*seed_counts] * len(backbones), strict=False):
        shared = {**shared_settings, **({"backbone": backbone} if backbone else {})}
        for spec in methods:
            method = find_method(spec.method_name)
            names = method.get_setting_names(shared | spec.settings)
            settings = {"dial": "auto"} | {name: shared[name] for name in shared.keys() & names}
            settings |= spec.settings
            key = spec.label, method.build_settings(settings).to_dict().get("backbone")
            rows.setdefault(key, RowSpec(spec.label, method, settings, seed_count))
            unused_names -= names
    if unused_names:
        labels = ", ".join(spec.label for spec in methods)
        raise InputError(f"none of the methods {labels} has the setting {min(unused_names)!r}")
    return list(rows.values())


def run_rows(
    specs: Sequence[RowSpec], cache: RunCache, budget: SearchBudget, average: str
) -> list[ComparisonRow]:
    """Tunes each row on validation with the first seed, and then tests it with all seeds.

    Args:
        specs: The rows to run.
        cache: Trains the runs, or loads them.
        budget: The search budget of each row.
        average: "held-out" or "all".

    Returns:
        The rows that could run. The others are logged with the reason.
    """
    rows = []
    for spec in specs:
        try:
            rows.append(_run_row(spec, cache, budget, average))
        except (InputError, MemoryError) as error:
            logger.warning("skipped %s: %s", spec.label, error)
    return rows


def _run_row(spec: RowSpec, cache: RunCache, budget: SearchBudget, average: str) -> ComparisonRow:
    method = spec.method
    # Methods have different default goals, but all rows must be selected by the same one.
    settings = {"goal": "logged" if cache.split.is_intervened else "both"} | spec.fixed_settings
    defaults = method.resolve_defaults(
        configure_method(cache.split, method, settings).settings, cache.fold.train
    )

    def compute_score(parameters: Parameters) -> float:
        try:
            return cache.get_result(method, defaults.replace(**parameters)).validation_score
        except DivergenceError:
            return -math.inf

    strategy: SearchStrategy[Parameters]
    if budget.l2_factors is None:
        space = build_search_space(method, spec.fixed_settings, defaults)
        strategy, max_trials = CoordinateSearch(space, defaults.to_dict()), budget.max_trials
    else:
        is_tunable = getattr(defaults, "l2", None) and "l2" not in spec.fixed_settings
        grid = [{"l2": defaults.l2 * x} for x in budget.l2_factors] if is_tunable else [{}]
        strategy, max_trials = GridSearch(grid), len(grid)
    result = run_search(strategy, compute_score, max_trials)

    best = defaults.replace(**result.best.candidate)
    runs = [
        cache.get_result(method, best.replace(seed=best.seed + i)) for i in range(spec.seed_count)
    ]
    backbone = getattr(best, "backbone", NO_BACKBONE)
    return ComparisonRow(spec.label, backbone, runs, average, len(result.trials))
