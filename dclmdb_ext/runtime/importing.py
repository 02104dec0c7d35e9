"""Post-import hooks, and importing every module of a package."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def call_after_import(name: str, callback: Callable[[], object]) -> None:
    """Calls `callback` once module `name` has been imported, or at once if it already has."""
    if name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _ImportHook(name, callback))


class _ImportHook:
    """A meta path finder that wraps one module's loader, and runs a callback after it executes."""

    def __init__(self, name: str, callback: Callable[[], object]) -> None:
        self._name, self._callback = name, callback

    def find_spec(self, name: str, *search_arguments: Any) -> ModuleSpec | None:
        if name != self._name:
            return None
        other_finders = (finder for finder in sys.meta_path if not isinstance(finder, _ImportHook))
        spec = next(
            filter(None, (finder.find_spec(name, *search_arguments) for finder in other_finders)),
            None,
        )
        if spec and spec.loader:
            self._loader, spec.loader = spec.loader, self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        sys.meta_path.remove(self)
        self._callback()


def import_submodules(package: str) -> None:
    """Imports each module of the already imported `package`, so that its classes register."""
    import importlib
    import pkgutil

    for module in pkgutil.iter_modules(sys.modules[package].__path__):
        importlib.import_module(f"{package}.{module.name}")
