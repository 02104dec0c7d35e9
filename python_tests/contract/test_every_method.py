"""The contract of every method. The tests are parametrised over the method registry."""

import copy
import functools
import io

import numpy as np
import pandas as pd
import pytest
import torch
from interrupting import patch_checkpoint_interrupt
from pandas.testing import assert_frame_equal
from processes import run_command
from samples import generate_clustered_split

from dclmdb_ext import InputError, Recommender, train
from dclmdb_ext.methods import METHODS, find_method

ITEM_COUNT, USERS = 80, ["u0", "u1", "u2"]
# `repeat` is unpersonalised here because the test log has no repeated (user, item) pairs.
UNPERSONALISED = {"popular", "trending", "repeat"}
REQUIRED_SETTINGS = {"cause": {"split": "intervened", "refit": True}}  # needs intervened data
ITERATIVE_METHODS = [
    name for name, method in METHODS.items() if "patience" in method.get_setting_names({})
]


@pytest.fixture(params=sorted(METHODS))
def name(request):
    if request.param == "als":
        pytest.importorskip("implicit")
    return request.param


@functools.cache
def generate_log():
    """Returns a log with four user and item clusters, and uneven item popularity."""
    rng, (users, items) = np.random.default_rng(0), (sum(generate_clustered_split()) != 0).nonzero()
    mask = rng.random(len(items)) < 1 - items / (1.5 * ITEM_COUNT)
    users, items = users[mask], items[mask]
    columns = {"user": [f"u{x}" for x in users], "item": items, "time": rng.permutation(len(users))}
    return pd.DataFrame(columns)


def get_fast_settings(name):
    """Returns small values of `epochs` and `dim`, if the method has those settings."""
    names = find_method(name).get_setting_names({})
    values = {setting: x for setting, x in {"epochs": 3, "dim": 16}.items() if setting in names}
    return values | REQUIRED_SETTINGS.get(name, {})


def fit_model(name, **settings):
    return Recommender(
        name, progress=False, **get_fast_settings(name) | {"device": "cpu"} | settings
    ).fit(generate_log())


fit_cached = functools.cache(fit_model)


@functools.cache
def fit_with_defaults(name):
    return Recommender(name, progress=False, device="cpu", **REQUIRED_SETTINGS.get(name, {})).fit(
        generate_log()
    )


def collect_recommendations(model):
    lists = model.recommend(k=5), model.recommend(USERS, dial=1), model.recommend_for([0, 4, 8])
    return pd.concat(lists)


def compute_cluster_accuracy(lists):
    return (lists["user"].str[1:].astype(int) % 4 == lists["item"] % 4).mean()


def test_default_settings_learn_clusters(name):
    lists = fit_with_defaults(name).recommend(k=3)
    assert len(lists) == 3 * generate_log()["user"].nunique()
    assert np.isfinite(lists["score"]).all()
    # Random recommendations have a cluster accuracy below 0.25.
    assert name in UNPERSONALISED or compute_cluster_accuracy(lists) > 0.8


def test_unknown_setting_is_rejected(name):
    with pytest.raises(InputError, match="unknown setting 'colour'"):
        Recommender(name, colour=1)


def test_results_ignore_global_seed_and_dtype(name):
    expected = collect_recommendations(fit_cached(name))
    torch.manual_seed(1), np.random.seed(1)
    torch.set_default_dtype(torch.float64)
    try:
        actual = collect_recommendations(fit_model(name))
    finally:
        torch.set_default_dtype(torch.float32)
    assert_frame_equal(actual, expected, check_exact=True)


def test_save_and_load_preserve_recommendations(name):
    fit_cached(name).save(file := io.BytesIO())
    loaded = Recommender.load(io.BytesIO(file.getvalue()))
    assert_frame_equal(
        collect_recommendations(loaded), collect_recommendations(fit_cached(name)), check_exact=True
    )


@pytest.mark.parametrize("name", ITERATIVE_METHODS)
def test_resume_is_bitwise_identical(name, tmp_path, monkeypatch):
    generate_log().to_csv(data := tmp_path / "log.csv", index=False)
    monkeypatch.setattr("dclmdb_ext.reporting.report.render_report", lambda *_, **__: "")
    flags = ["--data", data, "--method", name, "--no-progress", "--checkpoint-seconds", 0]
    flags += [
        f"--{setting}={x}".removesuffix("=True") for setting, x in get_fast_settings(name).items()
    ]
    with patch_checkpoint_interrupt(2):
        assert run_command(train, *flags, "--out", tmp_path / "resumed") == 130
    assert list(tmp_path.glob("resumed/.unfinished/*.safetensors"))
    assert run_command(train, "--resume", "--out", tmp_path / "resumed") == 0
    assert run_command(train, *flags, "--out", tmp_path / "uninterrupted") == 0
    resumed, uninterrupted = (
        tmp_path / directory / "model.safetensors" for directory in ("resumed", "uninterrupted")
    )
    assert resumed.read_bytes() == uninterrupted.read_bytes()


