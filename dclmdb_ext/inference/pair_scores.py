"""Scores of given (user, item) pairs, and the users who score an item highest."""

import numpy as np

from dclmdb_ext.data.ids import Ids
from dclmdb_ext.data.interactions import mark_run_starts
from dclmdb_ext.inference.engine import InferenceEngine, Recommendations
from dclmdb_ext.runtime.errors import InputError

_MAX_PAIRS, _MAX_ROW_WIDTH = 1 << 16, 1 << 10  # pairs per chunk, and pairs per user in a chunk


def score_pairs(engine: InferenceEngine, users: Ids, items: Ids, dial: float | None) -> np.ndarray:
    """Return a float32 score per (user, item) pair. A single user or item is broadcast."""
    user_indices, item_indices = (
        engine.user_index.find_indices(users),
        engine.item_index.find_indices(items),
    )
    if len(user_indices) != len(item_indices) and 1 not in (len(user_indices), len(item_indices)):
        raise InputError(
            f"{len(user_indices):,} users and {len(item_indices):,} items cannot be paired; "
            "`users` and `items` must have equal lengths, or one must be a single id"
        )
    user_indices, item_indices = np.broadcast_arrays(user_indices, item_indices)
    bias, scores = engine.reranker.compute_bias(dial)[0], np.empty(len(user_indices), np.float32)

    # Group the (user, item) pairs into one row per user, and batch rows of similar length.
    order, positions = np.argsort(user_indices, kind="stable"), np.arange(len(user_indices))
    user_starts = np.maximum.accumulate(positions * mark_run_starts(user_indices[order]))
    row_starts = np.flatnonzero((positions - user_starts) % _MAX_ROW_WIDTH == 0)
    counts = np.diff(row_starts, append=len(order))
    widths = 1 << np.ceil(np.log2(counts)).astype(int)
    for width in np.unique(widths):
        rows = np.flatnonzero(widths == width)
        for chunk in np.array_split(rows, len(rows) * width // _MAX_PAIRS + 1):
            pairs = order[
                row_starts[chunk, None] + np.minimum(np.arange(width), counts[chunk, None] - 1)
            ]
            queries = engine.build_batch(user_indices[pairs[:, 0]])
            scores[pairs] = engine.scorer.score_items(queries, item_indices[pairs], bias)
    return scores


def find_audience(
    engine: InferenceEngine, items: Ids, k: int, dial: float | None = None
) -> Recommendations:
    """Return each item's k highest-scoring users, among the users who are eligible for it."""
    requested, k = (
        engine.item_index.find_indices(items),
        engine.check_list_length(k, engine.model.shape[0]),
    )
    distinct, rows = np.unique(requested, return_inverse=True)
    bias, chunks = (
        engine.reranker.compute_bias(dial)[0],
        np.array_split(distinct, len(distinct) // _MAX_ROW_WIDTH + 1),
    )
    results = [_find_top_users(engine, chunk, bias, k) for chunk in chunks]
    users, scores = (np.concatenate(x)[rows] for x in zip(*results, strict=True))
    if (is_allowed := engine.reranker.rule_offsets.is_allowed) is not None:
        scores[~is_allowed[requested]] = -np.inf
    return Recommendations(
        engine.item_ids[requested], np.where(scores > -np.inf, users, -1), scores
    )


def _find_top_users(
    engine: InferenceEngine, items: np.ndarray, bias: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray]:
    if not len(items):
        return np.zeros((0, k), np.int64), np.zeros((0, k), np.float32)
    user_count, chunk_size = engine.model.shape[0], _MAX_PAIRS // len(items)
    columns = np.full(len(bias), -1)
    columns[items] = np.arange(len(items))
    users, scores = [], []
    for start in range(0, user_count, chunk_size):
        stop = min(start + chunk_size, user_count)
        queries = engine.build_batch(slice(start, stop))
        block = engine.scorer.score_items(queries, np.tile(items, (stop - start, 1)), bias)
        excluded = queries.history.excluded_items.compact()
        excluded = excluded.select(columns[excluded.items] >= 0)
        block[excluded.get_row_indices(), columns[excluded.items]] = -np.inf
        users.append(np.tile(np.arange(start, stop), (len(items), 1)))
        scores.append(block.T)
        if len(scores) * chunk_size > 2 * k or stop == user_count:
            top = np.argsort(-np.hstack(scores), axis=1, kind="stable")[:, :k]
            users, scores = ([np.take_along_axis(np.hstack(x), top, 1)] for x in (users, scores))
    return users[0], scores[0]
