"""Resumable hyperparameter search with Optuna's TPE sampler, on the validation part only."""

import hashlib
import itertools
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import TrialState

from dclmdb_ext.data.split import Split
from dclmdb_ext.evaluation.search import Parameters, SearchSpace, Trial, run_search
from dclmdb_ext.experiments.code_digest import compute_package_digest, compute_plugin_digest
from dclmdb_ext.experiments.journal import open_journal
from dclmdb_ext.experiments.search_space import build_search_space
from dclmdb_ext.methods import Job
from dclmdb_ext.pipeline.config import FitConfig
from dclmdb_ext.pipeline.method_run import LAST_TRAINING_PART, MethodRun
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.training.trainer import DivergenceError

logger = logging.getLogger(__name__)

_FINISHED_STATES = (TrialState.COMPLETE, TrialState.PRUNED)


class TpeSearch:
    """A `SearchStrategy` that samples from an Optuna study, and records each trial in it."""

    def __init__(
        self, study: optuna.Study, space: SearchSpace, defaults: Mapping[str, Any]
    ) -> None:
        self._study = study
        self._distributions: dict[str, BaseDistribution] = {
            name: CategoricalDistribution(values) for name, values in space.choices.items()
        }
        for name, (low, high) in space.ranges.items():
            self._distributions[name] = (
                IntDistribution(round(low) or 1, round(high), log=True)
                if isinstance(defaults[name], int)
                else FloatDistribution(low, high, log=True)
            )

    def count_finished_trials(self) -> int:
        return len(self._study.get_trials(deepcopy=False, states=_FINISHED_STATES))

    def propose_candidate(self) -> Parameters:
        self._trial, self._steps = self._study.ask(self._distributions), itertools.count(1)
        return self._trial.params

    def report_intermediate_score(self, score: float) -> None:
        """Raises `optuna.TrialPruned` if the current trial should stop early."""
        self._trial.report(score, next(self._steps))
        if self._trial.should_prune():
            raise optuna.TrialPruned

    def record_score(self, score: float) -> None:
        values = ", ".join(
            f"{name} {value:.3g}" if isinstance(value, float) else f"{name} {value}"
            for name, value in self._trial.params.items()
        )
        if is_complete := math.isfinite(score):
            self._study.tell(self._trial, score)
        else:
            self._study.tell(self._trial, state=TrialState.PRUNED)
        outcome = f"{score:.4f}" if is_complete else "pruned"
        logger.info("trial %d: %s: %s", self.count_finished_trials(), values, outcome)


def tune_method(
    split: Split, plan: FitConfig, job: Job, journal_path: Path, max_trials: int, timeout: float
) -> Trial[Parameters]:
    """Adds trials to a journal until it has `max_trials`, or `timeout` expires.

    Args:
        split: The data. Its test part is not read.
        plan: The method and its fixed settings.
        job: The device and the runtime settings.
        journal_path: The journal to create or resume. The caller must lock its directory.
        max_trials: The total number of trials, including those of earlier runs.
        timeout: The number of seconds after which no further trial starts.

    Returns:
        The best trial, including those of earlier runs.

    Raises:
        InputError: If there is nothing to tune, the journal belongs to another search, or every
            trial diverges.
    """
    if (fold := split.build_dataset(LAST_TRAINING_PART, validated=True)).validation is None:
        raise InputError(
            f"tuning needs validation data, but the split has none: {split.describe()}"
        )
    method, settings = plan.resolve_method(split)
    defaults = method.resolve_defaults(settings, fold.train)
    space = build_search_space(method, plan.method_settings, defaults)
    if not (names := [*space.choices, *space.ranges]):
        raise InputError(
            f"nothing to tune: `method={settings.method!r}` has no searchable setting that is not "
            "fixed"
        )

    code_digest = compute_package_digest() + compute_plugin_digest(method, settings)
    study = _open_study(journal_path, split.fingerprint, settings.to_dict(), code_digest)
    if not study.get_trials(states=[TrialState.COMPLETE, TrialState.WAITING]):
        study.enqueue_trial({name: getattr(defaults, name) for name in names})
    strategy = TpeSearch(study, space, defaults.to_dict())

    def compute_score(parameters: Parameters) -> float:
        workflow = MethodRun(method, settings.replace(**parameters), job)
        try:
            workflow.fit(fold, on_score=strategy.report_intermediate_score)
        except (DivergenceError, optuna.TrialPruned):
            return -math.inf
        return workflow.validation_score or 0.0

    run_search(strategy, compute_score, max_trials - strategy.count_finished_trials(), timeout)
    if not study.get_trials(states=[TrialState.COMPLETE]):
        trial_count = strategy.count_finished_trials()
        raise InputError(f"all {trial_count} trials diverged; set a lower `lr`")
    return Trial(study.best_params, study.best_value)


def _open_study(
    path: Path, fingerprint: str, settings: dict[str, Any], code_digest: str
) -> optuna.Study:
    """Opens the journal's study for the current code digest. Other studies stay in the journal."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    storage = open_journal(path)
    study_name = f"dclmdb-{hashlib.sha256(code_digest.encode()).hexdigest()[:16]}"
    summaries = optuna.get_all_study_summaries(storage)
    for summary in summaries:
        stored_fingerprint, stored = summary.user_attrs.get("identity", [fingerprint, {}])
        changes = [
            f"{name}={stored[name]!r}, not {value!r}"
            for name, value in settings.items()
            if stored.get(name, value) != value
        ]
        if changes or stored_fingerprint != fingerprint:
            difference = changes[0] if changes else "another split of the data"
            raise InputError(
                f"cannot resume {path}: the journal was created with {difference}; choose "
                "another `out`"
            )
    if summaries and all(summary.study_name != study_name for summary in summaries):
        logger.info("the code has changed since the trials in %s, so the search restarts", path)
        if previous := summaries[-1].best_trial:
            logger.info("their best score was %.4f, with %s", previous.value, previous.params)

    study = optuna.create_study(
        storage=storage,
        study_name=study_name,
        direction="maximize",
        load_if_exists=True,
        # With a decaying learning rate, early validation scores do not predict the final one.
        pruner=optuna.pruners.MedianPruner(n_startup_trials=4, n_warmup_steps=5),
    )
    study.set_user_attr("identity", [fingerprint, settings])
    for interrupted in study.get_trials(states=[TrialState.RUNNING]):
        study.tell(interrupted.number, state=TrialState.FAIL)
    # Offsetting the seed stops a resumed search from sampling its first trials again.
    seed = (settings["seed"] + len(study.trials)) % 2**32
    study.sampler = optuna.samplers.TPESampler(n_startup_trials=6, seed=seed)
    return study
