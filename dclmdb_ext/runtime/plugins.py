"""Imports user-specified plugin modules. A model file can never trigger an import."""

import importlib
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from dclmdb_ext.runtime.errors import InputError


def import_user_module(name: str, description: str) -> ModuleType:
    """Import a module from Python's path or the working directory.

    Raises:
        InputError: If it is not found. The message starts with `description`.
    """
    prefix = f"{description} cannot be imported"
    if not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"{prefix}: expected a module name, without a directory or .py")
    if (working_directory := str(Path.cwd())) not in sys.path:  # as under `python -m`
        sys.path.append(working_directory)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise InputError(f"{prefix}: {error}") from error


def import_plugins(names: Iterable[str]) -> None:
    """Import the modules that define a custom model's components."""
    for name in names:
        import_user_module(name, f"the plugin {name!r}")
