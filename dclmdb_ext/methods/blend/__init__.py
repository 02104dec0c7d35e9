"""The default method: several retrievers, their features and a learned ranker.

A base method learns popularity-debiased embeddings. The ranker learns from held-out positives how
to weight them against the other features, such as current popularity.
"""

from dclmdb_ext.methods.blend.method import Blend

__all__ = ["Blend"]
