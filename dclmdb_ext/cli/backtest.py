"""Measure a method on rolling periods at the end of a log, against repeat and trending."""

from argparse import Namespace
from collections.abc import Sequence

from dclmdb_ext.cli.flags import DATA_HELP, Parser
from dclmdb_ext.cli.shell import print_to_stderr, run_command
from dclmdb_ext.config.data import DataSettings
from dclmdb_ext.config.fitting import TrainingSettings
from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.runtime.errors import InputError


def _run_backtest(flags: Namespace) -> None:
    from dclmdb_ext.data.loading import add_catalogue, load_split
    from dclmdb_ext.experiments.backtest import MAX_PERIOD_COUNT, BacktestPlan, run_backtest
    from dclmdb_ext.experiments.backtest_files import BACKTEST_FILES, format_backtest, save_backtest
    from dclmdb_ext.ops.session import use_runtime
    from dclmdb_ext.pipeline.config import FitConfig
    from dclmdb_ext.runs.output_directory import lock_output_directory, track_outputs
    from dclmdb_ext.training.job import Job

    if not 1 <= flags.periods <= MAX_PERIOD_COUNT:
        raise InputError(f"`periods` must be from 1 to {MAX_PERIOD_COUNT:,}, got {flags.periods}")
    if flags.k < 1:
        raise InputError(f"`k` must be at least 1, got {flags.k}")
    config = FitConfig({"progress": False} | flags.settings)
    plan = BacktestPlan(flags.periods, flags.period, flags.strategy, flags.k)
    with (
        lock_output_directory(flags.out, "backtest") as directory,
        track_outputs(directory, BACKTEST_FILES, flags.overwrite, flags.data, flags.items),
        use_runtime(config.runtime) as device,
    ):
        unsplit = config.data.replace(split="random", validation_share=0.0)
        log = load_split(flags.data, unsplit, config.seed, with_test=False)
        log = add_catalogue(log, flags.items, flags.items_encoding)
        print_to_stderr("\n".join(log.notes))
        record = run_backtest(log, plan, config, Job(config.runtime, device))
        print(format_backtest(record))
        save_backtest(record, directory)
    print(f"saved to {directory}")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `dclmdb backtest` with `argv` (default: the process's), and returns the exit code."""
    parser = Parser("backtest", __doc__, training=TrainingSettings, runtime=RuntimeSettings)
    unused = "split", "test_share", "intervened_share", "users_query"
    parser.add_settings("data", DataSettings.get_fields().values(), exclude=unused)
    parser.add_method_settings_lazily("--method")
    add = parser.add_argument
    add("--data", required=True, help=DATA_HELP)
    parser.add_items()
    add("--periods", type=int, default=4, help="the number of periods (default: %(default)s)")
    add(
        "--period",
        default="7d",
        help="their length, such as 12h or 2w, or a number if the log's times are plain numbers"
        " (default: %(default)s)",
    )
    add(
        "--strategy",
        choices=("update", "refit", "frozen"),
        default="update",
        help="how the model learns each period after it is measured (default: %(default)s)",
    )
    add("-k", "--k", type=int, default=20, help="the cutoff of NDCG (default: %(default)s)")
    parser.add_output_directory("the results and the chart")
    return run_command(parser, _run_backtest, argv)
