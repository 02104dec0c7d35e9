"""Wraps the setuptools build backend, and requires torch only if it is not installed."""

import sysconfig
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403


def find_torch() -> Path | None:
    """Returns torch's directory, even where pip's build isolation hides it from sys.path."""
    user_scheme = sysconfig.get_preferred_scheme("user")
    hidden_paths = [sysconfig.get_path("platlib"), sysconfig.get_path("platlib", user_scheme)]
    spec = PathFinder.find_spec("torch") or PathFinder.find_spec("torch", hidden_paths)
    if spec is None or spec.origin is None:
        return None
    root = Path(spec.origin).parent
    # Older torch versions do not ship these headers; pip upgrades torch after the build.
    return root if (root / "include/torch/csrc/stable/c/shim.h").exists() else None


def _get_torch_requirement() -> list[str]:
    return [] if find_torch() else ["torch>=2.13"]


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return build_meta.get_requires_for_build_wheel(config_settings) + _get_torch_requirement()


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return build_meta.get_requires_for_build_editable(config_settings) + _get_torch_requirement()
