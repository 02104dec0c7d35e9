import numpy as np
import pandas as pd
import pytest
import torch
from samples import generate_clustered_split
from scipy.sparse import coo_array, csr_array

from dclmdb_ext import Recommender
from dclmdb_ext.inference import engine


def fit_model(data, validation=None, **settings):
    settings = {"method": "dclmdb", "dim": 16, "epochs": 20, "progress": False} | settings
    return Recommender(**settings).fit(data, validation)


@pytest.fixture(scope="module")
def log():
    users, items = (sum(generate_clustered_split()) != 0).nonzero()
    ratings = np.where(np.arange(len(users)) % 9 == 0, 1, 5)
    names = {"user": [f"u{user}" for user in users], "item": 1000 + items * 7}
    return pd.DataFrame(names | {"rating": ratings})


@pytest.fixture(scope="module")
def model(log):
    return fit_model(log)


def compute_expected_lists(model, log, k, dial=None):
    users, user_vectors, items, item_vectors = model.vectors(dial)
    scores = pd.DataFrame(user_vectors @ item_vectors.T, users, items).stack()
    unseen = scores.drop(list(zip(log["user"], log["item"], strict=True)))
    return unseen.groupby(level=0, sort=False, group_keys=False).nlargest(k)


@pytest.mark.parametrize("dial", [None, 0, 2.5])
def test_lists_match_exported_vectors_and_exclude_history(model, log, dial):
    lists, expected = model.recommend(k=5, dial=dial), compute_expected_lists(model, log, 5, dial)
    assert list(lists.columns) == ["user", "rank", "item", "score"]
    assert list(zip(lists["user"], lists["item"], strict=True)) == expected.index.tolist()
    assert lists["score"].tolist() == pytest.approx(expected.tolist(), abs=1e-4)
    assert lists["rank"].tolist() == [1, 2, 3, 4, 5] * 240
    assert lists["item"].dtype == np.int64


def test_higher_dial_lowers_mean_popularity(model, log):
    counts = log[log["rating"] == 5]["item"].value_counts()
    means = [counts[model.recommend(dial=dial)["item"]].mean() for dial in (-20, 0, 20)]
    assert means[0] > means[1] > means[2]


def test_streamed_recommendations_match_batch_output(model, monkeypatch):
    expected_frame = model.recommend(k=3)
    monkeypatch.setattr(engine, "MAX_CHUNK_ENTRIES", 100)
    chunks = list(model.stream(k=3))
    assert len(chunks) == 8
    pd.testing.assert_frame_equal(pd.concat(chunks, ignore_index=True), expected_frame, atol=1e-5)


def test_allow_and_deny_filter_items(model, log):
    allow, deny = [1000, "1007", 1070, 1077, 999_999], [1007]
    seen = set(log[log["user"] == "u2"]["item"])
    with pytest.warns(UserWarning, match="1 of 5 items are unknown in the allow list"):
        lists = model.recommend("u2", 10, allow=allow, deny=deny)
    assert set(lists["item"]) == {1000, 1070, 1077} - seen
    best = model.recommend("u2", 3)["item"].tolist()
    assert model.recommend("u2", 2, deny=best[:1])["item"].tolist() == best[1:]
    assert model.recommend("u2", allow=[]).empty
    for denied in (pd.Series([best[0], None]).dropna(), list(torch.tensor(best[:1])), best[0]):
        assert model.recommend("u2", 2, deny=denied)["item"].tolist() == best[1:]
    with pytest.raises(KeyError, match=r"none of the items.*typo"):
        model.recommend("u2", allow=["typo"])
    with pytest.raises(ValueError, match="one column"):
        model.recommend("u2", deny=log[["item"]])


@pytest.mark.parametrize("method", ["dclmdb", "softmax"])
def test_untrained_embeddings_do_not_affect_ranking(log, method):
    disliked = pd.DataFrame({"user": ["x", "y"], "item": [5, 5], "rating": [1, 1]})
    model = fit_model(pd.concat([log, disliked]), method=method, dial=0.0)
    assert 5 not in model.recommend(k=40, dial=3)["item"].tolist()
    assert model.recommend("x")["item"].equals(model.recommend("y")["item"])
    assert 5 not in model.similar_items(1000, k=80)["item"].tolist()


def test_fit_logs_row_counts(log, capsys):
    fit_model(log, epochs=1, progress=True)
    assert f"{(log['rating'] == 5).sum():,} kept as positives" in capsys.readouterr().err
    with pytest.raises(ValueError, match="`validation` holds no positive"):
        fit_model(log, log)


def test_unknown_ids_raise_or_fall_back(model, log):
    with pytest.raises(KeyError, match="nobody"):
        model.recommend(["u1", "nobody"])
    with pytest.raises(KeyError, match="12345"):
        model.similar_items([1000, 12345])
    lists = model.recommend(["nobody", "u1", "me"], 2, unknown="popular")
    counts = log[log["rating"] == 5]["item"].value_counts()
    assert lists["user"].tolist() == ["nobody", "nobody", "u1", "u1", "me", "me"]
    assert counts[lists["item"][:2]].tolist() == counts.iloc[:2].tolist()
    assert lists["item"][2:4].tolist() == model.recommend("u1", 2)["item"].tolist()


