"""Serve recommendations over HTTP, with an explorer page at /."""

import os
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dclmdb_ext.cli.flags import Parser
from dclmdb_ext.cli.shell import run_command
from dclmdb_ext.config.release import DATABASE_HELP, resolve_database
from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.runtime.durations import parse_duration
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.serving.options import TOKEN_VARIABLE, ServerOptions, read_or_create_token

_LIVE_FLAGS = {
    "max_event_rate": (float, "the events a second that each worker accepts (default: 10000)"),
    "exploration": (
        float,
        "log lists, and fill this share of their positions with sampled items; 0 only logs",
    ),
    "max_impressions": (int, "log lists, and stop listing an item that a user has seen so often"),
    "challenger": (str, "log lists, and serve this second model to some of the users"),
    "challenger_share": (float, "the share of users who get the challenger (default: 0.5)"),
    "experiment": (str, "the A/B test's name, which seeds the split (default: the challenger's)"),
    "retention": (str, "how long logged lists are kept (default: 30d)"),
}
_REQUIRED_FLAGS = {
    "challenger_share": ["challenger"],
    "experiment": ["challenger"],
    "retention": ["exploration", "max_impressions", "challenger"],
}


def _run_server(flags: Namespace) -> None:
    from dclmdb_ext.serving.server import serve

    RuntimeSettings.from_mapping(flags.settings)  # validates the settings before any worker starts
    token = os.environ.get(TOKEN_VARIABLE)
    if flags.token_file:
        token = read_or_create_token(flags.token_file.expanduser())
    options = ServerOptions(
        model=flags.model,
        host=flags.host,
        port=flags.port,
        workers=flags.workers,
        token=token,
        allowed_hosts=tuple(flags.allow_host),
        allowed_origins=tuple(flags.allow_origin),
        runtime=flags.settings,
        no_token=flags.no_token,
        plugins=tuple(flags.plugin),
        **_collect_live_options(flags),
    )
    serve(options)


def _collect_live_options(flags: Namespace) -> dict[str, Any]:
    options = {name: x for name in _LIVE_FLAGS if (x := getattr(flags, name)) is not None}
    for name, required in _REQUIRED_FLAGS.items():
        if name in options and options.keys().isdisjoint(required):
            raise InputError(f"`{name}` has no effect without `{'` or `'.join(required)}`")
    if "retention" in options:
        options["retention_seconds"] = parse_duration(options.pop("retention"), "retention")
    if "challenger" in options:
        options["experiment"] = options.get("experiment") or Path(flags.challenger).absolute().name
    return options | {"database": resolve_database(flags.database)}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `dclmdb serve` with `argv` (default: the process's), and returns the exit code."""
    parser, defaults = Parser("serve", __doc__), ServerOptions("")
    parser.add_model()
    add = parser.add_argument
    add(
        "--host",
        default=defaults.host,
        help="the bind address; a non-loopback one needs a token (default: %(default)s)",
    )
    add(
        "--port",
        type=int,
        default=defaults.port,
        help="0 selects a free port (default: %(default)s)",
    )
    add(
        "--workers",
        type=int,
        default=defaults.workers,
        help="worker processes (default: %(default)s)",
    )
    authentication = parser.add_mutually_exclusive_group()
    authentication.add_argument(
        "--token-file",
        type=Path,
        help=f"contains the bearer token; generated if missing (default: ${TOKEN_VARIABLE})",
    )
    authentication.add_argument(
        "--no-token",
        action="store_true",
        help="let every local account query a model that they cannot read",
    )
    for flag, metavar, help_text in (
        ("--allow-host", "NAME", "additional allowed Host header values, such as a proxy's"),
        ("--allow-origin", "URL", "origins allowed by CORS (default: none)"),
    ):
        add(flag, nargs="+", action="extend", default=[], metavar=metavar, help=help_text)
    live = parser.add_argument_group("live events, exploration and A/B tests")
    live.add_argument("--database", help=DATABASE_HELP)
    for name, (value_type, help_text) in _LIVE_FLAGS.items():
        live.add_argument("--" + name.replace("_", "-"), type=value_type, help=help_text)
    return run_command(parser, _run_server, argv)
