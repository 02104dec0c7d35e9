"""Measures the tables of docs/requests.md. Each model is fitted on the first 90% of a log by time.

python benchmarks/request_results.py baskets online-retail ta-feng complete-journey
python benchmarks/request_results.py diversity online-retail ml-latest-small
"""

import argparse
import os
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse

from dclmdb_ext import Recommender, measure, read_interactions

K, MAX_BASKET_COUNT = 10, 2000
DIVERSITIES = 0, 0.25, 0.5, 0.75, 1


def read_log(name):
    """Returns the rows sorted by time, with an `order` column for the retail data sets."""
    directory = Path(os.environ["DCLMDB_DATA"], name)
    if name == "online-retail":
        log = pd.concat(pd.read_csv(x, dtype=str) for x in sorted(directory.glob("*.csv.gz")))
        log = log[log.CustomerID.notna() & (log.Quantity.astype(int) > 0)]
        log = log[["CustomerID", "StockCode", "InvoiceDate", "InvoiceNo", "Description"]]
        log = log.set_axis(["user", "item", "time", "order", "title"], axis=1)
        log["time"] = pd.to_datetime(log.time)
    elif name == "complete-journey":
        columns = ["household_id", "product_id", "transaction_timestamp", "basket_id"]
        log = pd.read_parquet(directory / "transactions.parquet", columns=columns)
        log = log.set_axis(["user", "item", "time", "order"], axis=1)
    else:
        log = read_interactions(name)
    return log.sort_values("time", kind="stable", ignore_index=True)


def split_log(log):
    is_earlier = log.time <= log.time.iloc[len(log) * 9 // 10]
    return log[is_earlier], log[~is_earlier]


def build_cooccurrence_baselines(training, basket_columns):
    """Returns item co-occurrence baselines that rank the items for a query basket, by name.

    An item's score is the sum over the basket's items of the co-occurrence count, the conditional
    probability or the cosine similarity.
    """
    rows = training.groupby(basket_columns).ngroup().to_numpy()
    columns, item_ids = pd.factorize(training.item)
    matrix = (scipy.sparse.csr_array((np.ones(len(rows)), (rows, columns))) > 0).astype("float32")
    by_item, counts = matrix.T.tocsr(), matrix.sum(0)

    def rank_items(basket, source_power, target_power):
        items = (indices := item_ids.get_indexer(basket))[indices >= 0]
        weights = scipy.sparse.csr_array(counts[None, items] ** -source_power)
        scores = (weights @ by_item[items] @ matrix).toarray()[0] / counts**target_power
        scores += 1e-9 * counts
        scores[items] = -1
        return item_ids[np.argpartition(-scores, K)[:K]]

    powers = {"co-occurrence": (0, 0), "conditional": (1, 0), "cosine": (0.5, 0.5)}
    return {name: lambda _, x, p=p: rank_items(x, *p) for name, p in powers.items()}


def measure_baskets(log):
    """Queries with a random half of each test basket, and measures recall on the other half."""
    training, later = split_log(log)
    basket_columns, rng = ["user", "order" if "order" in log else "time"], np.random.default_rng(0)
    baskets = [(key[0], x.unique()) for key, x in later.groupby(basket_columns)["item"]]
    baskets = [(user, rng.permutation(list(items))) for user, items in baskets if len(items) > 1]
    baskets = [baskets[index] for index in rng.permutation(len(baskets))[:MAX_BASKET_COUNT]]
    # Complements are the same for every method, so fit the fastest method.
    model = Recommender("popular", repeats=True, progress=False).fit(training)
    methods = build_cooccurrence_baselines(training, basket_columns) | {
        "complements": lambda _, x: model.recommend_complements(x, K, as_frame=False)[0],
        "with user": lambda u, x: model.recommend_complements(x, K, user=u, as_frame=False)[0],
    }
    for name, recommend in methods.items():
        recalls = [
            np.mean([item in listed for item in items[len(items) // 2 :].tolist()])
            for user, items in baskets
            for listed in [set(recommend(user, items[: len(items) // 2]).tolist())]
        ]
        margin = 1.96 * np.std(recalls) / len(recalls) ** 0.5
        print(f"  {name}: Recall@{K} {np.mean(recalls):.4f} ± {margin:.4f}, n {len(recalls):,}")


def measure_diversity(log):
    """Measures the recommendations of known users at each value of the `diversity` option."""
    training, later = split_log(log)
    model = Recommender(sequence=False, progress=False).fit(training)
    later = later[later.user.isin(training.user)]
    for diversity in DIVERSITIES:
        lists = model.recommend(later.user.unique(), K, diversity=diversity)
        metrics = measure(lists, later, training, K, repeats=False).value
        ndcg, intra_list = metrics[f"ndcg@{K}"], metrics[f"diversity@{K}"]
        print(f"  {diversity}: NDCG@{K} {ndcg:.4f}, diversity@{K} {intra_list:.3f}")
        if "title" in lists:
            words = lists.assign(word=lists.title.str.findall(r"[A-Z]{3,}").map(set)).explode(
                "word"
            )
            counts = words.value_counts(["user", "word"]).groupby("user").max()
            print(f"    lists in which 7 or more titles share a word: {(counts >= 7).mean():.1%}")


if __name__ == "__main__":
    protocols = {"baskets": measure_baskets, "diversity": measure_diversity}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("protocol", choices=protocols)
    parser.add_argument("names", nargs="+")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", ".*(unknown in|knows none of) the")
    for name in arguments.names:
        print(name)
        protocols[arguments.protocol](read_log(name))
