"""Requests to a model with search indexes, and for a user with a very long history."""

import copy
import dataclasses
import io

import numpy as np
import pandas as pd
import pytest
import shop

from dclmdb_ext import Recommender
from dclmdb_ext.inference import history_windows
from dclmdb_ext.inference.engine import InferenceEngine
from dclmdb_ext.pipeline import indexing
from dclmdb_ext.runtime.errors import InputError

pytest.importorskip("faiss")

CATALOGUE_SIZE, FIRST_COLD_ITEM, USERS = 4000, 1200, list(range(24))
OPTIONS = [
    {},
    {"dial": 0.8},
    {"where": {"price": {"lt": 20}}},
    {"allow": range(FIRST_COLD_ITEM, CATALOGUE_SIZE)},
    {"deny": range(0, CATALOGUE_SIZE, 3), "boost": [{"where": {"price": [7]}, "factor": 50}]},
    {"pin": [5, 3000], "diversity": 0.3, "max_per": {"price": 30}},
]


def replace_model(source, vector_search="auto", **changes):
    result, model = copy.copy(source), dataclasses.replace(source.model, **changes)
    result.runtime = source.runtime.replace(vector_search=vector_search)
    result._engine = InferenceEngine(model, result.runtime)
    return result


def compute_overlap(actual, expected):
    columns = [name for name in ("user", "query", "item") if name in expected]
    assert len(actual) == len(expected)
    return len(actual.merge(expected, on=columns)) / len(expected)


@pytest.fixture(scope="module")
def lowered_limits():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(indexing, "MIN_INDEXED_ITEMS", 1000)
        patch.setattr(indexing, "_QUERY_COUNT", 16)
        yield


@pytest.fixture(scope="module")
def blend(large_model, lowered_limits):
    index, rng = np.arange(CATALOGUE_SIZE), np.random.default_rng(0)
    words = rng.integers(150, size=(2, CATALOGUE_SIZE))
    titles = [f"kind{x % 8} style{y} size{z}" for x, y, z in zip(index, *words, strict=True)]
    items = pd.DataFrame(
        {"item": index, "title": titles, "brand": index % 300, "price": index % 50}
    )
    model = copy.copy(large_model).update(items=items)  # indexes the cold-start items
    indexed = indexing.add_search_indexes(model.model, model.runtime, names=["items"]).model
    assert {x.name for x in indexed.search_indexes} == {"items", "cold_start"}
    return replace_model(model, search_indexes=indexed.search_indexes)


@pytest.fixture(scope="module", params=["two stages", "one stage"])
def model(request, blend):
    if request.param == "two stages":
        return blend
    cold_start = dataclasses.replace(blend.model.cold_start, imputer=None)
    return replace_model(
        blend, scorer=blend.model.scorer.get_embedding_scorer(), cold_start=cold_start
    )


@pytest.mark.parametrize("options", OPTIONS)
def test_lists_keep_exact_top_items(model, options):
    exact, events = replace_model(model, "exact"), [8, 16, {"item": 24, "event": "dislike"}, 3001]
    assert model.engine.backend.has_lazy_biases and not exact.engine.backend.has_lazy_biases
    assert compute_overlap(*(x.recommend(USERS, **options) for x in (model, exact))) >= 0.97
    assert compute_overlap(*(x.recommend_for(events, **options) for x in (model, exact))) >= 0.9
    for events in ([], [{"item": 8, "event": "dislike"}]):
        lists = [x.recommend_for(events, 30, **options) for x in (model, exact)]
        assert compute_overlap(*lists) >= (0.9 if events else 1)
    options = {name: x for name, x in options.items() if name != "dial"}
    items = [*range(8), *range(3000, 3008)]
    assert compute_overlap(*(x.similar_items(items, **options) for x in (model, exact))) >= 0.97


@pytest.mark.parametrize("options", OPTIONS[::2])
def test_pages_cover_every_item_once(model, options):
    exact = replace_model(model, "exact")
    for method, query in (("recommend", 3), ("similar_items", 9), ("similar_items", 3009)):
        request = getattr(model, method)
        items = request(query, CATALOGUE_SIZE, as_frame=False, **options)[0].tolist()
        assert sorted(items) == sorted(getattr(exact, method)(query, 10**6, **options)["item"])
        for offset in (0, 60, 95, 280, len(items) - 20):
            page = request(query, 40, offset=offset, as_frame=False, **options)[0]
            assert page.tolist() == items[offset : offset + 40]


