"""Item attributes in retrieval and ranking, and cold-start items."""

import copy

import numpy as np
import pandas as pd
import pytest
from attribute_data import create_model, generate_brand_log

from dclmdb_ext import InputError, Recommender
from dclmdb_ext.data.attribute_terms import encode_attributes
from dclmdb_ext.data.catalogue_reader import read_catalogue
from dclmdb_ext.features.item_attributes import AttributeFeatures

LOG, CATALOGUE = generate_brand_log()
COLD_ITEMS = np.arange(900, 960)


@pytest.fixture(scope="module")
def model():
    return create_model().fit(LOG, items=CATALOGUE)


def compute_brand_share(lists):
    return (lists.user.astype(int) % 60 == lists.item.astype(int) % 60).mean()


def get_attribute_names(model):
    feature_sets = model.model.scorer.feature_sets
    return [x.terms.names for x in feature_sets if isinstance(x, AttributeFeatures)]


def test_item_attribute_improves_ranking_and_appears_in_explanation(model):
    without = create_model().fit(LOG).recommend(k=8)
    assert (
        compute_brand_share(model.recommend(k=8, deny=COLD_ITEMS))
        > compute_brand_share(without) + 0.05
    )
    own, other = (model.explain(7, item) for item in (7 + 60 * 14, 8))
    assert own.parts["item brand"] > other.parts["item brand"] + 1
    assert sum(own.parts.values()) == pytest.approx(own.score, abs=1e-3)


def test_uninformative_attributes_are_dropped(model):
    assert get_attribute_names(model) == [("brand",)]
    useless = create_model().fit(LOG, items=CATALOGUE.drop(columns="brand"))
    assert get_attribute_names(useless) == []


def test_id_and_code_columns_are_encoded_as_categorical():
    numbers = np.arange(200) // 4
    table = pd.DataFrame(
        {"item": range(200), "price": numbers, "seller_id": numbers, "tag": numbers}
    )
    encoded = encode_attributes(read_catalogue(table, np.arange(200)).catalogue)
    for name, has_order in {"price": True, "seller_id": False, "tag": False}.items():
        cosines = (encoded[name].terms @ encoded[name].terms.T).toarray()[100]
        assert (cosines[101], cosines[199]) == pytest.approx((1, 0))
        assert (cosines[104] > 0.5, encoded[name].quantiles is not None) == (has_order, has_order)


def test_reference_kernels_and_saved_model_give_equal_scores(model, tmp_path):
    model.save(tmp_path / "model.safetensors")
    users, items = np.arange(40).repeat(24), np.tile(np.arange(0, 960, 40), 40)
    for backend in ("native", "torch"):
        loaded = Recommender.load(tmp_path / "model.safetensors", backend=backend)
        np.testing.assert_allclose(loaded.score(users, items), model.score(users, items), atol=2e-3)


def test_catalogue_update_changes_warm_item_scores(model):
    before = model.score(7, [8, 9])
    np.testing.assert_allclose(
        copy.copy(model).update(items=CATALOGUE).score(7, [8, 9]), before, atol=1e-4
    )
    moved = pd.DataFrame({"item": [8, 9], "brand": ["b7", "never seen"]})
    after = copy.copy(model).update(items=moved).score(7, [8, 9])
    assert after[0] > before[0] + 1 and after[1] < after[0] - 1


def test_new_rows_and_deletions_keep_attributes_aligned(model):
    rows = pd.DataFrame({"user": 5000, "item": [905, 5, 7777], "time": 8000})
    updated = copy.copy(model).update(rows).forget([0, 1])
    assert (updated.recommend(5000, 5).item % 60 == 5).all()


def test_cold_items_are_scored_by_ranker(model):
    assert compute_brand_share(model.recommend(k=1, allow=COLD_ITEMS)) > 0.9
    lists, explanation = model.recommend(7, 3, allow=COLD_ITEMS), model.explain(7, 907)
    np.testing.assert_allclose(lists.score, model.score(7, lists.item), atol=1e-3)
    assert sum(explanation.parts.values()) == pytest.approx(explanation.score, abs=1e-3)

    scorer = copy.copy(model).engine.scorer
    queries, items = (
        model.engine.build_batch(slice(7, 8)),
        model.engine.item_index.find_indices([907])[None],
    )
    before = scorer.score_items(queries, items, scorer.prior)
    ranker = scorer.learnt.ranker
    vars(ranker)["weights"] = ranker.weights._replace(
        hidden_bias=ranker.weights.hidden_bias + 50, output_weight=-np.ones(32, np.float32)
    )
    assert scorer.score_items(queries, items, scorer.prior) < before - 100


@pytest.mark.parametrize("is_text", [False, True])
def test_precomputed_vectors_rank_warm_and_cold_items(tmp_path, is_text):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(60, 24))[CATALOGUE.item % 60] + rng.normal(0, 0.2, (960, 24))
    table = pd.DataFrame({"item": CATALOGUE.item, "embedding": vectors.round(3).tolist()})
    if is_text:
        table.to_csv(table := tmp_path / "items.csv", index=False)
    model = copy.copy(create_model().fit(LOG, items=table))
    assert compute_brand_share(model.recommend(k=1, allow=COLD_ITEMS)) > 0.9
    assert model.explain(7, 67).parts["item vectors"] > model.explain(7, 8).parts["item vectors"]
    with pytest.raises(InputError, match="length 2, expected 24"):
        model.update(items=pd.DataFrame({"item": [1], "embedding": [[0.5, 1.0]]}))


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        ([[1.0, 2.0], [1.0]], r"lengths \[1, 2\]"),
        ([[1.0, 2.0], [np.inf, 0]], "not finite, in row 2"),
    ],
)
def test_invalid_vectors_are_rejected(vectors, message):
    with pytest.raises(InputError, match=message):
        read_catalogue(pd.DataFrame({"item": [1, 2], "vector": vectors}), np.array([1, 2]))
