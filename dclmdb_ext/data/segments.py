"""Assigns users and rows to segments, by one user attribute or one context column."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dclmdb_ext.data.catalogue import TAG_SEPARATOR, Column, normalize_tag
from dclmdb_ext.data.column_types import BOOLEAN_WORDS, ColumnType, infer_column
from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.data.interactions import mark_run_starts
from dclmdb_ext.data.recency import compute_ages

USER, CONTEXT = "user", "context"  # the sources of a column
_MAX_DISTINCT_NUMBERS, _BIN_COUNT = 32, 6  # more distinct numbers are binned
_MAX_SLOTS = 4  # the maximum number of values in one cell
# The minimum share of rows that match their user's latest value, for a column to be persistent.
_MIN_PERSISTENCE = 0.8


class SegmentColumn(NamedTuple):
    """A column that defines segments.

    Attributes:
        name: The column's name.
        source: `USER` or `CONTEXT`.
        edges: The bounds between the bins of a number or a date. Empty for a category.
        is_boolean: Whether spellings such as `yes` and `True` are one value.
        is_persistent: Whether a user's latest context also applies to a request without a context.
        smoothing: The pseudo-count added to the observed and the expected count.
        weight: The weight of the segment lift in the score of a user with no history.
    """

    name: str
    source: str
    edges: tuple[float, ...] = ()
    is_boolean: bool = False
    is_persistent: bool = True
    smoothing: float = 1.0
    weight: float = 1.0

    @property
    def group(self) -> str:
        return f"{self.source} {self.name}"

    def count_segments(self, values: np.ndarray) -> int:
        """Returns the number of segments, including the empty segment 0."""
        return len(self.edges) + 2 if self.edges else len(values) + 1

    def split_cell(self, cell: str) -> list[str]:
        """Returns the normalised values of a category's cell."""
        tags = list(dict.fromkeys(filter(None, map(normalize_tag, cell.split(TAG_SEPARATOR)))))
        return [str(BOOLEAN_WORDS.get(x, x)) for x in tags] if self.is_boolean else tags

    def parse_cell(self, cell: str, segments_by_value: Mapping[str, int]) -> list[int]:
        """Returns the segments of one cell of a request."""
        if not (self.edges and cell):
            segments = map(segments_by_value.get, self.split_cell(cell))
            return [x for x in segments if x][:_MAX_SLOTS]
        try:
            number = float(cell)
        except ValueError:
            number = infer_column("", Column.from_cells([cell])).compute_row_means()[0]
        return [1 + int(np.searchsorted(self.edges, number))] if math.isfinite(number) else []


class SegmentRows(NamedTuple):
    """The positives to count: one for each user, item and context."""

    users: np.ndarray  # ascending
    items: np.ndarray
    weights: np.ndarray  # float32
    contexts: np.ndarray | None
    order: np.ndarray  # a key that is largest for a user's latest row

    def select(self, mask: np.ndarray) -> "SegmentRows":
        """Returns the rows where `mask` is true."""
        return SegmentRows(*(None if x is None else x[mask] for x in self))


class EncodedSegments(NamedTuple):
    values: np.ndarray  # the value of each segment, starting at segment 1
    segment_count: int
    rows: np.ndarray  # [rows, slots] int32, padded with 0
    users: np.ndarray  # [users, slots]


def collect_segment_rows(
    dataset: Dataset, half_lives: np.ndarray | None, reference_time: np.ndarray | None
) -> SegmentRows:
    """Returns one weighted row for each positive (user, item, context).

    Weights decay with the longest half-life, and limit the influence of very active users.
    """
    log = dataset.event_log
    log = log.select(log.mark_positives(dataset.preprocessing))
    is_last = log.mark_pair_starts()
    is_last = is_last if log.contexts is None else is_last | mark_run_starts(log.contexts)
    is_last = np.append(is_last[1:], True)[: len(is_last)]
    log = log.select(is_last & dataset.history.positives.contains(log.to_interactions()))
    users = log.get_row_indices()
    weights = np.diff(log.indptr)[users] ** -0.5
    if half_lives is not None and log.times is not None:
        weights *= np.exp2(
            -np.minimum(compute_ages(log.times, reference_time) / half_lives[-1], 30)
        )
    order = next((x for x in (log.times, log.positions) if x is not None), users)
    # Rescale so that a count's variance equals its mean, which the smoothing constant assumes.
    weights *= weights.sum() / np.square(weights).sum()
    return SegmentRows(users, log.items, weights.astype(np.float32), log.contexts, order)


