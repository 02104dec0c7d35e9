"""Train a model, measure it on held-out data and save it."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from dclmdb_ext.cli.flags import Parser, get_data_sources
from dclmdb_ext.cli.request_flags import add_rule_flags
from dclmdb_ext.cli.shell import run_command
from dclmdb_ext.config.data import DataSettings
from dclmdb_ext.config.evaluation import EvaluationSettings
from dclmdb_ext.config.fitting import TrainingSettings
from dclmdb_ext.config.release import ReleaseSettings, split_release_settings
from dclmdb_ext.config.runtime import RuntimeSettings


def _train_model(flags: Namespace) -> None:
    from dclmdb_ext.pipeline.summary import summarize_metrics
    from dclmdb_ext.reporting.terminal import format_metrics_table
    from dclmdb_ext.runs.training import RunConfig, run_training

    release, settings = split_release_settings(flags.settings)
    config = RunConfig(
        settings,
        get_data_sources(flags),
        flags.titles,
        flags.titles_encoding,
        flags.report_users,
        flags.items,
        flags.items_encoding,
        items_complete=flags.items_complete,
        rules=flags.rules,
        users=flags.users,
        users_encoding=flags.users_encoding,
    )
    mode: Literal["new", "overwrite", "resume"] = flags.mode or "new"
    if result := run_training(config, flags.out, mode, release):
        directory, metrics = result
        print(
            format_metrics_table(metrics),
            *summarize_metrics(metrics),
            f"saved to {directory}",
            sep="\n",
        )


def main(argv: Sequence[str] | None = None) -> int:
    """Run `dclmdb train` with `argv` (default: the process's), and return the exit code."""
    groups = {"data": DataSettings, "evaluation": EvaluationSettings, "runtime": RuntimeSettings}
    parser = Parser("train", __doc__, training=TrainingSettings, **groups, release=ReleaseSettings)
    parser.add_method_settings_lazily("--method")
    parser.add_data()
    parser.add_argument(
        "--out", type=Path, help="the run's directory (default: a new one in runs/)"
    )
    parser.add_items()
    add_rule_flags(parser)
    parser.add_titles()
    parser.add_argument(
        "--report-users",
        action="store_true",
        help="show some users' ids and histories in the report",
    )
    modes = parser.add_mutually_exclusive_group()
    for mode, text in {"overwrite": "replace", "resume": "go on with"}.items():
        modes.add_argument(
            f"--{mode}",
            action="store_const",
            const=mode,
            dest="mode",
            help=f"{text} the run in --out",
        )
    return run_command(parser, _train_model, argv)
