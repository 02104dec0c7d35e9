"""The backbone interface and registry."""

from typing import ClassVar

import torch
from scipy.sparse import csr_array
from torch import Tensor

from dclmdb_ext.config.declare import SettingGroup

BACKBONES: dict[str, type["Backbone"]] = {}


class Backbone:
    """Computes user and item embeddings from two embedding tables and the interactions.

    Args:
        settings: The method's settings, which include this backbone's `Settings`.
        interactions: The [users, items] training matrix.
        device: The training device.
        paper_variant: Whether to use the variant that the DCLMDB paper describes.
    """

    name: ClassVar[str]
    # If False, the first table has one row per item, and users are encoded from their history.
    has_user_table: ClassVar[bool] = True
    # If True, the embeddings are M x for the stacked tables x; `propagate` applies the symmetric M.
    is_graph_based: ClassVar[bool] = False

    class Settings(SettingGroup):
        """The settings that this backbone adds to those of the method."""

    def __init_subclass__(cls) -> None:
        BACKBONES[cls.name] = cls

    def __init__(
        self,
        settings: SettingGroup,
        interactions: csr_array,
        device: torch.device,
        paper_variant: bool = False,
    ) -> None:
        pass

    def compute_embeddings(
        self, users: Tensor, items: Tensor, rng: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """Runs the forward pass.

        Args:
            users: The user table, [users, dim], or [items, dim] without `has_user_table`.
            items: The item table, [items, dim].
            rng: The generator for dropout during training, or None for inference.

        Returns:
            The user embeddings [users, dim] and the item embeddings [items, dim].
        """
        raise NotImplementedError

    def propagate(self, nodes: Tensor) -> Tensor:
        """Returns M times `nodes`, which has shape [users + items, dim]."""
        return nodes

    @property
    def update_scale(self) -> float:
        """The scale factor for an embedding update after it is backpropagated to the tables."""
        return 1.0
