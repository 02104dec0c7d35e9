"""A sampled softmax with log popularity as a fixed logit offset, so embeddings need not model it.

P(i | user) = softmax_i(cos(w, z_i) / temperature + log(popularity_i + 1))
"""

from dclmdb_ext.methods.softmax.method import Softmax

__all__ = ["Softmax"]
