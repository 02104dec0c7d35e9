"""A synthetic session log: each session mostly clicks consecutive items of one category."""

import numpy as np
import pandas as pd

CATEGORY_COUNT, CATEGORY_SIZE = 10, 20


def generate_visits(user_count=300, visits_per_user=6, seed=0):
    """Item i is in category i // CATEGORY_SIZE. User u prefers the categories u to u + 2."""
    rng, rows = np.random.default_rng(seed), []
    for user in range(user_count):
        for start in np.sort(rng.uniform(0, 1e7, visits_per_user)):
            offset = rng.integers(3) if rng.random() < 0.7 else rng.integers(CATEGORY_COUNT)
            steps = rng.integers(CATEGORY_SIZE) + rng.choice([1, 1, 1, 2, 7], 5).cumsum()
            items = (user + offset) % CATEGORY_COUNT * CATEGORY_SIZE + steps % CATEGORY_SIZE
            rows += [(user, item, int(start) + 30 * index) for index, item in enumerate(items)]
    log = pd.DataFrame(rows, columns=["user", "item", "time"]).sort_values("time", kind="stable")
    return log.drop_duplicates(["user", "item"], ignore_index=True)


def get_categories(items):
    return np.asarray(items) // CATEGORY_SIZE
