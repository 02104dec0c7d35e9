"""Backbones map embedding tables to embeddings. To add one, subclass `Backbone` in a file here."""

from dclmdb_ext.backbones.base import BACKBONES, Backbone
from dclmdb_ext.runtime.importing import import_submodules

__all__ = ["BACKBONES", "Backbone"]

import_submodules(__name__)
