"""Selects the user attributes and context columns that improve predictions for unseen users."""

import numpy as np

from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.data.segments import (
    SegmentColumn,
    collect_segment_rows,
    encode_column,
    list_segment_columns,
)
from dclmdb_ext.features.item_statistics import ItemStatistics
from dclmdb_ext.features.segments import SegmentCounts
from dclmdb_ext.methods.blend.feature_selection import (
    build_quadratic_model,
    compute_gain,
    select_groups,
)
from dclmdb_ext.model.vector_index import SearchBackend

_SMOOTHINGS = (1.0, 4.0, 16.0)
_FOLD_COUNT, _MAX_EXAMPLES, _NEGATIVE_COUNT = 5, 20_000, 11
_NEWTON_STEPS, _MAX_WEIGHT = 5, 2.0


def select_segment_columns(
    dataset: Dataset, statistics: ItemStatistics, backend: SearchBackend, rng: np.random.Generator
) -> tuple[SegmentColumn, ...]:
    """Return the useful columns with their smoothing and weight, by cross-validation over users.

    Each example is a held-out user's positive among items that are drawn by popularity.
    """
    if not (dataset.user_attributes or dataset.preprocessing.context_columns):
        return ()
    rows = collect_segment_rows(dataset, statistics.half_lives, statistics.reference_time)
    if not (columns := list_segment_columns(dataset, rows)):
        return ()
    item_count, folds = dataset.shape[1], rng.permutation(dataset.shape[0]) % _FOLD_COUNT
    probabilities = rows.weights / rows.weights.sum(dtype=float)
    examples = rng.choice(len(probabilities), min(len(rows.users), _MAX_EXAMPLES), p=probabilities)
    negatives = rng.choice(rows.items, (len(examples), _NEGATIVE_COUNT), p=probabilities)
    users, items = rows.users[examples], np.column_stack([rows.items[examples], negatives])

    lifts = np.zeros((*items.shape, len(columns), len(_SMOOTHINGS)), np.float32)
    for index, column in enumerate(columns):
        encoded = encode_column(dataset, rows, column)
        for fold in range(_FOLD_COUNT):
            is_counted, is_held_out = folds[rows.users] != fold, folds[users] == fold
            counts = SegmentCounts.from_rows(
                rows.select(is_counted), encoded.rows[is_counted], encoded.segment_count, item_count
            )
            for variant, smoothing in enumerate(_SMOOTHINGS):
                lifts[is_held_out, :, index, variant] = counts.compute_lifts(
                    encoded.rows[examples[is_held_out]], items[is_held_out], smoothing, backend
                )
    labels, scores = np.zeros((2, *items.shape), np.float32)
    labels[:, 0] = 1
    model = build_quadratic_model(lifts.reshape(*items.shape, -1), scores, labels, users, items)
    flat = np.arange(lifts[0, 0].size).reshape(len(columns), -1)
    best = [max(variants, key=lambda x: compute_gain(model, [x], [])) for variants in flat]
    selected = select_groups(model, {x: [x] for x in best if model.gradient[x] > 0})
    if not selected:
        return ()

    features, weights = lifts.reshape(*items.shape, -1)[..., selected], np.zeros(len(selected))
    for _ in range(_NEWTON_STEPS):
        model = build_quadratic_model(features, features @ weights, labels, users, items)
        weights = (weights + np.linalg.solve(model.hessian, model.gradient)).clip(0, _MAX_WEIGHT)
    variants = (divmod(x, len(_SMOOTHINGS)) for x in selected)
    return tuple(
        columns[index]._replace(smoothing=_SMOOTHINGS[variant], weight=weight)
        for (index, variant), weight in zip(variants, weights.tolist(), strict=True)
        if weight > 0
    )
