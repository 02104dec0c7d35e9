"""The metrics of a run, as metrics.json stores them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dclmdb_ext.config.evaluation import EvaluationSettings
from dclmdb_ext.data.split import Split
from dclmdb_ext.evaluation.evaluator import Evaluator, sample_users
from dclmdb_ext.evaluation.intervals import compute_mean_interval
from dclmdb_ext.evaluation.next_click import NextClickSample
from dclmdb_ext.evaluation.result import EvaluationResult
from dclmdb_ext.methods import METHODS, Job
from dclmdb_ext.model.base_scorer import BaseScorer, Dial
from dclmdb_ext.ops import backend_name
from dclmdb_ext.pipeline.config import configure_method
from dclmdb_ext.pipeline.method_run import MethodRun
from dclmdb_ext.pipeline.workflow import FitWorkflow

PRIMARY_METRIC = "ndcg@20"


class RunMetrics:
    """Evaluates a model together with the popular and trending baselines."""

    def __init__(
        self, split: Split, settings: Mapping[str, Any], evaluation: EvaluationSettings, job: Job
    ) -> None:
        self._evaluation = evaluation
        names = ["popular"]
        names += ["trending"] * (split.event_log.times is not None)
        names += ["repeat"] * split.preprocessing.repeats
        self.baselines = {
            name: MethodRun(
                *configure_method(split, METHODS[name], {"goal": "logged"}),
                Job(job.runtime, job.device),
            )
            for name in names
        }
        empty_summary = EvaluationResult.create_empty(evaluation.cutoffs).compute_summary()
        self.values: dict[str, Any] = {
            "method": settings["method"],
            "backbone": settings.get("backbone"),
            "backend": backend_name(job.device),
            "device": str(job.device),
            "split": split.kind,
            "average": evaluation.average,
            "most_users": evaluation.most_users,
            "cutoffs": evaluation.cutoffs,
            **dict.fromkeys(("validation", "test", "popular"), empty_summary),
            "gains": {},
        }

    def add_part(
        self, part: str, evaluator: Evaluator, users: np.ndarray, scorer: BaseScorer, dial: Dial
    ) -> None:
        """Record the metrics on "validation" or "test", and the gain over each baseline."""
        settings = self._evaluation
        users = sample_users(users, settings.most_users, evaluator.process_group)
        result = evaluator.evaluate_scorer(scorer, dial, users, settings.cutoffs)
        self.values[part], self.values["gains"][part] = result.compute_summary(settings.average), {}
        is_compared = result.is_known if result.is_known.any() else ~result.is_known
        for name, baseline in self.baselines.items():
            is_test = part == "test"
            cutoffs = settings.cutoffs if is_test else [20]
            baseline_result = evaluator.evaluate_scorer(
                baseline.scorer, baseline.dial, users, cutoffs, is_test
            )
            if is_test:
                self.values[name] = baseline_result.compute_summary(settings.average)
            values, baseline_values = (
                x.per_user[PRIMARY_METRIC][is_compared] for x in (result, baseline_result)
            )
            self.values["gains"][part][name] = compute_mean_interval(
                values - baseline_values
            )._asdict() | {
                "model": float(values.mean()),
                "baseline": float(baseline_values.mean()),
                "users": len(values),
                "baseline_coverage": baseline_result.aggregates["coverage@20"],
            }

    def add_test(
        self, workflow: FitWorkflow, evaluator: Evaluator, scorer: BaseScorer, dial: Dial
    ) -> None:
        """Record the test metrics, plus next-click metrics if the test part is a later period."""
        self.add_part("test", evaluator, evaluator.users, scorer, dial)
        dataset, held_out = workflow.dataset, workflow.test_part
        if not held_out or held_out.event_log is None or dataset.split_kind == "leave-one-out":
            return
        sample = NextClickSample(dataset, held_out, self._evaluation.next_click_events)
        if sample.total_count:
            scorers = {"test": (scorer, dial)}
            scorers |= {name: (run.scorer, run.dial) for name, run in self.baselines.items()}
            for name, (scorer, dial) in scorers.items():
                lists = sample.rank_items(scorer, [dial], evaluator.create_backend())[0]
                self.values[name] = self.values[name] | sample.compute_metrics(lists)
