"""Measures the accuracy of cold-start items, and of incremental updates against a full fit.

    python benchmarks/production.py new-items online-retail ml-latest-small
    python benchmarks/production.py updates online-retail amazon-grocery ml-100k ml-latest-small

The data sets are looked up in $DCLMDB_DATA. The TF-IDF baseline needs scikit-learn.
"""

import argparse
import itertools
import json
import os
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from dclmdb_ext import Recommender, measure, read_interactions
from dclmdb_ext.reporting.terminal import format_table

DATA = Path(os.environ.get("DCLMDB_DATA", "."))
FILES = {
    "ml-100k": "ml-100k/u.data",
    "ml-latest-small": "ml-latest-small/ratings.csv",
    "amazon-grocery": "amazon-grocery/reviews.tsv",
    "amazon-beauty": "amazon-beauty/log.parquet",
    "sasrec-ml1m": "sasrec-ml1m/log.parquet",
    "sparse-films": "sasrec-ml1m/log.parquet",  # a 3% sample of the rows
    "complete-journey": "complete-journey/transactions.parquet",
}
CATALOGUES = {
    "ml-latest-small": "ml-latest-small/movies.csv",
    "amazon-grocery": "amazon-grocery/items.tsv",
    "amazon-beauty": "amazon-beauty/items.parquet",
    "sasrec-ml1m": "sasrec-ml1m/items.parquet",
    "sparse-films": "sasrec-ml1m/items.parquet",
    "complete-journey": "complete-journey/products.parquet",
}
K, STEP, STEPS, MAX_USERS = 20, 0.02, 10, 5000


def load_positives(name):
    """Returns the positives sorted by time, or shuffled if the log has no times."""
    columns = {"user_column": "household_id"} if name == "complete-journey" else {}
    log = read_interactions(DATA / FILES.get(name, name), **columns).astype({"item": str})
    if name == "sparse-films":
        log = log.sample(frac=0.03, random_state=0)
    if "rating" in log:
        log = log[log.pop("rating") >= 4]
    if "count" in log:
        log = log[log.pop("count") > 0]
    log = (
        log.sort_values("time", kind="stable")
        if "time" in log
        else log.sample(frac=1, random_state=0)
    )
    return log.reset_index(drop=True)


def load_catalogue(name):
    if path := CATALOGUES.get(name):
        if path.endswith(".parquet"):
            table = pd.read_parquet(DATA / path).convert_dtypes().astype("string")
        else:
            table = pd.read_csv(DATA / path, dtype=str, sep="\t" if path.endswith("tsv") else ",")
        return table.rename(columns={table.columns[0]: "item"})
    rows = pd.concat(pd.read_csv(day, dtype=str) for day in sorted((DATA / name).glob("*.csv.gz")))
    descriptions = rows[["StockCode", "Description"]].value_counts().reset_index()
    return descriptions.drop_duplicates("StockCode").iloc[:, :2].set_axis(["item", "title"], axis=1)


def rank_by_tfidf_profiles(train, catalogue, cold_items, **options):
    """Ranks `cold_items` by the dot product of their TF-IDF vectors with each user's profile.

    A profile is the sum of the TF-IDF vectors of the user's items in `train`.
    """
    from scipy.sparse import csr_array
    from sklearn.feature_extraction.text import TfidfVectorizer

    texts = catalogue.drop(columns="item").fillna("").agg(" ".join, axis=1)
    words, ids = TfidfVectorizer(**options).fit_transform(texts), pd.Index(catalogue["item"])
    pairs = train[["user", "item"]].drop_duplicates()
    users, names = pd.factorize(pairs["user"])
    indices = users, ids.get_indexer(pairs["item"])
    profiles = csr_array((np.ones(len(pairs)), indices), (len(names), len(ids))) @ words
    best = np.argsort(
        -(profiles @ words[ids.get_indexer(cold_items)].T).toarray(), 1, kind="stable"
    )[:, :K]
    ranks = np.tile(np.arange(1, K + 1), len(names))
    return pd.DataFrame({"user": names.repeat(K), "item": cold_items[best.ravel()], "rank": ranks})


