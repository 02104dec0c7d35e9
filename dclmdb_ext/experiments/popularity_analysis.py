"""Correlates items' top ratings with their popularity over time: the paper's Eq. 11 and 12."""

import dataclasses

import numpy as np
import pandas as pd

from dclmdb_ext.data.ratings import infer_scale
from dclmdb_ext.runtime.errors import InputError

_MIN_STAGE_COUNT = 3


@dataclasses.dataclass(frozen=True)
class PopularityAnalysis:
    interaction_counts: pd.Series  # each item's row count, in descending order
    min_top_rating: float
    # Both share tables have one row per stage, and one column for each of the most popular items.
    top_rating_shares: pd.DataFrame
    interaction_shares: pd.DataFrame

    def compute_correlations(self) -> pd.Series:
        """Returns each item's Pearson correlation between its top-rating and interaction shares.

        The result is NaN if either share is constant over the stages.
        """
        with np.errstate(invalid="ignore", divide="ignore"):
            return self.top_rating_shares.corrwith(self.interaction_shares)


def analyze_popularity(
    log: pd.DataFrame, stage_count: int, item_count: int, min_top_rating: float | None
) -> PopularityAnalysis:
    """Splits `log` by time into equal-sized stages, and computes item shares in each stage.

    Args:
        log: The interactions, with the columns item, rating and time.
        stage_count: The number of stages. Equal timestamps can reduce it.
        item_count: The number of most popular items to track.
        min_top_rating: The lowest top rating, or None for the maximum of the scale.

    Returns:
        The shares per stage.

    Raises:
        InputError: If a column is missing, a count is out of range, or no rating is a top rating.
    """
    for column in ("time", "rating"):
        if column not in log:
            raise InputError(
                f"analyze needs a {column} column, got {list(log)}; set `{column}_column`"
            )
    if not _MIN_STAGE_COUNT <= stage_count <= len(log):
        raise InputError(
            f"`stages` must be from {_MIN_STAGE_COUNT} to the row count {len(log):,}, "
            f"got {stage_count}"
        )
    if item_count < 1:
        raise InputError(f"`items` must be at least 1, got {item_count}")
    ratings, times = log["rating"].to_numpy(), log["time"].to_numpy()
    scale = infer_scale(ratings)
    min_top_rating = scale.top if min_top_rating is None else min_top_rating
    is_top_rating = (ratings >= min_top_rating) & ~scale.find_sentinel_codes(ratings)
    if not is_top_rating.any():
        raise InputError(f"no row has a rating of {min_top_rating:g} or more; lower `min_rating`")

    # Boundaries are timestamps, not row indices, so the row order does not affect the result.
    boundaries = np.sort(times)[np.arange(1, stage_count) * len(times) // stage_count]
    stages = np.unique(boundaries[boundaries > times.min()]).searchsorted(times, "right") + 1
    if stages.max() < _MIN_STAGE_COUNT:
        raise InputError(
            f"the log's {len(np.unique(times)):,} distinct times form {stages.max()} stages, but "
            f"analyze needs at least {_MIN_STAGE_COUNT}"
        )
    counts = log["item"].value_counts().sort_index().sort_values(ascending=False, kind="stable")
    tracked_items = counts.index[:item_count]
    columns = tracked_items.get_indexer(log["item"]) + 1  # column 0 counts all other items

    def compute_shares(row_mask: np.ndarray) -> pd.DataFrame:
        shape = (stages.max() + 1, len(tracked_items) + 1)
        table = np.bincount((stages * shape[1] + columns)[row_mask], minlength=shape[0] * shape[1])
        frame = pd.DataFrame(table.reshape(shape)).iloc[1:]
        return frame.div(frame.sum(axis=1), axis=0).iloc[:, 1:].set_axis(tracked_items, axis=1)

    all_rows = np.ones(len(log), bool)
    return PopularityAnalysis(
        counts, min_top_rating, compute_shares(is_top_rating), compute_shares(all_rows)
    )
