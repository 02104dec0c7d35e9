"""Restore a model version that an update or a refit replaced."""

from argparse import Namespace
from collections.abc import Sequence

from dclmdb_ext.cli.flags import Parser
from dclmdb_ext.cli.shell import run_command
from dclmdb_ext.config.runtime import RuntimeSettings


def _run_rollback(flags: Namespace) -> None:
    from tabulate import tabulate

    from dclmdb_ext.persistence.model_file import resolve_model_path
    from dclmdb_ext.runs.rollback import describe_versions, roll_back_model

    path = resolve_model_path(flags.model)
    if flags.list:
        print(tabulate(describe_versions(path), "keys") or f"{path} has no kept versions")
    else:
        runtime = RuntimeSettings.from_mapping(flags.settings)
        print(*roll_back_model(path, flags.to, runtime), sep="\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `dclmdb rollback` with `argv` (default: the process's), and returns the exit code."""
    parser = Parser("rollback", __doc__)
    parser.add_model()
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument(
        "--to", type=int, metavar="VERSION", help="the version (default: the previous one)"
    )
    modes.add_argument("--list", action="store_true", help="list the versions, and change nothing")
    return run_command(parser, _run_rollback, argv)
