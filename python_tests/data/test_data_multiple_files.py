"""Logs in several files, table formats, and damaged or unsupported files."""

import contextlib
import random
import shutil
import sqlite3
import zipfile

import duckdb
import pandas as pd
import pyarrow as pa
import pytest
from fitted_models import fit_model, get_row_counts, get_weights
from pyarrow import parquet

from dclmdb_ext import InputError, read_interactions

LOG = pd.DataFrame({"user": list("aabbcc"), "item": list("xyxzyz"), "time": range(6)})


def read_rows(source):
    return read_interactions(source).astype(str).to_numpy().tolist()


@pytest.mark.parametrize(
    "names",
    [
        ["part-0.parquet", "3fa9c1-0.parquet"],
        ["day=1/part-0.parquet", "day=2/b07e-0.parquet"],
        ["000000_0", "000000_0_copy_1"],
        ["day=1/000000_0", "day=2/20250101_0930_ab3"],
        ["_day=1/a.parquet", "_day=2/a.parquet"],
        ["ratings.parquet", "ratings_2025.parquet"],
    ],
)
def test_every_shard_is_read(write_file, tmp_path, names):
    for name, rows in zip(names, (LOG[:4], LOG[4:]), strict=True):
        write_file(rows.to_parquet(index=False), name)
    assert sorted(read_rows(tmp_path)) == read_rows(LOG)


def test_hive_text_shards_are_read(write_file):
    assert read_rows(write_file("a\x01x\nb\x01y\n", "000000_0").parent) == [["a", "x"], ["b", "y"]]


def test_symbolic_links_are_followed(write_file, tmp_path):
    write_file(LOG[:4].to_parquet(), "log/day=1/a.parquet")
    target = write_file(LOG[4:].to_parquet(), "target/a.parquet").parent
    (tmp_path / "log/day=2").symlink_to(target)
    (tmp_path / "log/day=1/cycle").symlink_to(tmp_path / "log")
    assert read_rows(tmp_path / "log") == read_rows(LOG)
    shutil.rmtree(target)
    with pytest.raises(InputError, match="day=2 is a broken symbolic link"):
        read_interactions(tmp_path / "log")


def test_skipped_tables_are_reported(write_file, tmp_path):
    for name in ("log.csv", "archive/old.csv"):
        write_file(LOG.to_csv(), name)
    assert "Did not read archive/old.csv." in fit_model(tmp_path).notes


def test_later_file_may_add_flag_column_and_change_header_case(write_file, tmp_path):
    write_file(LOG[:4].to_csv(index=False), "1.csv")
    later = LOG[4:].rename(columns=str.upper).assign(is_returned=[True, False])
    write_file(later.to_parquet(), "2.parquet")
    assert list(get_weights(tmp_path)) == ["a x", "a y", "b x", "b z", "c z"]


def test_later_file_with_new_rating_column_raises_error(write_file, tmp_path):
    write_file(LOG[:4].to_parquet(), "1.parquet")
    write_file(LOG[4:].assign(rating=1).to_parquet(), "2.parquet")
    with pytest.raises(InputError, match=r"1\.parquet lacks the column 'rating'"):
        fit_model(tmp_path)


