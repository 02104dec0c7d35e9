"""Report the difference between the two models of `serve --challenger`."""

import json
from argparse import Namespace
from collections.abc import Sequence

from dclmdb_ext.cli.flags import Parser
from dclmdb_ext.cli.shell import run_command
from dclmdb_ext.config.release import DATABASE_HELP, resolve_database
from dclmdb_ext.config.runtime import RuntimeSettings


def _report_experiment(flags: Namespace) -> None:
    from tabulate import tabulate

    from dclmdb_ext.experiments.ab_test import VARIANTS, compare_variants
    from dclmdb_ext.persistence.model_file import resolve_model_path
    from dclmdb_ext.pipeline.event_decoder import EventDecoder
    from dclmdb_ext.pipeline.live_learning import read_live_data
    from dclmdb_ext.pipeline.model_store import open_model

    path = resolve_model_path(flags.model)
    model, deleted_users, _ = open_model(path, RuntimeSettings.from_mapping(flags.settings))
    live = read_live_data(path, resolve_database(flags.database), max_list_count=None)
    live = live.drop_users(deleted_users)
    positives = list(filter(EventDecoder(model).is_positive, live.events))
    result = compare_variants(live.lists, positives, flags.experiment)
    if flags.json:
        metrics = {name: x._asdict() for name, x in result.metrics.items()}
        return print(json.dumps(result._asdict() | {"metrics": metrics}, indent=2))
    sizes = (
        f"{name}: {result.user_counts[name]:,} users and {result.list_counts[name]:,} lists"
        for name in VARIANTS
    )
    print(f"Experiment {result.experiment!r}; {'; '.join(sizes)}.")
    if result.switched_user_count:
        print(f"Left out {result.switched_user_count:,} users who were in both groups.")
    rows = [[name, *values] for name, values in result.metrics.items()]
    print(tabulate(rows, ["", *VARIANTS, "difference", "95% low", "high"], floatfmt=".4f"))


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `dclmdb abtest` with `argv` (default: the process's), and returns the exit code."""
    parser = Parser("abtest", __doc__)
    parser.add_model()
    parser.add_argument("--database", help=DATABASE_HELP)
    parser.add_argument("--experiment", help="the experiment's name (default: the latest)")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    return run_command(parser, _report_experiment, argv)