def evaluate_cold_items(name, settings, runs):
    """Holds out every row of a random fifth of the items, and ranks only those items."""
    log, catalogue = load_positives(name), load_catalogue(name)
    catalogue, recalls = catalogue[catalogue["item"].isin(log["item"])], []
    for seed in range(runs):
        ids = np.sort(log["item"].unique().to_numpy())
        cold_items = np.random.default_rng(seed).permutation(ids)[: len(ids) // 5]
        train, held_out = log[~log["item"].isin(cold_items)], log[log["item"].isin(cold_items)]
        held_out = held_out[held_out["user"].isin(train["user"])]
        users = np.random.default_rng(seed).permutation(held_out["user"].unique())[:MAX_USERS]
        model = Recommender(seed=seed, **settings).fit(train, items=catalogue)
        train, held_out = (x[x["user"].isin(users)] for x in (train, held_out))
        lists = [model.recommend(users, K, allow=cold_items)] + [
            rank_by_tfidf_profiles(
                train, catalogue, cold_items, min_df=min_count, ngram_range=(1, max_length)
            )
            for min_count in (1, 2)
            for max_length in (1, 2)
        ]
        recalls.append([measure(x, held_out, k=K).loc[f"recall@{K}", "value"] for x in lists])
    recall, *baseline_recalls = np.mean(recalls, 0)
    yield {
        "log": name,
        "Recall@20": f"{recall:.4f}",
        "best TF-IDF": f"{max(baseline_recalls):.4f}",
        "ratio": f"{recall / max(baseline_recalls):.2f}",
    }


def time_call(function, *arguments):
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def evaluate_updates_until(log, end, settings):
    """Compares incremental updates with a full refit on the first `end` fraction of `log`.

    Yields (refitted NDCG, stale NDCG, updated NDCG, CPU seconds of the refit, mean CPU seconds per
    update), first for one update and then for `STEPS` successive updates.
    """
    cutoffs = [round(len(log) * (end - STEP * n)) for n in range(STEPS, -1, -1)]
    train, held_out = log[: cutoffs[-1]], log[cutoffs[-1] : round(len(log) * (end + 0.1))]
    held_out = held_out[held_out["user"].isin(train["user"])]

    def compute_ndcg(model):
        lists = model.recommend(held_out["user"].unique(), K, unknown="popular")
        return measure(lists, held_out, train, k=K).loc[f"ndcg@{K}", "value"]

    refitted, fit_seconds = time_call(Recommender(**settings).fit, train)
    for bounds in (cutoffs[-2:], cutoffs):
        model = Recommender(**settings).fit(log[: bounds[0]])
        stale = compute_ndcg(model)
        seconds = [time_call(model.update, log[a:b])[1] for a, b in itertools.pairwise(bounds)]
        yield compute_ndcg(refitted), stale, compute_ndcg(model), fit_seconds, np.mean(seconds)


def evaluate_updates(name, settings, runs):
    """Averages `runs` update evaluations, each with a new seed and a cutoff 5% of rows earlier."""
    log = load_positives(name)
    results = [
        list(evaluate_updates_until(log, 0.9 - run / 20, settings | {"seed": run}))
        for run in range(runs)
    ]
    for count, rows in zip((1, STEPS), np.swapaxes(results, 0, 1), strict=True):
        refitted, stale, updated, fit_seconds, seconds = rows.mean(0)
        yield {
            "log": name,
            "updates": str(count),
            "full fit": f"{refitted:.4f}",
            "not updated": f"{stale:.4f}",
            "updated": f"{updated:.4f}",
            "relative": f"{updated / refitted:.1%}",
            "in each run": ", ".join(f"{share:.0%}" for share in rows[:, 2] / rows[:, 0]),
            "CPU s: fit": f"{fit_seconds:.1f}",
            "an update": f"{seconds:.2f}",
        }


def main():
    studies = {"new-items": evaluate_cold_items, "updates": evaluate_updates}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("logs", nargs="+")
    parser.add_argument("--method", default="auto")
    parser.add_argument("--runs", type=int, default=4)
    parser.add_argument("--settings", type=json.loads, default={}, help="more keywords, as JSON")
    flags = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    settings = {"method": flags.method, "progress": False} | flags.settings
    rows = [row for name in flags.logs for row in studies[flags.study](name, settings, flags.runs)]
    print(format_table([list(rows[0]), *(list(row.values()) for row in rows)]))


if __name__ == "__main__":
    main()
