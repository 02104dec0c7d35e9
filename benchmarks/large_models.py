"""Synthetic logs and catalogues of any size, and cached `blend` models that are fitted on them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from dclmdb_ext import Recommender

START, YEAR = 1_700_000_000, 365 * 86_400
ITEMS_PER_CLUSTER, ROWS_PER_USER, ROWS_PER_ITEM, WORD_COUNT = 500, 15, 3, 30_000


class ModelSize(NamedTuple):
    item_count: int  # the number of distinct items in the log
    catalogue_size: int = 0  # 0 for no catalogue

    @property
    def user_count(self) -> int:
        return self.item_count * ROWS_PER_ITEM // ROWS_PER_USER

    @property
    def cluster_count(self) -> int:
        return self.item_count // ITEMS_PER_CLUSTER


SIZES = {
    "20k": ModelSize(20_000),
    "500k": ModelSize(500_000),
    "20k-catalogue": ModelSize(20_000, 25_000),
    "1m-catalogue": ModelSize(20_000, 1_000_000),
}


def sample_items(size: ModelSize, users: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Samples one item per user, with skewed popularity and mostly from the user's cluster."""
    ranks = (ITEMS_PER_CLUSTER * rng.random(len(users)) ** 3).astype(int)
    others = (size.cluster_count * rng.random(len(users)) ** 2).astype(int)
    clusters = np.where(rng.random(len(users)) < 0.8, users % size.cluster_count, others)
    return ranks * size.cluster_count + clusters


def generate_log(size: ModelSize) -> pd.DataFrame:
    """Returns a log that spans one year and contains every item."""
    rng, count = np.random.default_rng(0), size.item_count
    users = rng.integers(size.user_count, size=count * ROWS_PER_ITEM)
    items = sample_items(size, users, rng)
    items[:count] = np.arange(count)
    users[:count] += (items[:count] - users[:count]) % size.cluster_count
    times = START + rng.integers(YEAR, size=len(users))
    return build_rows(users, items, times).sort_values("timestamp")


def generate_batch(size: ModelSize, row_count: int, index: int) -> pd.DataFrame:
    """Returns `row_count` events in hour `index` after the log ends, with new users and items."""
    rng = np.random.default_rng([1, index])
    users = rng.integers(size.user_count * 11 // 10, size=row_count)
    items = sample_items(size, users, rng)
    items[::20] = size.item_count + rng.integers(10_000, size=len(items[::20]))
    times = START + YEAR + 3600 * index + np.sort(rng.integers(3600, size=row_count))
    return build_rows(users, items, times)


def build_rows(users: np.ndarray, items: np.ndarray, times: np.ndarray) -> pd.DataFrame:
    """Returns a log with text ids."""
    rows = pd.DataFrame({"user": users, "item": items, "timestamp": times})
    return rows.assign(user="u" + rows.user.astype(str), item="sku" + rows.item.astype(str))


def generate_catalogue(size: ModelSize) -> pd.DataFrame:
    """Returns a catalogue with item attributes and four-word titles.

    Two words of each title are typical of the item's cluster.
    """
    rng, count = np.random.default_rng(2), size.catalogue_size
    clusters = np.arange(count) % size.cluster_count
    words = (WORD_COUNT * rng.random((4, count)) ** 2).astype(int)
    words[:2] = clusters * 50 + words[:2] % 50
    columns = ["w" + pd.Series(x).astype(str) for x in words]
    return pd.DataFrame(
        {
            "item": "sku" + pd.Series(range(count)).astype(str),
            "title": columns[0].str.cat(columns[1:], sep=" "),
            "category": "c" + pd.Series(clusters).astype(str),
            "price": rng.lognormal(3, 1, count).round(2),
        }
    )


def get_model_path(name: str, directory: Path) -> Path:
    """Returns the path of the cached model of size `SIZES[name]`, fitting it if necessary."""
    if not (path := directory / f"{name}.safetensors").exists():
        size = SIZES[name]
        items = generate_catalogue(size) if size.catalogue_size else None
        Recommender(epochs=1, progress=True).fit(generate_log(size), items=items).save(path)
    return path
