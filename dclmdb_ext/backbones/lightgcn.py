"""LightGCN (He et al., 2020): the tables are propagated over the interaction graph."""

import torch
from scipy.sparse import csr_array
from torch import Tensor

from dclmdb_ext import nn
from dclmdb_ext.backbones.base import Backbone
from dclmdb_ext.config.declare import SettingGroup, setting

_DROPOUT = 0.2


class LightGCN(Backbone):
    name = "lightgcn"
    is_graph_based = True

    class Settings(SettingGroup):
        layers: int = setting(2, "the number of LightGCN layers", least=0, most=64)

    def __init__(
        self,
        settings: Settings,
        interactions: csr_array,
        device: torch.device,
        paper_variant: bool = False,
    ) -> None:
        graph = nn.LightGCN(interactions, settings.layers, self_loops=paper_variant)
        self._graph, self._uses_dropout = graph.to(device), paper_variant

    def compute_embeddings(
        self, users: Tensor, items: Tensor, rng: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        nodes = torch.cat([users, items])
        if rng and self._uses_dropout:
            nodes = self._propagate_with_dropout(nodes, rng)
        else:
            nodes = self.propagate(nodes)
        users, items = nodes.split(self._graph.shape)
        return users, items

    def propagate(self, nodes: Tensor) -> Tensor:
        return self._graph.propagate(nodes, self._graph.layers)

    @property
    def update_scale(self) -> float:
        """The update scale. M's largest eigenvalue is 1, so a scale above 2 would oscillate."""
        return 2.0 if self._graph.layers else 1.0

    def _propagate_with_dropout(self, nodes: Tensor, rng: torch.Generator) -> Tensor:
        total = h = nodes
        for _ in range(self._graph.layers):
            # Computes A h, because one layer returns (h + A h) / 2.
            h = 2 * self._graph.propagate(h, 1) - h
            h = h * torch.empty_like(h).bernoulli_(1 - _DROPOUT, generator=rng) / (1 - _DROPOUT)
            total = total + h
        return total / (self._graph.layers + 1)
