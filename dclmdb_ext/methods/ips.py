"""Inverse propensity scoring (Schnabel et al., 2016), with capped and normalised variants.

All three have a mean weight of 1, so that they have the same effective regularisation.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from dclmdb_ext.methods import Batch, register
from dclmdb_ext.methods.bpr import BPR


@register
class IPS(BPR[BPR.Settings]):
    name = "ips"
    default_factors = {"l2": 0.5}

    def compute_inverse_propensities(self) -> Tensor:
        """Returns each item's unnormalised weight, [items]."""
        return self.popularity.max() / self.popularity.clamp(min=1)

    @functools.cached_property
    def _item_weights(self) -> Tensor:
        weights, counts = self.compute_inverse_propensities().double(), self.popularity.double()
        return (weights * counts.sum() / (weights * counts).sum()).float()

    def weights(self, batch: Batch) -> Tensor:
        return self._item_weights.index_select(0, batch.positives)


@register
class CappedIPS(IPS):
    name = "ips-c"

    def compute_inverse_propensities(self) -> Tensor:
        weights = super().compute_inverse_propensities()
        return weights.clamp(max=float(np.median(weights.cpu().numpy())))


@register
class CappedNormalisedIPS(CappedIPS):
    """Normalises the weights to a mean of 1 within each batch."""

    name = "ips-cn"

    def weights(self, batch: Batch) -> Tensor:
        weights = super().weights(batch)
        size = min(self.settings.batch_size, len(weights))
        full_length = len(weights) // size * size
        batches = weights[:full_length].view(-1, size), weights[full_length:].view(1, -1)
        return torch.cat(
            [(w / w.double().mean(1, keepdim=True).float()).flatten() for w in batches]
        )
