"""Matplotlib charts in one style."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dclmdb_ext.runtime.files import replace_atomically

NamedSeries = Mapping[str, tuple[Sequence[float], Sequence[float]]]  # a label's x and y values

_MARKERS = "osD^vPX"
_COLOR_COUNT = 10


def create_figure(
    panel_count: int, width: float = 5.2, height: float = 3.8, legend_width: float = 1.6
) -> tuple[Figure, list[Axes]]:
    """Creates a figure with one row of panels, and space for a legend on the right.

    Args:
        panel_count: The number of panels.
        width: The width of each panel, in inches.
        height: The height of the figure, in inches.
        legend_width: The space for the legend, in inches.

    Returns:
        The figure and its panels.
    """
    figure = Figure(figsize=(width * panel_count + legend_width, height), layout="constrained")
    panels = list(figure.subplots(1, panel_count, squeeze=False)[0])
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
        panel.set_axisbelow(True)
    return figure, panels


def escape_label(label: str) -> str:
    """Escapes dollar signs, so that Matplotlib does not parse `label` as mathtext."""
    return label.replace("$", r"\$")


def draw_lines(
    panel: Axes, series: NamedSeries, style_order: Sequence[str] = (), **properties: Any
) -> None:
    """Draws one line per series.

    Args:
        panel: The axes to draw on.
        series: The lines, by label.
        style_order: Labels whose index sets their colour and marker, so that panels match.
        **properties: Passed to `Axes.set`, such as `xlabel`.
    """
    for label, (x, y) in series.items():
        index = [*style_order, *series].index(label)
        panel.plot(
            x,
            y,
            label=escape_label(label),
            color=f"C{index % _COLOR_COUNT}",
            marker=_MARKERS[index % len(_MARKERS)],
            linestyle="-" if index < _COLOR_COUNT else "--",
            markersize=4,
            linewidth=1.3,
        )
    panel.set(**properties)


def add_legend(figure: Figure) -> None:
    """Adds one legend with the distinct line labels of all panels."""
    lines = {str(line.get_label()): line for panel in figure.axes for line in panel.lines}
    figure.legend([*lines.values()], [*lines], loc="outside right upper", frameon=False, fontsize=9)


def get_file_names(*stems: str) -> list[str]:
    """Returns the names of the files that `save_figure` writes for `stems`."""
    return [stem + suffix for stem in stems for suffix in (".png", ".pdf")]


def save_figure(figure: Figure, path: Path) -> None:
    """Writes `figure` atomically as PNG and PDF; `path` has no suffix."""
    for name in get_file_names(path.name):
        with replace_atomically(path.with_name(name)) as temporary_path:
            figure.savefig(temporary_path, dpi=150)


def render_svg(figure: Figure) -> str:
    """Returns `figure` as an `<svg>` element to embed in HTML, in the page's own colours."""
    buffer = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(
            buffer,
            format="svg",
            transparent=True,
            metadata=dict.fromkeys(["Date", "Creator", "Type"]),
        )
    document = buffer.getvalue()
    return document[document.index("<svg") :].replace("#000000", "currentColor")
