"""Times the package and its baselines in interleaved rounds, so that noise affects all equally.

pytest-benchmark times the package. The baselines' times and the ratios go into its `extra_info`.
"""

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from dclmdb_ext.reporting.terminal import format_table

ROUND_SECONDS, TOTAL_SECONDS, MAX_CALLS_PER_ROUND = 0.1, 3, 1000


class Workload(NamedTuple):
    function: Callable[[], Any]
    fraction: float = 1  # the fraction of the full job that one call performs
    context: Callable[[], Any] = contextlib.nullcontext  # entered once per round, and not timed

    def time_calls(self, call_count):
        """Returns the seconds of each call, extrapolated to the full job."""
        with self.context():
            return [time_call(self.function) / self.fraction for _ in range(call_count)]


def call_and_synchronize(function):
    function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def time_call(function):
    start = time.perf_counter()
    call_and_synchronize(function)
    return time.perf_counter() - start


class Comparison:
    """Times one test's workloads, and collects its rows of the speedup table."""

    def __init__(self, benchmark, is_smoke_run):
        self._benchmark, self._is_smoke_run = benchmark, is_smoke_run
        self.rows = benchmark.extra_info["rows"] = []

    def run_rounds(self, label, function, baselines, target=None, *, limit=None, rounds=None):
        """Times `function` and each baseline, and adds a row for each baseline.

        Args:
            label: The name of the workload.
            function: The package's implementation.
            baselines: Functions or `Workload`s, by name.
            target: The minimum speedup over the fastest baseline, or a dict with one per name.
            limit: The maximum time of `function`, in seconds.
            rounds: A fixed round count for long jobs, which are then not warmed up.
        """
        baselines = {
            name: x if isinstance(x, Workload) else Workload(x) for name, x in baselines.items()
        }
        workloads = [Workload(function), *baselines.values()]
        rounds, (call_count, *baseline_call_counts) = self._plan_rounds(workloads, rounds)
        samples, call_indices = {name: [] for name in baselines}, itertools.count()

        def time_baselines():
            if next(call_indices) % call_count == 0:
                for name, count in zip(baselines, baseline_call_counts, strict=True):
                    samples[name] += baselines[name].time_calls(count)

        self._benchmark.pedantic(
            lambda: call_and_synchronize(function), setup=time_baselines, rounds=rounds * call_count
        )
        seconds = self._benchmark.stats["median"]
        medians = {name: statistics.median(times) for name, times in samples.items()}
        if not isinstance(target, dict):
            target = {min(medians, key=medians.get, default=None): target}
        for name, baseline_seconds in medians.items():
            self.add_row(label, name, seconds, baseline_seconds, target.get(name))
        if limit:
            self.add_row(label, "the time limit", seconds, limit, 1)

    def _plan_rounds(self, workloads, rounds):
        """Returns the round count, and each workload's call count per round."""
        if rounds or self._is_smoke_run:
            return 1 if self._is_smoke_run else rounds, [1] * len(workloads)
        durations = [max(x.time_calls(2)[1] * x.fraction, 1e-7) for x in workloads]
        counts = [max(1, min(int(ROUND_SECONDS / x), MAX_CALLS_PER_ROUND)) for x in durations]
        round_seconds = sum(x * count for x, count in zip(durations, counts, strict=True))
        return max(3, min(int(TOTAL_SECONDS / round_seconds), 9)), counts

    def add_row(self, label, baseline, seconds, baseline_seconds, target=None):
        """Adds a row for times that the caller measured."""
        row = {"work": label, "against": baseline, "ours": seconds, "theirs": baseline_seconds}
        self.rows.append(row | {"ratio": baseline_seconds / seconds, "target": target})

    def add_recalls(self, recall, baseline_recall):
        """Adds the Recall@20 of the package and of the baseline to every row."""
        for row in self.rows:
            row |= {"our_recall": float(recall), "their_recall": float(baseline_recall)}


def format_duration(seconds):
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} us"


def format_results(rows):
    def format_cells(row):
        target, ratio = row["target"], row["ratio"]
        return [
            row["work"],
            row["against"],
            format_duration(row["ours"]),
            format_duration(row["theirs"]),
            f"{ratio:.2f}x",
            "" if target is None else f"{target:.3g}x {'met' if ratio >= target else 'MISSED'}",
            f"{row['our_recall']:.4f}, {row['their_recall']:.4f}" if "our_recall" in row else "",
        ]

    header = ["workload", "baseline", "time", "baseline time", "ratio", "target", "Recall@20"]
    return format_table([header, *map(format_cells, rows)], label_column_count=2)
