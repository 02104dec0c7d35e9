"""Checks off-policy confidence intervals against the ground truth of KuaiRand's random exposure.

A user's random rows record the outcome of every candidate, so any policy's click rate over those
candidates is known exactly. Each run draws users, logs their lists with the server's sampler, and
estimates other policies from that log alone. Policies train on the standard log only.

    python benchmarks/off_policy_coverage.py [--runs 200] [--requests 3000]
"""

import argparse
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from dclmdb_ext.evaluation.off_policy import Impressions, estimate_click_rate
from dclmdb_ext.inference.exploration import RUNNER_UP_COUNT, ItemDistribution, sample_list

K = 5
NO_ITEMS = np.zeros(0, np.int64)


class User(NamedTuple):
    """One user's candidate items. `rankings` and `distribution` use indices into `items`."""

    items: np.ndarray
    clicks: np.ndarray
    rankings: dict[str, np.ndarray]
    distribution: ItemDistribution


def build_users(rows: pd.DataFrame, scores: dict[str, np.ndarray], popularity: np.ndarray):
    """Builds `User`s from `rows` (user, item, click) and each policy's per-row `scores`."""
    users = []
    for indices in rows.groupby("user").indices.values():
        items = rows["item"].to_numpy()[indices]
        rankings = {name: np.argsort(-x[indices], kind="stable") for name, x in scores.items()}
        distribution = ItemDistribution(popularity[items], np.ones(len(items), bool))
        users.append(User(items, rows["click"].to_numpy()[indices], rankings, distribution))
    return users


def compute_true_rate(users, policy, decay):
    examination = np.arange(1, K + 1) ** -decay
    return np.mean([user.clicks[user.rankings[policy][:K]] * examination for user in users])


def log_impressions(users, policy, rate, decay, rng):
    """Simulates an impression log, in which a click is observed only at an examined position."""
    lists = [
        sample_list(
            x.rankings[policy][: K + RUNNER_UP_COUNT], K, rate, x.distribution, NO_ITEMS, rng
        )
        for x in users
    ]
    pairs, positions = list(zip(users, lists, strict=True)), np.tile(np.arange(K), len(users))
    is_examined = rng.random(len(positions)) < (positions + 1.0) ** -decay
    return Impressions(
        np.arange(len(users)).repeat(K),
        np.concatenate([user.items[shown.items] for user, shown in pairs]),
        positions,
        np.concatenate([shown.propensities for shown in lists]),
        np.concatenate([shown.is_explored for shown in lists]),
        np.concatenate([user.clicks[shown.items] for user, shown in pairs]) * is_examined,
    )


def measure_coverage(users, logging_policy, rate, decay, targets, run_count, request_count):
    """Returns one row of confidence interval coverage for each policy in `targets`.

    `naive` is the unweighted CTR of the impressions whose item is in the target policy's list.
    """
    truths, rows = {name: compute_true_rate(users, name, decay) for name in targets}, []
    for seed in range(run_count):
        rng = np.random.default_rng(seed)
        indices = rng.integers(len(users), size=request_count)
        sample = [users[index] for index in indices]
        log = log_impressions(sample, logging_policy, rate, decay, rng)
        for name, truth in truths.items():
            lists = np.array([user.items[user.rankings[name][:K]] for user in sample])
            result = estimate_click_rate(log, lists, indices)
            row = {"target": name, "truth": truth, "ESS": result.effective_sample_size}
            row["naive"] = log.clicks[(lists[log.requests] == log.items[:, None]).any(1)].mean()
            for label, estimate in {"SNIPS": result.snips, "DR": result.doubly_robust}.items():
                row[label] = estimate.value
                row[f"{label} coverage"] = estimate.low <= truth <= estimate.high
                row[f"{label} width"] = estimate.high - estimate.low
            rows.append(row)
    return pd.DataFrame(rows).groupby("target", sort=False).mean()


def load_kuairand(directory: Path):
    names = {"user_id": "user", "video_id": "item", "is_click": "click"}
    standard, random = (
        pd.read_parquet(directory / f"{name}.parquet", columns=list(names)).rename(columns=names)
        for name in ("standard", "random")
    )
    random = random.drop_duplicates(["user", "item"])
    random = random[random.groupby("user")["item"].transform("size") >= 4 * K]
    item_count = max(standard["item"].max(), random["item"].max()) + 1
    shown, clicks = (
        np.bincount(standard["item"], x, item_count) for x in (None, standard["click"])
    )
    item_scores = {
        "most shown": shown,
        "click rate": (clicks + 1) / (shown + 20),
        "least shown": -shown,
    }
    scores = {name: x[random["item"]] for name, x in item_scores.items()}
    scores["random"] = np.random.default_rng(0).random(len(random))
    return build_users(random, scores, clicks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--requests", type=int, default=3000)
    flags = parser.parse_args()
    users = load_kuairand(Path(os.environ.get("DCLMDB_DATA", "."), "kuairand"))
    print(f"{len(users):,} users")
    for policy, rate, decay in [
        ("most shown", 0.1, 0),
        ("least shown", 0.3, 0),
        ("most shown", 0.3, 0.7),
    ]:
        targets = [name for name in users[0].rankings if name != policy]
        table = measure_coverage(users, policy, rate, decay, targets, flags.runs, flags.requests)
        print(f"\nlogging policy: {policy}; exploration {rate}; position decay {decay}")
        print(table.round(3).to_markdown(), flush=True)


if __name__ == "__main__":
    main()
