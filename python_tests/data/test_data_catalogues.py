"""Catalogue exports: variant rows, multi-valued cells, totals and ids that do not match."""

import json

import numpy as np
import pandas as pd
import pytest
from fitted_models import fit_model

from dclmdb_ext import InputError
from dclmdb_ext.data.catalogue_reader import read_catalogue

PRODUCTS = """Handle,Title,Type,Tags,Size,Variant SKU,Sale
wool-hat,Wool hat,Hats,"Winter, New",S,HAT-S,yes
wool-hat,,,,M,HAT-M,
wool-hat,,,,L,HAT-L,no
wool-hat,,,,,,
belt,Belt,,New,,BELT-1,
"""


def read_cells(source, *log_ids):
    catalogue = read_catalogue(source, np.array(log_ids, object)).catalogue
    columns = {name: column.get_cells() for name, column in catalogue.columns.items()}
    return pd.DataFrame(columns, catalogue.ids).T.to_dict()


def test_variant_rows_merge_into_their_product(write_file):
    cells = read_cells(write_file(PRODUCTS), "belt")
    assert list(cells) == ["wool-hat", "belt"]
    expected = {"title": "Wool hat", "Type": "Hats", "Tags": "Winter|New", "Size": "S|M|L"}
    assert cells["wool-hat"].items() >= expected.items()


@pytest.mark.parametrize("repeats_handle", [True, False])
def test_variants_inherit_product_level_cells(write_file, repeats_handle):
    products = PRODUCTS if repeats_handle else PRODUCTS.replace("wool-hat,,", ",,")
    cells = read_cells(write_file(products), "HAT-L")
    assert list(cells) == ["HAT-S", "HAT-M", "HAT-L", "BELT-1"]
    expected = {"title": "Wool hat", "Type": "Hats", "Size": "M", "Sale": "", "Handle": "wool-hat"}
    assert cells["HAT-M"].items() >= expected.items()
    assert cells["BELT-1"]["Type"] == ""


def test_variations_inherit_from_referenced_parent(write_file):
    path = write_file(
        "ID,SKU,Name,Categories,Parent\n1,HAT,Hat,Hats,\n2,HAT-S,Hat S,,HAT\n3,HAT-L,Hat L,,id:1\n"
    )
    assert [x["Categories"] for x in read_cells(path, "HAT-S").values()] == ["Hats"] * 3


def test_item_ids_are_read_from_nested_variant_lists(write_file):
    variants = [{"sku": "HAT-S", "title": "S"}, {"sku": "HAT-L", "title": "L"}]
    products = [{"id": 1, "name": "Hat", "tags": ["a", "b"], "variants": variants}]
    path = write_file(json.dumps({"products": products}), "items.json")
    expected = {"id": "1", "title": "Hat", "tags": "a|b", "variants.title": "L"}
    assert read_cells(path, "HAT-S")["HAT-L"] == expected
    assert read_cells(path, "1")["1"]["variants.sku"] == "HAT-S|HAT-L"


def test_catalogue_update_with_new_products_reuses_id_column(write_file):
    model = fit_model(pd.DataFrame({"user": ["a"], "sku": "HAT-S"})).update(
        items=write_file(PRODUCTS)
    )
    model = model.update(items=write_file("Handle,Title,Variant SKU\ntie,Tie,TIE-1\n", "new.csv"))
    assert "TIE-1" in set(model.recommend("a")["item"])


@pytest.mark.parametrize("kind", ["json", "csv"])
def test_filter_matches_each_value_of_list_cell(tmp_path, kind):
    items = pd.DataFrame({"item": list("xyz"), "uses": [["in, out", "b"], ["b"], []]})
    items["title"] = ["[REC]", "[1]", "Up"]
    getattr(items, f"to_{kind}")(path := tmp_path / f"items.{kind}")
    model = fit_model(pd.DataFrame({"user": 1, "item": list("xyz")})).update(items=path)
    for value, expected in (("b", ["[1]", "[REC]"]), ("in, out", ["[REC]"])):
        assert sorted(model.recommend_for([], where={"uses": value})["title"]) == expected


def test_comma_splits_only_tag_columns(write_file):
    cells = read_cells(write_file('item,brand,tags\nx,"Acme, Inc.","a; b"\n'), "x")
    assert cells == {"x": {"brand": "Acme, Inc.", "tags": "a|b"}}


def test_trailing_separators_and_no_break_spaces_are_ignored(write_file):
    cells = read_cells(write_file("item,room,\nx,Home\u00a0office,\n"), "x")
    assert cells == {"x": {"room": "Home office"}}


def test_comma_inside_list_element_does_not_split_it():
    cells = read_cells(pd.DataFrame({"item": ["x"], "categories": [["Home, Garden"]]}), "x")
    assert cells == {"x": {"categories": "Home, Garden"}}


@pytest.mark.parametrize("row", ["Total,,9", "GRAND TOTAL:,2,9", ",Total,9", "sku,name,price"])
def test_total_rows_and_repeated_headers_are_skipped(write_file, row):
    path = write_file(f"sku,name,price\nSum,Sum game,4\nTOTAL-5,Five,5\n{row}\n")
    assert list(read_cells(path, "TOTAL-5")) == ["Sum", "TOTAL-5"]


@pytest.mark.parametrize(
    ("catalogue_ids", "log_ids", "message"),
    [
        (["0042", "0043"], ["42"], "'0042' where the log has '42': the log has lost its leading"),
        (["42", "1043"], ["0042", "1043"], "the catalogue has lost its leading zeros"),
        (["1.2e+18"], ["1200000000000000001"], "export the ids as text"),
        (["hat"], ["HAT"], "ids such as 'hat', and the log has 'HAT'"),
    ],
)
def test_mismatched_ids_raise_descriptive_error(write_file, catalogue_ids, log_ids, message):
    path = write_file("sku,name\n" + "".join(f"{item},Thing\n" for item in catalogue_ids))
    with pytest.raises(InputError, match=message):
        read_cells(path, *log_ids)
