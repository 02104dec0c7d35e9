"""Evaluate a saved model on its own split, or evaluate any tool's lists."""

import json
from argparse import Namespace
from collections.abc import Sequence

from dclmdb_ext.cli.flags import Parser, get_data_sources
from dclmdb_ext.cli.shell import print_to_stderr, run_command
from dclmdb_ext.config.data import EVALUATION_SETTING_NAMES, DataSettings
from dclmdb_ext.config.evaluation import EvaluationSettings
from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.evaluation.external_lists.settings import ListSettings
from dclmdb_ext.runtime.errors import InputError

_LISTS_ONLY_FLAGS = (
    "held_out",
    "train",
    "against",
    *EVALUATION_SETTING_NAMES,
    *ListSettings.get_fields(),
)


def _run_evaluation(flags: Namespace) -> None:
    present = {name for name, x in (vars(flags) | flags.settings).items() if x is not None}
    allowed_with_lists = {*_LISTS_ONLY_FLAGS, "lists", "k", "average", "json", "settings"}
    if invalid := sorted(
        present - allowed_with_lists if flags.lists else present & set(_LISTS_ONLY_FLAGS)
    ):
        flag, mode = invalid[0].replace("_", "-"), "lists" if flags.lists else "model"
        raise InputError(f"--{flag} cannot be used with --{mode}")
    (_evaluate_lists if flags.lists else _evaluate_model)(flags)


def _evaluate_lists(flags: Namespace) -> None:
    from dclmdb_ext.evaluation.measuring import measure

    if flags.held_out is None:
        raise InputError(f"--lists {flags.lists} requires --held-out, the ground truth")
    k = flags.k or (10, 20)
    table = measure(
        flags.lists, flags.held_out, flags.train, k, against=flags.against, **flags.settings
    )
    print_to_stderr("\n".join(table.attrs["notes"]))
    if flags.json:
        print(table.to_json(orient="index", indent=2, double_precision=15))
    else:
        print(table.rename_axis(None).to_string(float_format="{:.4f}".format, na_rep="-"))


def _evaluate_model(flags: Namespace) -> None:
    from dclmdb_ext.persistence.model_file import resolve_model_path
    from dclmdb_ext.pipeline.summary import summarize_metrics
    from dclmdb_ext.reporting.terminal import format_metrics_table
    from dclmdb_ext.runs.evaluation import run_evaluation

    k, *extra_cutoffs = flags.k or [None]
    if extra_cutoffs:
        raise InputError(f"--model takes one --k in addition to 20 and 50, got {flags.k}")
    evaluation = EvaluationSettings.from_mapping(flags.settings | {"k": k})
    path, runtime = resolve_model_path(flags.model), RuntimeSettings.from_mapping(flags.settings)
    if (record := run_evaluation(path, get_data_sources(flags), evaluation, runtime)) is None:
        return
    if flags.json:
        print(json.dumps(record, indent=2))
    else:
        print(format_metrics_table(record), *summarize_metrics(record), sep="\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `dclmdb evaluate` with the arguments `argv`, and returns its exit code."""
    parser = Parser("evaluate", __doc__, runtime=RuntimeSettings)
    parser.add_settings("evaluation", EvaluationSettings.get_fields().values(), exclude=["k"])
    data_settings = DataSettings.get_fields()
    parser.add_settings(
        "reading --held-out and --train", [data_settings[name] for name in EVALUATION_SETTING_NAMES]
    )
    parser.add_settings("reading --lists and --against", ListSettings.get_fields().values())
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("--model", help="a model file or a run directory")
    subject.add_argument("--lists", help="a table of user, item, and rank or score")
    parser.add_data(moved=True)
    parser.add_argument(
        "--held-out",
        metavar="DATA",
        help="the ground truth for --lists: a log or a ready-made split",
    )
    parser.add_argument(
        "--train",
        metavar="DATA",
        help="the training log of --lists, for the metrics that need popularity",
    )
    parser.add_argument("--against", metavar="LISTS", help="other lists, for a paired difference")
    parser.add_argument(
        "-k", "--k", type=int, nargs="+", help="the cutoffs (default: 10 20; a model has 20 50)"
    )
    parser.add_argument("--json", action="store_true", help="print every metric, as JSON")
    return run_command(parser, _run_evaluation, argv)
