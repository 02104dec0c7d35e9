import numpy as np
import pandas as pd
import pytest
import shop
import torch
from samples import assert_near, generate_trend_log

from dclmdb_ext import InputError, Recommender, measure
from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.evaluation.validation import select_highest_acceptable_dial
from dclmdb_ext.features.neighbours import ItemNeighbours
from dclmdb_ext.methods.blend import Blend
from dclmdb_ext.methods.blend.ranker_training import _compute_gradients, _view_weights
from dclmdb_ext.methods.blend.ranking_data import _sample_candidates
from dclmdb_ext.model.base_scorer import Dial
from dclmdb_ext.model.queries import QueryBatch
from dclmdb_ext.model.vector_index import SearchBackend

FAST_SETTINGS = {"dim": 16, "epochs": 4, "progress": False, "device": "cpu"}


def create_backends():
    return [SearchBackend(RuntimeSettings(backend=name)) for name in ("native", "torch")]


@pytest.fixture(scope="module")
def repeat_model():
    return Recommender(repeats=True, **FAST_SETTINGS).fit(generate_trend_log())


def test_default_blend_beats_softmax_and_trending():
    log = generate_trend_log().sort_values("time").drop_duplicates(["user", "item"])
    past, future = log[: len(log) * 9 // 10], log[len(log) * 9 // 10 :]
    models = [
        Recommender(**FAST_SETTINGS),
        Recommender("softmax", **FAST_SETTINGS),
        Recommender("trending"),
    ]
    hits = [len(model.fit(past).recommend().merge(future)) for model in models]
    assert models[0].metrics["method"] == "blend"
    assert hits[0] > 1.2 * max(hits[1:])


@pytest.mark.parametrize("settings", [{"beta": 0.01}, {"negatives": 2}, {"split": "intervened"}])
def test_dclmdb_settings_select_dclmdb(settings):
    assert (
        Recommender(**FAST_SETTINGS, **settings)
        .fit(generate_trend_log(rows=1500))
        .metrics["method"]
        == "dclmdb"
    )


def test_blend_accepts_settings_of_its_base():
    model = Recommender("blend", base="dclmdb", beta=0.01, **FAST_SETTINGS).fit(
        generate_trend_log(rows=1500)
    )
    assert model.model.settings["beta"] == 0.01 and len(model.recommend(3)) == 10
    with pytest.raises(InputError, match="unknown setting 'beta'"):
        Recommender("blend", beta=0.01)
    with pytest.raises(InputError, match="learns vectors"):
        Recommender("blend", base="popular").fit(generate_trend_log(rows=300))


def test_kernels_match_numpy_reference(repeat_model):
    scorer = repeat_model.model.scorer
    native, reference = (
        QueryBatch.from_users(x, np.arange(40), repeat_model.model.history)
        for x in create_backends()
    )
    native.item_filter = reference.item_filter = np.arange(scorer.item_count) % 7 > 0
    (_, items, features), expected = (
        next(scorer.generate_candidates(x)) for x in (native, reference)
    )
    # Rounding can swap items whose scores are nearly equal.
    assert (items == expected.items).all(1).mean() > 0.9
    assert (items[items >= 0] % 7).all() and features.shape[2] == len(scorer.features)
    np.testing.assert_allclose(features, scorer.compute_features(reference, items), atol=1e-4)
    scores = (scorer.ranker.predict_scores(features, x) for x in create_backends())
    np.testing.assert_allclose(*scores, atol=1e-4)


def test_feature_contributions_sum_to_score(repeat_model):
    scorer, queries = repeat_model.model.scorer, repeat_model.engine.build_batch(np.arange(1))
    features = scorer.compute_features(queries, np.array([[5]]))
    baseline, contributions = scorer.ranker.compute_contributions(features)
    expected = scorer.ranker.predict_scores(features, queries.backend)[0, 0]
    assert baseline + contributions.sum() == pytest.approx(expected, abs=1e-4)


def test_dial_lowers_popularity_and_fallback_is_trending(repeat_model):
    log = generate_trend_log()
    counts, recent = log.item.value_counts(), log[log.time > "2020-03-30"].item.value_counts()
    mean_popularities = [
        counts[repeat_model.recommend(dial=dial).item].mean() for dial in (-1, 0, 1, 2)
    ]
    assert (
        mean_popularities == sorted(mean_popularities, reverse=True)
        and mean_popularities[0] > 2 * mean_popularities[-1]
    )
    assert repeat_model.recommend_for([], k=5).item.isin(recent.index[:15]).all()


def test_neighbour_weights_match_reference():
    positives = InteractionMatrix.from_pairs(
        np.array([0, 0, 1, 1, 1, 2]), np.array([0, 1, 0, 1, 2, 3]), 3
    )
    shared = np.zeros((4, 4))
    shared[0, 1] = shared[1, 0] = 5**-0.5 + 6**-0.5
    shared[:2, 2] = shared[2, :2] = 6**-0.5
    counts = np.array([2, 2, 1, 1])
    expected = shared / counts[:, None] ** 0.8 / counts**0.3
    for backend in create_backends():
        actual = ItemNeighbours.from_positives(positives, 4, backend, 3).to_csr().toarray()
        np.testing.assert_allclose(actual, expected / (expected.sum(1) @ counts / 6), rtol=1e-5)


def test_fit_handles_history_of_100k_items():
    log = generate_trend_log(rows=2000)[["user", "item"]]
    log = pd.concat([log, pd.DataFrame({"user": 999, "item": np.arange(10, 100_010)})])
    model = Recommender(**FAST_SETTINGS | {"dim": 4, "epochs": 1}).fit(log)
    assert len(model.recommend(3)) == 10 and (model.recommend(999).item < 10).all()


def test_ranker_gradient_matches_autograd():
    rng = torch.Generator().manual_seed(0)
    weights, x, offsets, labels = (
        torch.randn(shape, generator=rng) for shape in ((7, 4), (3, 6, 5), (3, 6), (3, 6))
    )
    w = weights.clone().requires_grad_()
    scores = offsets + x @ w[:5, 3] + (x @ w[:5, :3] + w[5, :3]).relu() @ w[6, :3]
    (expected,) = torch.autograd.grad(-(labels * scores.log_softmax(1)).sum(1).mean(), w)
    gradients = torch.zeros_like(weights)
    _compute_gradients(_view_weights(weights), _view_weights(gradients), x, offsets, labels)
    assert_near(gradients, expected)


def test_candidate_sampling_is_unbiased():
    rng = np.random.default_rng(0)
    scores = np.tile(rng.normal(0, 2, 200), (3000, 1))
    columns, probabilities = _sample_candidates(scores, np.zeros(scores.shape, bool), rng)
    totals = (np.exp(np.take_along_axis(scores, columns, 1)) / probabilities).sum(1)
    assert totals.mean() == pytest.approx(np.exp(scores[0]).sum(), rel=0.01)


@pytest.mark.parametrize(("items", "expected_dial"), [(10, 0.0), (100_000, 0.4)])
def test_dial_selection_accounts_for_sampling_error(items, expected_dial):
    noise = np.random.default_rng(0).normal(0, 0.05, (4, items))
    values = noise + np.array([[0.2], [0.2002], [0.1992], [0.19]])
    dials = [Dial(x) for x in (0.0, -0.4, 0.4, 0.8)]
    assert dials[select_highest_acceptable_dial(dials, values)].gamma == expected_dial


def test_ease_weights_match_per_item_regression():
    model = Recommender("ease", l2=7.0, dial=0, progress=False).fit(generate_trend_log(40, 12, 200))
    x = model.model.history.positives.to_csr(model.model.shape[1]).toarray().astype(float)
    expected = np.linalg.solve(
        x[:, 1:].T @ x[:, 1:] + 7 * np.eye(x.shape[1] - 1), x[:, 1:].T @ x[:, 0]
    )
    np.testing.assert_allclose(
        model.model.scorer.similarities.weights[:, 0], [0, *expected], atol=1e-5
    )


@pytest.mark.parametrize("method", ["blend", "ease", "itemknn", "als", "trending"])
def test_sparse_log_accuracy_is_near_popularity_baseline(method):
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"user": rng.integers(3000, size=7000), "item": rng.zipf(1.2, 7000) % 1200})
    gain = Recommender(method, progress=False).fit(log).metrics["gains"]["validation"]["popular"]
    assert gain["model"] > 0.85 * gain["baseline"]


