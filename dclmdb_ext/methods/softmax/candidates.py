"""Sampling of the items in the denominator of the sampled softmax."""

from typing import NamedTuple

import torch
from torch import Tensor


class Candidates(NamedTuple):
    """The items in the softmax's denominator, shared by a batch."""

    items: Tensor  # ascending item indices
    offsets: Tensor  # log(popularity + 1) - log(inclusion probability): the logQ correction

    def build_mask(self, rows: Tensor, items: Tensor, is_masked: Tensor) -> tuple[Tensor, Tensor]:
        """Builds the `penalties` argument of `log_partition` that masks (row, item) pairs.

        Args:
            rows: Each pair's row in the batch, [pairs].
            items: Each pair's item, [pairs].
            is_masked: Whether to exclude each pair from its row's denominator, [pairs].

        Returns:
            Flat indices into the [rows, candidates] logits, and the values to add there.
        """
        columns = torch.searchsorted(self.items, items).clamp_(max=len(self.items) - 1)
        # The penalty is finite because all candidates of a row can be masked.
        penalties = torch.where(is_masked & (self.items[columns] == items), -1e3, 0.0)
        return rows * len(self.items) + columns, penalties.to(self.offsets.dtype)


class CandidateSampler:
    """Samples distinct items, with probabilities that increase with popularity.

    Args:
        popularity: Each item's interaction count, [items].
        count: The sample size. If it covers the catalogue, the softmax is exact.
    """

    def __init__(self, popularity: Tensor, count: int) -> None:
        self._mass, self._count = popularity + 1, min(count, len(popularity))
        # The exponent flattens the distribution, so that rare items are also sampled.
        weights = self._mass.cpu().double() ** 0.75
        # Probabilities are proportional to the weights, capped at 1, and sum to `count`.
        descending = weights.sort(descending=True).values
        tail_sums = descending.flip(0).cumsum(0).flip(0)
        scale = ((self._count - torch.arange(len(tail_sums))) / tail_sums)[: self._count].max()
        probabilities = (weights * scale).clamp(max=1)
        self._offsets = self._mass.log() - probabilities.log().to(popularity)
        self._boundaries = probabilities.cumsum(0)[:-1].to(popularity.device)

    def sample(self, rng: torch.Generator) -> Candidates:
        """Returns the candidates for one batch."""
        indices = torch.arange(self._count, device=self._mass.device)
        if self._count == len(self._mass):
            return Candidates(indices, self._offsets)
        # Systematic sampling includes each item with exactly its probability, and at most once.
        shift = torch.rand((), dtype=torch.float64, device=indices.device, generator=rng)
        items = torch.searchsorted(self._boundaries, indices + shift, right=True)
        return Candidates(items, self._offsets[items])
