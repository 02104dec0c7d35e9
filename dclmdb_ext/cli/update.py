"""Add live events, new interactions or a catalogue or rules to a saved model, or delete users."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from dclmdb_ext.cli.flags import Parser, collect_ids
from dclmdb_ext.cli.request_flags import add_rule_flags
from dclmdb_ext.cli.shell import run_command
from dclmdb_ext.config.data import DataSettings, ReadingSettings
from dclmdb_ext.config.release import ReleaseSettings, split_release_settings
from dclmdb_ext.runtime.errors import InputError

_OTHER_SETTINGS = "event_weights", "max_time_gap", "items_query", "users_query"


def _update_model(flags: Namespace) -> None:
    from dclmdb_ext.persistence.model_file import resolve_model_path
    from dclmdb_ext.persistence.run_directory import get_companion_path
    from dclmdb_ext.persistence.store.location import STORE_FILE
    from dclmdb_ext.runs.updating import UpdateConfig, run_update

    forget_ids = collect_ids(flags, "forget")
    release, settings = split_release_settings(flags.settings)
    has_store = (
        release.database or get_companion_path(resolve_model_path(flags.model), STORE_FILE).exists()
    )
    if (
        not (flags.data or has_store)
        and flags.items is flags.users is forget_ids is flags.rules is None
    ):
        raise InputError(
            "one of --data, --items, --users, --rules and --forget is required for a model "
            "without live events"
        )
    config = UpdateConfig(
        settings,
        flags.data,
        flags.items,
        flags.items_encoding,
        forget_ids or [],
        release,
        flags.items_complete,
        flags.rules,
        flags.users,
        flags.users_encoding,
    )
    print(*run_update(config, flags.model, flags.out, flags.overwrite), sep="\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `dclmdb update` with `argv` (default: the process's), and returns the exit code."""
    parser = Parser("update", __doc__, release=ReleaseSettings)
    parser.add_model()
    add = parser.add_argument
    add(
        "--data",
        nargs="+",
        action="extend",
        default=[],
        help="new interactions; exports may overlap",
    )
    parser.add_items()
    add_rule_flags(parser)
    parser.add_ids("forget", "users whose ids, histories and embeddings are deleted permanently")
    add("--out", type=Path, help="a directory or a .safetensors file (default: replace --model)")
    add("--overwrite", action="store_true", help="replace another run or file at --out")
    reader_settings = (
        *ReadingSettings.get_fields().values(),
        *(DataSettings.get_fields()[name] for name in _OTHER_SETTINGS),
    )
    parser.add_settings(
        "reader settings that differ from those of the fit", reader_settings, exclude=["feedback"]
    )
    return run_command(parser, _update_model, argv)
