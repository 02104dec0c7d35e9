"""Measures what attributes and context add, and compares the MLP ranker with boosted trees.

    python benchmarks/attribute_results.py new-users sasrec-ml1m online-retail
    python benchmarks/attribute_results.py later-users sasrec-ml1m online-retail
    python benchmarks/attribute_results.py known-users amazon-beauty
    python benchmarks/attribute_results.py rankers amazon-beauty

The data sets are looked up in $DCLMDB_DATA. `rankers` needs LightGBM.
"""

import argparse
import dataclasses
import json
import time
import warnings

import numpy as np
import pandas as pd
from production import DATA, load_catalogue, load_positives

from dclmdb_ext import Recommender
from dclmdb_ext.evaluation.intervals import compute_mean_interval
from dclmdb_ext.methods.blend import Blend
from dclmdb_ext.methods.blend.ranking_data import RankingDataset
from dclmdb_ext.model.components import replace_fields
from dclmdb_ext.ranking.ranker import Ranker

K, MAX_USERS = 20, 3000
USER_TABLES = {
    "sasrec-ml1m": "sasrec-ml1m/users.parquet",
    "complete-journey": "complete-journey/households.parquet",
}


def compute_ndcg(items, targets):
    discounts = 1 / np.log2(np.arange(K) + 2)
    hits = np.isin(items.astype(str), targets)
    return hits @ discounts[: len(hits)] / discounts[: len(targets)].sum()


def compare_values(baseline, values):
    gain = compute_mean_interval(np.subtract(values, baseline))
    return (
        f"{np.mean(baseline):.4f} | {np.mean(values):.4f} | "
        f"{gain.value:+.4f} ({gain.low:+.4f} to {gain.high:+.4f}) | {len(values):,} users"
    )


