"""The random, time and intervened splits, the splits for `fit`, and the simulator."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import SplitMatrices

from dclmdb_ext.config.data import DataSettings
from dclmdb_ext.data.io.datasets import get_data_directory
from dclmdb_ext.data.splitting import compute_inverse_popularity_weights

KINDS = ["random", "time", "intervened"]


def load_matrices(data, seed=0, **settings):
    return SplitMatrices(data, seed, **settings)


def get_pairs(split, part):
    users, items = ([], []) if part is None else part.nonzero()
    return set(zip(split.user_ids[users], split.item_ids[items], strict=True))


def compute_item_entropy(part):
    shares = np.unique(part.indices, return_counts=True)[1] / part.nnz
    return -(shares * np.log(shares)).sum()


@pytest.fixture(scope="module")
def log():
    """2,000 distinct (user, item) pairs, one per second, with long-tailed item popularity."""
    rng = np.random.default_rng(0)
    rows = {"user": rng.integers(300, size=4000), "item": (100 * rng.random(4000) ** 3) // 1}
    return pd.DataFrame(rows).drop_duplicates()[:2000].assign(time=range(2000))


row = st.tuples(st.integers(0, 6), st.integers(0, 9), st.integers(0, 1), st.integers(0, 4))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(row, max_size=60), st.sampled_from([*KINDS, "last"]), st.integers(0, 99))
def test_split_partitions_positives_independently_of_row_order(rows, kind, seed):
    frame = pd.DataFrame([(0, 0, 1, 0), *rows], columns=["user", "item", "liked", "time"])
    frame = frame.drop_duplicates(["user", "item"])
    split = load_matrices(frame, seed, split=kind)
    parts = [get_pairs(split, part) for part in (split.train, split.validation, split.test)]
    positives = {(user, item) for user, item, rating, _ in frame.to_numpy() if rating}

    assert split.train.nnz > 0
    assert set().union(*parts) == positives == get_pairs(split, split.whole)
    assert sum(map(len, parts)) == len(positives)
    assert get_pairs(split, split.intervened) <= parts[0]
    assert get_pairs(split, split.seen) == set(zip(frame.user, frame.item, strict=True))
    assert load_matrices(frame[::-1], seed, split=kind).fingerprint == split.fingerprint
    for part in (split.train, split.validation, split.test, split.intervened, split.seen):
        if part is not None:
            assert (part.dtype, part.indices.dtype, part.indptr.dtype) == (bool, "int32", "int32")
            assert part.data.all() and part.nnz
            users, items = part.nonzero()
            assert (np.diff(users * part.shape[1] + items) > 0).all()


@pytest.mark.parametrize("kind", KINDS)
def test_default_split_ratio_is_70_10_20(log, kind):
    split = load_matrices(log, split=kind)
    assert (split.train.nnz, split.validation.nnz, split.test.nnz) == (1400, 200, 400)
    assert split.kind == kind


def test_fingerprint_depends_on_seeds_and_ids(log):
    others = [
        load_matrices(log),
        load_matrices(log, 1, split="random"),
        load_matrices(log.assign(user=log.user + 1)),
        load_matrices(log, split="random"),
    ]
    assert len({split.fingerprint for split in others}) == 4


def test_time_split_holds_out_latest_first_occurrences(log):
    split = load_matrices(pd.concat([log[:50].assign(time=9999), log]), split="time")
    assert get_pairs(split, split.test) == set(zip(log.user[1600:], log.item[1600:], strict=True))
    with pytest.raises(ValueError, match="`time_column`"):
        load_matrices(log[["user", "item"]], split="time")


@pytest.mark.parametrize("seconds", [5000, 700, 150])
def test_tied_timestamps_preserve_split_sizes_and_time_order(log, seconds):
    times = dict(zip(zip(log.user, log.item, strict=True), log.time // seconds, strict=True))
    split = load_matrices(log.assign(time=log.time // seconds), split="time")
    parts = [split.train, split.validation, split.test]
    assert [part.nnz for part in parts] == [1400, 200, 400]
    in_parts = [time for part in parts for time in sorted(map(times.get, get_pairs(split, part)))]
    assert in_parts == sorted(in_parts)


def test_balance_weights_are_capped_among_distinct_values():
    # The distinct inverse popularities are 1/4, 1/2 and 1. The weights are capped at their 90th
    # percentile, 0.9.
    get_weights = compute_inverse_popularity_weights(np.array([1, 2, 4, 4, 4, 4, 0]))
    assert get_weights == pytest.approx([0.9, 0.5, 0.25, 0.25, 0.25, 0.25, 0.9])


def test_intervened_parts_have_higher_item_entropy(log):
    split = load_matrices(log, split="intervened")
    assert split.intervened.nnz == 200
    assert (
        compute_item_entropy(split.test)
        > compute_item_entropy(split.train > split.intervened) + 0.3
    )


def test_intervened_share_does_not_affect_other_partitions(log):
    splits = [load_matrices(log, intervened_share=share) for share in (0, 0.1, 0.2)]
    intervened = [get_pairs(split, split.intervened) for split in splits]
    assert [len(part) for part in intervened] == [0, 200, 400]
    assert intervened[1] < intervened[2]
    for split, extra in zip(splits, intervened, strict=True):
        assert get_pairs(split, split.train) - extra == get_pairs(split, splits[0].train)
        assert get_pairs(split, split.test) == get_pairs(split, splits[0].test)
    assert splits[0].train.nnz == 1000
    with pytest.raises(ValueError, match="needs the intervened split"):
        DataSettings(split="random", intervened_share=0.1)


@pytest.mark.parametrize(
    ("name", "normal", "test"), [("dice-ml10m", 6.218, 7.966), ("dice-netflix", 6.851, 8.541)]
)
def test_resplitting_published_data_reproduces_its_entropies(name, normal, test):
    if not any((get_data_directory() / (name + suffix)).exists() for suffix in ("", ".zip")):
        pytest.skip(f"{name} is not in $DCLMDB_DATA")
    for split in (load_matrices(name), load_matrices(name, split="intervened")):
        assert compute_item_entropy(split.train > split.intervened) == pytest.approx(
            normal, abs=0.005
        )
        assert compute_item_entropy(split.test) == pytest.approx(test, abs=0.005)


def test_fit_holds_out_only_validation(log):
    split = load_matrices(log, with_test=False)
    assert (split.kind, split.validation.nnz, split.test) == ("time", 200, None)


def test_fit_maps_explicit_validation_to_training_ids():
    train = pd.DataFrame({"user": [10, 9, 9], "item": [1, 1, 2], "rating": [5, 5, 1]})
    validation = pd.DataFrame({"user": ["10", "10", "11"], "item": [1, "x", 1], "rating": 4})
    split = load_matrices(train, given={"validation": validation})
    assert (split.kind, split.test) == ("ready-made", None)
    assert get_pairs(split, split.train) == {(10, "1"), (9, "1")}
    assert get_pairs(split, split.validation) == {(10, "x"), (11, "1")}
    assert get_pairs(split, split.seen) == {(10, "1"), (9, "1"), (9, "2"), (10, "x"), (11, "1")}


def test_simulated_training_set_is_biased_and_test_set_is_learnable():
    split = load_matrices(None)
    assert (
        split.fingerprint
        == load_matrices("simulated").fingerprint
        != load_matrices(None, 1).fingerprint
    )
    assert split.train.multiply(split.test + split.validation).nnz == 0
    assert compute_item_entropy(split.test) > np.log(split.train.shape[1]) - 0.1
    assert compute_item_entropy(split.train) < compute_item_entropy(split.test) - 0.4

    train = split.train.astype(np.float32)
    popularity = train.sum(axis=0)
    by_neighbours = (train[:300] @ (train.T @ train)).toarray() / popularity

    def compute_recall(scores):
        first_rows = np.argsort(np.where(train[:300].toarray(), np.inf, -scores))[:, :20]
        return (
            np.take_along_axis(split.test[:300].toarray(), first_rows, 1).sum()
            / split.test[:300].nnz
        )

    assert compute_recall(by_neighbours) > 3 * compute_recall(popularity)


def test_presplit_data_requires_only_numpy_and_scipy(tmp_path):
    (tmp_path / "train.txt").write_text("0 1\n")
    (tmp_path / "test.txt").write_text("0 2\n")
    script = f"""
import sys
from dclmdb_ext.data.loading import load_split
from dclmdb_ext.config.data import DataSettings
for data in (None, {str(tmp_path)!r}):
    load_split(data, DataSettings(), 0).fingerprint
print(*{{"pandas", "pyarrow", "duckdb"}} & set(sys.modules))
"""
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", script], cwd=root).strip() == b""
