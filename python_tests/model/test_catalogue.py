"""Reading a catalogue, filtering by it, and ranking its cold-start items."""

import collections

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import shop
from shop import NEW_ITEMS, get_departments

from dclmdb_ext import InputError
from dclmdb_ext.data.catalogue_reader import read_catalogue

ORDERS, ITEMS = shop.generate_orders(), shop.generate_catalogue().set_index("sku")
REQUESTS = {
    "user": lambda model, k, **filters: model.recommend("u1", k, **filters),
    "unknown user": lambda model, k, **filters: model.recommend(
        "x", k, unknown="popular", **filters
    ),
    "basket": lambda model, k, **filters: model.recommend_for(["i1", "i81"], k, **filters),
    "similar": lambda model, k, **filters: model.similar_items("i1", k, **filters),
    "similar to a new item": lambda model, k, **filters: model.similar_items("i81", k, **filters),
}


def read_cells(source, known=("7", "8"), **options):
    catalogue = read_catalogue(source, np.array(known, object), **options).catalogue
    return {"": catalogue.ids.tolist()} | {
        name: column.get_cells().tolist() for name, column in catalogue.columns.items()
    }


@pytest.mark.parametrize(
    ("text", "other_columns"),
    [
        ("movieId,title,genres\n7,A,x|y\n9,B,\n", {"genres": ["x|y", ""]}),
        ("Product Name;ID\nA;7\nB;9\n", {}),
        ("7::A::x\n9::B::y\n", {"3": ["x", "y"]}),
        (
            "id,name,kind,medium\n7,A,Video,Game\n9,B,Book,Film\n",
            {"kind": ["Video", "Book"], "medium": ["Game", "Film"]},
        ),
        ("sku,item_id,title\nx,7,old\ny,7,A\nz,,none\nw,9,B\n", {"sku": ["y", "w"]}),
    ],
)
def test_catalogue_file_layouts_are_parsed(tmp_path, text, other_columns):
    (tmp_path / "items.csv").write_text(text)
    assert (
        read_cells(tmp_path / "items.csv") == {"": ["7", "9"], "title": ["A", "B"]} | other_columns
    )


def test_header_is_detected_with_text_ids(tmp_path):
    (tmp_path / "items.csv").write_text("id,colour\nmug,red\njug,blue\n")
    assert read_cells(tmp_path / "items.csv", ["mug"]) == {
        "": ["mug", "jug"],
        "colour": ["red", "blue"],
    }


def test_typed_catalogue_cells_are_converted_to_strings():
    table = pa.table(
        {"item": [7.0, 9.0], "tags": [["a", "b"], None], "size": [1.5, None], "new": [True, False]}
    )
    expected = {"": ["7", "9"], "tags": ["a|b", ""], "size": ["1.5", ""], "new": ["True", "False"]}
    assert read_cells(table) == read_cells(table.to_pandas()) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"item_id,title\n1,A\n", "none of the ids in column 'item_id'"),
        (b"item_id\n7\n", "only the id column"),
        (b"item_id,title\n", "0 items"),
        (b"item_id,title,title\n7,A,B\n", "duplicate column names"),
        (b"item_id,title\n7,caf\xe9\n", "items_encoding"),
    ],
)
def test_invalid_catalogue_is_rejected(tmp_path, content, message):
    (tmp_path / "items.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_cells(tmp_path / "items.csv")


def test_missing_titles_fall_back_to_log_descriptions():
    log = ORDERS.assign(description="about " + ORDERS["item"])
    lists = shop.fit_model("popular", log).recommend("u1")
    assert lists["title"].tolist() == ("about " + lists["item"]).tolist()
    model = shop.fit_model("popular", log, pd.DataFrame({"item": ["i1"], "title": ["Saw"]}))
    titles = model.recommend_for([], allow=["i1", "i2"]).set_index("item")["title"]
    assert titles.to_dict() == {"i1": "Saw", "i2": "about i2"}


def test_integer_and_float_ids_match():
    log = ORDERS.assign(item=ORDERS["item"].str[1:] + ".0")
    model = shop.fit_model("itemknn", log, shop.generate_catalogue().assign(sku=range(88)))
    lists = model.recommend_for([], allow=[3, 83])
    assert lists["item"].tolist() == ["3.0", "83.0"]
    assert lists["title"].tolist() == ITEMS["name"][["i3", "i83"]].tolist()


@pytest.mark.parametrize("request_", REQUESTS)
@pytest.mark.parametrize("method", ["blend", "dclmdb", "ease"])
def test_filters_apply_before_top_k(shop_model, method, request_):
    model, send_request = shop_model(method), REQUESTS[request_]
    ranked_items = ITEMS.loc[send_request(model, 88)["item"]]
    matching = ranked_items[
        ranked_items["category"].isin(["toys", "books"])
        & ranked_items["labels"].str.contains("sale")
    ]
    lists = send_request(model, 8, where={"category": ["Toys", "books", "none"], "labels": "sale"})
    assert lists["item"].tolist() == matching.index[:8].tolist() and len(lists) == 8
    assert lists["title"].tolist() == matching["name"][:8].tolist()

    counts, expected = collections.Counter(), []
    for item, row in ranked_items.iterrows():
        if counts[row["category"]] < 1 and counts[row["brand"]] < 2:
            counts.update([row["category"], row["brand"]])
            expected.append(item)
    for k in (2, 3, 10):
        assert (
            send_request(model, k, max_per={"category": 1, "brand": 2})["item"].tolist()
            == expected[:k]
        )


def test_quotas_apply_to_all_users_and_skip_empty_cells(any_model):
    lists = any_model.recommend(k=6, max_per={"labels": 1})
    assert (lists.groupby("user").size() == 6).all()
    is_gift = ITEMS["labels"][lists["item"]].str.contains("gift").to_numpy()
    assert lists[is_gift].groupby("user").size().max() == 1


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"where": {"colour": "red"}}, "'colour', but the model has only .*'category'"),
        ({"where": "tea"}, "must be a mapping"),
        ({"max_per": {"brand": 0}}, "positive integers"),
    ],
)
def test_invalid_filters_are_rejected(shop_model, filters, message):
    with pytest.raises(InputError, match=message):
        shop_model("popular").recommend("u1", **filters)


