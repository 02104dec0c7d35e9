"""Fills order exports that have the customer, status or date on only one line of each order."""

import numpy as np

from dclmdb_ext.data.io.cells import EncodedColumn, find_empty_cells, is_text, match_pattern
from dclmdb_ext.data.io.column_heuristics import get_negative_event, is_cancellation_time
from dclmdb_ext.data.io.log_columns import LogColumns


def fill_order_lines(columns: LogColumns) -> None:
    """Fills empty user, status and time cells from other lines of the same order, in place.

    A column is filled only if it is constant within every order.
    """
    if "order" not in columns.raw:
        return
    candidates = _get_order_level_columns(columns)
    empty_rows = {role: x.find_rows(x.find_empty_values()) for role, x in candidates.items()}
    if all(mask is None for mask in empty_rows.values()):
        return
    orders = _index_orders(columns, empty_rows["user"], empty_rows.get("time"))
    for role, column in candidates.items():
        is_empty = empty_rows[role]
        if is_empty is None and role != "user":
            continue
        is_empty = np.zeros(len(orders), bool) if is_empty is None else is_empty
        filled_rows = np.flatnonzero(~is_empty & (orders >= 0))
        row_by_order = np.full(orders.max() + 2, -1)  # the last entry is for rows with no order
        row_by_order[orders[filled_rows]] = filled_rows
        source_rows = row_by_order[orders]
        if (column.codes[source_rows[filled_rows]] != column.codes[filled_rows]).any():
            if role == "user":  # values shared by several users are not order ids
                return
            continue
        # A status that is empty for most orders, such as "returned", is line-level and is not
        # filled.
        is_status = role == "event" and not is_cancellation_time(columns.get_inference_name(role))
        if is_status and 2 * (row_by_order >= 0).sum() <= len(np.unique(orders[orders >= 0])):
            continue
        if (is_fillable := is_empty & (source_rows >= 0)).any():
            target = columns.raw if role in columns.raw else columns.encoded
            target[role] = target[role].take(
                np.where(is_fillable, source_rows, np.arange(len(orders)))
            )
            label = columns.describe_column(columns.indices[role])
            note = f"Filled {is_fillable.sum():,} empty cells of {label} from their orders."
            columns.notes.append(note)


def _get_order_level_columns(columns: LogColumns) -> dict[str, EncodedColumn]:
    """Returns the order-level columns, user first. A flag such as `is_returned` is line-level."""
    candidates = {"user": columns.encoded["user"]}
    for role, column in columns.encoded.items():
        name = columns.get_inference_name(role)
        if is_cancellation_time(name) or (role == "event" and not get_negative_event(name)):
            candidates[role] = column
    for role in ("time", "time_of_day"):
        times = columns.raw.get(role)
        may_be_empty = times is not None and (times.null_count or is_text(times))
        if may_be_empty and find_empty_cells(times).any():
            candidates[role] = EncodedColumn.from_arrow(times)
    return candidates


def _index_orders(
    columns: LogColumns, has_no_user: np.ndarray | None, has_no_time: np.ndarray | None
) -> np.ndarray:
    """Returns each row's order index, or -1 for a placeholder such as "", "0" or "NULL"."""
    order_ids = EncodedColumn.from_arrow(columns.raw["order"])
    is_valid = match_pattern(order_ids.values, "[1-9]")
    orders = np.where(is_valid[order_ids.codes], order_ids.codes, -1)
    if has_no_user is None or has_no_time is None:
        return orders
    # If nearly all other lines have an order id, a line with no id, user or time belongs to the
    # previous line's order.
    has_no_order = order_ids.find_empty_values()[order_ids.codes]
    is_continuation = has_no_order & has_no_user & has_no_time
    if is_continuation.sum() < 0.9 * has_no_order.sum():
        return orders
    return orders[np.maximum.accumulate(np.where(is_continuation, 0, np.arange(len(orders))))]
