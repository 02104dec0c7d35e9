"""DICE (Zheng et al., 2021): each embedding has an interest half and a conformity half."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from dclmdb_ext.methods import Batch, Method, Rows, register

CAUSE_WEIGHT, CAUSE_DECAY, DISCREPANCY_WEIGHT = 0.1, 0.9, 0.01
_SAMPLE_SIZE = 128  # rows for the distance correlation, whose cost is quadratic


@register
class DICE(Method[Method.Settings]):
    name = "dice"
    uses_pnsm = True
    embedding_part_count = 2

    def loss(self, batch: Batch, rows: list[Rows]) -> Tensor:
        positive, negatives = rows[0].part_scores(2)
        interest, conformity = (positive[:, None] - negatives).unbind(2)
        causes = torch.where(
            batch.pools > 0, softplus(-interest) + softplus(conformity), softplus(-conformity)
        )
        click = softplus(-interest - conformity)
        ranking = (click + CAUSE_WEIGHT * CAUSE_DECAY**self.epoch * causes).mean(1).sum()

        # The batch is in random order, so its first examples are a uniform sample.
        sides = (batch.users, rows[0].user), (batch.positives, rows[0].positive)
        user_term, item_term = (
            _correlate_halves(ids[:_SAMPLE_SIZE], vectors[:_SAMPLE_SIZE]) for ids, vectors in sides
        )
        return ranking + DISCREPANCY_WEIGHT * len(batch.users) * (user_term + item_term)


def _correlate_halves(ids: Tensor, vectors: Tensor) -> Tensor:
    interest, conformity = vectors.chunk(2, 1)
    return compute_distance_correlation(interest, conformity, mark_first_occurrences(ids))


def mark_first_occurrences(ids: Tensor) -> Tensor:
    """Returns a mask of each id's first occurrence. Unlike `unique`, its shape is static."""
    return ~(ids[:, None] == ids).tril(-1).any(1)


def compute_distance_correlation(x: Tensor, y: Tensor, mask: Tensor) -> Tensor:
    """Computes the distance correlation of two sets of vectors.

    Args:
        x: [n, d].
        y: [n, d].
        mask: Which rows to include, [n].

    Returns:
        A scalar in [0, 1], which is near 0 if `x` or `y` is constant.
    """
    weights = mask.to(x.dtype) / mask.sum()
    stacked = torch.stack([x, y])
    products = stacked @ stacked.mT
    norms = products.diagonal(dim1=1, dim2=2)
    distances = (norms[:, None] + norms[..., None] - 2 * products).clamp(min=1e-12).sqrt()
    means = distances @ weights
    centred = distances - means[:, None] - means[..., None] + (means @ weights)[:, None, None]
    weighted = (centred * (weights[:, None] * weights).sqrt()).flatten(1)
    covariances = weighted @ weighted.T
    normalizer = (covariances[0, 0] * covariances[1, 1] + 1e-24).sqrt()
    return (covariances[0, 1] / normalizer).clamp(min=1e-12).sqrt()
