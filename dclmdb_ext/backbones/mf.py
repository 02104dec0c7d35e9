"""Matrix factorisation: the embeddings are the tables' rows."""

import torch
from torch import Tensor

from dclmdb_ext.backbones.base import Backbone


class MF(Backbone):
    name = "mf"

    def compute_embeddings(
        self, users: Tensor, items: Tensor, rng: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        return users, items
