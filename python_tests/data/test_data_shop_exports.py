"""Order and review exports: the item column, order-level cells, titles and ids."""

import io

import pandas as pd
import pytest
from fitted_models import fit_model, get_weights

from dclmdb_ext import InputError, read_interactions


def get_titles(model):
    items = model.recommend_for([], 50)
    return dict(zip(items["item"], items["title"], strict=True)) if "title" in items else None


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"Item #": [1, 2, 1, 1], "SKU": ["A1", "B1", "B1", "C1"]}, "SKU"),
        ({"Item": [10, 20, 10, 10], "Product Code": ["A1", "B1", "B1", "C1"]}, "Product Code"),
        ({"Item No": [1, 2, 1, 1], "Item Name": ["Axe", "Bat", "Bat", "Cap"]}, "Item Name"),
        ({"item_id": [71, 72, 73, 74], "sku": ["A1", "B1", "B1", "C1"]}, "sku"),
        ({"line_item_id": [71, 72, 73, 74], "Variant SKU": list("abcd")}, "Variant SKU"),
        ({"product_name": ["Cap"] * 4, "sku": ["A1", "B1", "B1", "C1"]}, "sku"),
        ({"Product": ["Red cap"] * 4, "Variant SKU": ["A1", "B1", "B1", "C1"]}, "Variant SKU"),
        ({"Item Name": ["Cap"] * 4, "product_id": [5, 6, 6, 7]}, "product_id"),
        ({"item_id": [1, 2, 2, 1], "sku": ["A-S", "B-S", "B-S", "A-L"]}, "item_id"),
        ({"item": [1, 2, 2, 3], "item_name": ["Axe", "Bat", "Bat", "Cap"]}, "item"),
        ({"item": [1, 2, 1, 1], "venue_id": [5, 6, 7, 8]}, "item"),
        ({"track_name": list("wxyz"), "artist_id": [1, 1, 1, 2]}, "track_name"),
        ({"product_name": list("wxyz"), "sku": [None, None, None, "C1"]}, "product_name"),
        ({"movie-title": ["Up", "Ran", "Ran", "Big"], "value": [1, 2, 3, 4]}, "movie-title"),
    ],
)
def test_item_column_inference_selects_product_id(write_file, columns, expected):
    log = pd.DataFrame({"customer": list("aabc"), **columns})
    items = read_interactions(write_file(log.to_csv(index=False)))["item"]
    assert items.tolist() == log[expected].astype(str).tolist()


def test_product_name_column_becomes_sku_title(write_file):
    log = write_file("Email,Lineitem name,Lineitem sku\na@x.test,Cap,CAP-S\nb@x.test,Cap,CAP-L\n")
    assert get_titles(fit_model(log)) == {"CAP-S": "Cap", "CAP-L": "Cap"}


ORDER_EXPORTS = {
    "status on the first line": (
        "Name,Email,Fulfillment Status,Financial Status,Lineitem sku\n"
        "#7,a,fulfilled,paid,x\n#7,a,,,y\n#8,b,fulfilled,refunded,x\n#8,b,,,z\n"
    ),
    "sorted by item": "Order ID,Customer,Status,SKU\n7,a,paid,x\n8,,,x\n7,,,y\n8,b,cancelled,z\n",
    "no order id on later lines": (
        "Order No,Customer,Date,Status,SKU\n7,a,2025-01-01,paid,x\n,,,,y\n"
        "8,b,2025-01-02,voided,x\n,,,,z\n"
    ),
    "cancellation time": (
        "Order,Customer,Status,Cancelled at,SKU\n7,a,paid,,x\n7,a,,,y\n"
        "8,b,pending,2025-01-03 10:00,x\n8,b,,,z\n"
    ),
    "cancellation time and no status": (
        "Order,Customer,Cancelled at,SKU\n7,a,,x\n7,,,y\n8,b,2025-01-03,x\n8,,,z\n"
    ),
    "a flag is not filled in": "Order,Customer,Returned,SKU\n7,a,,x\n7,a,,y\n7,a,Y,z\n",
    "two flags": "user,item,is_returned,is_cancelled\na,x,f,f\na,y,f,f\nb,x,t,f\nb,z,f,t\n",
    "a guest's order": "Order,Customer,SKU\n7,a,x\n7,,y\n8,,z\n",
    "no order": "Order,Customer,SKU\n7,a,x\nNULL,a,y\nNULL,,z\n",
}


