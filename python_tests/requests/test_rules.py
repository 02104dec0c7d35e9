"""Persistent business rules, discontinued items, and detection of fee items such as postage."""

import numpy as np
import pandas as pd
import pytest
import shop
from processes import run_command

from dclmdb_ext import InputError, Recommender, recommend, train, update
from dclmdb_ext.cli import rollback

pytestmark = pytest.mark.filterwarnings("ignore:A full fit")
RULES = """deny = ["i1", "i2"]
[where]
in_stock = true
added = { lte = 2026-03-20 }
"""
EXCLUDED_ITEMS = {f"i{x}" for x in range(88) if x in (1, 2) or x % 7 == 0 or x > 78}


def find_eligible_items(model):
    return set(model.recommend_for([], 100).item)


def test_rules_apply_to_every_request_type_and_override_options(fit_shop):
    model = fit_shop("blend").set_rules(deny=["i1", "i2"], where={"in_stock": ["yes"]})
    excluded = {"i1", "i2", *(f"i{x}" for x in range(0, 88, 7))}
    widening = {"allow": ["i1", "i7", "i83"], "pin": ["i1"], "where": {"in_stock": ["no", "yes"]}}
    for options in ({}, widening, {"boost": [{"items": ["i1"], "factor": 1e9}]}):
        for listed in (
            model.recommend(k=88, **options).item,
            model.recommend("u1", 88, as_frame=False, **options)[0],
            model.recommend_for(["i5"], 88, **options).item,
            model.recommend_for([], 88, **options).item,
            model.similar_items(["i5"], 88, **options).item,
            model.similar_items("i5", 88, as_frame=False, **options)[0],
        ):
            assert "i83" in set(listed) and not set(listed) & excluded
    assert model.audience("i1").empty and len(model.audience("i5"))
    assert len(find_eligible_items(model.set_rules())) == 88


def test_boost_rule_is_included_in_scores_and_explanations(fit_shop):
    model = fit_shop("blend")
    plain_score = model.score("u1", "i82")[0]
    model.set_rules(boost=[{"items": ["i82"], "factor": 1e6}])
    first, explanation = model.recommend("u1").iloc[0], model.explain("u1", "i82")
    assert first["item"] == "i82"
    for score in (first.score, model.score("u1", "i82")[0], sum(explanation.parts.values())):
        assert score == pytest.approx(plain_score + np.log(1e6), abs=1e-3)


def test_invalid_rules_raise_and_preserve_existing_rules(fit_shop, catalogue):
    model = fit_shop("popular").set_rules(where={"price": {"lt": 20}})
    for rules, message in ({"pin": ["i1"]}, "`pin`"), ({"where": {"colour": "red"}}, "'colour'"):
        with pytest.raises(InputError, match=message):
            model.set_rules(**rules)
    with pytest.raises(InputError, match=r"standing rule where .* 'price'"):
        model.update(items=catalogue.assign(price="ask"))
    with pytest.raises(InputError, match=r"standing rule where .* 'price'"):
        model.fit(shop.generate_orders())
    assert model.rules == {"where": {"price": {"lt": 20}}}
    with pytest.warns(UserWarning, match="unknown so far, such as 'later'"):
        model.set_rules(deny=["later"])


def test_rules_persist_across_save_update_and_refit(fit_shop, catalogue, tmp_path):
    model = fit_shop("popular").set_rules(deny=["i1"])
    model.save(tmp_path)
    model = Recommender.load(tmp_path, progress=False)
    model.update(pd.DataFrame({"user": ["x"], "item": "i1", "time": 5000})).forget(["u1"])
    assert "i1" not in find_eligible_items(model)
    assert "i1" not in find_eligible_items(model.fit(shop.generate_orders()))
    shop.fit_model("popular", shop.generate_orders()).save(tmp_path)
    assert Recommender.load(tmp_path).rules == {"deny": ["i1"]}
    Recommender.load(tmp_path).set_rules().save(tmp_path)
    assert "i1" in find_eligible_items(Recommender.load(tmp_path))


