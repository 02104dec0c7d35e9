"""Saves and restores the state of an interrupted training run."""

import dataclasses
import math
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dclmdb_ext.runtime.array_files import read_arrays, write_arrays
from dclmdb_ext.runtime.files import FilePermissions
from dclmdb_ext.runtime.process_group import ProcessGroup

_MIN_TRAINING_TO_SAVE_RATIO = 30  # limits checkpointing to about 3% of the time


@dataclasses.dataclass
class Checkpoint:
    """The checkpoint files of one stage of a run.

    Random streams depend only on the seed and the epoch, so a resumed run is bitwise identical.
    Each rank writes its own file, and keeps the previous one until all ranks have finished writing.
    """

    directory: Path
    run_id: str  # distinguishes these files from an earlier run's on another machine
    permissions: FilePermissions
    min_interval_seconds: float  # 0 saves after every epoch
    stage: str = "fit"
    _next_save_time: float = math.inf

    def copy_for_stage(self, stage: str) -> "Checkpoint":
        """Returns a checkpoint with separate files for `stage` of the same run."""
        return dataclasses.replace(self, stage=stage)

    def _get_file_stem(self, process_group: ProcessGroup) -> str:
        return f"{self.stage}-{self.run_id}.rank{process_group.rank}"

    def _list_files(self, process_group: ProcessGroup) -> set[Path]:
        return set(self.directory.glob(f"{self._get_file_stem(process_group)}.*.safetensors"))

    def load(self, process_group: ProcessGroup) -> tuple[dict[str, Tensor], Any] | None:
        """Loads the latest epoch that every rank has saved, and starts the save interval.

        Args:
            process_group: The ranks, all of which must call this method.

        Returns:
            This rank's tensors on the CPU and its record, or None if there is no such epoch.
        """
        self._next_save_time = time.monotonic() + self.min_interval_seconds
        paths_by_epoch = {
            int(path.suffixes[-2][1:]): path for path in self._list_files(process_group)
        }
        if not (common_epochs := set.intersection(*process_group.all_gather(set(paths_by_epoch)))):
            return None
        _, arrays, record = read_arrays(paths_by_epoch[max(common_epochs)], "checkpoint")
        return {name: torch.from_numpy(arrays.pop(name).copy()) for name in list(arrays)}, record

    def save_if_due(
        self, process_group: ProcessGroup, epoch: int, tensors: dict[str, Tensor], record: Any
    ) -> None:
        """Saves this rank's state if the interval has elapsed on rank 0.

        Args:
            process_group: The ranks, all of which must call this method.
            epoch: The epoch that has just finished.
            tensors: The state to save, on any device.
            record: JSON-serialisable progress, which `load` returns.
        """
        if not process_group.all_gather((start_time := time.monotonic()) >= self._next_save_time)[
            0
        ]:
            return
        path = self.directory / f"{self._get_file_stem(process_group)}.{epoch}.safetensors"
        arrays = {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}
        write_arrays(path, "checkpoint", arrays, record, self.permissions)
        process_group.wait_for_all()
        for outdated in self._list_files(process_group) - {path}:
            outdated.unlink(missing_ok=True)
        now = time.monotonic()
        self._next_save_time = now + (
            self.min_interval_seconds
            and max(self.min_interval_seconds, _MIN_TRAINING_TO_SAVE_RATIO * (now - start_time))
        )
