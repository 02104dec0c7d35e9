"""Manages the subdirectory with an unfinished training run's configuration and checkpoints."""

import contextlib
import json
from pathlib import Path
from typing import Any

from dclmdb_ext.persistence.model_file import MODEL_FILE
from dclmdb_ext.persistence.run_directory import (
    CHECKPOINT_PATTERN,
    METRICS_FILE,
    REPORT_FILE,
    UNFINISHED_DIRECTORY,
    lock_model,
)
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.runtime.files import remove_temporary_files, write_json

RESULT_FILES = (MODEL_FILE, METRICS_FILE, REPORT_FILE)


class RunState:
    """The files of an unfinished run. If ranks share a directory, only the owner rank writes."""

    def __init__(self, run_directory: Path, is_owner: bool = True) -> None:
        self.is_owner = is_owner
        self.run_directory, self.checkpoint_directory = (
            run_directory,
            run_directory / UNFINISHED_DIRECTORY,
        )
        self._record_path = self.checkpoint_directory / "plan.json"

    def read_record(self) -> dict[str, Any] | None:
        """Return the unfinished run's settings, sources, split digest and rank count, if any."""
        return json.loads(self._record_path.read_bytes()) if self._record_path.exists() else None

    def is_finished(self) -> bool:
        return not self._record_path.exists() and any(
            (self.run_directory / name).exists() for name in RESULT_FILES
        )

    def check_unused(self) -> None:
        """Raise InputError if the directory contains a finished or an unfinished run."""
        if self.is_finished():
            raise InputError(
                f"{self.run_directory} already contains a run; choose another `out`, or add "
                "`overwrite`"
            )
        if self._record_path.exists():
            raise InputError(
                f"{self.run_directory} contains an unfinished run; add `resume` to continue it, or "
                "`overwrite` to start again"
            )

    def start_run(self, record: dict[str, Any]) -> None:
        """Discard any unfinished run. An earlier model stays until the new one replaces it."""
        self.remove_files()
        if self.is_owner:
            write_json(self._record_path, record)

    def has_checkpoint(self) -> bool:
        return any(self.checkpoint_directory.glob(CHECKPOINT_PATTERN))

    def remove_files(self) -> None:
        """Remove the record, the checkpoints and temporary files, but no user file."""
        if not self.is_owner:
            return
        for path in (self._record_path, *self.checkpoint_directory.glob(CHECKPOINT_PATTERN)):
            path.unlink(missing_ok=True)
        with lock_model(
            self.run_directory / MODEL_FILE
        ):  # the lock protects a concurrent save's temporary file
            for name in RESULT_FILES:
                remove_temporary_files(self.run_directory, name)
        remove_temporary_files(self.checkpoint_directory)
        with contextlib.suppress(OSError):
            self.checkpoint_directory.rmdir()
