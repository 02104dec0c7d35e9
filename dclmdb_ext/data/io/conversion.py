"""Converts a table to a log, counting the rows that are dropped and locating invalid cells."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dclmdb_ext.config.data import DataSettings
from dclmdb_ext.data.io import id_values, item_lists, item_titles, times
from dclmdb_ext.data.io.cells import EncodedColumn, is_text
from dclmdb_ext.data.io.column_names import ID_ROLES, get_configured_column, normalize_column_name
from dclmdb_ext.data.io.delimited import EmptyTableError
from dclmdb_ext.data.io.feedback import apply_negative_flags, parse_events, parse_ratings
from dclmdb_ext.data.io.log_columns import LogColumns
from dclmdb_ext.data.io.order_keys import hash_order_ids
from dclmdb_ext.data.io.orders import fill_order_lines
from dclmdb_ext.data.io.overlap import find_overlapping_rows
from dclmdb_ext.data.io.row_attributes import (
    CONTEXT_PREFIX,
    add_row_attributes,
    parse_contexts,
    parse_propensities,
)
from dclmdb_ext.data.io.schema import FLAG_PREFIX, UNQUALIFIED_TITLE_NAMES, infer_schema
from dclmdb_ext.data.io.table import SAMPLE_ROWS, InvalidCellsError, Table
from dclmdb_ext.data.log import Log, PrivateNote
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.runtime.process_group import SINGLE_PROCESS, ProcessGroup

_NO_USER_REASON = "with no user, such as guests'"


class _Times(NamedTuple):
    values: np.ndarray | None = None
    is_missing: np.ndarray | None = None
    time_format: str | None = None


def convert_to_log(
    table: Table,
    settings: DataSettings,
    is_intervened: bool = False,
    group: ProcessGroup = SINGLE_PROCESS,
) -> Log:
    """Reads a table as a log. Row order is preserved, and lists are exploded in place.

    Args:
        table: The rows.
        settings: How to read them. Settings that are None are inferred.
        is_intervened: Whether the rows were shown at random, and so may have propensities.
        group: The ranks. Only the rows of this rank's users are read.

    Returns:
        The rows that have a user and an item.

    Raises:
        InputError: The schema is ambiguous, a cell is invalid, or no row is usable.
    """
    schema = add_row_attributes(infer_schema(table, settings), table, settings, is_intervened)
    columns = LogColumns(table, schema, group)
    _skip_repeated_headers(columns)
    fill_order_lines(columns)
    columns.skip_empty("user", "item", reason="with no user and no item, such as totals")
    columns.skip_empty("user", reason=_NO_USER_REASON)
    if columns.replicated_count and not group.is_primary:  # the ranks' counts are summed later
        columns.skipped[_NO_USER_REASON] -= columns.replicated_count
    columns.skip_empty("item", reason="with no item")
    for role in ID_ROLES:
        with columns.locate_errors(role):
            id_values.reject_objects(columns.encoded[role])
    _split_item_lists(columns, settings.list_separator)
    ratings = parse_ratings(columns, settings)
    feedback = apply_negative_flags(columns, ratings, settings)
    if not columns.row_count:
        reasons = "".join(f"; {count:,} {reason}" for reason, count in columns.skipped.items())
        raise EmptyTableError(f"{table.origin} has a header but 0 rows that can be used{reasons}")
    with ThreadPoolExecutor(1) as pool:
        user_future = pool.submit(_parse_ids, columns, "user", settings)
        items, item_ids = _parse_ids(columns, "item", settings)
        row_times = _parse_times(columns, schema.time_format)
        users, user_ids = user_future.result()
    events, event_names = parse_events(columns)
    titles = _find_titles(columns, users, items, len(item_ids), feedback.kind)
    contexts = parse_contexts(columns, settings.context_columns)
    inferred = columns.get_column_settings() | {
        "decimal": ratings.decimal,
        "feedback": ratings.kind,
        "time_format": row_times.time_format,
        "unread_feedback": schema.unread_feedback,
    }
    log = Log(
        origin=table.origin,
        users=users,
        items=items,
        user_ids=user_ids,
        item_ids=item_ids,
        values=feedback.values,
        feedback=feedback.kind,
        events=events,
        event_names=event_names,
        times=row_times.values,
        is_time_imputed=row_times.is_missing,
        contexts=contexts.contexts,
        context_values=contexts.context_values,
        propensities=parse_propensities(columns, settings),
        orders=hash_order_ids(columns.raw["order"]) if "order" in columns.raw else None,
        titles=titles,
        notes=(*table.notes, _summarize_columns(columns, feedback.kind), *sorted(columns.notes)),
        skipped=columns.skipped,
        inferred_settings={name: value for name, value in inferred.items() if value is not None},
    )
    return _drop_overlap(log, columns)


def _skip_repeated_headers(columns: LogColumns) -> None:
    if not (columns.table.has_header and columns.table.separator):
        return
    texts = {role: columns.encoded[role].values.cast(pa.large_string()) for role in ID_ROLES}
    masks = {
        role: np.asarray(pc.equal(values, columns.get_name(role)).fill_null(False))
        for role, values in texts.items()
    }
    columns.skip_values(masks, "that repeat the header")


def _split_item_lists(columns: LogColumns, separator: str | None) -> None:
    items = columns.encoded["item"]
    if separator == "none" or not (columns.row_count and is_text(items.values)):
        return
    if separator is None and columns.is_exploded:
        return
    if separator is None and not item_lists.has_list_literals(items.values):
        sample = items.values.take(items.codes[:SAMPLE_ROWS]).to_pylist()
        if inferred := item_lists.infer_list_separator(sample):
            raise InputError(
                f"{columns.table.origin}: {columns.describe_column(columns.indices['item'])} seems "
                f"to contain lists of items, such as {max(sample, key=len)[:60]!r}; set "
                f"`list_separator={'space' if inferred == ' ' else inferred!r}` to split them, or "
                "`list_separator='none'`"
            )
        return
    lists = item_lists.split_cells(items.values, separator).take(items.codes)
    columns.take_rows(pc.list_parent_indices(lists).to_numpy())
    columns.encoded["item"] = EncodedColumn.from_arrow(pa.chunked_array([lists.flatten()]))
    columns.notes.append(f"Split the lists of items into {columns.row_count:,} rows.")
    columns.skip_empty("item", reason="with no item")


def _parse_ids(
    columns: LogColumns, role: str, settings: DataSettings
) -> tuple[np.ndarray, np.ndarray]:
    with columns.locate_errors(role):
        indices, ids = id_values.parse_ids(columns.encoded.pop(role), columns.table.file_count > 1)
    if similar := id_values.find_similar_ids(ids):
        pair = f"{similar[0][:40]!r} and {similar[1][:40]!r}"
        note = f"Kept apart {len(similar):,} {role} ids that look alike, as {pair} do."
        columns.notes.append(PrivateNote(note))
    if not columns.table.has_header and get_configured_column(role, settings) is None:
        examples = ", ".join(repr(str(value)[:20]) for value in ids[:3])
        note = f"With no header, {examples} were taken for {role}s; `{role}_column` changes that."
        columns.notes.append(PrivateNote(note))
    return indices, ids


def _parse_times(columns: LogColumns, time_format: str | None) -> _Times:
    if (column := columns.raw.pop("time", None)) is None:
        return _Times()
    with columns.locate_errors("time"):
        if "time_of_day" in columns.raw:
            column = times.join_date_and_time(column, columns.raw.pop("time_of_day"))
        is_missing = times.find_missing_times(column)
        present = column if is_missing is None else column.filter(~is_missing)
        try:
            values, time_format = times.parse_times(present, time_format)
        except InvalidCellsError as error:
            if is_missing is not None:
                error.first_row = int(np.flatnonzero(~is_missing)[error.first_row])
            raise
    if is_missing is None:
        return _Times(values, None, time_format)
    columns.notes.append(f"{is_missing.sum():,} rows have no time, and count as the oldest.")
    imputed = np.full(len(is_missing), values.min())
    imputed[~is_missing] = values
    return _Times(imputed, is_missing, time_format)


def _find_titles(
    columns: LogColumns, users: np.ndarray, items: np.ndarray, item_count: int, feedback: str | None
) -> np.ndarray | None:
    if (texts := columns.encoded.get("title")) is None:
        return None
    is_qualified = (
        normalize_column_name(columns.get_inference_name("title")) not in UNQUALIFIED_TITLE_NAMES
    )
    if is_qualified or item_titles.is_item_level_text(texts, users, items, feedback == "rating"):
        return item_titles.find_most_frequent_texts(texts, items, item_count)
    label = columns.describe_column(columns.indices.pop("title"))
    columns.notes.append(f"Took no titles from {label}, which describes rows and not items.")
    return None


def _summarize_columns(columns: LogColumns, feedback: str | None) -> str:
    table, indices = columns.table, columns.indices
    nouns = {x: "negative flags" if x.startswith(FLAG_PREFIX) else f"{x}s" for x in indices}
    nouns |= {"rating": f"{feedback}s", "time_of_day": "times of day"}
    nouns |= {x: "context" for x in indices if x.startswith(CONTEXT_PREFIX)}
    nouns |= {"propensity": "propensities"}
    used = ", ".join(f"{nouns[x]} from {columns.describe_column(i)}" for x, i in indices.items())
    unused = [i for i, name in enumerate(table.names) if name and i not in indices.values()]
    files = f"{table.file_count:,} files in " if table.file_count > 1 else ""
    summary = f"Read {columns.read_count:,} rows of {files}{table.origin}: {used}."
    if unused:
        summary += f" Left out {', '.join(map(columns.describe_column, unused[:30]))}."
    return summary


def _drop_overlap(log: Log, columns: LogColumns) -> Log:
    table = columns.table
    if not any(table.export_indices):
        return log
    exports = np.array(table.export_indices, np.int32).repeat(np.diff([0, *table.file_ends]))
    is_duplicate = find_overlapping_rows(
        log,
        exports if columns.source_rows is None else exports[columns.source_rows],
        None if columns.indices.get("order") in table.missing_from else columns.raw.get("order"),
    )
    return log.drop_rows(is_duplicate, "that another file also holds")
