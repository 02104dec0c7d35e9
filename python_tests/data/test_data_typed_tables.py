"""DataFrames, Parquet, JSON and sparse matrices."""

import gzip
import uuid

import numpy as np
import pandas as pd
import pytest
from samples import SplitMatrices
from scipy import sparse

from dclmdb_ext import read_interactions
from dclmdb_ext.data.ids import IdIndex

FRAME = pd.DataFrame({"userId": [30, 4, 30], "SKU": ["b", "a", "a"], "rating": [5, 4, 1]})


def load_matrices(data, **settings):
    return SplitMatrices(data, **settings)


@pytest.mark.parametrize(
    "frame",
    [
        FRAME,
        FRAME.set_index(["userId", "SKU"]),
        FRAME.set_axis(range(3), axis=1),
        FRAME.convert_dtypes(),
        FRAME.astype({"userId": float, "SKU": object, "rating": str}),
        FRAME.astype({"userId": "uint8", "SKU": pd.CategoricalDtype(["z", "b", "a"])}),
    ],
)
def test_dataframes_preserve_id_dtype(frame):
    split = load_matrices(frame)
    assert split.user_ids.dtype == np.int64
    assert (split.user_ids.tolist(), split.item_ids.tolist()) == ([4, 30], ["a", "b"])
    assert split.train.toarray().tolist() == [[True, False], [False, True]]
    assert split.seen.nnz == 3


@pytest.mark.parametrize(
    "ids", [[1, "x"], [2**64, 2**64 + 1], [0.5, 1.5], [uuid.UUID(int=1), uuid.UUID(int=2)]]
)
def test_other_id_dtypes_are_converted_to_strings(ids):
    split = load_matrices(pd.DataFrame({"user": ids, "item": [1, 2]}))
    assert split.user_ids.tolist() == [str(name) for name in ids]


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (FRAME.assign(SKU=None), "0 rows that can be used; 3 with no item"),
        (FRAME.assign(rating=[1, 2, np.inf]), "index 2, column 'rating'"),
        (FRAME.assign(SKU=[{"a": 1}] * 3), "no item column.*SKU.a"),
        (FRAME[:0], "0 rows"),
        ([(1, 2)], "not list"),
    ],
)
def test_invalid_dataframe_raises_descriptive_error(frame, message):
    with pytest.raises(ValueError, match=message):
        load_matrices(frame)


def test_parquet_loads_and_truncated_file_raises(tmp_path):
    frame = FRAME.assign(time=pd.date_range("2020-05-01", periods=3, tz="UTC"))
    path = tmp_path / "log.parquet"
    frame[frame.columns[::-1]].to_parquet(path)
    assert load_matrices(path).fingerprint == load_matrices(frame).fingerprint
    assert read_interactions(path).time[2] == pd.Timestamp("2020-05-03")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match=r"log\.parquet cannot be read as Parquet"):
        load_matrices(path)


@pytest.mark.parametrize("lines", [True, False])
def test_json_and_delimited_text_yield_identical_data(tmp_path, lines):
    FRAME.to_csv(tmp_path / "log.csv", index=False)
    path = tmp_path / "log [1].jsonl.gz"
    path.write_bytes(gzip.compress(FRAME.to_json(orient="records", lines=lines).encode()))
    assert load_matrices(path).fingerprint == load_matrices(tmp_path / "log.csv").fingerprint


def test_json_reader_handles_mixed_id_types_and_missing_keys(tmp_path):
    path = tmp_path / "log.jsonl"
    path.write_text('{"user": 7, "item": 9007199254740993}\n{"item": "x", "user": "7"}\n')
    assert read_interactions(path).to_numpy().tolist() == [["7", "9007199254740993"], ["7", "x"]]
    path.write_text('{"user": 7, "item": 1}\n{"user": 8}\n')
    assert len(read_interactions(path)) == 1
    path.write_text('{"user": 7, "item": 1}\n{"user": 8,\n')
    with pytest.raises(ValueError, match=r"log\.jsonl cannot be read as JSON"):
        read_interactions(path)


def test_file_and_dataframe_yield_identical_split(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("user,item,plays\n" + "".join(f"{n % 7},0{n},{n}\n" for n in range(40)))
    assert load_matrices(read_interactions(path)).fingerprint == load_matrices(path).fingerprint


@pytest.mark.parametrize("kind", [sparse.coo_array, sparse.csr_matrix, sparse.lil_array])
def test_matrix_keeps_empty_rows_and_treats_negative_entries_as_dislikes(kind):
    matrix = sparse.coo_array(([1, 5, -2, 0], ([0, 0, 2, 3], [1, 2, 0, 0])), shape=(5, 4))
    split = load_matrices(kind(matrix))
    assert np.array_equal(split.train.toarray(), matrix.toarray() > 0)
    assert np.array_equal(split.seen.toarray(), matrix.toarray() != 0)
    assert split.user_ids.tolist() == [0, 1, 2, 3, 4]


def test_sparse_matrix_with_large_shape_loads():
    matrix = sparse.coo_array(([1, 1], ([0, 999_999], [5, 7])), shape=(1_000_000, 300_000))
    assert load_matrices(matrix, split="intervened").train.shape == (1_000_000, 300_000)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (sparse.coo_array((3, 3)), "0 interactions"),
        (sparse.coo_array([[np.nan]]), "NaN in 1"),
        (sparse.coo_array((3, 2**31)), "limit"),
    ],
)
def test_invalid_matrix_raises_descriptive_error(matrix, message):
    with pytest.raises(ValueError, match=message):
        load_matrices(matrix)


@pytest.mark.parametrize("known", [np.array([7, 42]), np.array(["7", "42"], object)])
def test_integer_and_string_id_map_to_same_index(known):
    find = IdIndex(known, "user").find_indices
    assert find([42, "42", np.int32(7)]).tolist() == [1, 1, 0]
    assert find(["042", 7], missing_ok=True).tolist() == [-1, 0]
    assert find([]).dtype == np.int64
    with pytest.raises(KeyError, match="unknown user '5'"):
        find([7, 5])
