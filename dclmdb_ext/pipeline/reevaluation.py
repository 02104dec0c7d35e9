"""Evaluates a saved model again, on the split that it was trained with."""

import dataclasses
import functools
import hashlib
import json
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from dclmdb_ext.config.data import DataSettings
from dclmdb_ext.config.evaluation import EvaluationSettings
from dclmdb_ext.data.deleted_users import drop_deleted_users_from_split
from dclmdb_ext.data.loading import load_split
from dclmdb_ext.data.split import Split
from dclmdb_ext.data.splitting import Part
from dclmdb_ext.inference.model import Model
from dclmdb_ext.methods import Job
from dclmdb_ext.methods.families.fold_in import add_default_encoder
from dclmdb_ext.persistence.model_file import get_deleted_users
from dclmdb_ext.pipeline.method_run import LAST_TRAINING_PART
from dclmdb_ext.pipeline.run_metrics import RunMetrics
from dclmdb_ext.pipeline.workflow import FitWorkflow
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.runtime.process_group import ProcessGroup


def reevaluate_model(
    model: Model, moved_sources: Mapping[str, Any], evaluation: EvaluationSettings, job: Job
) -> dict[str, Any]:
    """Recompute the metrics of the model's test-time scorer. Only the baselines are refitted.

    Args:
        model: A model that has not been updated.
        moved_sources: The new paths of any data that has moved.
        evaluation: The cutoffs and the averaging.
        job: The device to run on.

    Raises:
        InputError: If the model has no test part, or the data no longer reproduces its split.
    """
    provenance, split = model.provenance, _reproduce_split(model, moved_sources, job.process_group)
    metrics, scorer = (
        RunMetrics(split, model.settings, evaluation, job),
        provenance.tested_scorer or model.scorer,
    )
    is_refitted = provenance.tested_part > LAST_TRAINING_PART
    workflow = FitWorkflow(split, job, refit=is_refitted)
    evaluator = workflow.fit_runs(*metrics.baselines.values())
    if evaluator and not (is_refitted or provenance.trains_on_validation):
        metrics.add_part("validation", evaluator, evaluator.users, scorer, model.dial)
    elif provenance.validation_metrics:
        metrics.values["validation"] = metrics.values["validation"] | provenance.validation_metrics
    if evaluator := workflow.refit_for_test(*metrics.baselines.values()):
        # Format 2 stored the tested scorer without the user encoder that next-click queries need.
        scorer = add_default_encoder(scorer, workflow.dataset, job.runtime)
        metrics.add_test(workflow, evaluator, scorer, model.dial)
    return metrics.values | {"dial": model.dial.gamma}


def _reproduce_split(model: Model, moved_sources: Mapping[str, Any], group: ProcessGroup) -> Split:
    provenance = model.provenance
    if model.update_state and not provenance.has_test:
        raise InputError(
            "`model` has been updated since its split was created; evaluate its lists on later "
            "rows with `lists` and `held_out`"
        )
    if model.event_offsets:
        raise InputError(
            "`model` includes live events, so `data` no longer reproduces its split; its results "
            "are in metrics.json, and `dclmdb estimate` measures it on later lists"
        )
    if not provenance.has_test:
        raise InputError(
            "`model` has no test data; `dclmdb train` holds out a test part, and `fit` does not"
        )
    sources = {name: moved_sources.get(name) or path for name, path in provenance.sources.items()}
    if missing := [name for name, path in sources.items() if path is None]:
        raise InputError(
            f"`model` was fitted on data in memory; pass the data file as `{missing[0]}`"
        )
    settings: dict[str, Any] = {
        "max_time_gap": "none"
    } | provenance.settings  # format 2 did not drop misdated rows
    split = load_split(
        sources["data"], DataSettings(**settings), model.settings["seed"], sources, group=group
    )
    deleted_users = functools.reduce(operator.or_, group.all_gather(get_deleted_users(model)))
    split = drop_deleted_users_from_split(split, deleted_users)
    split = dataclasses.replace(split, user_attributes=model.user_attributes)
    if provenance.split_format == 1:  # format 1 also indexed ids that first occur after the cutoff
        split = dataclasses.replace(split, keeps_all_ids=True)
        fingerprint = _compute_format_1_fingerprint(split)
    else:
        fingerprint = split.fingerprint
    if fingerprint != provenance.fingerprint:
        other_cause = ", or this release reads it by new rules (see CHANGELOG.md)" * (
            provenance.split_format < 3
        )
        raise InputError(
            f"{sources['data']} does not reproduce the split that this model was trained on, so "
            f"its test part may contain training rows. The data has changed{other_cause}. Train on "
            "it again"
        )
    return split


def _compute_format_1_fingerprint(split: Split) -> str:
    """Hash the training, validation, test and intervened positives, and the ids."""
    history, digest = split.build_dataset(LAST_TRAINING_PART).history, hashlib.sha256()
    held_out = (
        split.build_held_out(part, LAST_TRAINING_PART, history)
        for part in (Part.VALIDATION, Part.TEST)
    )
    intervened = split.get_positives(Part.INTERVENED) if split.sizes[Part.INTERVENED] else None
    for matrix in (history.positives, *(x and x.ground_truth for x in held_out), intervened):
        digest.update(b"-" if matrix is None else b"+")
        for array in () if matrix is None else (matrix.indptr, matrix.items):
            digest.update(np.ascontiguousarray(array, "<i4").data)
    for ids in (split.user_ids, split.item_ids):
        digest.update(json.dumps(ids.tolist()).encode())
    return digest.hexdigest()[:16]
