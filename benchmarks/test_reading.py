"""Benchmarks reading a CSV file with text ids into a users x items matrix."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pytest
from scipy.sparse import csr_array

from dclmdb_ext.config.data import DataSettings
from dclmdb_ext.data.io.sources import read_source
from dclmdb_ext.data.loading import load_split
from dclmdb_ext.data.splitting import Part

ROW_COUNT, USER_COUNT, ITEM_COUNT = 5_000_000, 100_000, 20_000


def write_log(path, rows):
    rng = np.random.default_rng(0)

    def format_ids(prefix, numbers):
        return pc.binary_join_element_wise(prefix, pa.array(numbers).cast(pa.string()), "")

    columns = {
        "user": format_ids("u", rng.integers(USER_COUNT, size=rows)),
        "item": format_ids("i", (ITEM_COUNT * rng.random(rows) ** 3).astype(int)),
        "rating": rng.integers(1, 6, rows),
        "timestamp": rng.integers(1_000_000_000, 1_700_000_000, rows),
    }
    pyarrow.csv.write_csv(pa.table(columns), path, pyarrow.csv.WriteOptions(quoting_style="none"))


def build_positives(users, items, ratings):
    is_positive = ratings >= 4
    return csr_array((is_positive[is_positive], (users[is_positive], items[is_positive])))


@pytest.mark.parametrize("latest", [False, True], ids=["any", "latest"])
def test_csv_to_matrix_time_against_pandas_on_cpu(comparison, smoke, tmp_path, latest):
    """Both readers parse all four columns and keep the (user, item) pairs rated 4 or 5.

    If `latest` is set, only the most recent rating of each pair counts.
    """
    write_log(path := tmp_path / "ratings.csv", 5000 if smoke else ROW_COUNT)
    settings = DataSettings(split="random", validation_share=0)

    def read_with_dclmdb():
        if latest:
            return load_split(path, settings, 0, with_test=False).build_dataset(Part.TEST).train
        log = read_source(path, settings, None).parts[Part.NORMAL]
        return build_positives(log.users, log.items, log.values)

    def read_with_pandas(engine):
        frame, rows = pd.read_csv(path, engine=engine), slice(None)
        (users, _), (items, _) = pd.factorize(frame.user), pd.factorize(frame.item)
        if latest:
            rows = frame.timestamp.to_numpy().argsort()
            rows = rows[~pd.Series(users[rows] << 32 | items[rows]).duplicated("last").to_numpy()]
        return build_positives(users[rows], items[rows], frame.rating.to_numpy()[rows])

    assert read_with_dclmdb().nnz == read_with_pandas("pyarrow").nnz
    baselines = {
        "pandas read_csv + factorize": lambda: read_with_pandas("c"),
        "the same with its pyarrow engine": lambda: read_with_pandas("pyarrow"),
    }
    label = "cpu: CSV to matrix, 5 M rows" + ", each pair's latest rating" * latest
    comparison.run_rounds(label, read_with_dclmdb, baselines, 1, rounds=3)
    path.unlink()
