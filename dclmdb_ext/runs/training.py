"""The `train` command's workflow: writes a model, its metrics and a report to a directory."""

import dataclasses
import functools
import logging
import secrets
from pathlib import Path
from typing import Any, Literal

from dclmdb_ext.config.evaluation import EvaluationSettings
from dclmdb_ext.config.release import ReleaseSettings
from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.data.deleted_users import DeletedUsers, drop_deleted_users_from_split
from dclmdb_ext.data.loading import add_catalogue, add_user_attributes, load_split
from dclmdb_ext.data.split import Split
from dclmdb_ext.data.titles import read_titles
from dclmdb_ext.ops import backend_name
from dclmdb_ext.ops.session import use_runtime
from dclmdb_ext.persistence.manifest import get_shard_path
from dclmdb_ext.persistence.model_file import MODEL_FILE, read_stored_rules
from dclmdb_ext.persistence.run_directory import (
    REPORT_FILE,
    lock_model,
    read_deleted_users,
)
from dclmdb_ext.pipeline.config import FitConfig
from dclmdb_ext.pipeline.explored_rows import add_store_to_split
from dclmdb_ext.pipeline.fitting import FitResult, fit_model
from dclmdb_ext.pipeline.live_learning import LiveData, read_live_data
from dclmdb_ext.pipeline.rules import (
    apply_fit_rules,
    check_fit_rules,
    describe_fees,
    inherit_rules,
    load_rules,
)
from dclmdb_ext.reporting.overwrite_checks import check_replaceable, is_model_file
from dclmdb_ext.runs.releases import ModelRejectedError, release_fit
from dclmdb_ext.runs.run_state import RESULT_FILES, RunState
from dclmdb_ext.runs.sharded_runs import (
    add_events_to_shard,
    gather_deleted_users,
    lock_run_directory,
    release_shards,
)
from dclmdb_ext.runtime.database_urls import is_database_url
from dclmdb_ext.runtime.errors import InputError, warn
from dclmdb_ext.runtime.files import UNRESTRICTED, write_text
from dclmdb_ext.runtime.process_group import ProcessGroup
from dclmdb_ext.training.checkpoint import Checkpoint
from dclmdb_ext.training.distributed import init_process_group, set_cuda_device
from dclmdb_ext.training.job import Job
from dclmdb_ext.training.trainer import DivergenceError

logger = logging.getLogger(__name__)

_MAX_LIST_COUNT = 500_000  # only the latest logged lists are read, to bound memory


@dataclasses.dataclass(frozen=True)
class RunConfig:
    """The arguments of a run. An unfinished run stores them, for `resume`."""

    settings: dict[str, Any]
    sources: dict[str, str]  # the paths of "data" and of any separate part
    titles: str | None = None
    titles_encoding: str | None = None
    report_users: bool = False
    items: str | None = None
    items_encoding: str | None = None
    items_complete: bool = False
    rules: str | None = None  # the path of a TOML file
    users: str | None = None
    users_encoding: str | None = None


def run_training(
    run_config: RunConfig,
    out: Path | None,
    mode: Literal["new", "overwrite", "resume"],
    release: ReleaseSettings | None = None,
) -> tuple[Path, dict[str, Any]] | None:
    """Train into the directory `out`, and return it with the metrics; None on ranks other than 0.

    Raises:
        InputError: If the data cannot be used, or `mode` conflicts with the contents of `out`.
    """
    if mode == "resume" and out is None:
        raise InputError("`resume` needs the run's directory in `out`")
    with init_process_group() as group:
        run_config, mode, release = group.broadcast_value((run_config, mode, release))
        if run_config.users and group.size > 1:
            raise InputError(
                "`users` needs one process and is unsupported in a sharded run, "
                f"got {group.size} ranks"
            )
        with lock_run_directory(out, group) as state:
            earlier = None
            if mode == "resume":
                earlier = group.run_on_primary(
                    lambda: _read_resumable_record(state, run_config, group)
                )
            _check_directory(state, run_config, mode, group)
            if earlier:
                run_config = _merge_configs(RunConfig(**earlier["order"]), run_config)
            run = _TrainingRun(run_config, state, group, release or ReleaseSettings())
            metrics = run.train_and_save(earlier)
            return (state.run_directory, metrics) if group.is_primary else None


