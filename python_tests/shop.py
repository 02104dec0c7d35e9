"""Synthetic shop data in which each user buys from one of four departments."""

import numpy as np
import pandas as pd
from samples import generate_clustered_split

from dclmdb_ext import Recommender

DEPARTMENTS = ["tea", "tools", "toys", "books"]
TITLE_WORDS = ["green leaf pot", "steel hammer saw", "wooden doll train", "crime novel paper"]
NEW_ITEMS = [f"i{x}" for x in range(80, 88)]
FAST_SETTINGS = {"dim": 16, "epochs": 8}
# One method for each scorer type and each user encoder.
METHODS = {
    "blend": FAST_SETTINGS,
    "softmax": FAST_SETTINGS | {"backbone": "history"},
    "dclmdb": FAST_SETTINGS | {"epochs": 20},
    "ease": {"l2": 30.0},
    "itemknn": {"neighbours": 30, "damping": 0.3},
    "trending": {"half_life": 500.0},
    "popular": {},
}


def generate_orders():
    """Returns a timed log. User u and item i belong to departments u % 4 and i % 4."""
    users, items = (sum(generate_clustered_split()) != 0).nonzero()
    times = np.random.default_rng(0).permutation(len(users))
    rows = {"user": [f"u{x}" for x in users], "item": [f"i{x}" for x in items], "time": times}
    return pd.DataFrame(rows).sort_values("time", ignore_index=True)


def generate_catalogue():
    """Returns a catalogue of the 80 ordered items and the 8 NEW_ITEMS."""
    indices = np.arange(88)
    return pd.DataFrame(
        {
            "sku": [f"i{x}" for x in indices],
            "name": [
                f"{TITLE_WORDS[x % 4].split()[x % 3]} {TITLE_WORDS[x % 4].split()[x // 4 % 3]} {x}"
                for x in indices
            ],
            "category": np.take(DEPARTMENTS, indices % 4),
            "brand": [f"brand {x % 5}" for x in indices],
            "labels": np.take(["sale|gift", "gift", ""], indices % 3),
        }
    )


def get_departments(ids):
    return np.array([int(name[1:]) % 4 for name in ids])


def fit_model(method, log, items=None, **settings):
    return Recommender(method, progress=False, **METHODS[method] | settings).fit(log, items=items)