@pytest.mark.parametrize("k", [1, 7, ITEM_COUNT, 10**6])
def test_any_k_returns_sorted_unseen_items(name, k):
    for user in USERS:
        seen, lists = (
            set(generate_log()["item"][generate_log()["user"] == user]),
            fit_cached(name).recommend(user, k),
        )
        assert lists["rank"].tolist() == list(range(1, min(k, ITEM_COUNT - len(seen)) + 1))
        assert lists["item"].is_unique
        assert not seen & set(lists["item"])
        assert lists["score"].is_monotonic_decreasing
        items, scores = fit_cached(name).recommend(user, k, as_frame=False)
        assert items.tolist() == lists["item"].tolist()
        np.testing.assert_allclose(scores, lists["score"], rtol=1e-5, atol=1e-5)


def test_allow_and_deny_filter_items(name):
    model = fit_cached(name)
    ranked = model.recommend("u0", ITEM_COUNT)["item"].tolist()
    denied = model.recommend("u0", 5, deny=ranked[:3])["item"]
    assert len(denied) == 5
    assert not set(denied) & set(ranked[:3])
    allowed = model.recommend("u0", 5, allow=ranked[-4:], deny=ranked[-1:])["item"]
    assert set(allowed) == set(ranked[-4:-1])
    assert set(model.recommend_for([0, 4], allow=[0, 1, 2], deny=[2])["item"]) == {1}


def test_higher_dial_lowers_mean_popularity(name):
    counts = generate_log()["item"].value_counts()
    low, high = (counts[fit_cached(name).recommend(k=5, dial=x)["item"]].mean() for x in (-3, 3))
    assert high < low


def test_cold_start_users_use_fold_in_or_fallback(name):
    model, history = fit_with_defaults(name), [1, 5, 9, 13, 17]
    items = model.recommend_for(history, 5)["item"]
    assert len(items) == 5
    assert not set(items) & set(history)
    assert name in UNPERSONALISED or (items % 4 == 1).mean() >= 0.8
    fallback = model.recommend("nobody", 5, unknown="popular")["item"].tolist()
    assert len(fallback) == 5
    assert fallback == model.recommend_for([], 5)["item"].tolist()


def assert_lists_overlap(model, other):
    """Asserts that two recommendation tables share over 90% of their (user, item) pairs.

    Rounding differs between devices and backends, and can swap items whose scores are close.
    """
    first, second = (set(zip(x["user"], x["item"], strict=True)) for x in (model, other))
    assert len(first & second) > 0.9 * len(first)


def test_torch_backend_matches_native(name):
    model = fit_model(name, backend="torch")
    assert model.metrics["backend"] == "torch"
    assert_lists_overlap(model.recommend(dial=0), fit_cached(name).recommend(dial=0))


def test_model_from_any_device_loads_on_cpu(name, device):
    model = fit_cached(name) if device.type == "cpu" else fit_model(name, device=device)
    assert torch.device(model.metrics["device"]).type == device.type
    model.save(file := io.BytesIO())
    on_cpu = Recommender.load(io.BytesIO(file.getvalue()), device="cpu")
    assert_lists_overlap(model.recommend(), on_cpu.recommend())
    assert len(model.recommend_for([0, 4, 8], 5)) == 5


def test_method_supports_catalogue_update_and_explanation(name):
    model = copy.copy(fit_with_defaults(name))
    groups = pd.DataFrame({"item": range(88), "group": np.arange(88) % 4})
    batch = pd.DataFrame(
        {"user": "new", "item": [1, 5, 9, 13, 17, 81], "time": len(generate_log())}
    )
    model.update(batch, items=groups).forget("u4")
    lists = model.recommend(["u0", "new"], k=88)
    assert set(range(82, 88)) <= set(lists["item"])
    np.testing.assert_allclose(model.score(lists["user"], lists["item"]), lists["score"], atol=1e-3)
    assert name in UNPERSONALISED or (model.recommend("new", 3)["item"] % 4 == 1).sum() >= 2
    actual = model.explain("new", 21)
    assert sum(actual.parts.values()) == pytest.approx(actual.score, abs=1e-3)
