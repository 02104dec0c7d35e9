"""Digests of the code that produces a training result, so that cached results cannot go stale."""

import ast
import contextlib
import hashlib
import importlib.metadata
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch

from dclmdb_ext.backbones import BACKBONES
from dclmdb_ext.config.declare import SettingGroup
from dclmdb_ext.methods import METHODS, BaseMethod
from dclmdb_ext.runtime.libraries import find_build_directory
from dclmdb_ext.runtime.source_digest import compute_source_digest

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
_NUMERICAL_LIBRARIES = ("torch", "numpy", "scipy", "implicit")
_LITERAL_TYPES = (int, float, str, bytes, type(None))


def compute_package_digest() -> str:
    """Hashes the package's Python and C++ sources, its kernels and its libraries' versions."""
    digest = hashlib.sha256(compute_source_digest(PACKAGE_DIRECTORY.parent / "csrc").encode())
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py")):
        digest.update(path.relative_to(PACKAGE_DIRECTORY).as_posix().encode() + path.read_bytes())
    with contextlib.suppress(OSError):  # raised if the kernels are not built
        for path in sorted(find_build_directory().iterdir()):
            if path.is_file() and path.suffix != ".log":
                digest.update(path.read_bytes())
    for library in _NUMERICAL_LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            digest.update(importlib.metadata.version(library).encode())
    return digest.hexdigest()


def compute_plugin_digest(method: type[BaseMethod], settings: SettingGroup) -> str:
    """Hashes the code outside this package that defines a method, its base or its backbone.

    That covers the defining modules and the local modules that they import. It also covers the
    bytecode, because a class that was defined in a notebook has no source file.
    """
    base_name, backbone_name = (getattr(settings, name, "") for name in ("base", "backbone"))
    digest = hashlib.sha256()
    for component in filter(None, (method, METHODS.get(base_name), BACKBONES.get(backbone_name))):
        for cls in component.__mro__:
            if cls.__module__.partition(".")[0] not in ("dclmdb_ext", *sys.stdlib_module_names):
                for path in sorted(_find_source_files(cls.__module__)):
                    digest.update(path.read_bytes())
                for token in _serialize_object(cls, cls.__module__, set()):
                    digest.update(token.encode())
    return digest.hexdigest()


def _find_source_files(module_name: str) -> set[Path]:
    """Returns the source files of `module_name` and of its imports from the same source tree."""
    file_name = getattr(sys.modules.get(module_name), "__file__", None)
    if not file_name or not (start := Path(file_name).resolve()).is_file():
        return set()
    root = start.parents[module_name.count(".") + (start.stem == "__init__")]
    # An installed plugin shares its root with all other libraries.
    boundary = root / module_name.partition(".")[0] if root.name == "site-packages" else root
    found, pending = {start}, [start]
    while pending:
        for candidate in _list_import_paths(pending.pop(), root):
            is_local = candidate.is_relative_to(boundary)
            if is_local and not candidate.is_relative_to(PACKAGE_DIRECTORY):
                paths = {candidate.with_suffix(".py"), candidate / "__init__.py"} - found
                pending += (new_paths := [path for path in paths if path.is_file()])
                found.update(new_paths)
    return found


def _list_import_paths(path: Path, root: Path) -> Iterator[Path]:
    """Yields the paths, without a suffix, that the import statements in `path` may refer to."""
    for node in ast.walk(ast.parse(path.read_bytes())) if path.suffix == ".py" else ():
        if isinstance(node, ast.Import):
            base, names = root, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = path.parents[node.level - 1] if node.level else root
            names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
        else:
            continue
        for parts in (name.split(".") for name in names):
            yield from (base.joinpath(*parts[:length]) for length in range(1, len(parts) + 1))


def _serialize_object(value: Any, module_name: str, visited: set[int]) -> Iterator[str]:
    """Yields the bytecode and constants that `value` uses within the module `module_name`."""
    if isinstance(value, _LITERAL_TYPES):
        yield repr(value)
        return
    if id(value) in visited:
        return
    visited.add(id(value))
    children: list[Any] = []
    if isinstance(value, tuple | list):
        children = list(value)
    elif isinstance(value, dict):
        children = [*value, *value.values()]
    elif isinstance(value, set | frozenset):
        children = sorted(map(repr, value))
    elif isinstance(value, np.ndarray | np.generic | torch.Tensor):
        children = [repr(value.tolist())]
    elif isinstance(value, CodeType):
        children = [value.co_code, *value.co_names, *value.co_consts]
    elif isinstance(value, property):
        children = [value.fget]
    elif isinstance(value, type):
        if value.__module__ == module_name:
            members = vars(value).items()
            children = [x for name, x in members if name[:2] != "__" or inspect.isfunction(x)]
    elif hasattr(value, "__wrapped__"):
        children = [value.__wrapped__]
    elif isinstance(value, FunctionType) and value.__module__ == module_name:
        names = sorted(_get_referenced_names(value.__code__) & value.__globals__.keys())
        children = [value.__code__, value.__defaults__, value.__kwdefaults__]
        children += [value.__globals__[name] for name in names]
        children += [cell.cell_contents for cell in value.__closure__ or ()]
    for child in children:
        yield from _serialize_object(child, module_name, visited)


def _get_referenced_names(code: CodeType) -> set[str]:
    nested = (x for x in code.co_consts if isinstance(x, CodeType))
    return set(code.co_names).union(*map(_get_referenced_names, nested))