@pytest.mark.parametrize("method", ["blend", "ease", "itemknn", "als"])
def test_small_validation_set_does_not_cause_overfitting(method):
    rng, probabilities = np.random.default_rng(0), np.arange(1, 401) ** -0.7
    past, future = (
        pd.DataFrame(
            {
                "user": rng.integers(300, size=n),
                "item": rng.choice(400, n, p=probabilities / probabilities.sum()),
            }
        )
        for n in (500, 20_000)
    )
    model, popular = (Recommender(x, progress=False).fit(past) for x in (method, "popular"))
    table = measure(model.recommend(k=20), future, past, k=20, against=popular.recommend(k=20))
    assert table.loc["recall@20", "value"] > 0.8 * table.loc["recall@20", "against"]


@pytest.mark.parametrize("as_counts", [False, True])
def test_repeat_items_are_recommended_for_untimed_log(as_counts):
    rng = np.random.default_rng(0)
    users, favourites = rng.integers(200, size=4000), rng.integers(300, size=(200, 4))
    repeat_items = favourites[users, rng.integers(4, size=4000)]
    items = np.where(rng.random(4000) < 0.7, repeat_items, rng.integers(300, size=4000))
    log = pd.DataFrame({"user": users, "item": items})
    log = log.value_counts().reset_index() if as_counts else log
    lists = Recommender(repeats=True, **FAST_SETTINGS).fit(log).recommend(k=4)
    assert (favourites[lists.user] == lists.item.to_numpy()[:, None]).any(1).mean() > 0.6


