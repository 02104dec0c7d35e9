"""Synthetic logs in which attributes, context or exposure carry signal that ids do not."""

import numpy as np
import pandas as pd

from dclmdb_ext import Recommender

COUNTRIES = np.array(["Germany", "France", "Peru"])
DEVICES = np.array(["phone", "laptop"])


def create_model(**settings):
    return Recommender(
        "blend",
        **{"dim": 16, "epochs": 4, "sequence": False, "dial": 0, "progress": False} | settings,
    )


def generate_brand_log(user_count=700, item_count=900, brand_count=60):
    """Returns a sparse log and its catalogue. User u buys 4 items, mostly of brand u % 60."""
    rng, users = np.random.default_rng(0), np.arange(user_count).repeat(4)
    brands = np.where(rng.random(len(users)) < 0.85, users, rng.permutation(users)) % brand_count
    items = brands + brand_count * rng.integers(item_count // brand_count, size=len(users))
    log = pd.DataFrame({"user": users, "item": items, "time": rng.permutation(len(users))})
    # The last item of each brand is in the catalogue but not in the log.
    ids = np.arange(item_count + brand_count)
    catalogue = pd.DataFrame(
        {
            "item": ids,
            "brand": np.where(
                ids % 97 == 96, "", np.char.add("b", (ids % brand_count).astype(str))
            ),
            "colour": rng.choice(["red", "green", "blue"], len(ids)),
            "weight": rng.random(len(ids)).round(3),
        }
    )
    return log.sort_values("time", ignore_index=True), catalogue


def generate_segment_log(user_count=900):
    """Returns a log and a table of user attributes.

    Item i is preferred in country i % 3, on device i // 3 % 2 and in age group i // 6 % 2.
    """
    rng, users = np.random.default_rng(0), np.arange(user_count).repeat(8)
    ages, devices = rng.integers(18, 78, user_count + 6), rng.integers(2, size=len(users))
    items = (
        users % 3 + 3 * devices + 6 * (ages[users] >= 48) + 12 * rng.integers(10, size=len(users))
    )
    items = np.where(rng.random(len(users)) < 0.8, items, rng.integers(120, size=len(users)))
    log = pd.DataFrame(
        {
            "user": np.char.add("u", users.astype(str)),
            "item": items,
            "time": rng.permutation(len(users)),
            "Country": COUNTRIES[users % 3],
            "device": DEVICES[devices],
        }
    )
    table = pd.DataFrame({"user_id": [f"u{x}" for x in range(len(ages))], "age": ages})
    table["email"] = table.user_id + "@example.org"
    table["newsletter"] = rng.choice(["yes", "no"], len(ages))
    return log.sort_values("time", ignore_index=True), table


def generate_exposure_logs(user_count=600, item_count=200):
    """Returns observational rows, randomized rows and each item's click probability.

    In the observational log, items with the lowest click probability get the most exposure and
    therefore the most clicks.
    """
    rng = np.random.default_rng(0)
    appeal = rng.uniform(0.05, 0.6, item_count)

    def generate_rows(users, probabilities):
        items = rng.choice(item_count, len(users), p=probabilities)
        clicks = (rng.random(len(users)) < appeal[items]).astype(int)
        times = rng.integers(10**6, size=len(users))
        return pd.DataFrame({"user": users, "item": items, "click": clicks, "time": times})

    exposure = appeal**-2 / (appeal**-2).sum()
    ordinary = generate_rows(np.arange(user_count).repeat(40), exposure)
    return ordinary, generate_rows(np.arange(0, user_count, 2).repeat(12), None), appeal
