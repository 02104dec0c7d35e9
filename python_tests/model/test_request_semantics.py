"""Edge cases of requests and updates, which must yield correct recommendations or an error."""

import numpy as np
import pandas as pd
import pytest
import shop

from dclmdb_ext import InputError, Recommender

pytestmark = pytest.mark.filterwarnings("ignore:A full fit")


@pytest.fixture(scope="module")
def rated_model():
    orders = shop.generate_orders()
    return shop.fit_model(
        "blend", orders.assign(rating=np.where(orders.time % 9, 5, 1)), shop.generate_catalogue()
    )


@pytest.mark.parametrize("method", ["blend", "softmax", "itemknn", "popular"])
def test_request_items_are_excluded_even_with_repeats_enabled(method):
    model = shop.fit_model(method, shop.generate_orders(), repeats=True)
    owned = set(model.positives().query("user == 'u1'").item)
    listed = set(model.recommend_for(["i1", "i5"], 80, user="u1").item)
    assert not listed & {"i1", "i5"} and owned - {"i1", "i5"} <= listed


def test_request_ratings_affect_ranking(rated_model):
    records = [{"item": "i1", "rating": 5}, {"item": "i2", "rating": 1}]
    expected = rated_model.recommend_for(records)
    assert (shop.get_departments(expected.item) == 1).all()
    for events in (
        {"i1": 5, "i2": 1},
        pd.DataFrame(records),
        ["i1", {"item": "i2", "event": "dislike"}],
    ):
        pd.testing.assert_frame_equal(rated_model.recommend_for(events), expected)


@pytest.mark.parametrize("history", [[], ["i1", "i2"]])
def test_dislike_lowers_rank_of_similar_items(rated_model, history):
    def compute_mean_rank(events):
        lists = rated_model.recommend_for(events, 88, deny=["i6"])
        return lists["rank"][shop.get_departments(lists.item) == 2].mean()

    assert (
        compute_mean_rank([*history, {"item": "i6", "rating": 1}]) > compute_mean_rank(history) + 3
    )


def test_request_events_are_ordered_by_timestamp(rated_model):
    events = [{"item": "i2", "time": 9001}, {"item": "i1", "time": 9000}]
    pd.testing.assert_frame_equal(
        rated_model.recommend_for(events), rated_model.recommend_for(events[::-1])
    )


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ([("i1", 5)], "text or a number"),
        ([{"item": "i1", "stars": 5}], "stars"),
        ([{"sku": "i1"}], "sku"),
        ([{"item": "i1", "event": "zap"}], "unknown event 'zap'"),
        ({"i1": 99}, "scale"),
        ({"i1": "good"}, "scale"),
        ([{"item": "i1", "time": "yesterday"}], "yesterday"),
    ],
)
def test_uninterpretable_events_are_rejected(rated_model, events, message):
    with pytest.raises(InputError, match=message):
        rated_model.recommend_for(events)


def test_ratings_are_rejected_by_model_without_scale(shop_model):
    with pytest.raises(InputError, match="no ratings"):
        shop_model("blend").recommend_for({"i1": 5, "i2": 1})


@pytest.mark.parametrize("ids", [{"i1": True, "i2": False}, [["i1", "i2"]], [len]])
def test_id_arguments_reject_mappings_and_nested_values(rated_model, ids):
    with pytest.raises(InputError, match="must be"):
        rated_model.recommend("u1", deny=ids)


@pytest.mark.parametrize("condition", ["<5", (1, 5), len, [["tea"]], {"near": 5}])
def test_where_filter_rejects_ambiguous_conditions(rated_model, condition):
    with pytest.raises(InputError, match="where"):
        rated_model.recommend("u1", where={"category": condition})


def test_catalogue_column_lookup_ignores_case_and_spacing():
    model = shop.fit_model(
        "popular", shop.generate_orders(), shop.generate_catalogue().assign(in_stock="yes")
    )
    model.update(items=pd.DataFrame({"SKU": ["i3"], "In Stock": ["no"]}))
    assert model.recommend_for([], 88, where={"IN_STOCK": "no"}).item.tolist() == ["i3"]
    assert "i3" not in set(model.recommend_for([], 88, where={"in_stock": "yes"}).item)


def test_request_ids_are_stripped_of_whitespace(rated_model):
    pd.testing.assert_frame_equal(
        rated_model.recommend(" u1", deny=["i1 "]), rated_model.recommend("u1", deny=["i1"])
    )


@pytest.mark.parametrize(("old", "new"), [(5, 1), (1, 5)])
def test_changed_rating_with_same_timestamp_replaces_stored_rating(old, new):
    log = pd.DataFrame(
        {"user": list("xyyx"), "item": list("ppqq"), "rating": [5, 4, 2, old], "time": [1, 1, 2, 2]}
    )
    model = Recommender("popular", progress=False).fit(log)
    changed = log.tail(1).assign(rating=new)
    for rows in (changed, changed, pd.concat([log, changed])):
        assert (("x", "q") in model.update(rows).positives().set_index(["user", "item"]).index) == (
            new == 5
        )


@pytest.mark.parametrize("method", ["blend", "softmax", "ease"])
@pytest.mark.parametrize("event", ["purchase", "dislike", "return"])
def test_cold_item_score_changes_gradually_with_new_events(method, event):
    model = shop.fit_model(
        method, shop.generate_orders().assign(event="purchase"), shop.generate_catalogue()
    )
    # A two-stage model shifts all of a user's scores when the reference time advances.
    scores, warm_scores = [model.score("u1", "i81")[0]], [model.score("u1", "i9")[0]]
    for step in range(12):
        model.update(
            pd.DataFrame(
                {"user": [f"u{4 * step + 5}"], "item": "i81", "time": 5000, "event": event}
            )
        )
        scores.append(model.score("u1", "i81")[0])
        warm_scores.append(model.score("u1", "i9")[0])
        lists = model.recommend("u1", 88).set_index("item")
        assert lists.score["i81"] == pytest.approx(scores[-1], abs=1e-3)
    assert np.abs(np.diff(np.subtract(scores, warm_scores))).max() < 1
    assert event == "purchase" or (np.diff(scores) < 0).all()
    assert sum((explanation := model.explain("u1", "i81")).parts.values()) == pytest.approx(
        explanation.score, abs=1e-3
    )
