"""Registers `torch.ops.dclmdb`. Each op's module has its validation and torch fallback."""

from dclmdb_ext.ops import fused_loss, linear_scan, pnsm_sample, propagate, softmax_loss, topk
from dclmdb_ext.ops.backend import backend_name, use_backend

__all__ = [
    "backend_name",
    "fused_loss",
    "linear_scan",
    "pnsm_sample",
    "propagate",
    "softmax_loss",
    "topk",
    "use_backend",
]