@pytest.mark.parametrize("export", ORDER_EXPORTS)
def test_order_level_cells_apply_to_every_line_of_their_order(write_file, export):
    assert list(get_weights(write_file(ORDER_EXPORTS[export]))) == ["a x", "a y"]


def test_order_number_shared_by_customers_does_not_fill_missing_user(write_file):
    assert list(get_weights(write_file("order_number,user,item\n1,a,x\n1,b,y\n1,,z\n"))) == [
        "a x",
        "b y",
    ]


@pytest.mark.parametrize(
    "columns",
    [
        {"item": list("xxyy"), "title": ["Great", "For my aunt", "Meh", "Late"]},
        {"item": list("xxyy"), "description": ["gift for Jo", "", "to the office", "rush"]},
        {"item": list("wxyz"), "title": ["Great", "For my aunt", "Meh", "Late"], "rating": 5},
        {"item": list("xxyz"), "title": ["Good", "Good", "For my aunt", "Late"], "body": "..."},
    ],
)
def test_per_row_text_never_becomes_title(columns):
    assert get_titles(fit_model(pd.DataFrame({"user": list("abcd"), **columns}))) is None


def test_title_consistent_across_users_is_kept():
    log = pd.DataFrame({"user": list("abc"), "item": list("xxy"), "title": ["Up", "Up", "Ran"]})
    assert get_titles(fit_model(log.assign(rating=5))) == {"x": "Up", "y": "Ran"}
    reviews = log.assign(product_title=log["title"], title=list("123"), review_text="...")
    assert get_titles(fit_model(reviews)) == {"x": "Up", "y": "Ran"}


@pytest.mark.parametrize("kind", ["frame", "csv", "json", "parquet"])
def test_padded_ids_are_trimmed_in_log_and_catalogue(tmp_path, kind):
    log = pd.DataFrame({"user": ["a ", "a", " b"], "item": ["x   ", "y\u00a0", "x"]})
    if kind != "frame":
        getattr(log, f"to_{kind}")(log := tmp_path / f"log.{kind}")
    model = fit_model(log).update(items=pd.DataFrame({"item": ["x   ", " y"], "title": ["X", "Y"]}))
    assert list(get_weights(log)) == ["a x", "a y", "b x"]
    assert get_titles(model) == {"x": "X", "y": "Y"}


@pytest.mark.parametrize(
    "rounded", ["1.2e+18", "1E+18", "1.2E18", "1.23457e+06", "1200000000000000000.0"]
)
def test_ids_rounded_to_floats_are_rejected(write_file, rounded):
    with pytest.raises(InputError, match=r"line 3.*export the ids as text"):
        read_interactions(write_file(f"user,item\n5,x\n{rounded},y\n"))


def test_ids_that_only_resemble_rounded_floats_are_kept(write_file):
    ids = ["1e18", "1e+05", "1.234567e+06", "1200000000000000001"]
    log = write_file("user,item\n" + "".join(f"{user},x\n" for user in ids))
    assert read_interactions(log)["user"].tolist() == ids


@pytest.mark.parametrize("first_id", [1.2e18, 4_000_123_412_341_230])
def test_long_numeric_ids_in_workbook_are_rejected(write_file, first_id):
    pytest.importorskip("openpyxl")
    log = pd.DataFrame({"user": [first_id, first_id + 1000], "item": "x"})
    log.to_excel(workbook := io.BytesIO(), index=False)
    with pytest.raises(InputError, match="export the ids as text"):
        read_interactions(write_file(workbook.getvalue(), "log.xlsx"))
