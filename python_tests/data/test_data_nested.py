"""Nested objects and lists in JSON, Parquet and in-memory tables."""

import json

import pandas as pd
import pyarrow as pa
import pytest
from fitted_models import fit_model, get_row_counts, get_weights
from pyarrow import parquet

from dclmdb_ext import InputError, read_interactions

ORDERS = [
    {
        "created_at": "2025-06-01",
        "user_id": None,
        "customer": {"id": "k1", "created_at": "2019-01-01"},
        "shipping": {"weight": 0},
        "line_items": [
            {"id": 901, "title": "Saw", "sku": "S-1", "quantity": 3},
            {"id": 902, "title": "Awl", "sku": "A-1", "quantity": 1},
        ],
        "refunds": [{"quantity": 7, "user_id": "staff"}],
    },
    {"created_at": "2025-06-02", "customer": {"id": "k2"}, "line_items": []},
    {
        "created_at": "2025-06-03",
        "customer": {"id": "k3"},
        "line_items": [{"id": 903, "title": "Saw", "sku": "S-1", "quantity": 2}],
    },
]


def read_rows(source, **settings):
    return read_interactions(source, **settings).astype(str).to_numpy().tolist()


@pytest.fixture
def write_records(write_file):
    return lambda records, name="log.jsonl": write_file("\n".join(map(json.dumps, records)), name)


@pytest.mark.parametrize("kind", ["lines", "array", "response", "parquet", "arrow", "pandas"])
def test_line_items_become_rows_in_file_order(write_file, write_records, tmp_path, kind):
    parquet.write_table(pa.Table.from_pylist(ORDERS), tmp_path / "log.parquet", row_group_size=1)
    source = {
        "lines": write_records(ORDERS),
        "array": write_file(json.dumps(ORDERS, indent=1), "array.json"),
        "response": write_file(
            json.dumps({"count": 0, "orders": ORDERS}, indent=1), "response.json"
        ),
        "parquet": tmp_path / "log.parquet",
        "arrow": pa.Table.from_pylist(ORDERS),
        "pandas": pd.DataFrame(ORDERS),
    }[kind]
    assert read_rows(source) == [
        ["k1", "S-1", "3.0", "2025-06-01"],
        ["k1", "A-1", "1.0", "2025-06-01"],
        ["k3", "S-1", "2.0", "2025-06-03"],
    ]
    model = fit_model(source)
    assert get_row_counts(model) == {"with no item": 1, "kept as positives": 3}
    assert model.recommend("k3")["title"].tolist() == ["Awl"]


def test_nested_polars_columns_are_flattened():
    polars = pytest.importorskip("polars")
    assert read_rows(polars.DataFrame(ORDERS)) == read_rows(pd.DataFrame(ORDERS))


@pytest.mark.parametrize(
    "record",
    [
        {"user": {"id": "u"}, "product": {"id": "p", "name": "Pen"}, "rating": 4},
        {"userId": "u", "properties": {"product_id": "p", "rating": 4}},
        {"user": {"$oid": "u"}, "item": {"$oid": "p"}, "stars": 4},
        {"user": "u", "entry": {"sku": "p", "rating": 4}},
        {"asin": "p", "reviews": [{"reviewer_id": "u", "rating": 4}]},
        {"user": "u", "visits": [{"items": [{"id": "p", "rating": 4}]}]},
        {"user": "u", "items": ["p"], "ratings": [4]},
    ],
    ids=json.dumps,
)
def test_nested_fields_are_matched_by_name(write_records, record):
    assert read_rows(write_records([record])) == [["u", "p", "4.0"]]
    assert read_rows(write_records([record] * 2)) == [["u", "p", "4.0"]] * 2


def test_events_inside_session_keep_their_type_and_time(write_records):
    events = [{"aid": 5, "ts": 30, "type": "carts"}, {"aid": 4, "ts": 31, "type": "orders"}]
    path = write_records([{"session": 8, "ts": 1, "events": events}])
    assert read_rows(path) == [["8", "5", "carts", "30"], ["8", "4", "orders", "31"]]


def test_nested_column_is_chosen_by_its_path_or_its_key(write_records):
    path = write_records([{"user": "u", "basket": [{"ref": "a"}, {"ref": "b"}]}])
    for name in ("basket.ref", "ref"):
        assert read_rows(path, item_column=name) == [["u", "a"], ["u", "b"]]


def test_update_reads_same_nested_columns(write_records):
    later = ORDERS[2] | {"customer": {"id": "k9"}}
    model = fit_model(write_records(ORDERS)).update(write_records([later], "later.jsonl"))
    assert model.positives().query("user == 'k9'")["item"].tolist() == ["S-1"]


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"user": 1, "item": "a"}, {"user": 1, "item": {"id": "b"}}], "record 2.*is an object"),
        ([{"user": 1, "items": ["a", {"id": "b"}]}], "is an object"),
        ([{"user": 1, "items": ["a", "b"], "ratings": [5]}], "record 1.*differ in length"),
        ([{"user": 1, "item": 1}, {"User": 2, "item": 1}], "differ only in case"),
        ([[1, 2], [3, 4]], "each record must be an object"),
        (
            [{"user": 1, "items": [{"id": 1, "rating": x}] * 2} for x in (5, "good")],
            "record 2, column 'items.rating': 'good'",
        ),
    ],
)
def test_inconsistent_records_are_rejected(write_records, records, message):
    with pytest.raises(InputError, match=message):
        read_interactions(write_records(records))


@pytest.mark.parametrize("cell", ["\"[{'sku': 'a'}]\"", '"{""sku"": ""a""}"'])
def test_objects_in_csv_cell_are_rejected(write_file, cell):
    with pytest.raises(InputError, match=r"line 2.*is an object, not an id"):
        read_interactions(write_file(f"user,items\nu,{cell}\n"))


def test_item_field_accepts_scalar_or_list(write_records):
    path = write_records([{"user": "u", "item": "a"}, {"user": "v", "item": ["a", " b"]}])
    assert read_rows(path) == [["u", "a"], ["v", "a"], ["v", "b"]]


@pytest.mark.parametrize("extra", [{}, {"event": "buy"}, {"quantity": 2}])
@pytest.mark.parametrize("is_json", [True, False])
def test_return_flag_absent_from_early_records_marks_returns(
    write_file, write_records, is_json, extra
):
    records = [{"user": n % 50, "item": "kept"} | extra for n in range(25_000)]
    records.append({"user": 0, "item": "returned", "is_returned": True} | extra)
    path = (
        write_records(records) if is_json else write_file(pd.DataFrame(records).to_csv(index=False))
    )
    model = fit_model(path)
    assert set(model.positives()["item"]) == {"kept"}
    assert "99" in set(model.update(write_records([records[0] | {"user": 99}])).positives()["user"])


def test_rating_absent_from_early_records_raises_error(write_records):
    records = [{"user": n, "item": 1} for n in range(300)] + [{"user": 0, "item": 2, "rating": 5}]
    with pytest.raises(InputError, match="'rating' is empty in the first rows"):
        fit_model(path := write_records(records))
    assert len(get_weights(path, rating_column="none")) == 301
    assert list(get_weights(path, rating_column="rating")) == ["0 2"]


def test_records_with_many_optional_keys_are_read(write_records):
    records = [{"user": n, "item": n % 3, f"extra_{n % 300}": 1} for n in range(600)]
    assert len(read_interactions(write_records(records))) == 600
