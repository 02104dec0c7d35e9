"""The interface between a method and its trainer: embedding tables, batches and scores."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple, Self

import torch
from scipy.sparse import csr_array
from torch import Tensor

from dclmdb_ext.backbones import BACKBONES, Backbone
from dclmdb_ext.config.fitting import TrainingSettings
from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.model.base_scorer import NO_POSITIVES_PENALTY
from dclmdb_ext.ops.csr import to_tensor
from dclmdb_ext.ops.row_update import Table
from dclmdb_ext.ops.slots import compute_block_scores
from dclmdb_ext.runtime.process_group import ProcessGroup

ViewTables = list[tuple[Table, Table]]  # the user and item embeddings of each view


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """A user table and an item table that go through the backbone together.

    Attributes:
        user: The user table's name. Views that use the same name share the table.
        item: The item table's name.
        graph: The [users, items] interactions for the backbone. None means the training matrix.
        hinged: Whether only hinge losses read this view. Its rows then have no negatives, and
            are updated only where a hinge is active.
    """

    user: str = "users"
    item: str = "items"
    graph: csr_array | None = None
    hinged: bool = False


class Batch(NamedTuple):
    """The indices of B examples with K negatives each.

    Attributes:
        pairs: [B], each example's index among the entries of the training matrix.
        users: [B] user indices.
        positives: [B] item indices.
        negatives: [B, K] item indices.
        pools: [B, K], 1 for a negative from PNSM's more popular pool, -1 for one from its less
            popular pool, and 0 for a uniform one.
    """

    pairs: Tensor
    users: Tensor
    positives: Tensor
    negatives: Tensor
    pools: Tensor

    def split(self, size: int) -> Iterator[Self]:
        """Yields consecutive batches of at most `size` examples."""
        for start in range(0, len(self.users), size):
            yield type(self)(*(tensor[start : start + size] for tensor in self))


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """A batch's embeddings in one view. `scores` is faster than reading `negatives`.

    Attributes:
        user: [B, dim].
        positive: [B, dim].
        negatives: [B, K, dim].
    """

    user: Tensor
    positive: Tensor
    negatives: Tensor

    def scores(self) -> tuple[Tensor, Tensor]:
        """Returns each user's inner products with the positive, [B], and the negatives, [B, K]."""
        positive, negatives = self.part_scores(1)
        return positive.squeeze(1), negatives.squeeze(2)

    def part_scores(self, parts: int) -> tuple[Tensor, Tensor]:
        """Computes the inner products separately for equal slices of the embeddings.

        Args:
            parts: The number of slices, which must divide `dim`.

        Returns:
            The positives' scores [B, parts] and the negatives' scores [B, K, parts].
        """
        positive = compute_block_scores(self.user, self.positive[:, None], parts).squeeze(1)
        return positive, compute_block_scores(self.user, self.negatives, parts)


class Objective:
    """The part of a method that a trainer uses.

    An attribute that is a `torch.nn.Module` or `Parameter` is trained and saved with the tables.
    """

    settings: TrainingSettings
    split: Dataset
    device: torch.device
    epoch = 0
    loss_scale = 1.0  # the weight of the ranking loss, which also scales `l2`

    @property
    def process_group(self) -> ProcessGroup:
        """The ranks, each of which has its own users in `split`."""
        return self.split.process_group

    @functools.cached_property
    def popularity(self) -> Tensor:
        """The number of users of each item, [items]."""
        return to_tensor(self.split.popularity, self.device)

    @functools.cached_property
    def sample_weights(self) -> Tensor | None:
        """The weight of each entry of the training matrix, or None if the data is unweighted."""
        weights = self.split.weights
        return None if weights is None else to_tensor(weights, self.device)

    @property
    def backbone(self) -> type[Backbone]:
        """The class of the configured backbone."""
        return BACKBONES[self.settings.backbone]

    def views(self) -> list[View]:
        """Returns the views to train. Items are ranked by inner product in the first view."""
        return [View()]

    def initialise(self, tables: dict[str, Tensor]) -> None:
        """Optionally replaces the random initialisation.

        Args:
            tables: Each [rows, dim] table by name, filled with Gaussian noise. Modify it in place.
        """

    def ranking_vectors(self, users: Tensor, items: Tensor) -> tuple[Tensor, Tensor]:
        """Computes the embeddings for inference, without modifying its arguments.

        Args:
            users: The first view's user embeddings, [users, dim].
            items: The first view's item embeddings, [items, dim].

        Returns:
            User and item embeddings of equal width, whose inner product is the score.
        """
        return users, items

    def prior(self) -> Tensor:
        """Returns the per-item bias, [items], that is added to the score.

        By default it ranks items without interactions last, as their embeddings are untrained.
        """
        return torch.zeros_like(self.popularity).masked_fill_(
            self.popularity == 0, NO_POSITIVES_PENALTY
        )

    def collect_modules(self) -> torch.nn.Module:
        """Returns a module that contains all attributes that are modules or parameters."""
        container = torch.nn.Module()
        for name, value in vars(self).items():
            if isinstance(value, torch.nn.Module | torch.nn.Parameter):
                setattr(container, name, value)
        return container
