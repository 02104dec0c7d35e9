"""Sampled lists, their propensities, the impression log and A/B splits."""

import collections
import json

import numpy as np
import pytest
import shop
from live_requests import get_list, post_events
from servers import serve_model, wait_until

from dclmdb_ext import abtest, estimate, serve
from dclmdb_ext.experiments.ab_test import assign_variant
from dclmdb_ext.inference.engine import InferenceEngine
from dclmdb_ext.inference.exploration import ItemDistribution, sample_list
from dclmdb_ext.inference.explored_lists import ListExplorer
from dclmdb_ext.inference.options import parse_options
from dclmdb_ext.pipeline.live_learning import read_live_data


@pytest.mark.parametrize(("fixed_count", "max_draw_count"), [(0, None), (1, 1)])
def test_propensities_match_empirical_inclusion_frequencies(fixed_count, max_draw_count):
    rng, list_count = np.random.default_rng(0), 6000
    distribution = ItemDistribution(np.arange(12)[::-1] ** 2, np.arange(12) != 7)
    counts, propensities = collections.Counter(), {}
    for _ in range(list_count):
        arguments = distribution, np.array([5, 8]), rng, fixed_count, max_draw_count
        sample = sample_list(np.arange(7), 4, 0.6, *arguments)
        assert len(set(sample.items)) == 4 and ((sample.items >= 4) == sample.is_explored).all()
        counts.update(sample.items)
        propensities |= zip(sample.items, sample.propensities, strict=True)
    assert set(counts) == set(range(12)) - {5, 7, 8}
    assert sum(propensities.values()) == pytest.approx(4)
    for item, expected in propensities.items():
        error = (expected * (1 - expected) / list_count) ** 0.5
        assert counts[item] / list_count == pytest.approx(expected, abs=4 * error)
    assert propensities[11] > propensities[9]


def test_sampled_lists_respect_request_options(shop_model):
    engine = InferenceEngine(shop_model.model, shop_model.runtime)
    options = {"where": {"category": ["tea", "toys"]}, "deny": ["i80"], "pin": ["i84"]}
    options = parse_options(options | {"max_per": {"brand": 2}})
    query, explorer = engine.build_query("u0", ["i2"]), ListExplorer(engine)
    own_items = set(engine.item_ids[query.batch.history.excluded_items.items])
    rng, listed = np.random.default_rng(0), set()
    for _ in range(150):
        items = engine.item_ids[explorer.build_list(query, 6, options, 0.5, rng).sample.items]
        assert items[0] == "i84" and len(set(items)) == 6
        assert max(collections.Counter(int(x[1:]) % 5 for x in items).values()) <= 2
        listed.update(items)
    assert set(shop.get_departments(listed)) == {0, 2} and len(listed) > 12
    assert listed.isdisjoint({"i80", "i2", *own_items})
    page = explorer.build_list(query, 6, options | {"offset": 0}, 1, rng)
    assert not page.sample.is_explored.any()


def test_impression_log_supports_ab_test_and_off_policy_estimate(run_directory, tmp_path, capsys):
    """Users click on the items of their own department, which only the control model predicts."""
    popular = shop.fit_model("popular", shop.generate_orders())
    popular.save(challenger := tmp_path / "popular.safetensors")
    users, responses = [f"u{x}" for x in range(100)] * 4, []
    with serve_model(run_directory, "--exploration", "0.5", "--challenger", challenger) as server:
        for user in users:
            responses.append(server.http.get(f"/recommend?user={user}&k=3").json())
        for user, response in zip(users, responses, strict=True):
            is_liked = shop.get_departments(response["items"]) == shop.get_departments([user])
            fields = {"user": user, "request_id": response["request_id"]}
            post_events(
                server, *({"item": x, **fields} for x in np.array(response["items"])[is_liked])
            )
    variants = [assign_variant(challenger.name, user, 0.5) for user in users]
    assert [response["variant"] for response in responses] == variants
    assert len({(x["variant"], x["version"]) for x in responses}) == 2
    logged = read_live_data(run_directory / "model.safetensors", None, max_list_count=None).lists
    fields = [(x["request_id"], x["items"], x["explored"]) for x in responses]
    assert [(x.request_id, x.items, x.explored) for x in logged] == fields

    assert abtest.main(["--model", str(run_directory), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["user_counts"]["control"] == variants.count("control") / 4
    assert report["metrics"]["clicks per impression"]["high"] < -0.1

    lists = popular.recommend(users[:100], k=3)
    truth = np.mean(shop.get_departments(lists["item"]) == shop.get_departments(lists["user"]))
    assert (
        estimate.main(["--model", str(challenger), "--database", str(run_directory), "--json"]) == 0
    )
    result = json.loads(capsys.readouterr().out)
    assert result["lists"] == 400 and result["logged"]["low"] > truth
    for name in ("snips", "doubly_robust"):
        assert result[name]["low"] < truth < result[name]["high"] < result[name]["low"] + 0.4

    assert abtest.main(["--model", str(run_directory)]) == 0
    assert estimate.main(["--model", str(run_directory)]) == 0
    assert "effective sample size" in capsys.readouterr().out


def test_frequency_cap_excludes_item_until_impressions_expire(run_directory):
    def count_lists():
        return len(
            read_live_data(run_directory / "model.safetensors", None, max_list_count=None).lists
        )

    with serve_model(run_directory, "--max-impressions", "2", "--retention", "2s") as server:
        post_events(server, {"user": "u2", "item": "i1"})  # creates the event store
        first = get_list(server, "u1")["items"]
        assert get_list(server, "u1")["items"] == first
        wait_until(lambda: set(get_list(server, "u1")["items"]).isdisjoint(first))
        assert get_list(server, "u1", pin=first[3])["items"][0] == first[3]
        wait_until(lambda: count_lists() == 0)
        wait_until(lambda: get_list(server, "u1", k=1)["items"] == first[:1])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--exploration 1.5", "--exploration must be from 0 to 1"),
        ("--exploration nan", "--exploration must be from 0 to 1"),
        ("--retention 7d", "--retention has no effect"),
        ("--exploration 0.1 --retention 7", "such as 7d"),
        ("--challenger-share 0.1", "without --challenger"),
        ("--database sqlite://", "PostgreSQL or a SQLite file"),
    ],
)
def test_invalid_serve_flags_exit_with_descriptive_error(run_directory, flags, cause, capsys):
    assert serve.main(["--model", str(run_directory), "--port", "0", *flags.split()]) == 2
    assert cause in capsys.readouterr().err
