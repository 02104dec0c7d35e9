"""Trains and tests one configuration of a comparison, and caches the result on disk."""

import contextlib
import dataclasses
import hashlib
import json
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dclmdb_ext.config.evaluation import AVERAGES
from dclmdb_ext.data.split import Split
from dclmdb_ext.data.splitting import Part
from dclmdb_ext.evaluation.evaluator import (
    build_dial_curve,
    build_dial_sweep,
    sample_users,
)
from dclmdb_ext.evaluation.metrics import Metrics
from dclmdb_ext.experiments.code_digest import compute_package_digest, compute_plugin_digest
from dclmdb_ext.methods import BaseMethod, Job
from dclmdb_ext.model.base_scorer import Dial
from dclmdb_ext.ops import backend_name
from dclmdb_ext.pipeline.method_run import LAST_TRAINING_PART, MethodRun
from dclmdb_ext.pipeline.workflow import FitWorkflow
from dclmdb_ext.runtime.array_files import read_arrays, write_arrays
from dclmdb_ext.runtime.errors import InputError

logger = logging.getLogger(__name__)

IOU_CUTOFFS = (10, 20, 30, 40, 50, 75, 100)
# Per-user values and dial curves are always cached at these cutoffs, so changing the primary cutoff
# to one of them needs no retraining.
_COMMON_PRIMARY_CUTOFFS = (10, 20)
_MAX_CURVE_USERS = 32768
_FILE_KIND = "cell"


@dataclasses.dataclass(frozen=True)
class RunResult:
    """The outcome of one training run. Metrics are keyed by average: "held-out" or "all"."""

    settings: dict[str, Any]
    validation_score: float
    dial: float
    test_metrics: dict[str, Metrics]
    zero_dial_metrics: dict[str, Metrics]
    dial_curves: dict[str, list[dict[str, float]]]  # keyed by average and cutoff, as "all@20"
    seconds: float
    best_epoch_record: dict[str, float]
    per_user: dict[str, np.ndarray]  # test metrics and "is_known", each of shape [test users]


class RunCache:
    """Returns the result of a run from `directory`, and trains it first if it is not there."""

    def __init__(self, directory: Path, split: Split, job: Job, cutoffs: Sequence[int]) -> None:
        """The first of `cutoffs` is the primary cutoff, used for significance tests and plots."""
        if not (split.sizes[Part.TEST] and split.sizes[Part.VALIDATION]):
            raise InputError(
                "a comparison needs validation and test data, got "
                f"{split.sizes[Part.VALIDATION]:,} and {split.sizes[Part.TEST]:,} positives"
            )
        self.split, self.fold = split, split.build_dataset(LAST_TRAINING_PART, validated=True)
        self._directory, self._job = directory, job
        self._cutoffs = sorted({5, *IOU_CUTOFFS, *cutoffs})
        self._primary_cutoffs = sorted({*_COMMON_PRIMARY_CUTOFFS, cutoffs[0]})
        self._shared_key = {
            "split": [split.fingerprint, split.kind],
            "package": compute_package_digest(),
            "runtime": [job.device.type, backend_name(job.device), job.runtime.route],
            "cutoffs": [self._cutoffs, self._primary_cutoffs],
        }
        self._plugin_digests: dict[str, str] = {}

    def get_result(self, method: type[BaseMethod], settings: Any) -> RunResult:
        """Returns the result of `method` with its completed `settings`.

        Raises:
            InputError: If the method cannot train on this split.
            Diverged: If the loss is not finite.
        """
        path = self._directory / f"{self._compute_key(method, settings)}.safetensors"
        with contextlib.suppress(InputError):  # a missing or damaged file is a cache miss
            return _load_result(path)
        record = vars(self._train_and_test(method, settings)).copy()
        write_arrays(path, _FILE_KIND, record.pop("per_user"), record)
        names = (*method.search_choices, *method.search_factors)
        values = [f"{name} {getattr(settings, name)}" for name in names if hasattr(settings, name)]
        description = ", ".join([settings.method, f"seed {settings.seed}", *values])
        logger.info("%s: validation %.4f", description, record["validation_score"])
        return _load_result(path)

    def _compute_key(self, method: type[BaseMethod], settings: Any) -> str:
        # Hash each plugin once, so that editing its file mid-run cannot change the loaded code's
        # key.
        values = settings.to_dict()
        components = repr([method, values.get("base"), values.get("backbone")])
        if components not in self._plugin_digests:
            self._plugin_digests[components] = compute_plugin_digest(method, settings)
        key = self._shared_key | {"settings": values, "plugin": self._plugin_digests[components]}
        return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:20]

    def _train_and_test(self, method: type[BaseMethod], settings: Any) -> RunResult:
        run, start = MethodRun(method, settings, self._job), time.perf_counter()
        workflow = FitWorkflow(self.split, self._job, settings.refit)
        workflow.fit_runs(run, dataset=self.fold)
        if not (evaluator := workflow.refit_for_test(run)):
            raise InputError("the test part has 0 positives that are not in the training data")
        seconds, first_fit = time.perf_counter() - start, run.first_fit
        scorer, dial, users = run.scorer, run.dial, evaluator.users
        cutoffs = self._primary_cutoffs
        test = evaluator.evaluate_scorer(scorer, dial, users, self._cutoffs)
        zero_dial = (
            evaluator.evaluate_scorer(scorer, Dial(), users, cutoffs) if dial.gamma else test
        )
        sweep = evaluator.sweep_dials(
            scorer, build_dial_sweep(dial), sample_users(users, _MAX_CURVE_USERS), cutoffs
        )
        per_user: dict[str, np.ndarray] = {}
        for k in cutoffs:
            per_user |= {name: test.per_user[name] for name in (f"recall@{k}", f"ndcg@{k}")}
            per_user[f"recall@{k} at dial 0"] = zero_dial.per_user[f"recall@{k}"]
        history = first_fit.history
        return RunResult(
            settings=settings.to_dict() | first_fit.choices,
            validation_score=run.validation_score or 0.0,
            dial=dial.gamma,
            test_metrics={average: test.compute_summary(average) for average in AVERAGES},
            zero_dial_metrics={average: zero_dial.compute_summary(average) for average in AVERAGES},
            dial_curves={
                f"{x}@{k}": build_dial_curve(sweep, x, k) for x in AVERAGES for k in cutoffs
            },
            seconds=seconds,
            best_epoch_record=history[first_fit.best_epoch - 1] if history else {},
            per_user={name: values.astype(np.float32) for name, values in per_user.items()}
            | {"is_known": test.is_known.astype(np.uint8)},
        )


def _load_result(path: Path) -> RunResult:
    contents = read_arrays(path, _FILE_KIND)
    return RunResult(**contents.record, per_user=contents.arrays)