def test_filter_requires_catalogue():
    with pytest.raises(InputError, match="has no catalogue"):
        shop.fit_model("popular", ORDERS).recommend("u1", where={"category": "tea"})


def test_cold_items_rank_higher_for_users_with_similar_history(any_model):
    lists = any_model.recommend(k=2, allow=NEW_ITEMS)
    assert len(lists) == 480
    assert (get_departments(lists["item"]) == get_departments(lists["user"])).mean() > 0.95
    assert get_departments(any_model.similar_items("i82", 5)["item"]).tolist() == [2] * 5


def test_cold_and_warm_items_share_one_ranking(personalised_model):
    lists = personalised_model.recommend(k=16)
    cold_rows = lists[lists["item"].isin(NEW_ITEMS)]
    assert cold_rows["user"].nunique() > 120
    assert (get_departments(cold_rows["item"]) == get_departments(cold_rows["user"])).mean() > 0.8
    basket = personalised_model.recommend_for(["i81"], 5)["item"]
    assert "i81" not in set(basket) and (get_departments(basket) == 1).all()


def test_many_cold_items_do_not_dominate_lists(shop_model):
    large_catalogue = (
        shop.generate_catalogue()
        .iloc[np.arange(8000) % 88]
        .assign(sku=[f"x{index}" for index in range(8000)])
    )
    lists = shop_model("blend").update(items=large_catalogue).recommend(k=3)
    assert lists["item"].isin(ORDERS["item"]).mean() > 0.9


def test_catalogue_leaves_one_stage_scores_unchanged(shop_model):
    without_catalogue = shop.fit_model("dclmdb", ORDERS).recommend()
    lists = shop_model("dclmdb").recommend(deny=NEW_ITEMS)
    pd.testing.assert_frame_equal(lists.drop(columns="title"), without_catalogue)


def test_dislike_lowers_cold_item_score_and_impression_does_not():
    extra_rows = pd.DataFrame(
        {"user": "u0", "item": ["i80", "i84"], "time": 1, "event": ["impression", "hide"]}
    )
    model = shop.fit_model(
        "blend", pd.concat([ORDERS.assign(event="buy"), extra_rows]), shop.generate_catalogue()
    )
    items, cold_start = model.recommend("u4", 88)["item"].tolist(), model.model.cold_start
    assert items.index("i80") < 25 and len(set(items)) == len(items)
    penalised = cold_start.items[cold_start.dislike_penalties > 0]
    assert model.model.catalogue_ids[penalised].tolist() == ["i84"]


def test_item_without_positives_or_attributes_ranks_last(shop_model):
    row = pd.DataFrame({"user": ["gone"], "item": "theirs", "time": 1})
    model = shop_model("blend").update(row).forget("gone")
    assert model.recommend("u4", 89)["item"].tolist()[-1] == "theirs"


def test_cold_start_handles_one_item_and_disjoint_vocabulary():
    items = pd.DataFrame({"item": ["x", "y"], "title": ["one", "two"]})
    model = shop.fit_model(
        "softmax", pd.DataFrame({"user": ["a", "b"], "item": "x"}), items, backbone="mf"
    )
    assert model.recommend()["item"].tolist() == ["y", "y"]
    assert np.isfinite(model.score("a", "y")).all()
