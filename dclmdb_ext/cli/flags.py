"""Builds command-line flags from setting declarations."""

import argparse
import functools
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from dclmdb_ext.config.declare import SettingField, SettingGroup
from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.runtime.database_urls import remove_password

DATA_HELP = (
    "a log, a directory or glob of logs, a directory with a predefined split, a database URL, or"
    " a name such as dice-ml10m that is looked up in $DCLMDB_DATA and downloaded once"
)
_SPLIT_NAMES = {"validation": "validation", "test": "test", "intervened": "randomised training"}


class Parser(argparse.ArgumentParser):
    """A command's argument parser. It collects the settings that were given in `settings`.

    Args:
        command: The command's name.
        description: The command's help text.
        **groups: Settings classes to add flags for, by section title.
    """

    def __init__(self, command: str, description: str | None, **groups: type[SettingGroup]) -> None:
        super().__init__(f"dclmdb {command}", description=description, allow_abbrev=False)
        self._setting_names: set[str] = set()
        self._methods_flag: Sequence[str] = ()
        for title, group in groups.items():
            self.add_settings(title, group.get_fields().values())

    @property
    def flags(self) -> Collection[str]:
        """Every flag of the command, with its leading dashes."""
        return self._option_string_actions.keys()

    def add_settings(
        self, title: str, settings: Iterable[SettingField], exclude: Collection[str] = ()
    ) -> None:
        """Adds a help section with a flag per setting, except for the names in `exclude`."""
        group = self.add_argument_group(title, argument_default=argparse.SUPPRESS)
        for setting in settings:
            flag = "--" + setting.name.replace("_", "-")
            if setting.name not in exclude and flag not in self._option_string_actions:
                self._setting_names.add(setting.name)
                default = "" if setting.default is None else f" (default: {setting.default})"
                group.add_argument(
                    flag,
                    help=(setting.help + default).replace("%", "%%"),
                    **_get_argument_options(setting),
                )

    def add_data(self, moved: bool = False) -> None:
        """Adds the data source flags. With `moved`, they override paths stored in a model."""
        texts = {"data": f"{DATA_HELP} (default: simulated data)"} | {
            name: f"your own {kind} data" for name, kind in _SPLIT_NAMES.items()
        }
        for name, text in texts.items():
            self.add_argument(
                f"--{name}",
                metavar="DATA",
                help="the new path of this data, if it has moved" if moved else text,
            )

    def add_output_directory(self, purpose: str) -> None:
        """Adds --out and --overwrite. `purpose` names the output in the help text."""
        self.add_argument(
            "--out", type=Path, help=f"the directory for {purpose} (default: a new one in runs/)"
        )
        self.add_argument(
            "--overwrite", action="store_true", help="replace existing files of the same names"
        )

    def add_items(self) -> None:
        """Adds the flags for the attributes of items and of users."""
        self.add_argument(
            "--items", help="a catalogue: a table of items' ids, titles and categories"
        )
        self.add_argument("--items-encoding", help="that file's encoding (default: utf-8)")
        self.add_argument("--users", help="a table of users' ids and attributes, for blend")
        self.add_argument("--users-encoding", help="that file's encoding (default: utf-8)")

    def add_ids(self, name: str, text: str) -> None:
        """Adds --NAME for ids and --NAME-file for files of ids. `collect_ids` joins them."""
        flag = "--" + name.replace("_", "-")
        self.add_argument(flag, nargs="+", action="extend", metavar="ID", help=text)
        self.add_argument(
            f"{flag}-file",
            type=Path,
            action="append",
            metavar="FILE",
            help="the same, from a file with one id per line",
        )

    def add_model(self) -> None:
        """Adds --model, --plugin and the runtime flags that apply to inference."""
        self.add_argument("--model", required=True, help="a model file or a run directory")
        self.add_argument(
            "--plugin",
            action="append",
            default=[],
            metavar="MODULE",
            help="import this module, which defines a custom model's components",
        )
        training_only = "route", "progress", "checkpoint_seconds"
        self.add_settings("runtime", RuntimeSettings.get_fields().values(), exclude=training_only)

    def add_titles(self) -> None:
        """Adds the flags for a table of item titles."""
        self.add_argument("--titles", help="a table of items' ids and titles, such as movies.csv")
        self.add_argument("--titles-encoding", help="that file's encoding (default: utf-8)")

    def add_method_settings_lazily(self, *flag: str) -> None:
        """Defers adding the settings of the methods selected by `flag` until parse time.

        A plain --help therefore imports no method.
        """
        self._methods_flag = flag
        self.epilog = f"`{flag[0]} NAME --help` also lists that method's own settings."

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        """Parses `argv`, and moves the settings that were given into the dict `settings`."""
        argv = list(map(_remove_argument_password, argv))
        if self._methods_flag:
            preparser = argparse.ArgumentParser(self.prog, add_help=False, allow_abbrev=False)
            preparser.add_argument(
                *self._methods_flag, nargs="*", action="extend", dest="names", default=[]
            )
            preparser.add_argument("--base", action="append", dest="names")
            preparser.add_argument("-h", "--help", action="store_true")
            known_flags = preparser.parse_known_args(argv)[0]
            if known_flags.names or not known_flags.help:
                self._add_method_settings(
                    known_flags.names, include_all_methods=not known_flags.help
                )
        flags = self.parse_args(argv)
        flags.settings = {
            name: vars(flags).pop(name) for name in sorted(self._setting_names & vars(flags).keys())
        }
        return flags

    def _add_method_settings(self, labels: list[str], include_all_methods: bool) -> None:
        from dclmdb_ext.methods import METHODS, find_method

        names = [split_label(label)[0] for label in labels]
        methods = [find_method(name) for name in names if name != "auto"]
        for method in methods + list(METHODS.values()) * (include_all_methods or "auto" in names):
            for group in method.get_setting_groups(None):
                self.add_settings(
                    f"settings of {method.name}",
                    group.get_fields().values(),
                    exclude=["method", "backbone"],
                )


