"""Writes the tables and charts of `analyze`."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from dclmdb_ext.experiments.popularity_analysis import PopularityAnalysis
from dclmdb_ext.reporting import charts
from dclmdb_ext.reporting.table_files import write_table

ANALYSIS_FILES = [
    "stages.csv",
    "correlations.csv",
    *charts.get_file_names("stages", "correlations", "popularity"),
]


def save_analysis(analysis: PopularityAnalysis, directory: Path) -> None:
    """Writes `ANALYSIS_FILES` for `analysis` into `directory`."""
    shares = {
        "share_of_top_ratings": analysis.top_rating_shares,
        "share_of_interactions": analysis.interaction_shares,
    }
    correlations = analysis.compute_correlations()
    _save_shares_chart(shares, directory / "stages")
    _save_correlations_chart(correlations, directory / "correlations")
    _save_distribution_chart(analysis.interaction_counts.to_numpy(), directory / "popularity")
    stacked = pd.DataFrame({name: frame.stack() for name, frame in shares.items()})
    _write_frame(stacked.rename_axis(["stage", "item"]).reset_index(), directory / "stages.csv")
    by_item = correlations.rename("r").rename_axis("item").reset_index()
    _write_frame(by_item, directory / "correlations.csv")


def _save_shares_chart(shares: Mapping[str, pd.DataFrame], path: Path) -> None:
    figure, panels = charts.create_figure(2)
    for panel, (name, frame) in zip(panels, shares.items(), strict=True):
        series = {f"item {item}": (frame.index, 100 * frame[item]) for item in frame}
        charts.draw_lines(panel, series, xlabel="stage", ylabel=name.replace("_", " ") + " (%)")
        panel.locator_params("x", integer=True)
    charts.add_legend(figure)
    charts.save_figure(figure, path)


def _save_correlations_chart(correlations: pd.Series, path: Path) -> None:
    figure, (panel,) = charts.create_figure(1)
    labels = [charts.escape_label(str(item)) for item in correlations.index]
    panel.bar_label(panel.barh(labels, correlations), fmt="%.2f", padding=3)
    panel.invert_yaxis()
    panel.margins(x=0.1)
    panel.set(xlabel="Pearson's r between the two shares", ylabel="item")
    charts.save_figure(figure, path)


def _save_distribution_chart(counts: np.ndarray, path: Path) -> None:
    figure, (rank_panel, share_panel) = charts.create_figure(2)
    ranks = np.arange(1, len(counts) + 1)
    rank_panel.loglog(ranks, counts)
    rank_panel.set(xlabel="item's rank by popularity", ylabel="interactions")
    share_panel.plot(100 * ranks / len(ranks), 100 * counts.cumsum() / counts.sum())
    share_panel.set(
        xlabel="most popular items (%)", ylabel="share of interactions (%)", ylim=(0, 101)
    )
    charts.save_figure(figure, path)


def _write_frame(frame: pd.DataFrame, path: Path) -> None:
    write_table([{name: column.to_numpy() for name, column in frame.items()}], path)
