"""The `rollback` command's workflow: restores a retained version of a model file."""

import dataclasses
from pathlib import Path

from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.persistence.model_file import load_model, read_stored_rules
from dclmdb_ext.persistence.run_directory import METRICS_FILE, REPORT_FILE, lock_rewrite
from dclmdb_ext.persistence.versions import (
    KeptVersion,
    Status,
    copy_file,
    copy_times,
    list_versions,
)
from dclmdb_ext.pipeline.model_store import commit_model, open_model
from dclmdb_ext.runs.output_directory import lock_output_directory
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.runtime.files import FilePermissions


def roll_back_model(path: Path, number: int | None, runtime: RuntimeSettings) -> list[str]:
    """Restores a retained version, and retains the replaced model as a new version.

    Args:
        path: The model file.
        number: The version. The default is the latest that an update or a fit replaced, so each
            further rollback goes one step further back.
        runtime: The runtime settings for removing deleted users from the restored version.

    Returns:
        The summary lines.

    Raises:
        InputError: If there is no such version, or it is damaged. Nothing changes then.
    """
    _find_version(path, number)  # validate before locking, which creates directories
    with lock_output_directory(path.resolve().parent, "rollback"), lock_rewrite(path):
        version, had_model = _find_version(path, number), path.is_file()
        model, deleted_users, _ = open_model(version.path, runtime)
        # Keep the current standing rules. The retired items belong to the catalogue, so they are
        # restored from the version.
        rules, retired_ids = read_stored_rules(path)
        if has_other_rules := rules not in (None, model.rules):
            model = dataclasses.replace(model, rules=None)
        if model.retired_item_ids is None and retired_ids is not None:
            model = dataclasses.replace(model, retired_item_ids=retired_ids[:0])
        status, saved_time = version.path.stat(), version.saved_time
        permissions = FilePermissions.from_paths([version.path])
        keep_as: Status = "replaced" if version.status != "replaced" else "rolled-back"
        commit_model(model, path, permissions, runtime, deleted_users, keep_as=keep_as)
        copy_times(status, path)
        _restore_metrics(version, path.with_name(METRICS_FILE))
        lines = [f"Restored version {version.number}, saved at {saved_time:%F %T} UTC."]
        if has_other_rules:
            lines.append("It keeps the current standing rules; only an update changes them.")
        if had_model:
            lines.append(f"The model that it replaces is version {list_versions(path)[-1].number}.")
        version.remove()
    return lines


def _find_version(path: Path, number: int | None) -> KeptVersion:
    versions = list_versions(path)
    matches = [
        x for x in versions if (x.status == "replaced" if number is None else x.number == number)
    ]
    if matches:
        return matches[-1]
    missing = "no earlier version" if number is None else f"no version {number}"
    kept = ", ".join(f"{x.number} ({x.status})" for x in versions) or "none"
    raise InputError(f"{path} has {missing}; its kept versions are: {kept}")


def _restore_metrics(version: KeptVersion, metrics_path: Path) -> None:
    if not version.metrics_path.is_file():
        return
    if not metrics_path.is_file() or metrics_path.read_bytes() != version.metrics_path.read_bytes():
        copy_file(version.metrics_path, metrics_path)
        metrics_path.with_name(REPORT_FILE).unlink(missing_ok=True)  # the report is for another fit


def describe_versions(path: Path) -> list[dict[str, object]]:
    """Returns a table row for each kept version, oldest first."""
    rows = []
    for version in list_versions(path):
        row = {"version": version.number, "status": version.status}
        row["saved (UTC)"] = f"{version.saved_time:%F %T}"
        try:
            model = load_model(version.path)
        except InputError as error:
            rows.append(row | {"problem": str(error)})
            continue
        update_count = model.update_state.update_count if model.update_state else 0
        row |= {"method": model.settings["method"], "updates": update_count}
        rows.append(row | dict(zip(("users", "items"), model.shape, strict=True)))
    return rows
