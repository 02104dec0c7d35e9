"""Writes the tables and charts of `compare`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from dclmdb_ext.experiments.comparison import NO_BACKBONE, ComparisonRow
from dclmdb_ext.experiments.comparison_formatting import ComparisonFormatter
from dclmdb_ext.experiments.comparison_statistics import CONTROL_LABEL, build_records
from dclmdb_ext.experiments.run_cache import IOU_CUTOFFS
from dclmdb_ext.reporting import charts
from dclmdb_ext.runtime.files import write_text

DialCurve = Sequence[Mapping[str, float]]  # its middle point is the selected dial

TABLE_FILES = [
    "table.csv",
    "table.md",
    "table.tex",
    *charts.get_file_names("iou", "iou_ablations", "coverage"),
]
SHARE_FILES = charts.get_file_names("intervened_share")


def save_comparison(
    rows: Sequence[ComparisonRow], cutoffs: Sequence[int], budget_description: str, directory: Path
) -> str:
    """Writes `TABLE_FILES`.

    Args:
        rows: The results.
        cutoffs: The list lengths to report, with the primary one first.
        budget_description: A sentence for the caption.
        directory: The output directory.

    Returns:
        The tables as plain text.
    """
    records = build_records(rows, cutoffs)
    formatter = ComparisonFormatter(records, cutoffs, budget_description)
    write_text(directory / "table.csv", pd.DataFrame(records).to_csv(index=False))
    write_text(directory / "table.md", formatter.format_markdown())
    write_text(directory / "table.tex", formatter.format_latex())
    _save_coverage_chart(rows, cutoffs[0], directory / "coverage")
    _save_iou_chart(rows, directory / "iou")
    ablations = [row for row in rows if row.label.startswith(("dclmdb", "dice", CONTROL_LABEL))]
    if len({row.label for row in ablations}) > 1:
        _save_iou_chart(ablations, directory / "iou_ablations")
    return formatter.format_text()


def save_share_chart(
    rows_by_share: Mapping[float, Sequence[ComparisonRow]], k: int, directory: Path
) -> None:
    """Plots Recall@k and NDCG@k against the share of intervened training data.

    Args:
        rows_by_share: The results at each share.
        k: The cutoff.
        directory: The output directory for `SHARE_FILES`.
    """
    figure, panels = charts.create_figure(2)
    for panel, ylabel in zip(panels, (f"Recall@{k}", f"NDCG@{k}"), strict=True):
        series: dict[str, tuple[list[float], list[float]]] = {}
        for share, rows in sorted(rows_by_share.items()):
            for row in rows:
                x, y = series.setdefault(f"{row.label}, {row.backbone}", ([], []))
                x.append(100 * share)
                y.append(row.compute_mean(ylabel.lower()))
        ticks = [100 * share for share in rows_by_share]
        xlabel = "intervened training data (% of all)"
        charts.draw_lines(panel, series, xlabel=xlabel, ylabel=ylabel, xticks=ticks)
    charts.add_legend(figure)
    charts.save_figure(figure, directory / "intervened_share")


def _save_coverage_chart(rows: Sequence[ComparisonRow], k: int, path: Path) -> None:
    """Plots NDCG against coverage over each row's dial sweep, and circles the selected dial."""
    figure, (panel,) = charts.create_figure(1, width=7, height=max(4.6, 0.22 * len(rows)))
    has_several_backbones = len({row.backbone for row in rows} - {NO_BACKBONE}) > 1
    curves = {}
    for row in rows:
        shows_backbone = has_several_backbones and row.backbone != NO_BACKBONE
        name = f"{row.label}, {row.backbone}" if shows_backbone else row.label
        curves[name] = row.runs[0].dial_curves[f"{row.average}@{k}"]
    series = {name: _get_coordinates(_truncate_at_max_coverage(x)) for name, x in curves.items()}
    charts.draw_lines(panel, series, xlabel=f"catalogue coverage@{k} (%)", ylabel=f"test NDCG@{k}")
    x, y = _get_coordinates([curve[len(curve) // 2] for curve in curves.values()])
    panel.scatter(x, y, s=90, facecolors="none", edgecolors="#333", linewidths=0.7)
    charts.add_legend(figure)
    charts.save_figure(figure, path)


def _truncate_at_max_coverage(curve: DialCurve) -> DialCurve:
    """Drops the highest dials, at which only rare items are listed and coverage falls again."""
    last = max(range(len(curve) // 2, len(curve)), key=lambda index: curve[index]["coverage"])
    return curve[: last + 1]


def _get_coordinates(curve: DialCurve) -> tuple[list[float], list[float]]:
    return [100 * point["coverage"] for point in curve], [point["ndcg"] for point in curve]


def _save_iou_chart(rows: Sequence[ComparisonRow], path: Path) -> None:
    backbones = list(dict.fromkeys(row.backbone for row in rows))
    labels = list(dict.fromkeys(row.label for row in rows))
    figure, panels = charts.create_figure(len(backbones))
    for panel, backbone in zip(panels, backbones, strict=True):
        series = {
            row.label: (IOU_CUTOFFS, [row.compute_mean(f"iou@{k}") for k in IOU_CUTOFFS])
            for row in rows
            if row.backbone == backbone
        }
        ylabel = "IOU with the k most popular items"
        charts.draw_lines(panel, series, labels, title=backbone, xlabel="k", ylabel=ylabel)
    charts.add_legend(figure)
    charts.save_figure(figure, path)
