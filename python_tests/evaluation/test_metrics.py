import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import build_evaluator, evaluate_scorer, generate_skewed_matrix, to_interaction_matrix
from scipy.sparse import csr_array

from dclmdb_ext.evaluation import list_evaluator
from dclmdb_ext.evaluation.validation import Validator
from dclmdb_ext.model.base_scorer import Dial
from dclmdb_ext.model.scorer import Scorer
from dclmdb_ext.retrieval.popularity import PopularityScorer, select_top_unexcluded


def build_matrix(rows, items=5):
    return csr_array([[item in row for item in range(items)] for row in rows])


def compute_popularity(train):
    return train.sum(0).astype("f")


def build_scorer(scores, train):
    scores = np.asarray(scores, "f")
    items = np.eye(scores.shape[1], dtype="f")
    return Scorer(
        users=scores, items=items, prior=items[0] * 0, popularity=compute_popularity(train)
    )


@pytest.fixture
def reference_result(device, backend):
    """Evaluates fixed scores for two test users.

    Their top-2 items are [2, 3] and [4, 3] by score, and [1, 2] and [2, 3] by popularity.
    """
    train, test = build_matrix([{0}, {0, 1}, {0, 1, 2}]), build_matrix([{1, 3, 4}, {4}, set()])
    scores = [[9, 1, 5, 4, 2], [9, 9, 1, 2, 3], [0, 0, 0, 0, 0]]
    return evaluate_scorer(
        build_scorer(scores, train), train, test, [2, 50], device=str(device), backend=backend
    )


def test_accuracy_matches_reference_values(reference_result):
    second_rank_discount = 1 / math.log2(3)
    expected = {
        "recall@2": (1 / 3 + 1) / 2,
        "hr@2": 1,
        "ndcg@2": (second_rank_discount / (1 + second_rank_discount) + 1) / 2,
        "precision@2": 1 / 2,
        "mrr@2": (1 / 2 + 1) / 2,
        "map@2": (1 / 2 / 2 + 1) / 2,
        "iou@2": 1 / 3,
        "recall@50": 1,
        "iou@50": 1,
        # Test items 1, 3 and 4 have 3, 1 and 2 interactions in total, so their inverse-popularity
        # weights are 1/3, 1 and 1/2, capped at the 90th percentile, 0.9.
        "balanced_recall@2": (0.9 / (1 / 3 + 0.9 + 1 / 2) + 1) / 2,
    }
    summary = reference_result.compute_summary("held-out")
    assert {name: summary[name] for name in expected} == pytest.approx(expected)


def test_exposure_matches_reference_values(reference_result):
    # Items 0 to 4 occur in 0, 0, 1, 2 and 1 top-2 lists, and have training popularity 3, 2, 1, 0
    # and 0.
    expected = {
        "coverage@2": 3 / 5,
        "gini@2": (0 * 1 + 2 * 1 + 4 * 2) / (5 * 4),
        "mean_popularity@2": 1 / 4,
        "head_recall@2": None,
        "middle_recall@2": 0,
        "tail_recall@2": 2 / 3,
        "tail_share@2": 1,
        "cold_share": 3 / 4,
        "known_item_recall@2": 0,
        "new_item_recall@2": (1 / 2 + 1) / 2,
    }
    assert {name: reference_result.aggregates[name] for name in expected} == pytest.approx(expected)


def test_average_all_counts_users_without_held_out_items_as_zero(reference_result):
    summary = reference_result.compute_summary("all")
    assert (summary["recall@2"], summary["hr@2"]) == pytest.approx((4 / 9, 2 / 3))
    assert summary["iou@2"] == pytest.approx(1 / 3)


def test_ties_are_broken_by_item_index(device, backend):
    train, test = build_matrix([{0}, {0}]), build_matrix([{1}, {4}])
    result = evaluate_scorer(build_scorer(np.zeros((2, 5)), train), train, test, [1])
    assert result.per_user["recall@1"].tolist() == [1, 0]


