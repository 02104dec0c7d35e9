"""Simulated data that follows the paper's causal graph.

A user's choice depends on true preference, on exposure, which popularity drives, and on
popularity itself in proportion to the user's conformity. The held-out parts and the intervened
training part are sampled with uniform exposure and no conformity.
"""

import numpy as np
from scipy.sparse import coo_array

from dclmdb_ext.data.log import Log, from_matrix
from dclmdb_ext.data.splitting import Part

USER_COUNT, ITEM_COUNT, LATENT_DIMENSION = 4000, 1500, 8
LOGGED_PER_USER, UNBIASED_PER_USER = 32, 15
PREFERENCE_STRENGTH = 7.0  # the logit of identical user and item vectors
EXPOSURE_STRENGTH = 0.6  # exposure grows as this power of popularity


def simulate_logs(rng: np.random.Generator) -> dict[Part, Log]:
    """Samples the normal, intervened, validation and test parts with `rng`."""
    preference = (
        PREFERENCE_STRENGTH
        * _sample_latent_vectors(USER_COUNT, rng)
        @ _sample_latent_vectors(ITEM_COUNT, rng).T
    )
    log_popularity = -np.log(rng.permutation(ITEM_COUNT) + 5, dtype=np.float32)  # Zipf's law
    conformity = rng.beta(2, 2, (USER_COUNT, 1)).astype(np.float32)
    activity = rng.gamma(4, 1 / 4, (USER_COUNT, 1)).astype(np.float32)

    # Sample the unbiased set first: excluding logged interactions would under-sample popular items.
    unbiased = _sample_interactions(preference, UNBIASED_PER_USER * activity, rng)
    bias = (EXPOSURE_STRENGTH + conformity) * log_popularity
    logged = _sample_interactions(preference + bias, LOGGED_PER_USER * activity, rng) & ~unbiased

    users, items = np.nonzero(unbiased)
    labels = rng.choice([Part.INTERVENED, Part.VALIDATION, Part.TEST, Part.TEST], len(users))
    parts = {Part.NORMAL: coo_array(logged)}
    for name in (Part.INTERVENED, Part.VALIDATION, Part.TEST):
        parts[name] = coo_array((labels == name, (users, items)), shape=logged.shape)
    return {name: from_matrix(part, "the simulated data") for name, part in parts.items()}


def _sample_latent_vectors(count: int, rng: np.random.Generator) -> np.ndarray:
    """Samples unit vectors, so that no item has a higher mean preference than another."""
    vectors = rng.standard_normal((count, LATENT_DIMENSION), np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _sample_interactions(
    logits: np.ndarray, expected: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Samples about `expected` items per user, in proportion to the softmax of the logits."""
    probabilities = np.exp(logits)
    probabilities *= expected / probabilities.sum(axis=1, keepdims=True)
    return rng.random(logits.shape, np.float32) < probabilities