def test_scores_and_explanations_do_not_depend_on_index(model):
    models = [copy.copy(x) for x in (model, replace_model(model, "exact"))]
    for x in models:
        x.set_rules(deny=[1], boost=[{"where": {"price": [7]}, "factor": 3}])
    assert np.allclose(*(x.score(2, [7, 9, 3007], dial=0.4) for x in models), atol=1e-4)
    for item in (7, 3007):
        actual, expected = (x.explain(2, item, dial=0.4) for x in models)
        assert actual.parts == pytest.approx(expected.parts, abs=1e-4)


def test_index_follows_update_and_forget(blend):
    model, fans = copy.copy(blend), np.arange(0, 400, 8)
    rows = {"user": np.tile(fans, 3), "item": np.repeat([9999, 3001, 5], len(fans)), "time": 16_001}
    model.update(pd.DataFrame(rows)).update(
        pd.DataFrame({"user": [9], "item": 3002, "time": 16_002})
    )
    model.forget([399]).save(file := io.BytesIO())
    file.seek(0)
    loaded, exact = Recommender.load(file), replace_model(model, "exact")
    assert len(loaded.model.search_indexes) == 2
    for options in ({}, {"allow": range(3000, 3600)}):
        assert compute_overlap(*(x.recommend(USERS, **options) for x in (loaded, exact))) >= 0.97
    neighbours = exact.similar_items(9999, 3)["item"]
    assert 9999 in loaded.similar_items(neighbours)["item"].tolist()


def test_damaged_index_is_reported_on_load(blend):
    index = blend.model.search_indexes[0]
    damaged = dataclasses.replace(index, assignments=index.assignments + len(index.centroids))
    replace_model(blend, search_indexes=(damaged,)).save(file := io.BytesIO())
    file.seek(0)
    with pytest.raises(InputError, match=r"damaged.*assignments"):
        Recommender.load(file)


def test_index_is_dropped_if_recall_fails(blend, monkeypatch):
    monkeypatch.setattr(indexing, "MIN_RECALL", 1.01)
    model, metrics = indexing.add_search_indexes(blend.model, blend.runtime, names=["items"])
    assert [x.name for x in model.search_indexes] == ["cold_start"]
    assert metrics["items"]["scan_share"] is None


@pytest.fixture
def windowed(large_model, monkeypatch):
    """A model with `WINDOW_LENGTH` 50, in which user 400's history is items 0 to 299 in order."""
    monkeypatch.setattr(history_windows, "MAX_WHOLE_HISTORY", 100)
    monkeypatch.setattr(history_windows, "WINDOW_LENGTH", 50)
    rows = pd.DataFrame({"user": 400, "item": range(300), "time": range(16_000, 16_300)})
    return copy.copy(large_model).update(rows)


def test_long_history_is_read_through_window(windowed, large_model):
    query = windowed.engine.build_query(400)
    assert sorted(windowed.model.item_ids[query.batch.positives.items]) == list(range(250, 300))
    assert query.batch.count_positives().tolist() == [300]
    batch = windowed.recommend([3, 400, 400, 4], 20)
    for user in (3, 400, 4):
        expected = windowed.recommend(user, 20, as_frame=False)[0].tolist()
        assert batch[batch["user"] == user]["item"].tolist()[:20] == expected
    best = batch[batch["user"] == 400].iloc[0]
    explanation = windowed.explain(400, int(best["item"]))
    assert explanation.score == pytest.approx(best["score"], abs=1e-4)
    assert explanation.items and min(explanation.items) >= 250


def test_items_outside_window_stay_owned(windowed):
    def list_items(events, **options):
        return windowed.recommend_for(events, 2000, user=400, **options)["item"]

    assert list_items([]).min() >= 300 and list_items([500]).min() >= 300
    assert (list_items([], max_repeats=2, allow=range(200)) < 300).sum() == 2
    dislike = [{"item": 7, "event": "dislike"}]
    assert list_items(dislike, max_repeats=5, allow=[7, 8]).tolist() == [8]


def test_fit_reports_validated_indexes(monkeypatch):
    monkeypatch.setattr(indexing, "MIN_INDEXED_ITEMS", 50)
    model = shop.fit_model("softmax", shop.generate_orders())
    assert [x.name for x in model.model.search_indexes] == ["items"]
    assert model.metrics["vector_search"]["items"]["recall"] >= indexing.MIN_RECALL
