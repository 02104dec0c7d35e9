import copy
import functools

import numpy as np
import pandas as pd
import pytest
import shop


@pytest.fixture(scope="session")
def catalogue():
    index = np.arange(88)
    return shop.generate_catalogue().assign(
        price=np.where(index % 11 == 0, np.nan, index / 2),
        added=pd.Timestamp("2026-01-01 09:30") + pd.to_timedelta(index, "D"),
        in_stock=np.where(index % 7 == 0, "no", "yes"),
        sizes=[f"{x % 10},5|{x % 10 + 20}" for x in index],
        supplier_id=index % 9,
    )


@pytest.fixture(scope="session")
def fit_shop(catalogue):
    """Returns a function of a method and settings that returns a copy of a cached shop model."""
    fit = functools.cache(
        lambda method, **x: shop.fit_model(method, shop.generate_orders(), catalogue, **x)
    )
    return lambda method, **settings: copy.copy(fit(method, **settings))


@pytest.fixture(scope="session")
def large_model():
    """A `blend` model with far more items than candidates, of which 150 are cold-start items."""
    rng = np.random.default_rng(0)
    users = np.arange(400).repeat(40)
    items = (rng.random(len(users)) ** 1.5 * 150).astype(int) * 8 + users % 8
    items = np.where(rng.random(len(users)) < 0.2, rng.integers(0, 1200, len(users)), items)
    log = pd.DataFrame({"user": users, "item": items, "time": rng.permutation(len(users))})
    index = np.arange(1350)
    titles = [f"kind{x % 8} style{x % 13}" for x in index]
    items = pd.DataFrame(
        {"item": index, "title": titles, "brand": index % 300, "price": index % 50}
    )
    return shop.fit_model("blend", log, items, epochs=4)
