"""Fits a model on a split, and computes its metrics."""

import dataclasses
import logging
import time
from typing import Any, NamedTuple

import numpy as np

from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.data.split import Split
from dclmdb_ext.data.splitting import Part
from dclmdb_ext.evaluation.evaluator import (
    Evaluator,
    build_dial_curve,
    build_dial_sweep,
    sample_users,
)
from dclmdb_ext.inference.model import Model, TrainingProvenance
from dclmdb_ext.methods import Job
from dclmdb_ext.pipeline.attributes import select_user_attributes
from dclmdb_ext.pipeline.cold_start import attach_catalogue
from dclmdb_ext.pipeline.config import FitConfig
from dclmdb_ext.pipeline.indexing import add_search_indexes
from dclmdb_ext.pipeline.method_run import LAST_TRAINING_PART, MethodRun
from dclmdb_ext.pipeline.run_metrics import RunMetrics
from dclmdb_ext.pipeline.workflow import FitWorkflow

logger = logging.getLogger(__name__)

_MAX_CURVE_USERS = 2048
# Each user is scored against every item, so a larger catalogue is validated on fewer users.
_MAX_VALIDATION_SCORES, _MIN_VALIDATION_USERS = 1 << 32, 4096


class FitResult(NamedTuple):
    model: Model
    metrics: dict[str, Any]


def fit_model(split: Split, config: FitConfig, job: Job, with_test: bool = True) -> FitResult:
    """Fit, select on validation, test if `with_test`, and refit for the saved model."""
    run = MethodRun(*config.resolve_method(split), job)
    workflow = FitWorkflow(split, job, bool(run.settings.refit), log_refits=True)
    metrics = RunMetrics(split, run.settings.to_dict(), config.evaluation, job)
    start_time = time.perf_counter()
    logger.info("The method is %s.", run.settings.method)

    has_selection = with_test or run.needs_validation or split.validation_is_given
    if has_selection or workflow.final_part == LAST_TRAINING_PART:
        _add_validation_metrics(metrics, run, workflow.fit_runs(run, *metrics.baselines.values()))
    else:
        workflow.fit_on_final_parts(run)
    validation_user_ids = _get_known_validation_ids(run, workflow.dataset.user_ids)
    metrics.values["seconds"] = time.perf_counter() - start_time
    for note in run.first_fit.notes:
        logger.info("%s", note)

    tested_scorer, tested_shape = None, None
    if with_test and split.sizes[Part.TEST]:
        if evaluator := workflow.refit_for_test(run, *metrics.baselines.values()):
            metrics.add_test(workflow, evaluator, run.scorer, run.dial)
        del evaluator
        if workflow.final_part > run.part:
            tested_scorer, tested_shape = run.scorer, workflow.dataset.shape
    metrics.baselines.clear()
    workflow.refit_on_final_parts(run)

    dataset, settings = workflow.dataset, run.settings.to_dict() | run.first_fit.choices
    model = Model(
        scorer=run.scorer,
        dial=run.dial,
        history=dataset.history,
        user_ids=dataset.user_ids,
        item_ids=dataset.item_ids,
        settings=settings,
        provenance=TrainingProvenance(
            sources=split.sources,
            settings=config.data.to_dict(),
            fingerprint=split.fingerprint,
            has_test=bool(split.sizes[Part.TEST]),
            tested_part=int(workflow.tested_part),
            tested_scorer=tested_scorer,
            tested_shape=tested_shape,
            validation_metrics=metrics.values["validation"],
            trains_on_validation=run.first_fit.excluded_validation_users is not None,
        ),
        event_log=dataset.event_log,
        preprocessing=dataset.preprocessing,
        parameters=run.parameters,
        user_attributes=select_user_attributes(dataset, run.scorer, run.settings.method),
    )
    summary = {
        "dial": run.dial.gamma,
        "validation_score": run.validation_score,
        "ranks": job.process_group.size,
        "settings": settings,
        "best_epoch": run.first_fit.best_epoch,
        "history": run.first_fit.history,
    }
    model = _attach_shared_catalogue(model, dataset, config)
    model, search_metrics = add_search_indexes(
        model, config.runtime, validation_user_ids, group=dataset.process_group
    )
    summary |= {"vector_search": search_metrics} if search_metrics else {}
    return FitResult(model, metrics.values | summary)


def _attach_shared_catalogue(model: Model, dataset: Dataset, config: FitConfig) -> Model:
    """Attach the catalogue. All ranks use the cold-start model that rank 0 fits on its users."""

    def fit_fields() -> dict[str, Any]:
        attached = attach_catalogue(model, dataset.catalogue, config.runtime)
        return {"catalogue": attached.catalogue, "cold_start": attached.cold_start}

    return dataclasses.replace(model, **dataset.process_group.run_on_primary(fit_fields))


def _get_known_validation_ids(run: MethodRun, user_ids: np.ndarray) -> np.ndarray | None:
    """Return the ids of the validation users who have training rows, or None if there are none."""
    if run.validator is None:
        return None
    users = run.validator.users[run.validator.users < len(user_ids)]
    return user_ids[users] if len(users) else None


def _add_validation_metrics(
    metrics: RunMetrics, run: MethodRun, evaluator: Evaluator | None
) -> None:
    if not (run.validator and evaluator):
        return
    max_count = max(_MAX_VALIDATION_SCORES // run.scorer.item_count, _MIN_VALIDATION_USERS)
    users = sample_users(run.validator.eligible_users, max_count, evaluator.process_group)
    metrics.add_part("validation", evaluator, users, run.scorer, run.dial)
    users = sample_users(run.validator.users, _MAX_CURVE_USERS, evaluator.process_group)
    metrics.values["dial_curve"] = build_dial_curve(
        evaluator.sweep_dials(run.scorer, build_dial_sweep(run.dial), users)
    )
