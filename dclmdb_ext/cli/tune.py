"""Search for better settings on validation, and print the command that trains the best ones."""

import importlib.util
import shlex
from argparse import Namespace
from collections.abc import Sequence

from dclmdb_ext.cli.flags import Parser, format_arguments, get_data_sources
from dclmdb_ext.cli.shell import print_to_stderr, run_command
from dclmdb_ext.config.data import DataSettings
from dclmdb_ext.config.fitting import TrainingSettings
from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.runtime.errors import InputError


def _run_tuning(flags: Namespace) -> None:
    if importlib.util.find_spec("optuna") is None:
        raise InputError("tune requires the package optuna: pip install optuna")
    if flags.trials < 1 or not flags.minutes > 0:
        raise InputError(
            f"--trials and --minutes must be positive, got {flags.trials} and {flags.minutes:g}"
        )
    from dclmdb_ext.data.loading import load_split
    from dclmdb_ext.experiments.journal import is_journal_file
    from dclmdb_ext.experiments.tuning import tune_method
    from dclmdb_ext.ops.session import use_runtime
    from dclmdb_ext.pipeline.config import FitConfig
    from dclmdb_ext.reporting.overwrite_checks import check_replaceable
    from dclmdb_ext.runs.output_directory import lock_output_directory
    from dclmdb_ext.training.job import Job

    plan, sources = FitConfig({"progress": False} | flags.settings), get_data_sources(flags)
    with lock_output_directory(flags.out, "tune") as directory, use_runtime(plan.runtime) as device:
        journal_path = directory / "trials.log"
        check_replaceable(journal_path, is_journal_file, flags.overwrite, sources.values())
        if flags.overwrite:
            journal_path.unlink(missing_ok=True)
        split = load_split(flags.data, plan.data, plan.seed, sources)
        for line in (*split.notes, f"finished trials are saved: --out {directory} resumes"):
            print_to_stderr(line)
        job, timeout = Job(plan.runtime, device), 60 * flags.minutes
        best = tune_method(split, plan, job, journal_path, flags.trials, timeout)
    print_to_stderr(f"the best validation score is {best.score:.4f}")
    runtime_names = RuntimeSettings.get_fields()
    settings = {name: x for name, x in flags.settings.items() if name not in runtime_names}
    arguments = format_arguments(sources | settings | best.candidate)
    print(shlex.join(["python", "-m", "dclmdb_ext.train", *arguments]))


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `dclmdb tune` with the arguments `argv`, and returns its exit code."""
    parser = Parser("tune", __doc__, data=DataSettings, runtime=RuntimeSettings)
    parser.add_settings(
        "training; a setting that is given is not searched", TrainingSettings.get_fields().values()
    )
    parser.add_method_settings_lazily("--method")
    parser.add_data()
    parser.add_output_directory("the search, new or to resume")
    parser.add_argument(
        "--trials", type=int, default=30, help="total trials, including earlier ones (default: 30)"
    )
    parser.add_argument(
        "--minutes", type=float, default=10, help="start no trial after this long (default: 10)"
    )
    return run_command(parser, _run_tuning, argv)