def list_given_columns(dataset: Dataset) -> list[SegmentColumn]:
    """Returns each user attribute and context column, with default parameters."""
    names = dataset.user_attributes.columns if dataset.user_attributes else ()
    columns = [SegmentColumn(name, USER) for name in names]
    return columns + [SegmentColumn(x, CONTEXT) for x in dataset.preprocessing.context_columns]


def list_segment_columns(dataset: Dataset, rows: SegmentRows) -> list[SegmentColumn]:
    """Returns each user attribute and context column that is not free text, with its type."""
    columns = []
    for column in list_given_columns(dataset):
        name, source = column.name, column.source
        # A leading space keeps a user's `title`, such as Dr, from being typed as an item's title.
        typed = infer_column(f" {name}", cells := _get_cells(dataset, column))
        if typed.type == ColumnType.TEXT and source == USER:
            continue
        numbers, edges = typed.compute_row_means(), []
        if len(np.unique(numbers)) > _MAX_DISTINCT_NUMBERS:
            quantiles = np.nanquantile(numbers, np.arange(1, _BIN_COUNT) / _BIN_COUNT)
            edges = np.unique(quantiles).tolist()
        column = column._replace(edges=tuple(edges), is_boolean=typed.type == ColumnType.BOOLEAN)
        if source == CONTEXT:
            codes = _encode_cells(cells, column)[1][rows.contexts, 0]
            latest = _find_latest_rows(rows, dataset.shape[0])[rows.users]
            is_compared = (rows.order != rows.order[latest]) & (codes > 0)
            matches = (codes == codes[latest])[is_compared]
            column = column._replace(
                is_persistent=bool(matches.sum() >= _MIN_PERSISTENCE * len(matches))
            )
        columns.append(column)
    return columns


def encode_column(dataset: Dataset, rows: SegmentRows, column: SegmentColumn) -> EncodedSegments:
    """Returns each row's segments, and each user's default segments."""
    values, segments = _encode_cells(_get_cells(dataset, column), column)
    count, user_count = column.count_segments(values), dataset.shape[0]
    if column.source == USER:
        return EncodedSegments(values, count, segments[rows.users], segments[:user_count])
    row_segments = segments[rows.users * 0 if rows.contexts is None else rows.contexts]
    user_segments = np.zeros((user_count, segments.shape[1]), np.int32)
    if column.is_persistent and (is_known := row_segments[:, 0] > 0).any():
        latest = _find_latest_rows(rows.select(is_known), user_count)
        user_segments[latest >= 0] = row_segments[is_known][latest[latest >= 0]]
    return EncodedSegments(values, count, row_segments, user_segments)


def _get_cells(dataset: Dataset, column: SegmentColumn) -> Column:
    """Returns a cell for each user with rows, or for each combination of contexts."""
    if column.source == CONTEXT:
        index = dataset.preprocessing.context_columns.index(column.name)
        return Column.from_cells(cells[index] for cells in dataset.preprocessing.contexts)
    assert dataset.user_attributes
    cells = dataset.user_attributes.columns[column.name].get_cells(slice(dataset.shape[0]))
    return Column.from_cells(cells)


def _encode_cells(cells: Column, column: SegmentColumn) -> tuple[np.ndarray, np.ndarray]:
    if column.edges:
        numbers = infer_column("", cells).compute_row_means()
        bins = (1 + np.searchsorted(column.edges, numbers)) * np.isfinite(numbers)
        return np.array([], object), bins.astype(np.int32)[:, None]
    tags = [column.split_cell(cell)[:_MAX_SLOTS] for cell in cells.values]
    indices: dict[str, int] = {}
    segments = np.zeros((len(tags), max(1, *map(len, tags))), np.int32)
    for row, values in enumerate(tags):
        segments[row, : len(values)] = [indices.setdefault(x, len(indices) + 1) for x in values]
    return np.array(list(indices), object), segments[cells.codes]


def _find_latest_rows(rows: SegmentRows, user_count: int) -> np.ndarray:
    """Returns the index of each user's latest row, or -1."""
    latest, order = np.full(user_count, -1), np.argsort(rows.order, kind="stable")
    latest[rows.users[order]] = order  # the last write to an index wins
    return latest