def evaluate_new_users(name, settings, by_time):
    """Evaluates the prediction of held-out users' later items from their first few items.

    The held-out users are a random 20% or, if `by_time` is set, the users whose first event is in
    the last 20% of the rows.
    """
    log, users, contexts = load_positives(name).astype({"user": str, "item": str}), None, {}
    if name in USER_TABLES:
        users = pd.read_parquet(DATA / USER_TABLES[name])
    else:
        days = (
            pd.read_csv(x, usecols=["CustomerID", "Country"], dtype=str)
            for x in (DATA / name).iterdir()
        )
        countries = pd.concat(days).drop_duplicates("CustomerID").set_index("CustomerID").Country
        log["Country"] = log.user.map(countries)
        contexts = {user: {"Country": country} for user, country in countries.items()}
    ids = np.sort(log.user.unique().to_numpy())
    is_held_out = log.user.isin(np.random.default_rng(0).permutation(ids)[: len(ids) // 5])
    train = log[: len(log) * 4 // 5] if by_time else log[~is_held_out]
    held_out = log[~log.user.isin(train.user)].drop_duplicates(["user", "item"])
    histories = held_out[held_out.item.isin(train.item)].groupby("user").item.agg(list)
    plain = Recommender(**settings).fit(train)
    model = Recommender(context_columns=["Country"] if contexts else None, **settings)
    model.fit(train, users=users)
    print(name, "uses", model.model.scorer.context_names)
    for counts in ([0], [1, 2, 3]):
        without, with_attributes = [], []
        for user, items in histories[histories.map(len) > max(counts)].items():
            for recommender, context, values in (
                (plain, None, without),
                (model, contexts.get(user), with_attributes),
            ):
                lists = (
                    recommender.recommend_for(
                        items[:n], K, user=user, context=context, as_frame=False
                    )
                    for n in counts
                )
                pairs = zip(lists, counts, strict=True)
                values.append(np.mean([compute_ndcg(x[0], items[n:]) for x, n in pairs]))
        print(name, f"| {counts} events |", compare_values(without, with_attributes), flush=True)


def split_by_time(name):
    """Splits the data set `name` by time, and returns (training rows, targets, catalogue).

    The training rows are the first 90% of the distinct (user, item) pairs. The targets are the
    later items of at most `MAX_USERS` training users.
    """
    log = load_positives(name).astype({"user": str, "item": str}).drop_duplicates(["user", "item"])
    train, later = log[: len(log) * 9 // 10], log[len(log) * 9 // 10 :]
    targets = later[later.user.isin(train.user)].groupby("user").item.agg(list)
    catalogue = load_catalogue(name)
    # Keep only training items: other catalogue rows would leak which items are sold later.
    catalogue = catalogue[catalogue.item.astype(str).isin(train.item)]
    return train, targets.sample(min(len(targets), MAX_USERS), random_state=0), catalogue


def evaluate_lists(model, targets):
    """Returns each user's NDCG against `targets`, and the median request CPU time in ms."""
    values, seconds = [], []
    for user, items in targets.items():
        start = time.process_time()
        ranked, _ = model.recommend(user, K, as_frame=False)
        seconds.append(time.process_time() - start)
        values.append(compute_ndcg(ranked, items))
    return values, round(1000 * float(np.median(seconds)), 2)


@dataclasses.dataclass(frozen=True)
class TreeRanker(Ranker):
    feature_names: tuple
    booster: object

    def predict_scores(self, features, backend):
        scores = self.booster.predict(features.reshape(-1, features.shape[-1]), num_threads=1)
        return scores.reshape(features.shape[:2]).astype(np.float32)


def train_tree_ranker(datasets, features):
    """Trains LightGBM on the MLP's softmax loss, with early stopping on 20% of the users."""
    import lightgbm
    from scipy.special import log_softmax

    data = RankingDataset.concatenate(datasets)
    training, validation = (data.take_queries((data.users % 5 == 0) == x) for x in (False, True))

    def compute_derivatives(scores, _):
        logits = scores.reshape(training.labels.shape) + training.corrections
        probabilities = np.exp(log_softmax(logits, 1))
        expected = probabilities * training.labels.sum(1, keepdims=True)
        return (expected - training.labels).ravel(), (expected * (1 - probabilities)).ravel()

    def compute_loss(scores, _):
        logits = scores.reshape(validation.labels.shape) + validation.corrections
        return "loss", -(validation.labels * log_softmax(logits, 1).clip(-50)).sum(), False

    boosters = []
    for leaf_count in (7, 31):
        parameters = {"objective": compute_derivatives, "num_leaves": leaf_count, "max_bin": 63}
        parameters |= {"learning_rate": 0.08, "feature_fraction": 0.5, "lambda_l2": 10}
        parameters |= {"min_sum_hessian_in_leaf": 5, "early_stopping_round": 20, "verbose": -1}
        sets = [
            lightgbm.Dataset(x.features.reshape(-1, len(features))) for x in (training, validation)
        ]
        boosters.append(lightgbm.train(parameters, sets[0], 400, sets[1:], feval=compute_loss))
    booster = min(boosters, key=lambda x: x.best_score["valid_0"]["loss"])
    return TreeRanker(tuple(x.name for x in features), booster)


class RecordingBlend(Blend):
    """Records each ranker's training data, so that the tree ranker trains on the same queries."""

    name, training_data = "recording-blend", {}

    def train_ranker(self, datasets, features, job):
        ranker = super().train_ranker(datasets, features, job)
        self.training_data[id(ranker)] = ranker, datasets, features
        return ranker


def replace_with_trees(model):
    """Replaces a fitted `RecordingBlend`'s ranker with trees, and returns the CPU seconds."""
    scorer, start = model.model.scorer, time.process_time()
    ranker = train_tree_ranker(*RecordingBlend.training_data[id(scorer.ranker)][1:])
    model.engine.scorer = replace_fields(scorer, ranker=ranker)
    return round(time.process_time() - start)


def evaluate_known_users(name, settings, compares_rankers=False):
    train, targets, catalogue = split_by_time(name)
    model = Recommender(RecordingBlend, **settings).fit(train, items=catalogue)
    print(name, "uses", sorted({x.group for x in model.model.scorer.features if " " in x.group}))
    values, milliseconds = evaluate_lists(model, targets)
    without, plain_milliseconds = evaluate_lists(Recommender(**settings).fit(train), targets)
    print(
        name,
        "| attributes |",
        compare_values(without, values),
        "| ms:",
        plain_milliseconds,
        milliseconds,
        flush=True,
    )
    if compares_rankers:
        seconds = replace_with_trees(model)
        trees, tree_milliseconds = evaluate_lists(model, targets)
        print(
            name,
            "| trees |",
            compare_values(values, trees),
            "| ms:",
            tree_milliseconds,
            "| CPU s:",
            seconds,
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["new-users", "later-users", "known-users", "rankers"])
    parser.add_argument("logs", nargs="+")
    parser.add_argument("--settings", type=json.loads, default={}, help="more keywords, as JSON")
    flags = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    settings = {"progress": False} | flags.settings
    for name in flags.logs:
        if flags.study in ("new-users", "later-users"):
            evaluate_new_users(name, settings, flags.study == "later-users")
        else:
            evaluate_known_users(name, settings, flags.study == "rankers")


if __name__ == "__main__":
    main()
