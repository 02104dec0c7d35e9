"""Debiased recommendation on fused CPU and CUDA kernels.

`torch.ops.dclmdb` is registered once both torch and this package are imported, in either order.
Everything else loads when it is first used, so a saved model recommends without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from dclmdb_ext.runtime.errors import InputError, UnknownIdError
from dclmdb_ext.runtime.importing import call_after_import

if TYPE_CHECKING:
    from dclmdb_ext import nn
    from dclmdb_ext.data.loading import read_interactions
    from dclmdb_ext.evaluation.measuring import measure
    from dclmdb_ext.recommender import Recommender

__all__ = ["InputError", "Recommender", "UnknownIdError", "measure", "nn", "read_interactions"]

_HOMES = {
    "Recommender": "recommender",
    "read_interactions": "data.loading",
    "measure": "evaluation.measuring",
}


def __getattr__(name: str) -> Any:
    if name in ("nn", "ops"):
        return importlib.import_module(f"dclmdb_ext.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"dclmdb_ext.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'dclmdb_ext' has no attribute {name!r}")


call_after_import("torch", lambda: importlib.import_module("dclmdb_ext.ops"))
