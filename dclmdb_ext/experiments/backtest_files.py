"""The table, the chart and the JSON record of a backtest."""

from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from dclmdb_ext.experiments.backtest import BASELINES, MODEL
from dclmdb_ext.reporting import charts
from dclmdb_ext.runtime.files import write_json

BACKTEST_FILES = ("backtest.json", *charts.get_file_names("backtest"))
_MAX_TICK_COUNT = 8


def format_backtest(record: dict[str, Any]) -> str:
    """Returns a table with a row for each period, and one for all of them."""
    rows = []
    for period in (*record["periods"], record["all"] | {"start": "all periods"}):
        gains = period.get("gains", {}).values()
        rows.append(
            [
                period["start"],
                period["users"],
                *period.get("ndcg", {}).values(),
                *(f"{x['value']:+.4f} ({x['low']:+.4f} to {x['high']:+.4f})" for x in gains),
            ]
        )
    headers = ["after", "users", record["method"], *BASELINES]
    headers += [f"gain over {name}" for name in BASELINES]
    title = f"NDCG@{record['k']} with the strategy {record['strategy']}, and paired 95% intervals"
    return f"{title}\n{tabulate(rows, headers, floatfmt='.4f', intfmt=',')}"


def save_backtest(record: dict[str, Any], directory: Path) -> None:
    """Writes `BACKTEST_FILES` to `directory`."""
    write_json(directory / "backtest.json", record)
    periods = {index: x for index, x in enumerate(record["periods"]) if x["users"]}
    figure, (scores_panel, gains_panel) = charts.create_figure(2)
    labels = {MODEL: f"{record['method']} ({record['strategy']})"} | {x: x for x in BASELINES}
    series = {
        label: (list(periods), [x["ndcg"][name] for x in periods.values()])
        for name, label in labels.items()
    }
    charts.draw_lines(scores_panel, series, ylabel=f"NDCG@{record['k']}", ylim=(0, None))
    for index, name in enumerate(BASELINES, 1):
        values, lows, highs = np.array([[*x["gains"][name].values()] for x in periods.values()]).T
        positions = np.array(list(periods)) + 0.12 * (index - 1.5)
        gains_panel.vlines(positions, lows, highs, f"C{index}")
        gains_panel.scatter(positions, values, 18, f"C{index}")
    gains_panel.grid(False, axis="x")
    gains_panel.hlines(0, -0.3, len(record["periods"]) - 0.7, "black", linewidth=0.8)
    gains_panel.set(ylabel="gain, with 95% interval")
    ticks = range(0, len(record["periods"]), len(record["periods"]) // (_MAX_TICK_COUNT + 1) + 1)
    for panel in (scores_panel, gains_panel):
        starts = [record["periods"][index]["start"] for index in ticks]
        panel.set_xticks(ticks, starts, rotation=25, ha="right")
        panel.set_xlabel("start of the period")
    charts.add_legend(figure)
    charts.save_figure(figure, directory / "backtest")
