"""Formats metrics and lists as plain-text tables."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

RunRecord = dict[str, Any]  # the contents of metrics.json

_DISPLAYED_METRICS = ("recall", "hr", "ndcg", "iou", "balanced_recall", "coverage", "diversity")


def format_number(value: float | None) -> str:
    """Formats an integer with thousands separators, a float with 4 decimals, and None as "-"."""
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4f}"


def format_table(rows: Sequence[Sequence[str]], label_column_count: int = 1) -> str:
    """Formats a table with aligned columns.

    Args:
        rows: The header and then the body.
        label_column_count: The number of leading columns to align left; the others align right.

    Returns:
        The lines of the table.
    """
    from tabulate import tabulate

    alignment = ["left" if index < label_column_count else "right" for index in range(len(rows[0]))]
    return tabulate(rows, tablefmt="plain", colalign=alignment, disable_numparse=True)


def format_model_name(record: RunRecord) -> str:
    """Returns the method and its backbone, as in "bpr on mf"."""
    return " on ".join(filter(None, [record["method"], record["backbone"]]))


def format_heading(record: RunRecord) -> str:
    """Returns one line with the model, its dial, its device and the users averaged over."""
    users = "all users" if record["average"] == "all" else "users with a held-out item"
    if (user_count := record["test"].get("users", 0)) == record["most_users"]:
        users += f", from a sample of {user_count:,}"
    return (
        f"{format_model_name(record)}, dial {record['dial']:g}"
        f" ({record['backend']} backend, {record['device']}; mean over {users})"
    )


def build_metric_rows(record: RunRecord) -> list[list[str]]:
    """Returns a header and one row per metric, for validation, test and the baselines."""
    baselines = [name for name in ("popular", "trending", "repeat") if name in record]
    results = [record[name] for name in ("validation", "test", *baselines)]
    keys = {f"{name}@{k}": f"{name}@{k}" for k in record["cutoffs"] for name in _DISPLAYED_METRICS}
    if any(metrics.get("new_users") for metrics in results):
        for group in ("known", "new"):
            keys[f"{group} users"] = f"{group}_users"
            keys |= {f"{x}@20 of {group} users": f"{group}_{x}@20" for x in ("recall", "ndcg")}
    if any(metrics.get("cold_share") for metrics in results):
        keys["recall@20 of known items"] = "known_item_recall@20"
    keys["cold-start item share"] = "cold_share"
    if "next_click_events" in record["test"]:
        keys |= {f"next-click {x}@10": f"next_click_{x}@10" for x in ("recall", "ndcg", "coverage")}
    rows = [
        [label, *(format_number(metrics.get(key)) for metrics in results)]
        for label, key in keys.items()
    ]
    return [["", "validation", "test", *(f"{name} (test)" for name in baselines)], *rows]


def format_metrics_table(record: RunRecord) -> str:
    """Returns the heading and the table of a run's metrics."""
    return f"{format_heading(record)}\n{format_table(build_metric_rows(record))}"


def print_columns(chunks: Iterable[Mapping[str, np.ndarray]]) -> None:
    """Prints each chunk as a table, with control characters in ids and titles escaped."""

    def format_cell(value: object) -> str:
        text = format_number(value) if isinstance(value, float) else str(value)
        return text if text.isprintable() else repr(text)

    for columns in chunks:
        values = zip(*(column.tolist() for column in columns.values()), strict=True)
        rows = [list(map(format_cell, row)) for row in values]
        print(format_table([list(columns), *rows], label_column_count=len(columns)))
