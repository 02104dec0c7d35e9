"""Finds the rows that several exports of one log have in common."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from dclmdb_ext.data.interactions import mark_run_starts
from dclmdb_ext.data.io.cells import EncodedColumn
from dclmdb_ext.data.log import Log


def find_overlapping_rows(
    log: Log, export_indices: np.ndarray, order_ids: pa.ChunkedArray | None
) -> np.ndarray:
    """Marks the rows that another export also contains.

    Rows match by user, item, time, event and order id. An export may contain several matching rows,
    so only the rows of the export with the most matches are kept; the later export wins a tie.
    Without times or order ids, only an export that equals a later one as a whole is a duplicate.

    Args:
        log: The rows of all exports.
        export_indices: The export of each row, shape [rows].
        order_ids: The order id of each row, if every export has them.

    Returns:
        A boolean mask of the rows to drop, shape [rows].
    """
    is_duplicate = np.zeros(len(log.users), bool)
    if log.times is not None and not _have_overlapping_periods(log.times, export_indices):
        return is_duplicate
    keys = [x for x in (log.users, log.items, log.times, log.events) if x is not None]
    if log.values is not None and log.feedback != "rating":
        keys.append(log.values < 0)  # a return is not a duplicate of its purchase
        keys.append(log.values == 0)  # an impression is not a duplicate of a click
    orders = None if order_ids is None else EncodedColumn.from_arrow(order_ids)
    if log.times is None and (orders is None or orders.find_empty_values().any()):
        values = [] if log.values is None else [np.nan_to_num(log.values)]
        return _find_identical_exports(_hash_rows(keys + values), export_indices)
    if orders is not None:
        keys.append(orders.codes)

    hashes = _hash_rows(keys)
    sorted_hashes = np.sort(hashes)
    candidates = np.flatnonzero(np.isin(hashes, sorted_hashes[~mark_run_starts(sorted_hashes)]))
    if not len(candidates):
        return is_duplicate
    candidates = candidates[np.lexsort([x[candidates] for x in (export_indices, *keys)])]
    key_starts = np.logical_or.reduce([mark_run_starts(x[candidates]) for x in keys])
    exports = export_indices[candidates]
    runs = (key_starts | mark_run_starts(exports)).cumsum() - 1
    priorities = np.bincount(runs)[runs] << 32 | exports
    best = np.maximum.reduceat(priorities, np.flatnonzero(key_starts))
    is_duplicate[candidates] = priorities != best[key_starts.cumsum() - 1]
    return is_duplicate


def _have_overlapping_periods(times: np.ndarray, export_indices: np.ndarray) -> bool:
    starts = np.flatnonzero(mark_run_starts(export_indices))
    first, last = np.minimum.reduceat(times, starts), np.maximum.reduceat(times, starts)
    order = first.argsort()
    return bool((first[order][1:] <= last[order][:-1]).any())


def _hash_rows(columns: Sequence[np.ndarray]) -> np.ndarray:
    hashes = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        hashes ^= column.view(np.uint64) if column.itemsize == 8 else column.astype(np.uint64)
        hashes += np.uint64(1)
        hashes *= np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(29)
    return hashes


def _find_identical_exports(hashes: np.ndarray, export_indices: np.ndarray) -> np.ndarray:
    digests = np.zeros(export_indices.max() + 1, np.uint64)
    np.add.at(digests, export_indices, hashes)  # a sum does not depend on the order of rows
    last_export = {digest: index for index, digest in enumerate(digests.tolist())}
    return ~np.isin(export_indices, list(last_export.values()))
