"""Write a saved model's recommendations to the terminal, a CSV file or a Parquet file."""

import itertools
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dclmdb_ext.cli.flags import Parser, collect_ids
from dclmdb_ext.cli.request_flags import add_option_flags, collect_events, collect_options
from dclmdb_ext.cli.shell import print_to_stderr, run_command
from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.inference.options import OPTIONS, SIMILARITY_OPTION_NAMES, RequestOptions
from dclmdb_ext.runtime.errors import InputError

_ID_LISTS = {
    "users": "whom to recommend for (default: everyone)",
    "history": "recent items, oldest first, of a new visitor or of one of --users; a JSON object"
    " can give an item with its event, rating and time",
    "similar_to": "list the items that are most like these",
    "complements": "list the items that are bought together with this basket, of one of --users",
    "audience": "list the users who would most want these items",
    "score": "score these items for --users, pair by pair",
    "explain": "explain these items' scores, for --users or --history",
}
# The additional flags that each request type accepts. The types are in order of precedence.
_COMPATIBLE_FLAGS = {
    "explain": {"users", "history", "dial", "context"},
    "score": {"users", "dial"},
    "audience": {"dial"},
    "similar_to": {*SIMILARITY_OPTION_NAMES},
    "complements": {"users", *OPTIONS},
    "history": {"users", *OPTIONS},
    "users": {*OPTIONS},
}


class _Request(NamedTuple):
    kind: str
    arguments: dict[str, Any]  # the lists of ids or events
    options: RequestOptions


def _parse_request(flags: Namespace) -> _Request:
    lists = {name: collect_ids(flags, name) for name in _ID_LISTS}
    lists["history"] = collect_events(lists["history"], flags.events)
    arguments = {name: ids for name, ids in lists.items() if ids is not None}
    options = collect_options(flags, OPTIONS)
    kind = next((name for name in _COMPATIBLE_FLAGS if name in arguments), "users")
    if others := sorted({*arguments, *options} - _COMPATIBLE_FLAGS[kind] - {kind}):
        first, second = (f"--{name.replace('_', '-')}" for name in (kind, others[0]))
        raise InputError(f"{first} and {second} cannot be combined")
    for name in arguments.keys() & {"history", "complements"}:
        if len(arguments.get("users", [])) > 1:
            raise InputError(
                f"--{name} takes at most one id in --users, got {len(arguments['users']):,}"
            )
    if kind in ("explain", "score") and not arguments.keys() & {"users", "history"}:
        raise InputError(f"--{kind} needs --users")
    return _Request(kind, arguments, options)


def _write_recommendations(flags: Namespace) -> None:
    from dclmdb_ext.persistence.manifest import get_shard_path, list_shard_paths
    from dclmdb_ext.persistence.model_file import resolve_model_path
    from dclmdb_ext.runtime.process_group import read_torchrun_rank

    request, path = _parse_request(flags), resolve_model_path(flags.model)
    if (torchrun_rank := read_torchrun_rank()) is None:
        return _write_table(flags, request, path, flags.out)
    if request.kind != "users" or not flags.out:
        raise InputError("under torchrun, recommend exports users' lists only, and needs --out")
    rank, rank_count = torchrun_rank
    # With an unsharded model, every rank loads the same file and exports a subset of the users.
    paths = list_shard_paths(path) or [path] * rank_count
    for index in range(rank, count := len(paths), rank_count):
        out = get_shard_path(flags.out, index, count, flags.out.suffix)
        _write_table(flags, request, paths[index], out, (index, count))


def _write_table(
    flags: Namespace,
    request: _Request,
    path: Path,
    out: Path | None,
    shard: tuple[int, int] | None = None,
) -> None:
    """Write the table for `request`. `shard` is (index, count), and selects a subset of users."""
    from dclmdb_ext.data.sharding import find_shards
    from dclmdb_ext.inference.engine import InferenceEngine
    from dclmdb_ext.persistence.model_file import compute_version
    from dclmdb_ext.pipeline.model_store import open_model
    from dclmdb_ext.reporting import table_files
    from dclmdb_ext.reporting.overwrite_checks import check_replaceable
    from dclmdb_ext.reporting.response_tables import ResponseTableBuilder
    from dclmdb_ext.reporting.terminal import print_columns
    from dclmdb_ext.runtime.array_files import read_checksum
    from dclmdb_ext.runtime.files import FilePermissions

    (kind, arguments, options), version = request, None
    runtime = RuntimeSettings.from_mapping(flags.settings)
    model, _, checksum = open_model(path, runtime)
    if shard:
        (index, count), users = shard, arguments.get("users", model.user_ids.tolist())
        is_own = find_shards(users, count) == index
        arguments = arguments | {"users": list(itertools.compress(users, is_own))}
    if out:
        id_files = (
            file
            for name, files in vars(flags).items()
            if name.endswith("_file")
            for file in files or []
        )
        inputs = [path, flags.titles, flags.events, *id_files, *model.provenance.sources.values()]
        check_replaceable(out, table_files.is_recommendations_file, flags.overwrite, inputs)
        version = compute_version(path)
        if read_checksum(path) != checksum:  # an update has just replaced the file
            version = compute_version(model)
    engine = InferenceEngine(model, runtime)
    titles = engine.titles
    if flags.titles:
        from dclmdb_ext.data.titles import read_titles

        titles = read_titles(flags.titles, engine.item_ids, flags.titles_encoding)
    columns = getattr(
        ResponseTableBuilder(engine, titles, arguments, options, flags.k, flags.unknown),
        f"build_{kind}_table",
    )()

    if out:
        table_files.write_table(columns, out, FilePermissions.from_paths([path]), version)
        print_to_stderr(f"saved to {out}")
    elif sys.stdout.isatty():
        print_columns(columns)
    else:
        table_files.write_csv(columns, sys.stdout.buffer)


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("recommend", __doc__)
    parser.add_model()
    for name, text in _ID_LISTS.items():
        parser.add_ids(name, text)
    add = parser.add_argument
    add(
        "--events",
        type=Path,
        metavar="FILE",
        help="like --history, from a table with the columns item and any of event, rating and time",
    )
    add_option_flags(parser, OPTIONS)
    add("--k", "-k", type=int, default=10, help="the length of a list (default: 10)")
    parser.add_titles()
    add(
        "--unknown",
        choices=("error", "popular"),
        default="error",
        help="what an unknown user gets (default: error)",
    )
    add("--out", type=Path, help="a .csv or .parquet file (default: stdout, as CSV if piped)")
    add(
        "--overwrite",
        action="store_true",
        help="replace a file that holds something other than lists",
    )
    return run_command(parser, _write_recommendations, argv)
