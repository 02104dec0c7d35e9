"""Replaces a model only if the new one passes the quality gate."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from dclmdb_ext.config.release import ReleaseSettings
from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.data.deleted_users import DeletedUsers
from dclmdb_ext.data.split import Split
from dclmdb_ext.inference.model import Model
from dclmdb_ext.persistence.model_file import load_model
from dclmdb_ext.persistence.run_directory import METRICS_FILE
from dclmdb_ext.persistence.versions import Status, list_versions, prune_versions
from dclmdb_ext.pipeline.live_learning import erase_from_store
from dclmdb_ext.pipeline.model_store import StoredModel, commit_model, keep_rejected_model
from dclmdb_ext.pipeline.quality_gate import (
    MIN_USER_COUNT,
    Comparison,
    compare_lost_rows,
    compare_refit,
)
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.runtime.files import FilePermissions, write_json

if TYPE_CHECKING:  # an update imports no torch
    from dclmdb_ext.pipeline.fitting import FitResult

logger = logging.getLogger(__name__)


class ModelRejectedError(InputError):
    """The new model failed the quality gate, so the current model is not replaced."""


def is_rejected(comparison: Comparison | None) -> bool:
    """Logs the comparison, and returns whether the new model fails the quality gate."""
    if comparison is None:
        logger.info(
            "The new model is not compared with the old one, because fewer than %d users have "
            "rows to hold out that neither has learnt.",
            MIN_USER_COUNT,
        )
        return False
    logger.info("%s", comparison.describe())
    return comparison.is_clearly_worse


def reject_model(
    model: Model,
    path: Path,
    permissions: FilePermissions,
    runtime: RuntimeSettings,
    release: ReleaseSettings,
) -> ModelRejectedError:
    """Keeps `model` as a rejected version of `path`, and returns the error to raise."""
    version = keep_rejected_model(model, path, permissions, runtime)
    prune_versions(path, release.keep_versions)
    return ModelRejectedError(
        f"the new model is clearly worse, so {path} is not replaced. To use it anyway, add "
        f"`force=True`, or roll back to version {version.number}, which contains the new model"
    )


def release_fit(
    result: "FitResult",
    split: Split,
    path: Path,
    deleted_users: DeletedUsers,
    runtime: RuntimeSettings,
    release: ReleaseSettings,
) -> StoredModel:
    """Saves a fit's model and metrics, and retains the replaced model as a version.

    Raises:
        ModelRejectedError: If the new model is clearly worse than the one at `path`.
    """
    if path.exists() and not release.force and _is_refit_rejected(result, split, path, runtime):
        error = reject_model(result.model, path, split.permissions, runtime, release)
        write_json(list_versions(path)[-1].metrics_path, result.metrics)
        raise error
    keep_as: Status | None = "replaced" if release.keep_versions else None
    stored = commit_model(
        result.model, path, split.permissions, runtime, deleted_users, keep_as=keep_as
    )
    write_json(path.with_name(METRICS_FILE), result.metrics)
    prune_versions(path, release.keep_versions)
    erase_from_store(path, release.database, stored.deleted_users)
    return stored


def _is_refit_rejected(
    result: "FitResult", split: Split, path: Path, runtime: RuntimeSettings
) -> bool:
    try:
        comparison = compare_lost_rows(old := load_model(path), result.model, runtime)
        if not (comparison and comparison.is_clearly_worse):
            comparison = compare_refit(old, result.model, split, runtime) or comparison
    except InputError as error:  # a damaged model must not block its own replacement
        logger.info("The new model is not compared with the old one: %s", error)
        return False
    return is_rejected(comparison)
