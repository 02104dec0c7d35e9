"""Helpers that inspect a fitted model through the public API."""

import re

from dclmdb_ext import Recommender


def fit_model(data, **settings):
    return Recommender("popular", progress=False, **settings).fit(data)


def get_weights(data, **settings):
    """Returns the weight of each positive, keyed by "user item"."""
    actual = fit_model(data, **settings).positives()
    return {f"{row.user} {row.item}": row.weight for row in actual.itertuples()}


def get_recommended(model, user):
    return set(model.recommend(user, 50)["item"])


def get_row_counts(model):
    """Returns the row count of each outcome, and checks that they sum to the rows read."""
    (note,) = (note for note in model.notes if note.startswith("Of "))
    (total, _), *lines = re.findall(r"^\D*([\d,]+) (.*)", note, re.MULTILINE)
    counts = {reason: int(count.replace(",", "")) for count, reason in lines}
    assert sum(counts.values()) == int(total.replace(",", ""))
    return counts
