"""Request events, pair scores, audiences and explanations, for each scorer type."""

import io

import numpy as np
import pandas as pd
import pytest
import shop
from shop import get_departments

from dclmdb_ext import InputError, Recommender, UnknownIdError
from dclmdb_ext.features.history_weights import get_history_weights
from dclmdb_ext.inference import pair_scores

ORDERS = shop.generate_orders()
USERS = ORDERS["user"].unique()


def get_user_items(user):
    return set(ORDERS["item"][ORDERS["user"] == user])


@pytest.mark.parametrize("dial", [None, 1.5])
def test_pair_scores_match_list_scores(any_model, dial, monkeypatch):
    monkeypatch.setattr(pair_scores, "_MAX_ROW_WIDTH", 16)
    monkeypatch.setattr(pair_scores, "_MAX_PAIRS", 64)
    lists = any_model.recommend(USERS[:30], k=88, dial=dial).sample(frac=0.6, random_state=0)
    assert set(shop.NEW_ITEMS) <= set(lists["item"])
    scores = any_model.score(lists["user"], lists["item"], dial=dial)
    np.testing.assert_allclose(scores, lists["score"], atol=2e-4)


def test_single_id_is_broadcast(shop_model):
    model = shop_model("blend")
    assert (
        model.score("u1", ["i1", "i2"]).tolist() == model.score(["u1"] * 2, ["i1", "i2"]).tolist()
    )
    assert model.score(["u1", "u2"], "i2")[0] == pytest.approx(model.score("u1", "i2")[0])
    assert model.score([], []).shape == (0,)
    with pytest.raises(InputError, match="cannot be paired"):
        model.score(["u1", "u2"], ["i1", "i2", "i3"])
    with pytest.raises(UnknownIdError, match="nothing"):
        model.score("u1", "nothing")


def test_audience_returns_top_eligible_users(any_model, monkeypatch):
    monkeypatch.setattr(pair_scores, "_MAX_PAIRS", 40)
    audience = any_model.audience(["i5", "i80", "i5"], k=25)
    assert list(audience.columns) == ["item", "rank", "user", "score"]
    assert audience["item"].tolist() == np.repeat(["i5", "i80", "i5"], 25).tolist()
    for item, rows in audience[:50].groupby("item"):
        eligible_users = [user for user in USERS if item not in get_user_items(user)]
        assert set(rows["user"]) <= set(eligible_users)
        best = np.sort(any_model.score(eligible_users, item))[::-1][:25]
        np.testing.assert_allclose(rows["score"], best, atol=2e-4)
        np.testing.assert_allclose(any_model.score(rows["user"], item), best, atol=2e-4)
    assert len(any_model.audience("i5", k=10**9)) == len(USERS) - (ORDERS["item"] == "i5").sum()
    assert any_model.audience([]).empty


@pytest.mark.parametrize("item", ["i2", "i82"])
def test_explanation_parts_sum_to_score(any_model, item):
    explanation = any_model.explain("u6", item, dial=0.7)
    assert explanation.score == pytest.approx(any_model.score("u6", item, dial=0.7)[0], abs=1e-4)
    assert sum(explanation.parts.values()) == pytest.approx(explanation.score, abs=1e-3)
    assert explanation.parts["dial"] < 0
    assert set(explanation.items) <= get_user_items("u6")


@pytest.mark.parametrize("cause", ["i1", "i81"])
def test_explanation_ranks_most_influential_item_first(personalised_model, cause):
    basket = ["i0", cause, "i2"]
    explanation = personalised_model.explain(None, "i5", items=basket)
    assert next(iter(explanation.items)) == cause and set(explanation.items) <= set(basket)
    known = personalised_model.explain("u0", "i5", items=[cause])
    assert cause in known.items and set(known.items) <= {cause, *get_user_items("u0")}

    def compute_score(items):
        return personalised_model.recommend_for(items, allow=["i5"])["score"][0]

    assert explanation.items[cause] == pytest.approx(
        compute_score(basket) - compute_score(["i0", "i2"]), abs=1e-3
    )


def test_explain_rejects_unknown_user_without_events(shop_model):
    with pytest.raises(UnknownIdError, match="nobody"):
        shop_model("blend").explain("nobody", "i1")


def test_request_events_extend_stored_history(personalised_model):
    before, clicks = personalised_model.recommend("u0", 88), [f"i{x}" for x in range(1, 40, 4)]
    after = personalised_model.recommend_for(clicks, 88, user="u0")
    assert set(after["item"]) == set(before["item"]) - set(clicks)

    def compute_mean_rank(lists, department):
        lists = lists[~lists["item"].isin(clicks)]
        return np.flatnonzero(get_departments(lists["item"]) == department).mean()

    assert compute_mean_rank(after, 1) < compute_mean_rank(before, 1)
    assert compute_mean_rank(after, 0) < min(
        compute_mean_rank(after, 2), compute_mean_rank(after, 3)
    )
    pd.testing.assert_frame_equal(personalised_model.recommend("u0", 88), before)


def test_empty_events_and_unknown_user_have_no_effect(any_model):
    reference = any_model.recommend("u3").drop(columns="user")
    pd.testing.assert_frame_equal(any_model.recommend_for([], user="u3"), reference)
    pd.testing.assert_frame_equal(
        any_model.recommend_for(["i1"], user="new"), any_model.recommend_for(["i1"])
    )


def test_latest_event_has_highest_recency_weight(shop_model):
    model, clicks = shop_model("blend"), ["i0", "i4", "i8", "i1", "i5", "i9"]

    def compute_recency_weights(clicks):
        queries = model.engine.build_query("u2", clicks).batch
        weights = get_history_weights(queries, model.model.scorer.statistics)
        return pd.Series(weights.recent, model.model.item_ids[queries.positives.items])[clicks]

    assert compute_recency_weights(clicks).diff()[1:].gt(0).all()
    assert compute_recency_weights(clicks[::-1]).diff()[1:].gt(0).all()


def test_dislikes_stay_excluded_with_repeats():
    log = pd.concat(
        [
            ORDERS.assign(event="buy"),
            pd.DataFrame([["u0", "i4", 9999, "hide"]], columns=[*ORDERS, "event"]),
        ]
    )
    model = shop.fit_model("blend", log, repeats=True)
    items = set(model.recommend_for(["i1"], 80, user="u0")["item"])
    assert len(items) == 78 and "i4" not in items


def test_torch_backend_matches_native(shop_model):
    (model := shop_model("blend")).save(file := io.BytesIO())
    reference = Recommender.load(io.BytesIO(file.getvalue()), backend="torch")
    items = ["i1", "i7", "i81"]
    np.testing.assert_allclose(reference.score("u1", items), model.score("u1", items), atol=1e-3)
    for send_request in (
        lambda x: x.recommend("u1", 30),
        lambda x: x.recommend_for([], max_per={"brand": 1}),
    ):
        assert send_request(reference)["item"].tolist() == send_request(model)["item"].tolist()
