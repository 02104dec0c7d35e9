"""Folds new rows into trained vectors, without training.

Each vector is shifted by the change in its fold-in estimate. Its residual (the trained vector minus
the estimate) is scaled by the fraction of its history that predates the update.
"""

import dataclasses

import numpy as np

from dclmdb_ext.data.interactions import InteractionMatrix, is_in_sorted
from dclmdb_ext.data.splicing import select_columns
from dclmdb_ext.model.delta import InteractionDelta, RowGetter
from dclmdb_ext.model.ridge import fit_ridge
from dclmdb_ext.model.user_encoders import UserEncoder, normalize_rows
from dclmdb_ext.runtime.row_buffers import replace_rows

_MOMENTUM = 0.4  # extrapolates an item's update, because recent users best predict future users
_MIN_GROWTH = 1.02  # an item's vector is updated once its user count grows by this factor
# The minimum overlap between a user's old and new history for using the approximate fold-in.
_MIN_OVERLAP_TO_APPROXIMATE = 0.75
_MAX_MEAN_USERS = 4096


def compute_retained_shares(counts_before: np.ndarray, counts_after: np.ndarray) -> np.ndarray:
    """Return the [rows, 1] fraction of each history that predates the update."""
    shares = np.minimum(counts_before, counts_after) / np.maximum(counts_after, 1)
    return shares.astype(np.float32)[:, None]


def update_embeddings(
    users: np.ndarray, items: np.ndarray, encoder: UserEncoder | None, delta: InteractionDelta
) -> tuple[np.ndarray, np.ndarray, UserEncoder | None]:
    """Update the changed users' vectors, then the item vectors, then the user vectors again."""
    positives, changed = delta.dataset.history.positives, delta.changed_users
    before, after = delta.changed_positives
    counts_before, counts_after = before.count_per_user(), after.count_per_user()
    shares = compute_retained_shares(counts_before, counts_after)
    is_small_change = (shares[:, 0] >= _MIN_OVERLAP_TO_APPROXIMATE) & (
        counts_after >= _MIN_OVERLAP_TO_APPROXIMATE * counts_before
    )

    def encode_histories(
        rows: InteractionMatrix, encoder: UserEncoder | None, items: np.ndarray
    ) -> np.ndarray:
        vectors = np.zeros((rows.user_count, items.shape[1]), np.float32)
        if encoder:
            for encode, mask in (
                (encoder.approximate_users, is_small_change),
                (encoder.encode_users, ~is_small_change),
            ):
                vectors[mask] = encode(rows.take_users(np.flatnonzero(mask)), items, delta.backend)
        return vectors

    residuals = shares * (
        users.take(changed, 0, mode="clip") - encode_histories(before, encoder, items)
    )
    with_known_items = after.select(delta.previous_popularity[after.items] > 0)
    vectors = encode_histories(with_known_items, encoder, items) + residuals

    def get_user_vectors(indices: np.ndarray) -> np.ndarray:
        rows, is_changed = users.take(indices, 0, mode="clip"), is_in_sorted(indices, changed)
        rows[is_changed] = vectors[changed.searchsorted(indices[is_changed])]
        return rows

    moving = np.flatnonzero(delta.dataset.popularity > delta.previous_popularity * _MIN_GROWTH)
    item_vectors = _compute_item_vectors(items, moving, get_user_vectors, delta)
    new_items = replace_rows(items, moving, item_vectors, delta.item_count)
    encoder = encoder and _update_encoder(encoder, items, new_items, delta)
    vectors = encode_histories(after, encoder, new_items) + residuals
    if not counts_after.all():  # as after a fit, a user without positives gets the mean vector
        active_users = np.flatnonzero(positives.count_per_user())[:_MAX_MEAN_USERS]
        vectors[counts_after == 0] = get_user_vectors(active_users).mean(0)
    return replace_rows(users, changed, vectors, positives.user_count), new_items, encoder


def _compute_item_vectors(
    items: np.ndarray, moving: np.ndarray, get_user_vectors: RowGetter, delta: InteractionDelta
) -> np.ndarray:
    """Return new vectors for the `moving` items, from the mean unit vector of their users."""
    if not len(moving):
        return items[:0]
    counts_before, counts_after = delta.previous_popularity, delta.dataset.popularity
    references, positives = delta.reference_items, delta.dataset.history.positives

    def average_users(positives: InteractionMatrix, columns: np.ndarray) -> np.ndarray:
        users, matrix = select_columns(positives, columns, delta.item_count)
        ones = np.ones(len(matrix.items), np.float32)
        directions = normalize_rows(get_user_vectors(users))
        return normalize_rows(matrix.to_csr(len(columns), ones).T @ directions)

    def compute_log_norms(rows: np.ndarray) -> np.ndarray:
        return np.log(np.linalg.norm(items[rows], axis=1) + np.float32(1e-12))

    columns = np.union1d(references, moving)
    means = average_users(delta.previous_history.positives, columns)
    reference_means, previous_means = (means[columns.searchsorted(x)] for x in (references, moving))
    # An item with few users strongly influenced those users' vectors, so it gets a lower weight in
    # the regression.
    sample_weights = np.minimum(counts_before[references], 20)
    regression = fit_ridge(reference_means, normalize_rows(items[references]), sample_weights)
    before = normalize_rows(regression.predict(previous_means))
    after = normalize_rows(regression.predict(average_users(positives, moving)))
    shares = compute_retained_shares(counts_before[moving], counts_after[moving])
    if positives.times is not None:
        after = normalize_rows(after + np.float32(_MOMENTUM) * (shares > 0) * (after - before))
    residuals = shares**2 * (normalize_rows(items.take(moving, 0, mode="clip")) - before)
    log_norms = delta.extrapolate_rows(moving, compute_log_norms)
    return normalize_rows(after + residuals) * np.exp(log_norms[:, None])


def _update_encoder(
    encoder: UserEncoder, items: np.ndarray, new_items: np.ndarray, delta: InteractionDelta
) -> UserEncoder:
    if not encoder.item_fields:
        return encoder
    rows = np.union1d(delta.recounted_items, np.arange(len(items), len(new_items)))
    popularity_before, popularity_after = delta.log_popularities
    get_features = (
        lambda x: np.hstack([items[x], popularity_before[x]]),
        lambda x: np.hstack([new_items[x], popularity_after[x]]),
    )
    # One regression serves all of the tables.
    tables = [getattr(encoder, name) for name in encoder.item_fields]
    values = delta.extrapolate_rows(
        rows, lambda x: np.column_stack([table[x] for table in tables]), get_features
    )
    blocks = np.split(values, np.cumsum([table[0].size for table in tables])[:-1], 1)
    changes = {
        name: replace_rows(table, rows, block.reshape(-1, *table.shape[1:]), len(new_items))
        for name, table, block in zip(encoder.item_fields, tables, blocks, strict=True)
    }
    return dataclasses.replace(encoder, **changes)  # type: ignore[type-var]
