"""The `update` command's workflow: load a model file, update it and save it."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

from dclmdb_ext.config.release import ReleaseSettings
from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.inference.model import Model
from dclmdb_ext.persistence.model_file import MODEL_FILE, resolve_model_path
from dclmdb_ext.persistence.run_directory import (
    METRICS_FILE,
    UNFINISHED_DIRECTORY,
    lock_rewrite,
    read_deleted_users,
)
from dclmdb_ext.persistence.versions import Status, prune_versions
from dclmdb_ext.pipeline.deletion import delete_users
from dclmdb_ext.pipeline.live_learning import erase_from_store, learn_live_events, read_live_data
from dclmdb_ext.pipeline.model_store import commit_model, exclude_users, open_model
from dclmdb_ext.pipeline.quality_gate import compare_update
from dclmdb_ext.pipeline.updates import describe_due_refit, update_model
from dclmdb_ext.reporting.overwrite_checks import check_replaceable, is_model_file
from dclmdb_ext.runs.output_directory import lock_output_directory
from dclmdb_ext.runs.releases import is_rejected, reject_model
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.runtime.files import FilePermissions, remove_temporary_files

logger = logging.getLogger(__name__)


class UpdateConfig(NamedTuple):
    settings: dict[str, Any]  # runtime settings and reading overrides
    batches: list[str]
    items: str | None
    items_encoding: str | None
    forget: list[str]
    release: ReleaseSettings = ReleaseSettings()
    items_complete: bool = False
    rules: str | None = None
    users: str | None = None
    users_encoding: str | None = None


def run_update(config: UpdateConfig, model: str, out: Path | None, overwrite: bool) -> list[str]:
    """Update the model file atomically, and return the summary lines."""
    if not (source := resolve_model_path(model)).is_file():
        raise InputError(f"there is no model at {source}")
    target = out.expanduser() if out else source
    if not (target.is_file() or target.suffix == source.suffix == ".safetensors"):
        target /= MODEL_FILE
    is_another_run = target.name == MODEL_FILE and (target.parent / METRICS_FILE).exists()
    if is_another_run and target.resolve() != source.resolve() and not overwrite:
        raise InputError(
            f"{target.parent} already contains a run; choose another `out`, or add `overwrite`"
        )
    runtime = RuntimeSettings.from_mapping(config.settings)
    overrides = {name: x for name, x in config.settings.items() if name not in runtime.get_fields()}

    # The lock precedes the read, so concurrent updates cannot overwrite each other.
    with lock_output_directory(target.resolve().parent, "update"), lock_rewrite(target):
        stored_model, deleted_users, checksum = open_model(source, runtime)
        inputs = [
            *config.batches,
            config.items,
            config.users,
            *stored_model.provenance.sources.values(),
        ]
        check_replaceable(target, is_model_file, overwrite, inputs)
        replaces_source = target.resolve() == source.resolve()
        if not replaces_source:
            deleted_users, checksum = deleted_users | read_deleted_users(target), None
        live = read_live_data(source, config.release.database, stored_model.event_offsets)
        deleted_users |= live.deleted_users
        deletion = delete_users(
            exclude_users(stored_model, deleted_users, runtime), config.forget, runtime
        )
        result = deletion.chain(
            update_model(
                deletion.model,
                runtime,
                config.batches,
                overrides,
                config.items,
                config.items_encoding,
                users=config.users,
                users_encoding=config.users_encoding,
                items_complete=config.items_complete,
                rules=config.rules,
            )
        )
        # Apply live events last, so that events that duplicate rows of the new data are detected.
        result = result.chain(learn_live_events(result.model, live, deleted_users, runtime))
        for note in result.notes:
            logger.info("%s", note)
        remove_temporary_files(
            target.resolve().parent / UNFINISHED_DIRECTORY
        )  # removes the checkpoints of a killed fit
        permissions = result.permissions.merge(FilePermissions.from_paths([source]))

        def commit(model: Model, keep_as: Status | None) -> None:
            expected = None if overwrite else checksum
            stored = commit_model(
                model, target, permissions, runtime, deleted_users, expected, keep_as
            )
            prune_versions(target, config.release.keep_versions)
            erase_from_store(source, config.release.database, stored.deleted_users)

        is_changed = result.model is not deletion.model or not replaces_source
        if is_changed and target.exists() and not config.release.force:
            comparison = compare_update(deletion.model, result.model, runtime)
            if is_rejected(comparison):
                if replaces_source and deletion.model is not stored_model:
                    # Commit the deletion even though the new rows are rejected.
                    commit(deletion.model, None)
                raise reject_model(result.model, target, permissions, runtime, config.release)
        commit(result.model, "replaced" if is_changed and config.release.keep_versions else None)
    return [*filter(None, [describe_due_refit(result.model)]), f"saved to {target}"]
