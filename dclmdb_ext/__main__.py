"""`dclmdb NAME ...` runs `python -m dclmdb_ext.NAME ...`."""

import argparse
import importlib
import sys

COMMANDS = (
    "train",
    "evaluate",
    "recommend",
    "update",
    "serve",
    "rollback",
    "backtest",
    "estimate",
    "abtest",
    "compare",
    "analyze",
    "tune",
)


def main() -> int:
    """Runs the command that the first argument names, and returns its exit code."""
    modules = {name: importlib.import_module(f"dclmdb_ext.cli.{name}") for name in COMMANDS}
    parser = argparse.ArgumentParser("dclmdb", description="Debiased recommendation.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in modules.items():
        commands.add_parser(name, help=module.__doc__)
    return modules[parser.parse_args(sys.argv[1:2]).command].main(sys.argv[2:])


if __name__ == "__main__":
    sys.exit(main())
