"""Each user's latest positive events, in chronological order."""

import numpy as np

from dclmdb_ext.data.event_log import EventLog
from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.data.preprocessing import PreprocessingConfig


def extract_sequences(
    log: EventLog, preprocessing: PreprocessingConfig, max_length: int
) -> InteractionMatrix:
    """Return the items of each user's latest `max_length` positive rows, oldest first."""
    lengths, items = [np.zeros(1, np.int64)], []
    for chunk in log.iterate_chunks():
        ordered = chunk.select(chunk.mark_positives(preprocessing)).sort_chronologically()
        sequences = ordered.to_interactions()
        sequences = sequences.select(count_later_entries(sequences) < max_length)
        lengths.append(sequences.count_per_user())
        items.append(sequences.items)
    return InteractionMatrix(np.concatenate(lengths).cumsum(), np.concatenate(items))


def count_later_entries(sequences: InteractionMatrix) -> np.ndarray:
    """Return, for each entry, the number of later entries in its row of `sequences`."""
    ends = sequences.indptr[1:].repeat(sequences.count_per_user())
    return ends - np.arange(1, len(ends) + 1)


def find_max_length(indptr: np.ndarray, max_total: int) -> int:
    """Return the largest row length, at least 2, that keeps at most `max_total` entries in all."""
    rows_by_length = np.bincount(np.diff(indptr), minlength=2)
    totals = rows_by_length[:0:-1].cumsum()[::-1].cumsum()
    return max(int(totals.searchsorted(max_total, "right")), 2)
