"""Unit item vectors, whose pairwise cosine similarity the `diversity` option penalises."""

import numpy as np

from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.inference.model import Model
from dclmdb_ext.model.user_encoders import normalize_rows

_SVD_RANK, _POWER_ITERATIONS = 32, 3


def compute_catalogue_directions(model: Model) -> np.ndarray:
    """Return [catalogue items, d] float32 unit vectors, with zeros for items without data."""
    if embeddings := model.scorer.get_embedding_scorer():
        learnt = normalize_rows(embeddings.items)
    else:
        learnt = _factorize_positives(model.history.positives, model.shape[1])
    directions = np.zeros((len(model.catalogue_ids), learnt.shape[1]), np.float32)
    directions[: len(learnt)] = learnt
    if cold_start := model.cold_start:
        content = cold_start.content
        weights = content.cosines**3
        directions[cold_start.items] = normalize_rows(
            sum(weights[:, [i]] * learnt[x] for i, x in enumerate(content.neighbours.T[:3]))
        )
    return directions


def _factorize_positives(positives: InteractionMatrix, item_count: int) -> np.ndarray:
    """Compute item vectors by a randomised SVD of the degree-normalised positives.

    This is the fallback for methods without embeddings.
    """
    degrees = positives.count_per_user()[positives.get_row_indices()].astype(np.float32)
    degrees *= positives.count_per_item(item_count)[positives.items]
    matrix = positives.to_csr(item_count, degrees**-0.5)
    basis = np.random.default_rng(0).standard_normal((item_count, _SVD_RANK), np.float32)
    for _ in range(_POWER_ITERATIONS):
        basis = np.linalg.qr(matrix.T @ (matrix @ basis))[0]
    return normalize_rows(matrix.T @ (matrix @ basis))
