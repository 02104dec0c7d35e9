"""Measures the protocols of docs/sequences.md, and prints one line for each data set.

    python benchmarks/sequence_results.py next-click sasrec-ml1m yoochoose amazon-beauty
    python benchmarks/sequence_results.py leave-one-out sasrec-ml1m amazon-beauty
    python benchmarks/sequence_results.py next-basket ta-feng

Each data set is $DCLMDB_DATA/NAME/log.parquet, with the columns user, item and time.
"""

import argparse
import json
import logging
import os
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from dclmdb_ext import Recommender

K = 10
DISCOUNTS = 1 / np.log2(np.arange(K) + 2)


def fit_model(log, settings):
    start = time.process_time()
    model = Recommender(progress=False, **settings).fit(log)
    print(f"  fit: {time.process_time() - start:.0f} CPU seconds, dial {model.model.dial.gamma:g}")
    return model


def request_items(model, events, user, dial):
    return model.recommend_for(events, K, user=user, dial=dial, as_frame=False)[0].tolist()


def summarize_lists(lists, targets, item_count):
    """Formats NDCG with the half-width of its 95% confidence interval, and catalogue coverage."""
    ndcg = np.array(
        [DISCOUNTS[x.index(y)] if y in x else 0 for x, y in zip(lists, targets, strict=True)]
    )
    margin, coverage = 1.96 * ndcg.std() / len(ndcg) ** 0.5, len(set().union(*lists)) / item_count
    return f"NDCG@{K} {ndcg.mean():.4f} ± {margin:.4f}, coverage {coverage:.3f}, n {len(ndcg):,}"


def measure_next_click(log, settings, args):
    """Fits on the first 90% by time, and predicts each later event from the user's history."""
    log = log.drop_duplicates(["user", "item"])
    log = log.iloc[: len(log) * 9 // 10] if args.validation else log
    training, later = log.iloc[: (cutoff := len(log) * 9 // 10)], log.iloc[cutoff:]
    model, items_by_user = fit_model(training, settings), later.groupby("user")["item"].agg(list)
    items_by_user = items_by_user.to_dict()
    later = later.assign(offset=later.groupby("user").cumcount())
    later = later if args.first_events else later[later["offset"] > 0]
    events = later.sample(min(args.events, len(later)), random_state=0)
    for dial in args.dials:
        lists = [
            request_items(model, items_by_user[user][:offset], user, dial)
            for user, offset in zip(events["user"], events["offset"], strict=True)
        ]
        print(f"  dial {dial}:", summarize_lists(lists, events["item"], training["item"].nunique()))


def measure_leave_one_out(log, settings, args):
    """Evaluates the prediction of each user's last item.

    With `refit=False`, the user's second-to-last item is passed as an event in the request.
    """
    for _ in range(1 + args.validation):
        test, log = log[(is_last := ~log.duplicated("user", keep="last"))], log[~is_last]
    model = fit_model(log, {"split": "leave-one-out"} | settings)
    latest = log.drop_duplicates("user", keep="last").set_index("user")["item"].to_dict()
    for dial in args.dials:
        if settings.get("refit", True):
            lists = model.recommend(test["user"], K, dial=dial).groupby("user")["item"].agg(list)
            lists = lists[test["user"]].tolist()
        else:
            lists = [request_items(model, [latest[user]], user, dial) for user in test["user"]]
        print(f"  dial {dial}:", summarize_lists(lists, test["item"], log["item"].nunique()))


def measure_next_basket(log, settings, args):
    """Predicts each user's last basket, after the filters of Romanov et al. (RecSys 2023)."""
    log = log[log.groupby("user")["time"].transform("nunique") >= 5]
    log = log[log.groupby("item")["time"].transform("size") >= 10]
    by_user = log.groupby("user")["time"]
    rates = (by_user.size() / ((by_user.max() - by_user.min()) / 86_400))[by_user.nunique() > 1]
    log = log[log["user"].isin(rates.index[rates < rates.mean() + 2 * rates.std()])]
    for _ in range(1 + args.validation):
        is_last = log["time"] == log.groupby("user")["time"].transform("max")
        test, log = log[is_last].drop_duplicates(["user", "item"]), log[~is_last]
    model = fit_model(log, {"repeats": True} | settings)
    lists = model.recommend(test["user"].unique(), K, unknown="popular")
    hits = test.merge(lists, "left", on=["user", "item"])
    recall = hits["rank"].notna().groupby(hits["user"]).mean()
    print(f"  Recall@{K} {recall.mean():.4f} ± {1.96 * recall.sem():.4f}, n {len(recall):,}")


PROTOCOLS = {
    "next-click": measure_next_click,
    "leave-one-out": measure_leave_one_out,
    "next-basket": measure_next_basket,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("protocol", choices=PROTOCOLS)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--settings", type=json.loads, default={}, help="as a JSON object")
    parser.add_argument("--dials", type=float, nargs="+", default=[None])
    parser.add_argument("--events", type=int, default=10_000)
    parser.add_argument("--validation", action="store_true", help="discard the test rows first")
    parser.add_argument("--first-events", action="store_true", help="of each user after the cutoff")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", ".*in the history")  # items first seen after the cutoff
    logging.basicConfig(format="  %(message)s")
    logging.getLogger("dclmdb_ext.methods").setLevel(logging.DEBUG)
    for name in arguments.names:
        print(name, arguments.protocol, arguments.settings, flush=True)
        rows = pd.read_parquet(Path(os.environ["DCLMDB_DATA"], name, "log.parquet"))
        rows = rows[["user", "item", "time"]].sort_values("time", kind="stable")
        PROTOCOLS[arguments.protocol](rows, arguments.settings, arguments)
