"""One log parses to the same rows in every file format."""

import gzip
import uuid

import pandas as pd
import pyarrow as pa
import pytest
from fitted_models import get_weights
from processes import run_python
from pyarrow import parquet

from dclmdb_ext import InputError, read_interactions

LOG = pd.DataFrame(
    {
        "user_id": ["ann", "ann", "bob", "cy"],
        "item_id": ["pen", "ink", "pen", "pad"],
        "rating": [5.0, 2.0, 4.0, 4.5],
        "date": pd.to_datetime(["2025-05-01", "2025-05-01", "2025-05-02", "2025-05-03"]),
    }
)
ROWS = sorted(LOG.itertuples(index=False, name=None))


def read_rows(source):
    return sorted(read_interactions(source).itertuples(index=False, name=None))


@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table"])
def test_every_pandas_json_orientation_is_read(tmp_path, orient):
    LOG.to_json(path := tmp_path / "log.json", orient=orient, date_format="iso")
    assert read_rows(path) == ROWS


def test_daily_files_are_read_from_directory_or_glob(write_file, tmp_path):
    for index, (day, rows) in enumerate(LOG.groupby("date")):
        text = rows.iloc[:, :: -1 if index else 1].to_csv(index=False)
        write_file(gzip.compress(text.encode()), f"days/{day:%F}.csv.gz")
    write_file(gzip.compress(b""), "days/2025-05-04.csv.gz")
    write_file("item_id,title\npen,A pen\n", "days/items.csv")
    assert read_rows(tmp_path / "days") == read_rows(f"{tmp_path}/days/2025-*.gz") == ROWS


def test_incompatible_log_files_are_rejected(write_file):
    write_file("user,item,rating\na,x,5\n", "logs/1.csv")
    with pytest.raises(InputError, match="cannot be read as one log"):
        read_interactions(write_file("user,item\nb,x\n", "logs/2.csv").parent)


def test_hive_partitions_become_columns(write_file, tmp_path):
    LOG.assign(date=LOG["date"].astype(str)).to_parquet(tmp_path, partition_cols=["date"])
    write_file("", "_SUCCESS")
    assert read_rows(tmp_path) == ROWS


@pytest.mark.parametrize(
    ("shard", "others"),
    [
        ("part.{}.parquet", ["_metadata", "_common_metadata"]),
        ("part-0000{}-5c1e-c000.snappy.parquet", ["_SUCCESS", ".part-00000.crc"]),
        ("data/train-0000{}-of-00002.parquet", ["README.md", "dataset_infos.json"]),
    ],
    ids=["Dask", "Spark", "Hugging Face"],
)
def test_parquet_directories_are_read_as_one_log(write_file, tmp_path, shard, others):
    for index in (0, 1):
        write_file(LOG[index::2].to_parquet(), shard.format(index))
    for name in others:
        write_file("{}", name)
    assert read_rows(tmp_path) == ROWS


@pytest.mark.parametrize("kind", [pa.binary(16), pa.uuid()] if hasattr(pa, "uuid") else [])
def test_parquet_uuid_ids_are_read_as_strings(tmp_path, kind):
    users = [uuid.UUID(int=n << 100) for n in (250, 1)]
    table = pa.table({"user": pa.array([user.bytes for user in users], kind), "item": [1, 2]})
    parquet.write_table(table, path := tmp_path / "log.parquet")
    assert read_interactions(path)["user"].tolist() == list(map(str, users))


@pytest.mark.parametrize(
    "convert",
    [
        pa.Table.from_pandas,
        lambda log: pytest.importorskip("polars").from_pandas(log),
        lambda log: (
            (pl := pytest.importorskip("polars")).from_pandas(log).cast({"item_id": pl.Categorical})
        ),
        lambda log: log.astype({"item_id": "category"}).set_index("user_id"),
    ],
    ids=["Arrow", "Polars", "Polars categories", "pandas index"],
)
def test_in_memory_tables_yield_expected_rows(convert):
    assert read_rows(convert(LOG)) == ROWS


def test_cover_sheet_and_title_row_are_skipped(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "log.xlsx") as book:
        pd.DataFrame(["Read me first"]).to_excel(book, sheet_name="Cover")
        LOG.to_excel(book, sheet_name="Ratings", startrow=2, index=False)
        book.sheets["Ratings"]["A1"] = "Ratings in May"
    assert read_rows(path) == ROWS


def test_merged_user_cells_apply_to_every_spanned_row(tmp_path):
    log = pd.DataFrame({"user": ["ann", "ann", "ann", "bob"], "item": list("abca"), "rating": 5})
    with pd.ExcelWriter(path := tmp_path / "log.xlsx") as book:
        log.set_index(["user", "item"]).to_excel(book, sheet_name="Log", startrow=3, startcol=1)
        book.sheets["Log"]["B1"] = "Ratings in May"
        book.sheets["Log"].merge_cells("B1:D2")
    assert list(get_weights(path)) == ["ann a", "ann b", "ann c", "bob a"]


def test_log_is_read_from_stdin():
    script = "from dclmdb_ext import read_interactions as read; print(*read('-')['item'])"
    assert run_python(script, input=LOG.to_csv()).stdout.split() == LOG["item_id"].tolist()


@pytest.mark.parametrize(
    "first_rows", ["Report for May\nUser IDs\tItem IDs\n", "Report for May\t\nuser\titem\n"]
)
def test_title_above_header_is_skipped(write_file, first_rows):
    assert list(get_weights(write_file(first_rows + "ann\tpen\nbob\tink\n"))) == [
        "ann pen",
        "bob ink",
    ]