@given(seed=st.integers(0, 1000), k=st.integers(1, 60))
def test_per_user_metrics_match_trec_eval(device, seed, k):
    pytrec_eval = pytest.importorskip("pytrec_eval")
    train = generate_skewed_matrix(seed=seed)
    test = csr_array(generate_skewed_matrix(seed=seed + 1).toarray() & ~train.toarray())
    scores = np.random.default_rng(seed).permutation(60 * 45).reshape(60, 45)
    actual = evaluate_scorer(build_scorer(scores, train), train, test, [k]).per_user

    def convert_to_dict(keep, values):
        return {
            f"{user}": {f"{item}": int(values[user, item]) for item in np.flatnonzero(row)}
            for user, row in enumerate(keep)
            if row.any()
        }

    names = {"recall": "recall", "ndcg": "ndcg_cut", "hr": "success", "precision": "P"}
    trec_evaluator = pytrec_eval.RelevanceEvaluator(
        convert_to_dict(test.toarray(), test.toarray()), {f"{name}.{k}" for name in names.values()}
    )
    trec_results = trec_evaluator.evaluate(convert_to_dict(~train.toarray(), scores))
    for name, trec_name in names.items():
        expected = [
            trec_results[user][f"{trec_name}_{k}"] for user in sorted(trec_results, key=int)
        ]
        assert actual[f"{name}@{k}"].tolist() == pytest.approx(expected)


def test_popularity_baseline_has_iou_one_at_any_batch_size(device, monkeypatch):
    train = generate_skewed_matrix(items=300, density=0.03)
    test = csr_array(generate_skewed_matrix(items=300, seed=1).toarray() & ~train.toarray())
    popular = PopularityScorer.from_popularity(compute_popularity(train))
    single_batch = evaluate_scorer(popular, train, test, [5]).compute_summary("all")
    monkeypatch.setattr(list_evaluator, "MAX_BATCH_ENTRIES", 35)
    assert evaluate_scorer(popular, train, test, [5]).compute_summary("all") == pytest.approx(
        single_batch
    )
    assert single_batch["iou@5"] == 1


@pytest.mark.parametrize("direction", [-1, 1])
def test_selected_dial_depends_on_validation_item_popularity(device, direction):
    train = generate_skewed_matrix(200, 100)
    popularity = compute_popularity(train)
    favoured = direction * popularity <= np.quantile(direction * popularity, 0.15)
    validation = csr_array(favoured & ~train.toarray())
    scorer = build_scorer(torch.randn(200, 100), train)
    validator = Validator(
        build_evaluator(train, validation, device=str(device)), 100, "logged", None
    )
    assert direction * validator.select_dial(scorer)[0].gamma >= 1


def test_user_sample_is_scaled_to_population():
    # Item 0 ranks first for every user, and is the test item of half of the users.
    train = csr_array(np.tile([False, False, True], (400, 1)))
    test = csr_array(np.tile([[True, False, False], [False] * 3], (200, 1)))
    result = evaluate_scorer(
        build_scorer(np.zeros((400, 3)), train), train, test, [1], most_users=50
    )
    metrics = result.compute_summary("all")
    assert (metrics["users"], metrics["recall@1"], metrics["tail_recall@1"]) == (50, 0.5, 1)


def test_goal_both_is_geometric_mean_of_two_recalls():
    train, validation = (
        generate_skewed_matrix(200, 100),
        csr_array(generate_skewed_matrix(200, 100, seed=1) > generate_skewed_matrix(200, 100)),
    )
    scorer = build_scorer(torch.randn(200, 100), train)
    metrics = evaluate_scorer(scorer, train, validation, [20]).compute_summary()
    logged, balanced, both = (
        Validator(build_evaluator(train, validation), 999, goal, Dial())(scorer)
        for goal in ("logged", "balanced", "both")
    )
    assert (logged, balanced) == pytest.approx(
        (metrics["recall@20"], metrics["balanced_recall@20"])
    )
    assert both == pytest.approx(math.sqrt(logged * balanced))


@given(seed=st.integers(0, 1000), k=st.integers(1, 50))
def test_shared_ranking_omits_excluded_items_of_each_user(seed, k):
    rng, excluded = np.random.default_rng(seed), generate_skewed_matrix(9, 45, 0.5, seed)
    scores = np.where(rng.random(45) < 0.3, -np.inf, rng.integers(5, size=45)).astype("f")
    for row, actual in zip(
        excluded.toarray(),
        select_top_unexcluded(scores, to_interaction_matrix(excluded), k)[1],
        strict=True,
    ):
        expected = [
            i for i in np.argsort(-scores, kind="stable") if not row[i] and scores[i] > -np.inf
        ]
        assert actual.tolist() == (expected + [-1] * k)[:k]
