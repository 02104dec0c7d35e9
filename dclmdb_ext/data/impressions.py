"""Logged impressions, including randomised impressions, which have a propensity."""

import dataclasses

import numpy as np

from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.data.event_log import EventLog
from dclmdb_ext.data.events import Role
from dclmdb_ext.data.history import build_history
from dclmdb_ext.data.interactions import InteractionMatrix, encode_pair_keys, is_in_sorted

_IMPRESSION_WORDS = "impress", "show", "expos", "display", "serve", "list"
_MIN_IMPRESSION_SHARE = 0.01  # the minimum fraction of impression rows in a log of impressions


def _mark_unclicked_rows(dataset: Dataset) -> np.ndarray:
    """Returns a mask of unclicked impressions: click value 0, or an event such as `impression`."""
    log = dataset.event_log
    is_impression = [
        x.role == Role.IGNORED and (not x.name or any(w in x.name for w in _IMPRESSION_WORDS))
        for x in dataset.preprocessing.events
    ]
    if log.events is None:
        return np.zeros(len(log.items), bool)
    return np.array(is_impression)[log.events]


def has_impressions(dataset: Dataset) -> bool:
    """Returns whether the log records impressions without a click."""
    log = dataset.event_log
    return log.propensities is not None or (
        log.events is not None and _mark_unclicked_rows(dataset).mean() >= _MIN_IMPRESSION_SHARE
    )


def mark_random_rows(log: EventLog) -> np.ndarray:
    """Returns a mask of the rows that were shown at random."""
    return np.zeros(len(log.items), bool) if log.propensities is None else log.propensities > 0


def find_shown_pairs(dataset: Dataset, is_random: bool) -> InteractionMatrix:
    """Returns `group_by_pair` of the random rows if `is_random`, or else of the non-random rows."""
    log = dataset.event_log
    mask = mark_random_rows(log) == is_random
    if not is_random:
        mask &= log.mark_positives(dataset.preprocessing) | _mark_unclicked_rows(dataset)
    return group_by_pair(log.select(mask), dataset)


def group_by_pair(rows: EventLog, dataset: Dataset) -> InteractionMatrix:
    """Returns the (user, item) pairs of `rows`, with weight 1 if any row is positive, else 0."""
    starts = rows.mark_pair_starts()
    clicks = np.bincount(starts.cumsum() - 1, rows.mark_positives(dataset.preprocessing))
    return rows.to_interactions().select(starts)._replace(weights=(clicks > 0).astype(np.float32))


def drop_random_pairs(dataset: Dataset, is_dropped_user: np.ndarray) -> Dataset:
    """Drops all rows of the randomly shown (user, item) pairs of the users in `is_dropped_user`.

    A click on a random impression is often also logged as a non-random row, which would leak the
    label.
    """
    log = dataset.event_log
    users = log.get_row_indices()
    keys = encode_pair_keys(users, log.items)
    log = log.select(~is_in_sorted(keys, keys[mark_random_rows(log) & is_dropped_user[users]]))
    history = build_history(log, dataset.preprocessing)
    return dataclasses.replace(
        dataset, event_log=log, history=history, intervened=None, validation=None
    )
