"""Measures methods on KuaiRand-Pure's randomly shown videos, by mean per-user AUC.

    python benchmarks/random_exposure.py blend dclmdb softmax popular

A model trains on the standard log and on the random-exposure rows of users whose id ends in 0. The
other users' random-exposure rows are the test set. The data is read from $DCLMDB_DATA/kuairand, as
the Parquet files standard, random, items and users.
"""

import argparse
import json
import os
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from dclmdb_ext import Recommender
from dclmdb_ext.evaluation.intervals import compute_mean_interval

DIRECTORY = Path(os.environ.get("DCLMDB_DATA", ".")) / "kuairand"
DIALS = (-2, -1, -0.5, -0.2, 0, 0.2, 0.5, 1)
MIN_ROW_COUNT = 10


def load_rows():
    """Returns the standard log, and the random-exposure training and test rows."""
    standard, random = (pd.read_parquet(DIRECTORY / f"{x}.parquet") for x in ("standard", "random"))
    is_learnt = random.user_id % 10 == 0
    test = random[~is_learnt & random.user_id.isin(standard.user_id)]
    test = test[test.video_id.isin(standard.video_id)]
    clicks = test.groupby("user_id").is_click
    is_measured = clicks.transform("size").ge(MIN_ROW_COUNT) & clicks.transform("nunique").eq(2)
    return standard, random[is_learnt], test[is_measured]


def compute_user_aucs(test, scores):
    """Returns each user's AUC of clicked against unclicked rows. Ties count as 0.5."""
    users, clicks = pd.factorize(test.user_id)[0], test.is_click.to_numpy()
    ranks = pd.Series(scores).groupby(users).rank().to_numpy()
    positive_counts, counts = np.bincount(users, clicks), np.bincount(users)
    rank_sums = np.bincount(users, ranks * clicks) - positive_counts * (positive_counts + 1) / 2
    return rank_sums / (positive_counts * (counts - positive_counts))


def evaluate_model(model, test):
    """Returns the mean per-user AUC on `test` at the model's dial and at each of `DIALS`.

    The AUC at the model's dial includes a confidence interval.
    """
    scores = model.score(test.user_id, test.video_id)
    aucs, dial = compute_user_aucs(test, scores), model.model.dial
    popularity = model.model.scorer.popularity[model.engine.item_index.find_indices(test.video_id)]
    penalties = np.log(popularity + dial.offset)
    return {
        "dial": dial.gamma,
        "auc": np.round(compute_mean_interval(aucs), 4).tolist(),
        "users": len(aucs),
        "by dial": {
            x: round(
                compute_user_aucs(test, scores - (x - dial.gamma) * penalties).mean(), 4
            ).item()
            for x in DIALS
        },
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="+")
    parser.add_argument("--settings", type=json.loads, default={}, help="more keywords, as JSON")
    parser.add_argument(
        "--without", nargs="+", default=[], choices=["intervened", "items", "users"]
    )
    flags = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    standard, random, test = load_rows()
    for method in flags.methods:
        tables = {"intervened": random}
        if method in ("auto", "blend"):
            tables |= {name: DIRECTORY / f"{name}.parquet" for name in ("items", "users")}
        tables = {name: table for name, table in tables.items() if name not in flags.without}
        start = time.process_time()
        model = Recommender(method, **{"progress": False} | flags.settings).fit(standard, **tables)
        seconds = round(time.process_time() - start)
        print(method, json.dumps(evaluate_model(model, test) | {"CPU s": seconds}), flush=True)


if __name__ == "__main__":
    main()