@pytest.mark.parametrize("variant", ["given", "given with no times", "1970", "blank"])
def test_trend_is_robust_to_explicit_validation_and_invalid_times(variant):
    log = generate_trend_log().sort_values("time", ignore_index=True)
    past, future = log[:8400].copy(), log[8400:]
    clean, later = Recommender(**FAST_SETTINGS).fit(past), None
    if variant.startswith("given"):
        past, later = past[:7500], past[7500:][["user", "item", "time"][: 2 + (variant == "given")]]
    else:
        past.loc[5, "time"] = pd.Timestamp(0) if variant == "1970" else pd.NaT
    models = clean, Recommender(**FAST_SETTINGS).fit(past, later)
    hits = [len(model.recommend(dial=0).merge(future)) for model in models]
    assert hits[1] > 0.85 * hits[0]


def test_dial_stays_zero_without_validation_hits():
    assert select_highest_acceptable_dial([Dial(0), Dial(1)], np.zeros((2, 50))) == 0


@pytest.mark.parametrize("has_times", [True, False])
def test_ranker_trains_on_short_histories_when_log_has_none(monkeypatch, has_times):
    lengths, train_ranker = [], Blend.train_ranker

    def record_history_lengths(self, datasets, features, job):
        column = [feature.name for feature in features].index("history_length")
        lengths.append(np.concatenate([np.expm1(x.features[:, 0, column]) for x in datasets]))
        return train_ranker(self, datasets, features, job)

    monkeypatch.setattr(Blend, "train_ranker", record_history_lengths)
    log = shop.generate_orders()
    Recommender(sequence=False, **FAST_SETTINGS).fit(log if has_times else log[["user", "item"]])
    assert set(lengths[-1].round()) >= {1, 2}
    assert 0.03 < (lengths[-1] < 3.5).mean() < 0.3
