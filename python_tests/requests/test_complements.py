"""Complement recommendations, with baskets from order ids or from times."""

import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from processes import run_command

from dclmdb_ext import InputError, Recommender, recommend
from dclmdb_ext.data.baskets import find_baskets
from dclmdb_ext.data.io.order_keys import hash_order_ids

pytestmark = pytest.mark.filterwarnings("ignore:A full fit")


def generate_baskets():
    """Returns three orders per day, each with one of a product's 3 variants and its accessory."""
    rng = np.random.default_rng(0)
    rows = [
        (f"u{order // 9}", item, f"A{order}", order // 3, order)
        for order, kind in enumerate(rng.integers(0, 8, 540))
        for item in (f"main{kind}-{rng.integers(3)}", f"accessory{kind}")
    ]
    log = pd.DataFrame(rows, columns=["user", "item", "order_id", "date", "order"])
    return log.assign(date=pd.Timestamp("2026-01-01") + pd.to_timedelta(log.date, "D"))


def fit_baskets(log, **settings):
    return Recommender("popular", progress=False, **settings).fit(log)


def assert_pairs_are_exact(model):
    """Asserts that only variants co-purchased with the accessory score above their prior."""
    scores, prior = (
        model.recommend_complements(x, 99).set_index("item").score for x in (["accessory3"], [])
    )
    assert set(scores.index[scores > prior[scores.index]]) == {"main3-0", "main3-1", "main3-2"}
    assert scores.index[:3].str.startswith("main3").all()


@pytest.mark.parametrize("source", ["ids", "named ids", "no times", "times", "line ids", "numbers"])
def test_baskets_use_order_ids_and_fall_back_to_timestamps(source):
    log = generate_baskets()
    order, settings = log.pop("order"), {}
    if source in ("times", "line ids"):
        log["date"] += pd.to_timedelta(order % 3 * 3600 + log.index % 2 * 90, "s")
    log = {
        "named ids": log.rename(columns={"order_id": "ticket"}),
        "no times": log.drop(columns="date"),
        "times": log.drop(columns="order_id"),
        "line ids": log.assign(order_id=log.index + 1),
        "numbers": log.drop(columns="order_id").assign(date=order),
    }.get(source, log)
    settings = {"order_column": "ticket"} if source == "named ids" else {}
    fit_baskets(log, **settings).save(file := io.BytesIO())
    assert_pairs_are_exact(Recommender.load(io.BytesIO(file.getvalue())))


def test_same_day_orders_merge_without_order_ids():
    model = fit_baskets(generate_baskets().drop(columns="order"), order_column="none")
    with pytest.raises(AssertionError):
        assert_pairs_are_exact(model)


def test_complements_reject_log_without_baskets():
    log = generate_baskets()[["user", "item"]]
    for rows in (log, log.assign(time=log.index)):
        with pytest.raises(InputError, match="`order_column`"):
            fit_baskets(rows).recommend_complements(["accessory3"])


def test_order_key_hash_depends_only_on_normalized_id():
    keys = [
        hash_order_ids(pa.chunked_array(x)) for x in ([[12, 21], [None]], [["12.0", " 21", "0"]])
    ]
    assert keys[0].tolist() == keys[1].tolist() and keys[0][2] == 0
    assert len(set(hash_order_ids(pa.chunked_array([np.arange(1, 5000)])))) == 4999


def test_complements_reflect_updates_and_deletions():
    model = fit_baskets(generate_baskets().drop(columns="order"))
    users = [f"n{x // 2}" for x in range(40)]
    rows = {"user": users, "item": ["torch", "battery"] * 20, "order_id": [f"B{x}" for x in users]}
    model.update(pd.DataFrame(rows).assign(date=pd.Timestamp("2026-07-01")))
    assert model.recommend_complements(["torch"]).item[0] == "battery"
    assert_pairs_are_exact(model)
    assert "battery" not in set(model.forget(users).recommend_complements(["torch"]).item)


def test_complements_accept_options_rules_and_user(tmp_path, capsys):
    log = generate_baskets().drop(columns="order")
    model = fit_baskets(log).set_rules(deny=["accessory0"])
    basket = ["main3-0", "main0-0"]
    whole = model.recommend_complements(basket, 100, pin=basket, diversity=0.2)
    assert whole.item[0] == "accessory3"
    assert set(whole.item) == set(log.item) - {*basket, "accessory0"}
    page = model.recommend_complements(basket, 5, diversity=0.2, offset=5)
    assert page.item.tolist() == whole.item[5:10].tolist()

    owned = set(log.query("user == 'u1'").item)
    for max_repeats, expected_count in (None, 0), (2, 2):
        listed = model.recommend_complements(basket, 100, user="u1", max_repeats=max_repeats).item
        assert listed.isin(owned).sum() == expected_count and not listed.isin(basket).any()

    model.save(tmp_path)
    flags = "--complements", *basket, "--users", "u1", "--max-repeats", 2, "-k", 100
    assert run_command(recommend, "--model", tmp_path, *flags) == 0
    assert pd.read_csv(io.StringIO(capsys.readouterr().out)).item.tolist() == listed.tolist()


def test_complements_rank_previously_purchased_variant_first():
    log = generate_baskets().drop(columns="order")
    log.loc[(log.user == "u1") & log.item.str.startswith("main"), "item"] = "main3-1"
    log.loc[(log.user == "u2") & log.item.str.startswith("main"), "item"] = "main3-2"
    model = fit_baskets(log, repeats=True)
    firsts = [model.recommend_complements("accessory3", user=x).item[0] for x in ("u1", "u2")]
    assert firsts == ["main3-1", "main3-2"]


def test_find_baskets_keeps_latest_baskets_within_limit():
    model = fit_baskets(generate_baskets().drop(columns="order")).model
    baskets = find_baskets(model.event_log, model.preprocessing, 60)
    assert len(baskets.items.items) == 60 and baskets.ages.max() == 9