def _check_directory(
    state: RunState, run_config: RunConfig, mode: str, group: ProcessGroup
) -> None:
    if mode == "new" and state.is_owner:
        state.check_unused()
    inputs = [*run_config.sources.values(), run_config.titles, run_config.items, run_config.users]
    names = [*RESULT_FILES] * state.is_owner
    names += [get_shard_path(Path(MODEL_FILE), group.rank, group.size).name] * (group.size > 1)
    for name in names:
        is_replaceable = is_model_file if name.endswith(".safetensors") else _is_result_file
        check_replaceable(state.run_directory / name, is_replaceable, mode != "new", inputs)


def _resolve_source(source: str | None) -> str | None:
    """Makes a path absolute, so that `resume` works from any directory."""
    if source is None or is_database_url(source):
        return source
    return str(Path(source).expanduser().resolve())


def _is_result_file(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(16).startswith((b'{\n  "method"', b"<!doctype html>"))


def _read_resumable_record(
    state: RunState, run_config: RunConfig, process_group: ProcessGroup
) -> dict[str, Any] | None:
    """Return the run's record, or None if the run stopped before reading data and can restart."""
    if state.is_finished():
        raise InputError(
            f"the run in {state.run_directory} has finished, so `resume` does not apply"
        )
    if (record := state.read_record()) is None:
        if run_config.sources:
            return None
        raise InputError(
            f"there is no run to resume in {state.run_directory}; start it without `resume`"
        )
    if "order" not in record or (record["ranks"] > 1 and "is_sharded" not in record):
        raise InputError(
            f"the run in {state.run_directory} is from an earlier release; finish it with that "
            "release, or use `overwrite`"
        )
    if record["ranks"] != process_group.size:
        raise InputError(
            f"this run began on {record['ranks']} ranks, so `resume` requires the same rank "
            f"count, got {process_group.size}"
        )
    changeable = RuntimeSettings.get_fields() | EvaluationSettings.get_fields()
    for name, value in run_config.settings.items():
        if name not in changeable and value != (
            stored_value := record["order"]["settings"].get(name, record["usual"].get(name))
        ):
            raise InputError(f"`resume` cannot change `{name}` from {stored_value!r} to {value!r}")
    return record


def _merge_configs(earlier: RunConfig, now: RunConfig) -> RunConfig:
    given = {name: value for name, value in vars(now).items() if value}
    merged = {name: getattr(earlier, name) | getattr(now, name) for name in ("settings", "sources")}
    return dataclasses.replace(earlier, **given | merged)


@dataclasses.dataclass
class _TrainingRun:
    run_config: RunConfig
    state: RunState
    process_group: ProcessGroup
    release: ReleaseSettings

    def train_and_save(self, earlier: dict[str, Any] | None) -> dict[str, Any]:
        run_config, fit_config = self.run_config, FitConfig(self.run_config.settings)
        group = self.process_group
        fit_config.check_sharding(group.size)
        set_cuda_device(group, fit_config.runtime.device)
        with use_runtime(fit_config.runtime) as device:
            backend_name(device)  # a missing backend is reported before the data is read
            model_path = self.state.run_directory / MODEL_FILE
            rules = None if run_config.rules is None else load_rules(run_config.rules)
            # Shards cannot use explored lists, which are the source of random-exposure rows.
            list_count = _MAX_LIST_COUNT if group.size == 1 else 0
            live = group.run_on_primary(
                lambda: read_live_data(model_path, self.release.database, max_list_count=list_count)
            )
            deleted_users = gather_deleted_users(model_path, group) | live.deleted_users
            live = live.drop_users(deleted_users)
            live = live.truncate(earlier.get("store_time", 0)) if earlier else live
            extend = functools.partial(add_store_to_split, events=live.events, lists=live.lists)
            split = load_split(
                run_config.sources.get("data"),
                fit_config.data,
                fit_config.seed,
                run_config.sources,
                extend=extend
                if group.size == 1
                else functools.partial(add_events_to_shard, live=live),
                group=group,
            )
            split = dataclasses.replace(
                split, permissions=split.permissions.merge(live.permissions)
            )
            data_fingerprint = split.fingerprint
            split = drop_deleted_users_from_split(split, deleted_users)
            split = add_catalogue(split, run_config.items, run_config.items_encoding)
            split = add_user_attributes(
                split, run_config.users, run_config.users_encoding, deleted_users
            )
            logger.info("%s", "\n".join([*split.notes, split.describe()]))
            check_fit_rules(
                split, rules or read_stored_rules(model_path)[0], run_config.items_complete
            )
            read_titles(run_config.titles, split.item_ids, run_config.titles_encoding)
            run = self._start_run(split, data_fingerprint, fit_config, earlier, live)
            checkpoint = Checkpoint(
                self.state.checkpoint_directory,
                run,
                split.permissions,
                fit_config.runtime.checkpoint_seconds,
            )
            job = Job(fit_config.runtime, device, group, checkpoint)
            result = self._fit_model(split, fit_config, job)
        model, notes = apply_fit_rules(result.model, split, rules, run_config.items_complete)
        for note in notes + describe_fees(inherit_rules(model, model_path)):
            logger.info("%s", note)
        result = result._replace(model=dataclasses.replace(model, event_offsets=live.offsets))
        self._save_results(split, result, deleted_users, fit_config.runtime)
        return result.metrics

    def _start_run(
        self,
        split: Split,
        data_fingerprint: str,
        fit_config: FitConfig,
        earlier: dict[str, Any] | None,
        live: LiveData,
    ) -> str:
        """Returns the run id. `data_fingerprint` is the split's before removing deleted users."""
        if earlier:
            has_same_store = earlier.get("store_rows", 0) == len(live.events) + len(live.lists)
            if earlier["split"] != data_fingerprint and has_same_store:
                raise InputError(
                    f"`data` has changed since the run in {self.state.run_directory} began; "
                    "restart it with `overwrite`"
                )
            if earlier.get("training_split", earlier["split"]) == split.fingerprint:
                return earlier["run"]
            logger.info(
                "Users or lists were deleted after this run began, so it restarts without them."
            )
        resolved_config = dataclasses.replace(
            self.run_config,
            sources={
                name: path or self.run_config.sources[name] for name, path in split.sources.items()
            },
            titles=self.run_config.titles and str(Path(self.run_config.titles).resolve()),
            items=_resolve_source(self.run_config.items),
            users=_resolve_source(self.run_config.users),
            rules=_resolve_source(self.run_config.rules),
        )
        defaults, run = (
            fit_config.data.to_dict() | fit_config.resolve_method(split)[1].to_dict(),
            self.process_group.broadcast_value(secrets.token_hex(4)),
        )
        self.state.start_run(
            {
                "order": vars(resolved_config),
                "usual": defaults,
                "split": data_fingerprint,
                "training_split": split.fingerprint,
                "ranks": self.process_group.size,
                "is_sharded": self.process_group.size > 1,
                "run": run,
                "store_time": live.end_time,
                "store_rows": len(live.events) + len(live.lists),
            }
        )
        return run

    def _fit_model(self, split: Split, fit_config: FitConfig, job: Job) -> FitResult:
        try:
            return fit_model(split, fit_config, job)
        except KeyboardInterrupt:
            launcher = (
                "dclmdb train"
                if self.process_group.size == 1
                else "torchrun [as before] -m dclmdb_ext.train"
            )
            logger.info("to resume: %s --resume --out %s", launcher, self.state.run_directory)
            raise
        except (InputError, MemoryError) as error:
            if isinstance(error, DivergenceError) or not self.state.has_checkpoint():
                self.state.remove_files()
            raise

    def _save_results(
        self,
        split: Split,
        result: FitResult,
        deleted_users: DeletedUsers,
        runtime: RuntimeSettings,
    ) -> None:
        """Save the model before the other outputs, so that a later error cannot lose it."""
        directory, run_config = self.state.run_directory, self.run_config
        model_path = directory / MODEL_FILE
        try:
            if self.process_group.size == 1:
                stored = release_fit(
                    result, split, model_path, deleted_users, runtime, self.release
                )
            else:
                stored = release_shards(
                    result,
                    split,
                    model_path,
                    self.state.is_owner,
                    deleted_users,
                    runtime,
                    self.release,
                )
        except ModelRejectedError:
            self.state.remove_files()
            raise
        model, deleted_users = stored.model, stored.deleted_users
        # The existing report is for the previous model.
        if self.state.is_owner:
            (directory / REPORT_FILE).unlink(missing_ok=True)
        self.state.remove_files()
        if not self.process_group.is_primary:
            return
        try:
            from dclmdb_ext.reporting.report import render_report

            titles = read_titles(
                run_config.titles, model.catalogue_ids, run_config.titles_encoding, quiet=True
            )
            page = render_report(model, split, result.metrics, titles, run_config.report_users)
        except Exception as error:  # any error in a plotting library
            warn(
                "the model is saved, but its report could not be drawn: "
                f"{type(error).__name__}: {error}"
            )
            return
        with lock_model(model_path):
            if run_config.report_users and read_deleted_users(model_path) - deleted_users:
                warn("the report is not written, because users were deleted while it was drawn")
                return
            write_text(
                directory / REPORT_FILE,
                page,
                split.permissions if run_config.report_users else UNRESTRICTED,
            )
