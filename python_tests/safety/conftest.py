"""Fixtures for the safety tests, which use only the public interface."""

import numpy as np
import pandas as pd
import pytest

from dclmdb_ext import Recommender, train

QUICK = ["--dim", "8", "--epochs", "3", "--no-progress"]


@pytest.fixture(scope="session")
def shop():
    """An untimed log with four user clusters and long-tailed item popularity."""
    rng = np.random.default_rng(0)
    users, items = np.arange(400)[:, None], np.arange(300)
    probabilities = np.where(users % 4 == items % 4, 4, 1) / (items + 6)
    users, items = np.nonzero(rng.random(probabilities.shape) < probabilities * 2)
    return pd.DataFrame({"user": [f"person-{user}" for user in users], "item": items})


@pytest.fixture
def log(shop, tmp_path):
    shop.to_csv(path := tmp_path / "log.csv", index=False)
    return path


@pytest.fixture(scope="session")
def model(shop):
    """A model of the default method, because these tests check the default settings."""
    return Recommender(dim=16, epochs=5, progress=False).fit(shop)


@pytest.fixture
def train_on_log(log, tmp_path):
    """Returns a function that trains on `log` into tmp_path/run and returns the exit code."""
    return lambda *flags: train.main(
        ["--data", str(log), "--out", str(tmp_path / "run"), *QUICK, *flags]
    )
