"""Groups a log's positive rows into baskets: by order id, or else by time."""

from typing import NamedTuple

import numpy as np

from dclmdb_ext.data.event_log import EventLog
from dclmdb_ext.data.events import Role
from dclmdb_ext.data.interactions import InteractionMatrix, mark_run_starts
from dclmdb_ext.data.preprocessing import PreprocessingConfig
from dclmdb_ext.data.recency import compute_ages, sample_times, subtract_times
from dclmdb_ext.data.time_checks import infer_time_unit

_MAX_GAP_DAYS = 30 / 1440  # the maximum gap between consecutive rows of a basket
_ASSUMED_SPAN_DAYS = 365  # the log's assumed span if its times have no known unit


class Baskets(NamedTuple):
    """Baskets as matrix rows, sorted by user."""

    items: InteractionMatrix
    users: np.ndarray
    ages: np.ndarray  # float32 days; 0 if the log has no times
    contexts: np.ndarray | None  # context indices, as in `EventLog.contexts`


def find_baskets(
    log: EventLog, preprocessing: PreprocessingConfig, max_row_count: int
) -> Baskets | None:
    """Group the purchases, or all positives if the log has no purchases.

    A basket is one user's rows with one order id. Consecutive rows without an order id form a
    basket if they are at most 30 minutes apart or, for times of unknown unit, have equal times.

    Args:
        log: The event log.
        preprocessing: The configuration that defines each event's role.
        max_row_count: The approximate row limit. Only the latest rows are used.

    Returns:
        The baskets, or None if the log has neither order ids nor times.
    """
    if log.orders is None and log.times is None:
        return None
    is_purchase = log.get_roles(preprocessing) == Role.PURCHASE.value
    mask = is_purchase if is_purchase.any() else log.mark_positives(preprocessing)
    keys, row_count = log.positions if log.times is None else log.times, np.count_nonzero(mask)
    if keys is not None and row_count > max_row_count:
        sample = np.sort(sample_times(keys)[sample_times(mask)])
        mask &= keys >= sample[-(len(sample) * max_row_count // row_count)]
    log = log.select(mask)
    baskets = _group_rows(log)
    if (
        log.orders is not None
        and log.times is not None
        and baskets.items.count_per_user().max() < 2
    ):
        # The order ids are line numbers, so they are ignored.
        return _group_rows(log._replace(orders=None))
    return baskets


def _group_rows(log: EventLog) -> Baskets:
    users = log.get_row_indices()
    orders = np.zeros(len(users), np.int32) if log.orders is None else log.orders
    keys = users.astype(np.int64) << 32 | orders.view(np.uint32)
    times = np.zeros(len(users)) if log.times is None else log.times
    unit = infer_time_unit(times)
    order = np.lexsort([times, keys]) if (orders == 0).any() else np.argsort(keys, kind="stable")
    times, starts = times[order], mark_run_starts(keys[order])
    max_gap = _MAX_GAP_DAYS * (unit.day_length or 0) * unit.is_epoch
    is_gap = log.times is None or subtract_times(times[1:], times[:-1]) > max_gap
    starts[1:] |= is_gap & (orders[order[1:]] == 0)
    first_rows = order[starts]
    ages = compute_ages(times[starts])
    day_length = unit.day_length or float(np.quantile(ages, 0.98)) / _ASSUMED_SPAN_DAYS or 1
    return Baskets(
        InteractionMatrix.from_pairs(starts.cumsum() - 1, log.items[order], len(first_rows)),
        users[first_rows],
        ages / np.float32(day_length),
        None if log.contexts is None else log.contexts[first_rows],
    )
