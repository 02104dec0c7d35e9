"""Splits a log with randomised impressions, without changing the split of the other rows."""

import dataclasses
from collections.abc import Callable

import numpy as np

from dclmdb_ext.data.impressions import mark_random_rows
from dclmdb_ext.data.split import Split
from dclmdb_ext.data.splitting import Part


def split_around_random_rows(merged: Split, draw_split: Callable[[Split], Split]) -> Split:
    """Splits the non-random rows, and then assigns each randomly shown row to a part.

    A randomly shown row is never ground truth. It is assigned `Part.INTERVENED`, or the latest
    split part of any non-random row of the same (user, item) pair if that is later. A time split
    also moves it forward to the part that covers its timestamp, unless most random rows are later
    than all non-random rows.
    """
    log = merged.event_log
    is_random = mark_random_rows(log)
    drawn = draw_split(
        dataclasses.replace(
            merged, event_log=log.select(~is_random), labels=merged.labels[~is_random]
        )
    )
    labels, pairs = (
        np.full(len(is_random), Part.INTERVENED, np.uint8),
        log.mark_pair_starts().cumsum(),
    )
    labels[~is_random] = drawn.labels
    pair_labels = np.zeros(pairs[-1] + 1, np.uint8)
    np.maximum.at(pair_labels, pairs, labels)
    labels[is_random] = pair_labels[pairs[is_random]]
    if drawn.kind == "time" and log.times is not None:
        times, random_times = log.times[~is_random], log.times[is_random]
        if 2 * np.count_nonzero(random_times <= times.max()) >= len(random_times):
            for part in np.unique(drawn.labels[drawn.labels > Part.INTERVENED]):
                is_later = is_random & (log.times >= times[drawn.labels == part].min())
                labels[is_later] = np.maximum(labels[is_later], part)
    return dataclasses.replace(drawn, event_log=log, labels=labels)