@pytest.mark.parametrize("seed", range(5))
def test_overlapping_exports_deduplicate_to_full_log(write_file, tmp_path, seed):
    rng = random.Random(seed)
    rows = [(*rng.choices("abc", k=2), rng.choice([1, 2, -1]), n // 6) for n in range(60)]
    log = pd.DataFrame(rows, columns=["user", "item", "quantity", "time"])
    for name, (first, last) in enumerate([(0, 4), (3, 7), (4, 9)]):
        write_file(log[log["time"].between(first, last)].to_csv(index=False), f"{name}.csv")
    assert read_rows(tmp_path) == read_rows(log)
    assert get_row_counts(fit_model(tmp_path))["that another file also holds"] == 36


@pytest.mark.parametrize(
    ("header", "first", "second", "expected"),
    [
        ("rating,time", "5,7", "2,7", [2]),
        ("quantity,time", "3,7", "-3,7", [3, -3]),
        ("quantity,time,order_id", "3,7,1", "3,7,2", [3, 3]),
        ("quantity,order_id", "3,1", "4,1", [4]),
        ("quantity", "3", "3", [3]),
        ("quantity", "3", "4", [3, 4]),
    ],
)
def test_exports_are_deduplicated_by_timestamp_and_order(
    write_file, header, first, second, expected
):
    write_file(f"user,item,{header}\na,x,{first}\n", "1.csv")
    directory = write_file(f"user,item,{header}\na,x,{second}\n", "2.csv").parent
    assert read_interactions(directory).iloc[:, 2].tolist() == expected


def test_shards_of_one_export_keep_duplicate_rows(write_file, tmp_path):
    for name in ("part-00000-7c1e.parquet", "part-00001-7c1e.parquet"):
        write_file(LOG.to_parquet(), name)
    assert len(read_interactions(tmp_path)) == 12


@pytest.mark.parametrize(
    ("metadata", "name"),
    [
        ("_delta_log/00000000000000000000.json", "Delta"),
        ("metadata/v1.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
    ],
)
def test_transactional_table_error_identifies_format(write_file, tmp_path, metadata, name):
    write_file("{}", f"table/{metadata}")
    data_directory = write_file(LOG.to_parquet(), "table/data/a.parquet").parent
    archive = shutil.make_archive(tmp_path / "copy", "zip", tmp_path / "table")
    for source in (tmp_path / "table", data_directory, f"{data_directory}/*.parquet", archive):
        with pytest.raises(InputError, match=name):
            read_interactions(source)


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_hidden_sheets_are_skipped(tmp_path, state):
    pytest.importorskip("openpyxl")
    with pd.ExcelWriter(path := tmp_path / "log.xlsx") as book:
        LOG[:4].to_excel(book, sheet_name="Current", index=False)
        LOG[4:].to_excel(book, sheet_name="Draft", index=False)
        book.sheets["Draft"].sheet_state = state
    assert read_rows(path) == read_rows(LOG[:4])
    assert "Skipped the hidden sheet Draft" in fit_model(path).notes[0]


def test_parquet_page_with_wrong_checksum_is_rejected(tmp_path):
    table, path = pa.table({"user": ["a"], "item": ["intact"]}), tmp_path / "log.parquet"
    parquet.write_table(table, path, compression="none", write_page_checksum=True)
    path.write_bytes(path.read_bytes().replace(b"intact", b"broken", 1))
    with pytest.raises(InputError, match="checksum"):
        read_interactions(path)


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_corrupted_zip_yields_original_rows_or_input_error(tmp_path, method):
    with zipfile.ZipFile(path := tmp_path / "log.zip", "w", method) as archive:
        archive.writestr("log.csv", LOG.to_csv())
    content, expected = path.read_bytes(), read_rows(LOG)
    for index in range(0, len(content), 5):
        path.write_bytes(content[:index] + bytes([content[index] ^ 0x5A]) + content[index + 1 :])
        with contextlib.suppress(InputError):
            assert read_rows(path) == expected


@pytest.mark.parametrize("name", ["shop.db", "shop", "shop.csv"])
def test_database_file_error_identifies_format(tmp_path, name):
    with contextlib.closing(sqlite3.connect(tmp_path / name)) as database:
        LOG.to_sql("orders", database)
    with pytest.raises(InputError, match="is a SQLite database"):
        read_interactions(tmp_path / name)


def test_duckdb_file_error_identifies_format(tmp_path):
    duckdb.connect(tmp_path / "shop.db").close()
    with pytest.raises(InputError, match="is a DuckDB database"):
        read_interactions(tmp_path / "shop.db")
