"""Builds the flags of request options and standing rules from their schema."""

from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dclmdb_ext.cli.flags import Parser, collect_ids
from dclmdb_ext.inference.conditions import parse_event_arguments
from dclmdb_ext.inference.options import (
    ID_OPTION_NAMES,
    OPTIONS,
    RULE_NAMES,
    RequestOptions,
    parse_option_arguments,
)
from dclmdb_ext.runtime.errors import InputError


def add_option_flags(parser: Parser, names: Iterable[str]) -> None:
    """Adds a flag for each option in `names`, and --NAME-file for each option that takes ids."""
    for name in names:
        option = OPTIONS[name]
        if name in ID_OPTION_NAMES:
            parser.add_ids(name, option.help)
            continue
        parser.add_argument(
            "--" + name.replace("_", "-"),
            nargs=1 if option.is_scalar else "+",
            action="store" if option.is_scalar else "extend",
            metavar=option.metavar,
            help=option.help,
        )


def add_rule_flags(parser: Parser) -> None:
    """Adds --rules and --items-complete."""
    parser.add_argument(
        "--rules",
        metavar="FILE",
        help=f"a TOML file with {', '.join(RULE_NAMES)}, which replaces the model's standing rules",
    )
    parser.add_argument(
        "--items-complete",
        action="store_true",
        help="retire the items that the catalogue in --items lacks",
    )


def collect_options(flags: Namespace, names: Iterable[str]) -> RequestOptions:
    """Returns the options in `names` that were set. Raises InputError for an invalid value."""
    words = {x: collect_ids(flags, x) if x in ID_OPTION_NAMES else getattr(flags, x) for x in names}
    return parse_option_arguments({name: x for name, x in words.items() if x is not None})


def collect_events(words: list[str] | None, path: Path | None) -> list[Any] | None:
    """Returns the events of --history or of the table in --events, or None without either."""
    if path is None:
        return words and parse_event_arguments("history", words)
    if words is not None:
        raise InputError("--history and --events cannot be combined")
    from dclmdb_ext.data.event_tables import read_event_records

    return read_event_records(path)
