"""Estimate a model's click rate from a server's logged lists, without serving the model."""

import json
import math
from argparse import Namespace
from collections.abc import Sequence

from dclmdb_ext.cli.flags import Parser
from dclmdb_ext.cli.shell import print_to_stderr, run_command
from dclmdb_ext.config.release import DATABASE_HELP, resolve_database
from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.runtime.errors import InputError

_LABELS = {
    "logged": "the served lists, observed",
    "snips": "this model, self-normalised",
    "doubly_robust": "this model, doubly robust",
}
_MIN_SUPPORT = 0.8


def _estimate_model(flags: Namespace) -> None:
    from tabulate import tabulate

    from dclmdb_ext.experiments.replay import replay_log
    from dclmdb_ext.persistence.model_file import resolve_model_path
    from dclmdb_ext.pipeline.live_learning import read_live_data
    from dclmdb_ext.pipeline.model_store import open_model

    if flags.max_lists < 1:
        raise InputError(f"`max_lists` must be at least 1, got {flags.max_lists}")
    path, runtime = resolve_model_path(flags.model), RuntimeSettings.from_mapping(flags.settings)
    model, deleted_users, _ = open_model(path, runtime)
    live = read_live_data(path, resolve_database(flags.database), max_list_count=flags.max_lists)
    result = replay_log(model, live.drop_users(deleted_users), runtime)
    for note in result.notes:
        print_to_stderr(note)
    estimates = result.estimates._asdict()
    if flags.json:
        for name in _LABELS:
            fields = estimates[name]._asdict().items()
            estimates[name] = {key: None if math.isnan(x) else x for key, x in fields}
        counts = {"lists": result.list_count, "impressions": result.impression_count}
        return print(json.dumps(counts | estimates, indent=2))
    rows = [[label, *estimates[name]] for name, label in _LABELS.items()]
    print(tabulate(rows, ["clicks per impression", "estimate", "95% low", "high"], floatfmt=".4f"))
    print(
        f"Of {result.impression_count:,} impressions in {result.list_count:,} lists, "
        f"{estimates['matched_count']:,} are in this model's lists too. The effective sample size "
        f"is {estimates['effective_sample_size']:,.0f}, and the support {estimates['support']:.2f}."
    )
    if estimates["support"] < _MIN_SUPPORT:
        print("The log has seldom shown this model's items. Log more lists, or run an A/B test.")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `dclmdb estimate` with `argv` (default: the process's), and returns the exit code."""
    parser = Parser("estimate", __doc__)
    parser.add_model()
    parser.add_argument("--database", help=DATABASE_HELP)
    parser.add_argument(
        "--max-lists",
        type=int,
        default=200_000,
        help="use only so many of the latest lists (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    return run_command(parser, _estimate_model, argv)
