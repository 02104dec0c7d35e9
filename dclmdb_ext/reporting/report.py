"""Renders a training run as one self-contained HTML page."""

from collections.abc import Sequence
from html import escape

import numpy as np

from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.data.log import PrivateNote
from dclmdb_ext.data.split import Split
from dclmdb_ext.evaluation.metrics import POPULARITY_BANDS
from dclmdb_ext.inference.engine import InferenceEngine
from dclmdb_ext.inference.model import Model
from dclmdb_ext.pipeline.rules import describe_fees
from dclmdb_ext.pipeline.summary import summarize_metrics
from dclmdb_ext.reporting import charts
from dclmdb_ext.reporting.terminal import (
    RunRecord,
    build_metric_rows,
    format_heading,
    format_model_name,
    format_number,
)

_SAMPLE_COUNT, _SAMPLE_LENGTH = 5, 8
_CHART_SIZE = 3.7, 2.9  # in inches; text is not scaled down at phone width
_STYLE = """
:root { color-scheme: light dark; --muted: light-dark(#5f686e, #a3acb2);
        --border: light-dark(#ddd, #3a4247); --background: light-dark(#fff, #15181a) }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62em; margin: 1.5em auto; padding: 0 1em;
       color: light-dark(#222, #e7e9ea); background: var(--background) }
h1 { margin-bottom: 0 } h2 { margin-top: 1.8em }
p { white-space: pre-wrap; overflow-wrap: break-word }
h1 + p, dd, th { color: var(--muted) }
dl { display: grid; grid-template-columns: auto 1fr; gap: .3em 1em } dd { margin: 0 }
svg { width: min(100%, 28em); height: auto } svg text { fill: currentColor }
.scroll { overflow-x: auto } table { border-collapse: collapse }
td, th { padding: .25em .7em; border-bottom: 1px solid var(--border); text-align: left;
         vertical-align: top }
.figures :is(td, th):first-child { position: sticky; left: 0; padding-left: 0;
                                   background: var(--background) }
.figures :is(td, th):not(:first-child) { text-align: right; font-variant-numeric: tabular-nums }
.lists td { white-space: pre-line; overflow-wrap: anywhere }
@media (max-width: 40em) {
  .figures { font-size: 13px } .figures :is(td, th) { padding-inline: .35em }
  dl, .lists tr, .lists td { display: block } .lists tr:first-child { display: none }
  dd { margin-bottom: .4em }
  .lists td { padding-inline: 0 } .lists td:not(:last-child) { border: 0 }
  .lists td::before { content: attr(data-label); display: block; color: var(--muted) }
}
"""
_DEFINITIONS = {
    "@20": "Measured on each user's top 20, against the items that they chose in held-out data.",
    "Recall": "The share of a user's held-out items that their list finds.",
    "HR": "Hit rate: the share of users whose list has at least one of their held-out items.",
    "NDCG": "Normalised discounted cumulative gain. Like recall, but a hit counts for more the"
    " higher it is in the list. 1 is a perfect list, and 0 a list without a hit.",
    "IOU": "Intersection over union: the overlap with the most popular items, from 0 to 1.",
    "Balanced recall": "Recall in which less popular items count for more.",
    "Coverage": "The share of the catalogue that anyone is shown.",
    "Diversity": "How little the items of one list share their users, from 0 to 1.",
    "Next-click": "The same metrics for one action at a time, given all of the earlier ones.",
    "Validation, test": "Two held-out parts of the data. The first chooses the model's settings,"
    " and the second only measures.",
    "Popular, trending": "Baselines that show everyone the same best-selling items, of all time or"
    " of late.",
}


def render_report(
    model: Model, split: Split, record: RunRecord, titles: np.ndarray | None, with_users: bool
) -> str:
    """Renders the report.

    Args:
        model: The trained model.
        split: The data that it was trained on.
        record: The contents of metrics.json.
        titles: One title per item, or None for the model's own.
        with_users: Whether the page may contain user ids and histories.

    Returns:
        The HTML document.
    """
    notes = [note for note in split.notes if with_users or not isinstance(note, PrivateNote)]
    samples = _SampleRenderer(model, titles)
    sections = {
        "Summary": _render_paragraphs(*_describe_hit_rate(record), *summarize_metrics(record)),
        "What it recommends": samples.render_item_samples(),
        "Sample lists": samples.render_user_samples() if with_users else "",
        "Accuracy": _render_accuracy(record, split),
        "The popularity dial": _render_dial_curve(record),
        "Head and tail": _render_popularity_bands(record),
        "Learning": _render_learning_curves(record),
        "Data": _render_paragraphs(split.describe(), *notes, *describe_fees(model)),
    }
    body = "".join(f"<h2>{title}</h2>\n{html}\n" for title, html in sections.items() if html)
    title = escape(format_model_name(record))
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{title}</title><style>{_STYLE}</style>\n"
        f"<h1>Training report</h1><p>The method is {title}.</p>\n{body}</html>\n"
    )


def _describe_hit_rate(record: RunRecord) -> list[str]:
    if (hit_rate := record["test"].get("hr@20")) is None:
        return []
    return [
        f"For {hit_rate:.0%} of users, the top 20 had an item that they chose in the test data. "
        f"With the most popular items, that is so for {record['popular']['hr@20']:.0%}. NDCG, "
        "below, also rewards a list for ranking such items first; higher is better."
    ]


def _render_paragraphs(*texts: str) -> str:
    return "".join(f"<p>{escape(text)}</p>" for text in texts)