def test_cli_sets_preserves_and_replaces_rules(catalogue, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("dclmdb_ext.reporting.report.render_report", lambda *_: "")
    shop.generate_orders().to_csv("log.csv", index=False)
    catalogue.to_csv("items.csv", index=False)
    (tmp_path / "rules.toml").write_text(RULES, "utf-8-sig")
    fit_flags = "--data", "log.csv", "--method", "popular", "--out", "run", "--overwrite"

    def find_excluded_items():
        return set(catalogue.sku) - find_eligible_items(Recommender.load("run"))

    assert run_command(train, *fit_flags, "--items", "items.csv", "--rules", "rules.toml") == 0
    assert find_excluded_items() == EXCLUDED_ITEMS
    assert run_command(train, *fit_flags, "--items", "items.csv") == 0
    assert find_excluded_items() == EXCLUDED_ITEMS
    assert run_command(train, *fit_flags) == 2
    assert "or replace the --rules" in capsys.readouterr().err

    for text, message in ("deny = ", "rules.toml: Invalid value"), ("denny = []", "'denny'"):
        (tmp_path / "rules.toml").write_text(text)
        assert run_command(update, "--model", "run", "--rules", "rules.toml") == 2
        assert message in capsys.readouterr().err
    (tmp_path / "rules.toml").write_text('deny = "i3"')
    assert run_command(update, "--model", "run", "--rules", "rules.toml") == 0
    assert run_command(rollback, "--model", "run") == 0
    assert find_excluded_items() == {"i3"}

    catalogue[10:].to_csv("items.csv", index=False)
    assert run_command(update, "--model", "run", "--items", "items.csv", "--items-complete") == 0
    assert run_command(train, *fit_flags, "--items", "items.csv") == 0
    assert find_excluded_items() == set(catalogue.sku[:10])

    assert run_command(recommend, "--model", "run", "--out", "lists.parquet") == 0
    assert set(pd.read_parquet("lists.parquet").version) == {Recommender.load("run").version}


def test_complete_catalogue_excludes_missing_items_until_relisted(catalogue):
    model = Recommender("itemknn", progress=False, **shop.METHODS["itemknn"])
    model.fit(shop.generate_orders(), items=catalogue[5:], items_complete=True)
    assert find_eligible_items(model) == set(catalogue.sku[5:])
    assert len(model.similar_items("i0")) == 10  # a retired item is still a valid query
    assert find_eligible_items(model.update(items=catalogue[:8])) == set(catalogue.sku[5:])
    model.update(items=catalogue[2:85], items_complete=True)
    assert find_eligible_items(model) == set(catalogue.sku[2:85])
    with pytest.raises(InputError, match="`items_complete` needs"):
        model.update(shop.generate_orders(), items_complete=True)


@pytest.mark.parametrize(
    ("orders_per_user", "payer_count", "settings", "group"),
    [
        (4, 15, {}, "of its 15 regular buyers"),
        (1, 40, {"context_columns": ["country"]}, "the orders from 'DE'"),
        (1, 200, {}, "100% of all orders"),
        (4, 0, {}, None),
    ],
)
def test_fit_reports_fee_like_items(orders_per_user, payer_count, settings, group):
    rng = np.random.default_rng(0)
    rows = [
        (user, item, f"{user}-{order}", "DE" if user < payer_count else "UK")
        for user in range(200)
        for order in range(orders_per_user)
        for item in [*map(str, rng.zipf(1.1, 4) % 60), *["POST"] * (user < payer_count)]
    ]
    log = pd.DataFrame(rows, columns=["user", "item", "order_id", "country"])
    model = Recommender("popular", progress=False, **settings).fit(log)
    notes = [note for note in model.notes if "looks like a fee" in note]
    assert len(notes) == bool(group)
    if group:
        assert group in notes[0] and 'set_rules(deny=["POST"])' in notes[0]
        assert not [x for x in model.fit(log, rules={"deny": "POST"}).notes if "a fee" in x]
