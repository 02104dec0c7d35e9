"""The behaviour of each request option in the Python API."""

import datetime
import itertools

import numpy as np
import pandas as pd
import pytest
import shop

from dclmdb_ext import InputError
from dclmdb_ext.inference.options import parse_option_arguments

INDEX = np.arange(88)
HAS_PRICE = INDEX % 11 != 0


@pytest.mark.parametrize(
    ("where", "is_expected"),
    [
        ({"price": {"gte": 5, "lt": 20}}, HAS_PRICE & (INDEX >= 10) & (INDEX < 40)),
        ({"price": {"gt": "5", "lte": np.float32(6.5)}}, np.isin(INDEX, [12, 13])),
        ({"price": [1, "1.50"]}, np.isin(INDEX, [2, 3])),
        ({"price": {"not": 1}}, INDEX != 2),
        ({"price": {"gte": -np.inf}}, HAS_PRICE),
        ({"brand": {"not": ["Brand 0", "brand 1"]}}, INDEX % 5 > 1),
        ({"labels": {"not": "sale"}}, INDEX % 3 != 0),
        ({"labels": {"in": "gift", "not": "sale"}}, INDEX % 3 == 1),
        ({"category": "tea|Toys"}, INDEX % 2 == 0),
        ({"labels": {"not": "sale|gift"}}, INDEX % 3 == 2),
        ({"in_stock": True}, INDEX % 7 != 0),
        ({"in_stock": {"not": [1]}}, INDEX % 7 == 0),
        ({"added": {"lte": "2026-01-03"}}, INDEX <= 2),
        ({"added": {"gt": datetime.date(2026, 3, 1)}}, INDEX > 59),
        ({"added": {"lt": pd.Timestamp("2026-01-03 10:00+01:00")}}, INDEX < 2),
        ({"added": np.datetime64("2026-01-05")}, INDEX == 4),
        ({"sizes": {"gte": 8.5, "lt": 20}}, INDEX % 10 >= 8),
        ({"sizes": 3.5}, INDEX % 10 == 3),
        ({"supplier_id": pd.Series([3]), "category": {"tea"}}, (INDEX % 9 == 3) & (INDEX % 4 == 0)),
    ],
    ids=lambda value: str(value)[:40] if isinstance(value, dict) else "",
)
def test_where_filter_returns_only_matching_items(fit_shop, where, is_expected):
    listed = fit_shop("popular").recommend_for([], 88, where=where).item
    assert set(listed) == {f"i{x}" for x in INDEX[is_expected]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": {"price": {"ge": 5}}}, "`where` has the operator 'ge'"),
        ({"where": {"price": {"lt": "cheap"}}}, "'cheap' for column 'price', which needs a number"),
        ({"where": {"price": {"lt": None}}}, "`where` has None"),
        ({"where": {"price": {"lt": np.nan}}}, "`where` has nan"),
        ({"where": {"price": {}}}, "empty mapping"),
        ({"where": {"price": "5-20"}}, "needs a number"),
        ({"where": {"added": {"gt": 5}}}, "needs a date"),
        ({"where": {"in_stock": "maybe"}}, "needs a boolean"),
        ({"where": {"brand": {"gt": 1}}}, "neither numbers nor dates"),
        ({"where": {"supplier_id": {"gt": 1}}}, "neither numbers nor dates"),
        ({"where": dict.fromkeys(range(17), 1)}, "at most 16 columns"),
        ({"boost": [{"where": {"colour": "red"}, "factor": 2}]}, "`boost` names the column"),
        ({"boost": [{"where": {"price": 1}, "factor": 0}]}, "a factor in `boost`"),
        ({"boost": [{"price": 1, "factor": 2}]}, "each entry of `boost`"),
        ({"pin": {"i1": 1}}, "`pin`"),
        ({"diversity": 1.5}, "`diversity` must be a number from 0 to 1"),
        ({"diversity": True}, "`diversity`"),
        ({"offset": -1}, "`offset`"),
        ({"offset": 2.5}, "`offset` must be an integer"),
        ({"max_repeats": "3"}, "`max_repeats`"),
        ({"ofset": 3}, "'ofset' is not an option"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_option_error_names_parameter(fit_shop, options, message):
    with pytest.raises(InputError, match=message):
        fit_shop("popular").recommend("u1", **options)


def test_two_quota_words_for_one_column_are_error():
    with pytest.raises(InputError, match="`max_per` has two quotas for column 'brand'"):
        parse_option_arguments({"max_per": ["brand=1", "brand=3"]})


@pytest.mark.parametrize("condition", [True, "true", {"not": [False, "preorder"]}])
def test_boolean_rule_still_matches_after_column_gets_text_cell(fit_shop, condition):
    model = fit_shop("popular").set_rules(where={"in_stock": True})
    model.update(items=pd.DataFrame({"sku": ["i1"], "in_stock": ["preorder"]}))
    expected = {f"i{x}" for x in INDEX if x % 7 and x != 1}
    assert set(model.recommend_for([], 88).item) == expected
    assert (
        set(model.set_rules().recommend_for([], 88, where={"in_stock": condition}).item) == expected
    )


def test_popular_method_supports_similar_items_only_for_cold_items(fit_shop):
    model = fit_shop("popular")
    for as_frame in (True, False):
        with pytest.raises(InputError, match="no `similar_items`"):
            model.similar_items("i1", as_frame=as_frame)
    assert len(model.similar_items("i81")) == 10


def test_boost_multiplies_item_to_item_weights_despite_cold_start_items(fit_shop):
    model = fit_shop("itemknn")
    plain = model.similar_items("i1", 1, deny=shop.NEW_ITEMS)
    boosted = model.similar_items("i1", 1, boost={"items": plain.item, "factor": 4})
    assert boosted.score[0] == pytest.approx(4 * plain.score[0], rel=0.05)


def test_similar_items_rejects_user_specific_options(fit_shop):
    with pytest.raises(InputError, match="`max_repeats` is not an option of this request"):
        fit_shop("blend").similar_items("i1", max_repeats=1)


def build_requests(model, user, item):
    """Returns a function of k and options for each request type."""
    return {
        "user": lambda k, **x: model.recommend(user, k, **x),
        "session": lambda k, **x: model.recommend_for([item], k, user=user, **x),
        "visitor": lambda k, **x: model.recommend_for([], k, **x),
        "similar": lambda k, **x: model.similar_items(item, k, **x),
    }


ALL_OPTIONS = {
    "where": {"price": {"gte": 2}},
    "boost": [{"where": {"price": {"gte": 40}}, "factor": 3}],
    "pin": [1349, 77],
    "max_per": {"brand": 3},
    "diversity": 0.6,
}


@pytest.mark.parametrize("kind", ["user", "session", "visitor", "similar"])
@pytest.mark.parametrize("options", [{}, {"diversity": 0.5}, ALL_OPTIONS], ids=len)
def test_pagination_has_no_overlaps_or_gaps(large_model, kind, options):
    request = build_requests(large_model, 3, 11)[kind]
    whole = request(2000, **options)
    assert whole.item.is_unique and len(whole) > 800
    for k, offset in [(20, 0), (20, 80), (7, 97), (80, 0), (150, 250), (20, len(whole) - 5)]:
        page = request(k, offset=offset, **options)
        pd.testing.assert_frame_equal(page, whole[offset : offset + k].reset_index(drop=True))
    assert request(5, offset=len(whole), **options).empty
    assert request(5, offset=10**9, **options).empty


def test_large_k_returns_all_eligible_items_with_exact_scores(large_model):
    owned = set(large_model.positives().query("user == 3").item)
    for options in ({}, {"diversity": 1}):
        whole = large_model.recommend(3, 2000, **options)
        assert set(whole.item) == set(range(1350)) - owned
        np.testing.assert_allclose(whole.score, large_model.score(3, whole.item), atol=1e-3)


@pytest.mark.parametrize("options", [{"offset": 95}, ALL_OPTIONS | {"max_repeats": 2}], ids=len)
def test_batch_request_matches_single_requests(large_model, options):
    users = [3, 999, 4, 5]
    batch = large_model.recommend(users, 30, unknown="popular", **options)
    singles = [large_model.recommend(x, 30, unknown="popular", **options) for x in users]
    assert batch.item.tolist() == pd.concat(singles).item.tolist()


def test_selective_filter_still_returns_k_items(large_model):
    for request in build_requests(large_model, 3, 11).values():
        listed = request(20, where={"price": 49}, max_per={"brand": 5}, diversity=0.5).item
        assert len(listed) == 20 and (listed % 50 == 49).all()


def test_boost_multiplies_odds_and_reaches_beyond_candidates(large_model):
    whole = large_model.recommend(3, 2000).query("item < 1200 and score > -50")
    last = whole.tail(3)
    boosted = large_model.recommend(3, 3, boost=[{"items": last.item, "factor": 1e9}])
    assert boosted.item.tolist() == last.sort_values("score").item.tolist()[::-1]
    np.testing.assert_allclose(boosted.score, np.sort(last.score)[::-1] + np.log(1e9), atol=1e-3)
    many = large_model.recommend(3, 100, boost=[{"where": {"price": {"lt": 5}}, "factor": 1e9}])
    assert (many.item % 50 < 5).all()
    demoted = large_model.recommend(3, 20, boost=[{"where": {"price": {"gt": 0}}, "factor": 1e-9}])
    assert (demoted.item % 50 == 0).all()


def test_small_boost_of_many_items_approximates_exhaustive_ranking(large_model):
    for user in range(5):
        items = large_model.recommend(user, 2000).item.to_numpy()
        scores = large_model.score(user, items) + np.log(3) * (items % 50 < 20)
        boosted = large_model.recommend(user, boost=[{"where": {"price": {"lt": 20}}, "factor": 3}])
        assert boosted.item.isin(items[np.argsort(-scores)[:10]]).sum() >= 9


@pytest.mark.parametrize("method", ["blend", "itemknn"])
def test_boost_applies_to_every_request_type(fit_shop, method):
    boost = [{"where": {"category": "toys"}, "factor": 1e9}]
    for request in build_requests(fit_shop(method), "u1", "i5").values():
        assert set(shop.get_departments(request(5, boost=boost).item)) == {2}


@pytest.mark.parametrize("method", ["blend", "ease"])
def test_pinned_items_rank_first_unless_filtered(fit_shop, method):
    for request in build_requests(fit_shop(method), "u1", "i5").values():
        pins = ["i82", "i7", "i2", "i82", "i3"]
        listed = request(88, pin=pins, deny=["i3"], where={"in_stock": "yes"})
        expected = request(88, deny=pins, where={"in_stock": "yes"}).item.tolist()
        assert listed.item.tolist() == ["i82", "i2", *expected]
        assert np.isfinite(listed.score).all()


def test_pin_allows_history_items_and_excludes_request_items(fit_shop):
    model = fit_shop("blend")
    owned = model.positives().query("user == 'u1'").item.iloc[0]
    assert model.recommend("u1", pin=[owned]).item[0] == owned
    assert owned not in set(model.recommend("u1", 88, pin=[owned], max_repeats=0).item)
    assert "i5" not in set(model.similar_items("i5", 88, pin=["i5"]).item)
    assert "i5" not in set(model.recommend_for(["i5"], 88, pin=["i5"]).item)


@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("method", ["blend", "itemknn", "popular"])
def test_max_repeats_overrides_fitted_repeats_setting(fit_shop, method, repeats):
    model = fit_shop(method, repeats=repeats)
    owned = set(model.positives().query("user == 'u1'").item)
    for max_repeats in (0, 2, 100):
        listed = model.recommend("u1", 88, max_repeats=max_repeats).item
        assert listed.isin(owned).sum() == min(max_repeats, len(owned))
        assert (~listed.isin(owned)).sum() == 88 - len(owned)
    events = ["i2", {"item": min(owned), "event": "dislike"}]
    listed = set(model.recommend_for(events, 88, user="u1", max_repeats=100).item)
    assert "i2" in listed and min(owned) not in listed


@pytest.mark.parametrize("method", ["blend", "itemknn", "popular"])
def test_diversity_increases_department_count_without_catalogue(method):
    model = shop.fit_model(method, shop.generate_orders())
    boost = [{"items": [f"i{x}" for x in range(0, 80, 4)], "factor": 3}] * (method == "popular")
    counts = []
    for diversity in (0, 0.5, 1):
        lists = model.recommend(k=6, diversity=diversity, boost=boost)
        lists["department"] = shop.get_departments(lists.item)
        counts.append(lists.groupby("user").department.nunique().mean())
    assert all(a <= b for a, b in itertools.pairwise(counts)) and counts[2] > counts[0] + 1
    pd.testing.assert_frame_equal(model.recommend("u1", diversity=0), model.recommend("u1"))
