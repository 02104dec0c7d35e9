"""The `evaluate` command's workflow, for one model file or for the shards of a run."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dclmdb_ext.config.evaluation import EvaluationSettings
from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.ops.session import use_runtime
from dclmdb_ext.persistence.manifest import list_shard_paths
from dclmdb_ext.persistence.model_file import load_model
from dclmdb_ext.pipeline.reevaluation import reevaluate_model
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.runtime.process_group import ProcessGroup, run_in_threads
from dclmdb_ext.training.distributed import init_process_group, set_cuda_device
from dclmdb_ext.training.job import Job


def run_evaluation(
    path: Path, sources: Mapping[str, str], evaluation: EvaluationSettings, runtime: RuntimeSettings
) -> dict[str, Any] | None:
    """Evaluates a saved model on its own split.

    Each shard of a run is evaluated by one rank of torchrun, or else on a thread of this process.

    Args:
        path: A model file or a manifest.
        sources: The new paths of any data that has moved.
        evaluation: The cutoffs and the averaging.
        runtime: The device and the thread count.

    Returns:
        The metrics, or None on ranks other than 0.

    Raises:
        InputError: If `path` is a single shard, or the rank and shard counts differ.
    """
    paths = list_shard_paths(path) or [path]
    with init_process_group() as group:
        if group.size not in (1, len(paths)):
            raise InputError(
                f"{path} has {len(paths)} shards and requires one rank per shard, got {group.size}"
            )
        set_cuda_device(group, runtime.device)
        with use_runtime(runtime) as device:
            create_job = functools.partial(Job, runtime, device)

            def evaluate_shard(group: ProcessGroup) -> dict[str, Any]:
                model = load_model(paths[group.rank])
                if model.sharding and model.sharding.index is not None and group.size == 1:
                    raise InputError(
                        f"{path} is one shard of a sharded model; set `model` to its run directory"
                    )
                return reevaluate_model(model, sources, evaluation, create_job(group))

            if group.size < len(paths):
                return run_in_threads(evaluate_shard, len(paths))[0]
            metrics = evaluate_shard(group)
        return metrics if group.is_primary else None