def _render_table(rows: Sequence[Sequence[str]], css_class: str = "figures") -> str:
    header = "".join(f"<th>{escape(cell)}</th>" for cell in rows[0])
    # On a narrow screen, the cells of a list are stacked under their column's label.
    labels = [f' data-label="{escape(x)}"' if css_class == "lists" else "" for x in rows[0]]
    body = "".join(
        "<tr>"
        + "".join(f"<td{x}>{escape(cell)}</td>" for x, cell in zip(labels, row, strict=True))
        + "</tr>\n"
        for row in rows[1:]
    )
    return f'<div class="scroll"><table class="{css_class}"><tr>{header}</tr>\n{body}</table></div>'


def _render_accuracy(record: RunRecord, split: Split) -> str:
    notes = []
    if split.kind == "intervened":
        notes.append("This split rewards any shift from popular items; it is no randomised trial.")
    definitions = "".join(f"<dt>{x}</dt><dd>{text}</dd>" for x, text in _DEFINITIONS.items())
    return (
        _render_paragraphs(format_heading(record))
        + _render_table(build_metric_rows(record))
        + _render_paragraphs(*notes)
        + f"<dl>{definitions}</dl>"
    )


def _render_learning_curves(record: RunRecord) -> str:
    images = []
    for name, ylabel in {"loss": "training loss", "validation": "validation score"}.items():
        if len(points := [point for point in record["history"] if name in point]) > 1:
            figure, (panel,) = charts.create_figure(1, *_CHART_SIZE, legend_width=0)
            series = {name: ([p["epoch"] for p in points], [p[name] for p in points])}
            charts.draw_lines(panel, series, xlabel="epoch (pass over the data)", ylabel=ylabel)
            panel.locator_params("x", integer=True, nbins=6)
            images.append(charts.render_svg(figure))
    note = f"A lower loss fits the training data better. Epoch {record['best_epoch']} was kept."
    return "".join(images) + _render_paragraphs(note) if images else ""


def _render_dial_curve(record: RunRecord) -> str:
    if not (curve := record.get("dial_curve")):
        return ""
    figure, (panel,) = charts.create_figure(1, *_CHART_SIZE, legend_width=0)
    popularity = [point["mean_popularity"] for point in curve]
    series = {
        n.replace("_", " "): (popularity, [point[n] for point in curve])
        for n in ("recall", "balanced_recall")
    }
    xlabel = "mean users of a recommended item"
    charts.draw_lines(panel, series, xlabel=xlabel, ylabel="validation recall@20")
    for point in curve:
        panel.annotate(
            f"{point['dial']:g}",
            (point["mean_popularity"], point["recall"]),
            (0, 7),
            fontsize=9,
            textcoords="offset points",
            ha="center",
            weight="bold" if point["dial"] == record["dial"] else "normal",
        )
    panel.margins(0.08, 0.12)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return charts.render_svg(figure) + _render_paragraphs(
        f"Each point is labelled with its dial, and the model's is {record['dial']:g}. A higher"
        " dial shows less popular items. It can be turned with --dial, without training again."
    )


def _render_popularity_bands(record: RunRecord) -> str:
    if record["test"]["recall@20"] is None:
        return ""
    rows = [["top 20", "share of lists", "with popular", "recall", "with popular"]]
    for band in POPULARITY_BANDS:
        names = (f"{band}_share@20", f"{band}_recall@20")
        rows.append(
            [band, *(format_number(record[p][n]) for n in names for p in ("test", "popular"))]
        )
    return _render_table(rows) + _render_paragraphs(
        "Head, middle and tail each hold a third of the training interactions."
    )


class _SampleRenderer:
    def __init__(self, model: Model, titles: np.ndarray | None) -> None:
        self._model, self._titles = model, model.titles if titles is None else titles
        self._engine = InferenceEngine(model, RuntimeSettings(device="cpu"))
        self._rng = np.random.default_rng(0)

    def _format_items(self, items: np.ndarray) -> str:
        titles = self._titles
        return "\n".join(
            str((titles is not None and titles[i]) or self._model.catalogue_ids[i])
            for i in items
            if i >= 0
        )

    def render_item_samples(self) -> str:
        """Renders the lists for synthetic histories of one popular item each."""
        rows = [["someone who has only", "is recommended"]]
        for item in np.argsort(-self._model.scorer.popularity, kind="stable")[:_SAMPLE_COUNT, None]:
            lists = self._engine.recommend_for_query(
                self._engine.build_query(None, self._model.item_ids[item]),
                _SAMPLE_LENGTH,
                {},
            )
            rows.append([self._format_items(item), self._format_items(lists.items[0])])
        return _render_table(rows, "lists")

    def render_user_samples(self) -> str:
        """Renders the histories and lists of randomly sampled users."""
        positives = self._model.history.positives
        rows = [["user", "some that they have", "recommended"]]
        users = self._rng.permutation(np.flatnonzero(positives.count_per_user()))[:_SAMPLE_COUNT]
        for user in np.sort(users):
            user_id = self._model.user_ids[user]
            history = self._rng.permutation(positives.take_users(np.array([user])).items)[
                :_SAMPLE_LENGTH
            ]
            lists = self._engine.recommend_user(user_id, _SAMPLE_LENGTH, {}, "error")
            rows.append([str(user_id), *map(self._format_items, (history, lists.items[0]))])
        return _render_table(rows, "lists")