def test_lists_shrink_when_few_items_remain():
    model = fit_model(csr_array([[1, 1, 1, 1], [1, 0, 0, 1], [0, 0, 0, 0]]), dial=0.0)
    assert model.recommend(k=10**12)["user"].tolist() == [1, 1, 2, 2, 2, 2]
    assert model.recommend([0]).empty
    assert list(model.recommend([]).columns) == ["user", "rank", "item", "score"]
    assert model.recommend_for([0, 1, 2, 3]).empty
    assert model.recommend_for([], 2)["item"].tolist() == [0, 3]
    assert model.recommend("1")["item"].equals(model.recommend([1])["item"])


def test_similar_items_use_cosine_similarity_within_cluster(model):
    similar = model.similar_items([1000, 1007], k=4)
    assert ((similar["item"] - similar["query"]) // 7 % 4 == 0).all()
    assert (similar["item"] != similar["query"]).all()
    _, _, items, vectors = model.vectors(dial=0)
    a, b = (vectors[items == item][0, :16] for item in similar.loc[0, ["query", "item"]])
    assert similar["score"][0] == pytest.approx(a @ b / np.linalg.norm(a) / np.linalg.norm(b))


@pytest.mark.parametrize(
    ("method", "backbone"),
    [("dclmdb", "mf"), ("bpr", "lightgcn"), ("softmax", "mf"), ("softmax", "history")],
)
def test_fold_in_recommends_from_user_cluster(method, backbone):
    model = fit_model(*generate_clustered_split(), method=method, backbone=backbone)
    actual = model.recommend_for([1, 5, 9, 13, 5], k=10)["item"]
    assert (actual % 4 == 1).all()
    assert not actual.isin([1, 5, 9, 13]).any()


def test_refit_uses_all_positives(model, log):
    assert model.model.scorer.popularity.sum() == (log["rating"] == 5).sum()
    fixed_dial_model = fit_model(log, dial=0.5)
    assert fixed_dial_model.model.scorer.popularity.sum() == (log["rating"] == 5).sum()
    assert fixed_dial_model.model.dial.gamma == 0.5
    assert not any("validation" in record for record in fixed_dial_model.history)


def test_validation_is_not_trained_on_without_refit():
    train, validation = generate_clustered_split()
    model = fit_model(train, validation, refit=False, dial=0)
    assert model.model.scorer.popularity.sum() == train.nnz
    assert model.vectors()[1].shape == (240, 16)


def test_popular_ranks_by_count():
    model = Recommender("popular").fit(
        csr_array([[0, 1, 0, 1], [0, 1, 1, 1], [1, 1, 0, 0], [0, 0, 0, 0]])
    )
    assert model.recommend(3)["item"].tolist() == [1, 3, 0, 2]


def test_large_sparse_matrix_fits():
    pairs = coo_array((np.ones(3), ([0, 5, 999_999], [7, 7, 299_999])), shape=(10**6, 300_000))
    assert len(fit_model(pairs, dim=2, epochs=2).recommend([999_999], 3)) == 3


def test_oversized_tables_are_rejected_before_training():
    pairs = coo_array((np.ones(2), ([0, 1], [0, 1])), shape=(10**7, 2))
    with pytest.raises(MemoryError, match="lower `dim`"):
        fit_model(pairs, dim=2048, backbone="lightgcn", dial=0.0, device="cpu")


def test_fit_ignores_callers_autograd_modes():
    expected = fit_model(*generate_clustered_split(), backbone="lightgcn", epochs=2).vectors()[1]
    with torch.inference_mode(), torch.autocast("cpu"):
        actual = fit_model(*generate_clustered_split(), backbone="lightgcn", epochs=2).vectors()[1]
    assert np.array_equal(actual, expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "magic"}, "`method` must be one of"),
        ({"method": "bpr", "backbone": "history"}, "bpr does not run on backbone 'history'"),
        ({"epoch": 3}, "unknown setting 'epoch'"),
        ({"method": "bpr", "alpha": 0.1}, "unknown setting 'alpha' for the method bpr"),
        ({"method": "bpr", "layers": 3}, "unknown setting 'layers'"),
        ({"method": "popular", "epochs": 3}, "unknown setting 'epochs'"),
        ({"dial": "high"}, "float or 'auto'"),
        ({"epochs": 0}, "`epochs` must be at least 1"),
        ({"dim": 4096}, "`dim` must be at most"),
        ({"lr": float("nan")}, "`lr` must be finite"),
        ({"method": "dice", "dim": 7}, "multiple of 2"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(ValueError, match=message):
        Recommender(**settings)


def test_array_output_matches_frame(model):
    for send_request, query in (
        (model.recommend, "u3"),
        (model.recommend_for, [1000, 1028]),
        (model.similar_items, 1000),
    ):
        (items, scores) = send_request(query, k=99, deny=[1056], as_frame=False)
        frame = send_request(query, k=99, deny=[1056])
        assert (items.tolist(), scores.tolist()) == (
            frame["item"].tolist(),
            frame["score"].tolist(),
        )
    with pytest.raises(ValueError, match="one query"):
        model.recommend(["u1", "u2"], as_frame=False)


def test_invalid_calls_raise_value_error(model):
    with pytest.raises(ValueError, match="not been fitted"):
        Recommender().recommend([1])
    with pytest.raises(ValueError, match="`k` must be"):
        model.recommend("u1", k=0)
    with pytest.raises(ValueError, match="device 'abacus'"):
        fit_model(generate_clustered_split()[0], device="abacus")
