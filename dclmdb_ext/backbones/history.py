"""A backbone without a user table: a user is the sum of their items' rows in a second table."""

import torch
from scipy.sparse import csr_array
from torch import Tensor

from dclmdb_ext.backbones.base import Backbone
from dclmdb_ext.config.declare import SettingGroup
from dclmdb_ext.ops.csr import Csr


class HistorySumPooling(Backbone):
    name = "history"
    has_user_table = False

    def __init__(
        self,
        settings: SettingGroup,
        interactions: csr_array,
        device: torch.device,
        paper_variant: bool = False,
    ) -> None:
        self._interactions = Csr.from_scipy(interactions, device)

    def compute_embeddings(
        self, users: Tensor, items: Tensor, rng: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        return self._interactions.multiply(users), items
