"""Train several methods on one split with the same budget, and save a table and its charts."""

import contextlib
import json
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from dclmdb_ext.cli.flags import Parser, get_data_sources, split_label
from dclmdb_ext.cli.shell import print_to_stderr, run_command
from dclmdb_ext.config.data import DataSettings
from dclmdb_ext.config.evaluation import EvaluationSettings
from dclmdb_ext.config.fitting import FitSettings, TrainingSettings
from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.runtime.errors import InputError

PAPER_METHODS = ["bpr", "ips", "ips-c", "ips-cn", "cause", "dice", "dccl", "dclmdb"]
CONTROLS = ["bpr-pnsm", "dclmdb-user", "dclmdb-item", "dclmdb:triplet=similarity"]


def _parse_method_options(options: str) -> dict[str, Any]:
    """Parses "beta=0.01,triplet=similarity". A value that is not valid JSON is kept as a string."""
    settings: dict[str, Any] = {}
    for name, _, text in (option.partition("=") for option in options.split(",") if option):
        settings[name.replace("-", "_")] = text
        with contextlib.suppress(json.JSONDecodeError):
            settings[name.replace("-", "_")] = json.loads(text)
    return settings


def _run_comparison(flags: Namespace) -> None:
    from dclmdb_ext.data.loading import load_split
    from dclmdb_ext.experiments import comparison, comparison_files
    from dclmdb_ext.experiments.run_cache import RunCache
    from dclmdb_ext.ops.session import use_runtime
    from dclmdb_ext.pipeline.config import select_method_settings
    from dclmdb_ext.runs.output_directory import lock_output_directory, track_outputs
    from dclmdb_ext.training.job import Job

    if flags.trials < 1:
        raise InputError(f"--trials must be at least 1, got {flags.trials}")
    if min(cutoffs := list(dict.fromkeys(flags.k))) < 1:
        raise InputError(f"--k must be at least 1, got {min(cutoffs)}")
    settings, sources = flags.settings, get_data_sources(flags)
    budget = comparison.SearchBudget(flags.trials, flags.l2_factors)
    labels = {label: split_label(label) for label in flags.methods}
    methods = [
        comparison.MethodSpec(label, name, _parse_method_options(options))
        for label, (name, options) in labels.items()
    ]
    specs = comparison.plan_rows(
        methods, flags.backbones, flags.seeds, select_method_settings(settings)
    )
    runtime, average = (
        RuntimeSettings.from_mapping(settings),
        EvaluationSettings.from_mapping(settings).average,
    )
    shares = flags.shares or [settings.get("intervened_share")]
    data_settings = {
        x: DataSettings.from_mapping(settings | {"intervened_share": x}) for x in shares
    }
    rows_by_share = {}
    with (
        lock_output_directory(flags.out, "compare") as directory,
        use_runtime(runtime) as device,
        contextlib.ExitStack() as stack,
    ):
        table_directories = {
            share: directory / f"share-{share:g}" if flags.shares else directory for share in shares
        }
        for path in table_directories.values():
            table_files = comparison_files.TABLE_FILES
            stack.enter_context(
                track_outputs(path, table_files, flags.overwrite, *sources.values())
            )
        share_files = comparison_files.SHARE_FILES if flags.shares else ()
        stack.enter_context(track_outputs(directory, share_files, flags.overwrite))
        for share, share_settings in data_settings.items():
            split = load_split(
                flags.data, share_settings, FitSettings.from_mapping(settings).seed, sources
            )
            hint = f"finished runs are cached: --out {directory} resumes"
            for line in (*split.notes, split.describe(), hint):
                print_to_stderr(line)
            cache = RunCache(directory / "cells", split, Job(runtime, device), cutoffs)
            rows_by_share[share] = rows = comparison.run_rows(specs, cache, budget, average)
            if rows:
                print(f"intervened share {share:g}\n" if flags.shares else "", end="")
                description, path = budget.format_description(), table_directories[share]
                print(comparison_files.save_comparison(rows, cutoffs, description, path))
        if not any(rows_by_share.values()):
            raise InputError(f"none of --methods {' '.join(labels)} could be trained")
        if flags.shares:
            comparison_files.save_share_chart(rows_by_share, cutoffs[0], directory)
    print(f"saved to {directory}")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `dclmdb compare` with the arguments `argv`, and returns its exit code."""
    parser = Parser("compare", __doc__, data=DataSettings, runtime=RuntimeSettings)
    parser.add_settings(
        "for every method that has them",
        TrainingSettings.get_fields().values(),
        ("method", "backbone"),
    )
    parser.add_settings("evaluation", EvaluationSettings.get_fields().values(), ("k", "most_users"))
    parser.add_method_settings_lazily("--methods", "--method")
    parser.add_data()
    parser.add_output_directory("results")
    parser.add_argument(
        "--methods",
        "--method",
        nargs="+",
        default=PAPER_METHODS + CONTROLS,
        help="names, each with any settings of its own, as in dclmdb:beta=0.01,margin=0.5"
        " (default: the paper's methods, its ablations and the controls)",
    )
    parser.add_argument(
        "--backbones", "--backbone", nargs="+", default=[None], help="(default: each method's own)"
    )
    parser.add_argument(
        "--seeds",
        nargs="+",
        type=int,
        default=[3],
        help="seeds per row, or one count per backbone (default: 3)",
    )
    parser.add_argument(
        "-k",
        "--k",
        nargs="+",
        type=int,
        default=[20, 50],
        help="the cutoffs to report; tests, intervals and charts use the first (default: 20 50)",
    )
    parser.add_argument(
        "--trials", type=int, default=4, help="settings that each row may try (default: 4)"
    )
    parser.add_argument(
        "--l2-factors",
        nargs="+",
        type=float,
        help="try these multiples of each default l2 instead of a search",
    )
    parser.add_argument(
        "--shares", nargs="+", type=float, help="repeat with these intervened shares: 0 0.1 0.2"
    )
    return run_command(parser, _run_comparison, argv)
