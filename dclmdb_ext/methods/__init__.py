"""A method fits a scorer to training data. Each has a module or a package here.

`BaseMethod` is the base class of all methods, and `Method` that of the pairwise methods.
"""

from dclmdb_ext.config.declare import setting
from dclmdb_ext.methods.families.base import METHODS, BaseMethod, find_method, register
from dclmdb_ext.methods.families.pairwise import Method
from dclmdb_ext.runtime.importing import import_submodules
from dclmdb_ext.training.job import Fitted, Job
from dclmdb_ext.training.objective import Batch, Rows, View

__all__ = [
    "METHODS",
    "BaseMethod",
    "Batch",
    "Fitted",
    "Job",
    "Method",
    "Rows",
    "View",
    "find_method",
    "register",
    "setting",
]

import_submodules(__name__)
