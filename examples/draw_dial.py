"""Draws the README's figure: `python examples/draw_dial.py ml-100k docs/dial.png`.

A default model is trained on a random 80% of the positives. Its recommendations at each dial value
are evaluated on the other 20%.
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from dclmdb_ext import Recommender, measure

DIALS, K = [-1, 0, 0.25, 0.5, 0.75, 1], 20
BANDS = {"most popular 5%": "#1f4e79", "next 20%": "#6fa8dc", "the other 75%": "#e69138"}

data, output_path = sys.argv[1:]
positives = Recommender("popular").fit(data).positives()[["user", "item"]]
is_held_out = np.random.default_rng(0).random(len(positives)) < 0.2
train, held_out = positives[~is_held_out], positives[is_held_out]
model = Recommender().fit(train)

counts = train["item"].value_counts()
percentile = counts.rank(method="first", ascending=False, pct=True)
lists = [model.recommend(k=K, dial=dial) for dial in DIALS]
popular = Recommender("popular").fit(train).recommend(k=K)


def compute_coverage_and_ndcg(frame):
    ndcg = measure(frame, held_out, k=[K]).loc[f"ndcg@{K}", "value"]
    return frame["item"].nunique() / len(counts), ndcg


figure = Figure(figsize=(9.6, 3.4), layout="constrained")
share_axes, tradeoff_axes = figure.subplots(1, 2)

heights = np.array(
    [np.histogram(percentile[x["item"]], [0, 0.05, 0.25, 1])[0] / len(x) for x in lists]
)
for (label, colour), height, top in zip(BANDS.items(), heights.T, heights.cumsum(1).T, strict=True):
    share_axes.bar(
        [f"{x:g}" for x in DIALS], height, bottom=top - height, color=colour, label=label
    )
share_axes.set(
    title="Recommendations by item popularity", xlabel="dial", ylabel="share of recommendations"
)
share_axes.yaxis.set_major_formatter(PercentFormatter(1))
share_axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, reverse=True)

baseline_point = compute_coverage_and_ndcg(popular)
points = [compute_coverage_and_ndcg(frame) for frame in lists]
tradeoff_axes.plot(*zip(*points, strict=True), "o-", color="#1f4e79")
tradeoff_axes.plot(*baseline_point, "s", color="grey")
tradeoff_axes.annotate(
    "popularity baseline", baseline_point, xytext=(7, -3), textcoords="offset points"
)
for dial, point in zip(DIALS, points, strict=True):
    label, side = (f"dial {dial:g}", "right") if dial == DIALS[0] else (f"{dial:g}", "left")
    tradeoff_axes.annotate(label, point, xytext=(0, 6), textcoords="offset points", ha=side)
tradeoff_axes.set(
    title="Accuracy against coverage", xlabel="catalogue coverage", ylabel=f"NDCG@{K}"
)
tradeoff_axes.set(xlim=(0, 1), ylim=(0, 1.15 * max(ndcg for _, ndcg in points)))
tradeoff_axes.xaxis.set_major_formatter(PercentFormatter(1))
for axes in (share_axes, tradeoff_axes):
    axes.spines[["top", "right"]].set_visible(False)
figure.savefig(output_path, dpi=110)
