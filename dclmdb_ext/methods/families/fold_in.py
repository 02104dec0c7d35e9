"""Fits a user encoder that maps the trained users' histories to their trained vectors."""

import dataclasses

import numpy as np

from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.data.sharding import concatenate_rows
from dclmdb_ext.model.base_scorer import BaseScorer
from dclmdb_ext.model.components import replace_fields
from dclmdb_ext.model.ridge import fit_ridge
from dclmdb_ext.model.scorer import Scorer
from dclmdb_ext.model.user_encoders import GradientFoldIn, normalize_rows, sum_rows
from dclmdb_ext.model.vector_index import SearchBackend
from dclmdb_ext.retrieval.sequence import SequenceScorer
from dclmdb_ext.runtime.process_group import SINGLE_PROCESS, ProcessGroup

_MAX_REGRESSION_USERS, _MAX_SELECTION_USERS, _NORM_COUNT = 8192, 128, 1024
# Candidate popularity exponents for the negative sampling distribution.
_POPULARITY_POWERS = (0.5, 0.0, 1.0, -0.5)
# A large model samples negatives from the smallest pool that keeps this share of the encoder's
# cosine with the trained vectors.
_MIN_POOL_QUALITY = 0.995
MIN_POOLED_ITEMS, POOL_SIZES = 50_000, (16_384, 32_768, 65_536, 131_072)


def add_default_encoder[S: BaseScorer](scorer: S, dataset: Dataset, runtime: RuntimeSettings) -> S:
    """Return `scorer`, with a fitted user encoder if it has vectors and no encoder."""
    if not isinstance(scorer, Scorer) or isinstance(scorer, SequenceScorer) or scorer.user_encoder:
        return scorer
    scorer.validate(*dataset.shape)
    return replace_fields(
        scorer,
        user_encoder=fit_user_encoder(
            scorer, dataset.history.positives, runtime, group=dataset.process_group
        ),
    )


def fit_user_encoder(
    scorer: Scorer,
    positives: InteractionMatrix,
    runtime: RuntimeSettings,
    offsets: np.ndarray | None = None,
    history_penalty: float = 0.0,
    group: ProcessGroup = SINGLE_PROCESS,
) -> GradientFoldIn:
    """Fit the fold-in encoder on a sample of users.

    If `offsets` is None, the offsets that best reproduce the trained user vectors are selected.
    """
    active_users = np.flatnonzero(positives.count_per_user())
    users = active_users[:: -(-group.compute_sum(len(active_users)) // _MAX_REGRESSION_USERS)]
    positives = concatenate_rows(group.all_gather(positives.take_users(users)))
    vectors = group.concatenate(scorer.users[users])
    # Fit a linear map from a user's mean item vector to the user's unit vector, and apply it to
    # each item.
    sums = sum_rows(
        np.column_stack([scorer.items, np.ones(scorer.item_count, np.float32)]), positives
    )
    table = fit_ridge(sums[:, :-1] / sums[:, -1:], normalize_rows(vectors)).predict(scorer.items)
    norms = _fit_norm_curve(positives.count_per_user(), vectors)
    is_large = scorer.item_count >= MIN_POOLED_ITEMS
    if offsets is not None and not is_large:
        return GradientFoldIn(table, offsets, norms, history_penalty)
    sample = np.arange(0, len(vectors), -(-len(vectors) // _MAX_SELECTION_USERS))
    backend, histories, targets = (
        SearchBackend(runtime),
        positives.take_users(sample),
        normalize_rows(vectors[sample]),
    )

    def compute_total_cosine(encoder: GradientFoldIn) -> float:
        return (
            normalize_rows(encoder.encode_users(histories, scorer.items, backend)) * targets
        ).sum()

    if offsets is not None:
        encoder = GradientFoldIn(table, offsets, norms, history_penalty)
    else:
        log_popularity = np.log1p(scorer.popularity)
        encoders = (
            GradientFoldIn(table, scorer.prior + np.float32(x) * log_popularity, norms)
            for x in _POPULARITY_POWERS
        )
        encoder = max(encoders, key=compute_total_cosine)
    if not is_large:
        return encoder
    min_cosine = _MIN_POOL_QUALITY * compute_total_cosine(encoder)
    sizes = (x for x in POOL_SIZES if 2 * x < scorer.item_count)
    pooled = (dataclasses.replace(encoder, pool_size=x) for x in sizes)
    return next((x for x in pooled if compute_total_cosine(x) >= min_cosine), encoder)


def _fit_norm_curve(history_lengths: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Return the expected vector norm for each history length, from a log-log polynomial."""
    degree = min(2, len(np.unique(history_lengths)) - 1)
    curve = np.polyfit(
        np.log(history_lengths), np.log(np.linalg.norm(vectors, axis=1) + 1e-12), degree
    )
    lengths = np.arange(_NORM_COUNT).clip(history_lengths.min(), history_lengths.max())
    return np.exp(np.polyval(curve, np.log(lengths))).astype(np.float32)
