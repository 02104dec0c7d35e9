"""Simulates rounds of training, serving and clicks, with known ground-truth preferences.

The first log is biased: how often an item was shown is unrelated to its quality. In each round the
model is fitted on all clicks so far, every user gets one list, and clicks follow the true
preferences. The simulation uses the server's sampler and `train`'s event store ingestion.

    python benchmarks/feedback_loop.py [--rounds 20] [--seeds 1]
"""

import argparse
import functools
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from dclmdb_ext.data.loading import load_split
from dclmdb_ext.inference.engine import InferenceEngine
from dclmdb_ext.inference.explored_lists import ListExplorer
from dclmdb_ext.ops.session import use_runtime
from dclmdb_ext.persistence.store.records import LoggedList, StoredEvent
from dclmdb_ext.pipeline.config import FitConfig
from dclmdb_ext.pipeline.explored_rows import add_store_to_split
from dclmdb_ext.pipeline.fitting import fit_model
from dclmdb_ext.training.job import Job

K, POSITION_DECAY, TASTE_DIMENSION = 10, 0.5, 4
SETTINGS = {"method": "blend", "dim": 16, "epochs": 8, "sequence": False, "progress": False}


class Policy(NamedTuple):
    exploration: float
    is_corrected: bool  # whether the fit reads the explored impressions and their propensities


POLICIES = {
    "no exploration": Policy(0, False),
    "exploration": Policy(0.2, False),
    "exploration and correction": Policy(0.2, True),
}


def create_environment(user_count, item_count, rng):
    """Returns the [users, items] click probabilities given examination, and an initial log."""
    users, items = (rng.normal(size=(x, TASTE_DIMENSION)) for x in (user_count, item_count))
    qualities = rng.normal(size=item_count)
    preferences = expit(users @ items.T / TASTE_DIMENSION**0.5 + qualities - 3)
    exposure = np.minimum(30 / np.arange(1, item_count + 1), 1)
    is_clicked = rng.random(preferences.shape) < preferences * exposure
    is_clicked[rng.integers(user_count, size=item_count), np.arange(item_count)] = True
    return preferences, pd.DataFrame(dict(zip(("user", "item"), is_clicked.nonzero(), strict=True)))


def fit_engine(log, events, lists, seed):
    config = FitConfig(SETTINGS | {"seed": seed, "device": "cpu"})
    extend = functools.partial(add_store_to_split, events=events, lists=lists)
    split = load_split(log, config.data, seed, with_test=False, extend=extend)
    with use_runtime(config.runtime) as device:
        model = fit_model(split, config, Job(config.runtime, device), with_test=False).model
    return InferenceEngine(model, config.runtime)


def simulate_policy(policy, seed, round_count, user_count=400, item_count=500):
    """Returns one row of metrics per round. `utility` is the expected click count per list."""
    rng = np.random.default_rng(seed)
    preferences, log = create_environment(user_count, item_count, rng)
    examination, events, lists, rows = np.arange(1, K + 1) ** -POSITION_DECAY, [], [], []
    for round_index in range(round_count):
        engine = fit_engine(log, events, lists if policy.is_corrected else [], seed)
        explorer, served = ListExplorer(engine), []
        for user in range(user_count):
            query, time = engine.build_query(user), (len(lists) + 1) * 100
            sample = explorer.build_list(query, K, {}, policy.exploration, rng).sample
            served.append(items := engine.item_ids[sample.items].astype(int))
            impressions = list(map(str, items)), sample.propensities, sample.is_explored
            lists.append(
                LoggedList(str(time), time, str(user), 0, "", None, None, "", *impressions)
            )
            for position in np.flatnonzero(rng.random(K) < preferences[user, items] * examination):
                pair = str(user), str(items[position])
                events.append(StoredEvent(time + position + 1, *pair, None, None, None, str(time)))
        utilities = np.take_along_axis(preferences, np.array(served), 1) @ examination
        is_debiased = getattr(engine.model.scorer, "is_debiased", False)
        rows.append(
            {"round": round_index + 1, "utility": utilities.mean()}
            | {"coverage": len(np.unique(served)) / item_count, "corrected": is_debiased}
            | {"explored rows": count_explored_rows(engine.model.event_log)}
        )
    return pd.DataFrame(rows)


def count_explored_rows(log):
    return 0 if log.propensities is None else np.count_nonzero(log.propensities)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--seeds", type=int, default=1)
    flags = parser.parse_args()
    for seed in range(flags.seeds):
        rows = []
        for name, policy in POLICIES.items():
            table = simulate_policy(policy, seed, flags.rounds)
            first, last = table[:5].mean(), table[-5:].mean()
            rows.append(
                {"policy": name, "utility, first five": first["utility"]}
                | {"last five": last["utility"], "all rounds": table["utility"].mean()}
                | {"coverage, last five": last["coverage"]}
                | {"rounds with a corrected ranker": table["corrected"].sum()}
            )
        print(f"\nseed {seed}\n{pd.DataFrame(rows).round(3).to_markdown(index=False)}", flush=True)


if __name__ == "__main__":
    main()
