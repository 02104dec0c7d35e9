"""Every trainable method applies the log's interaction weights in its loss."""

import numpy as np
import pandas as pd
import pytest

from dclmdb_ext import Recommender
from dclmdb_ext.methods import METHODS

TRAINED = [name for name, method in METHODS.items() if hasattr(method, "create_trainer")]
CASES = [(name, {}) for name in TRAINED] + [
    ("dclmdb", {"route": "autograd"}),
    ("dclmdb", {"backend": "torch"}),
    ("bpr", {"backbone": "lightgcn"}),
    ("bpr", {"recipe": "paper", "lr": 0.02}),
]


@pytest.mark.parametrize(("method", "settings"), CASES, ids=str)
def test_purchases_rank_above_views(method, settings):
    """About half of each item's users buy it, and the other half only view it."""
    rng = np.random.default_rng(0)
    users, items = np.nonzero(rng.random((60, 60)) < 0.25)
    is_bought = (users + items) % 2 == 0
    log = pd.DataFrame({"user": users, "item": items, "event": np.where(is_bought, "buy", "view")})

    def compute_score_gap(weight):
        """Returns the mean score of purchases minus that of views, in standard deviations."""
        fast_settings = {"dim": 8, "epochs": 8, "dial": 0, "validation_share": 0, "progress": False}
        model = Recommender(method, event_weights={"buy": weight}, **fast_settings | settings)
        _, u, _, v = model.fit(log, intervened=log[::9]).vectors()
        scores = (u[users] * v[items]).sum(1)
        return (scores[is_bought].mean() - scores[~is_bought].mean()) / scores.std()

    assert compute_score_gap(20) > compute_score_gap(1) + 0.3