def _remove_argument_password(argument: str) -> str:
    """Strips a database URL's password from `argument`, so no command can print or store it."""
    flag, separator, value = argument.partition("=")
    if flag.startswith("--"):
        return flag + separator + remove_password(value)
    return remove_password(argument)


def split_label(label: str) -> tuple[str, str]:
    """Splits "dclmdb:beta=0.01" into a method and its settings. "module:Class" has no settings."""
    if "=" not in label:
        return label.removesuffix(":"), ""
    name = label.partition("=")[0].rpartition(":")[0]
    return name, label[len(name) + 1 :]


def get_data_sources(flags: argparse.Namespace) -> dict[str, str]:
    """Returns the data sources that were given, by flag name."""
    return {
        name: path for name in ("data", *_SPLIT_NAMES) if (path := getattr(flags, name)) is not None
    }


def collect_ids(flags: argparse.Namespace, name: str) -> list[str] | None:
    """Returns the ids from --NAME and --NAME-file, or None if neither was given."""
    if not (paths := getattr(flags, f"{name}_file")):
        return getattr(flags, name)
    from dclmdb_ext.data.titles import read_ids

    return [*(getattr(flags, name) or []), *(name for path in paths for name in read_ids(path))]


def _get_argument_options(setting: SettingField) -> dict[str, Any]:
    if setting.value_type is bool:
        return {"action": argparse.BooleanOptionalAction}
    if setting.value_type is dict:
        return {"action": _WeightsAction, "nargs": "+", "metavar": "NAME=NUMBER"}
    if setting.value_type is list:
        return {"action": "extend", "nargs": "+", "metavar": "NAME"}
    if setting.value_type is str:
        return {"choices": setting.choices or None}

    @functools.wraps(setting.value_type, updated=())
    def parse_number(text: str) -> Any:
        return text if text in setting.choices else setting.value_type(text)

    return {"type": parse_number}


class _WeightsAction(argparse.Action):
    def __call__(self, parser: Any, flags: Any, tokens: Any, option: str | None = None) -> None:
        pairs = (
            pair.rpartition("=") for token in tokens for pair in token.split(",") if pair.strip()
        )
        try:
            weights = {name.strip(): float(number) for name, _, number in pairs}
        except ValueError:
            parser.error(f"{option} takes NAME=NUMBER pairs such as view=1 buy=4, got {tokens}")
        setattr(flags, self.dest, getattr(flags, self.dest, {}) | weights)


def format_arguments(settings: dict[str, Any]) -> list[str]:
    """Returns the command-line arguments that reproduce `settings`."""

    def format_argument(name: str, value: Any) -> str:
        if isinstance(value, bool):
            return f"--{name}" if value else f"--no-{name}"
        return f"--{name}=" + (
            ",".join(f"{k}={x}" for k, x in value.items())
            if isinstance(value, dict)
            else str(value)
        )

    return [
        format_argument(name.replace("_", "-"), x)
        for name, value in settings.items()
        for x in (value if isinstance(value, list) else [value])
    ]
