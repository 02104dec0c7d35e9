"""An update patches a few rows of each table, and the result must equal a full rebuild."""

import dataclasses
import gc
import io
import weakref

import numpy as np
import pandas as pd
import pytest

from dclmdb_ext import Recommender
from dclmdb_ext.data.history import build_history
from dclmdb_ext.data.ids import IdIndex, append_ids
from dclmdb_ext.data.tfidf import compute_tfidf_vectors, encode_tfidf_vectors
from dclmdb_ext.features.item_attributes import AttributeFeatures
from dclmdb_ext.features.item_statistics import ItemStatistics
from dclmdb_ext.features.item_terms import ItemTerms
from dclmdb_ext.features.neighbours import ItemNeighbours
from dclmdb_ext.features.repeats import RepeatFeatures
from dclmdb_ext.features.transitions import TransitionTable
from dclmdb_ext.inference.engine import InferenceEngine
from dclmdb_ext.model.components import Component
from dclmdb_ext.model.subset_index import SubsetIndex
from dclmdb_ext.model.user_encoders import normalize_rows
from dclmdb_ext.pipeline.cold_start import attach_catalogue
from dclmdb_ext.pipeline.content_features import ContentEncoder
from dclmdb_ext.retrieval.popularity import PopularityScorer
from dclmdb_ext.retrieval.sources import TrendRetriever
from dclmdb_ext.runtime import row_buffers
from dclmdb_ext.runtime.row_buffers import get_changed_rows, replace_rows

ITEM_COUNT, CATALOGUE_SIZE, END = 1500, 2600, 1_700_000_000


@pytest.fixture(autouse=True)
def recycle_small_arrays(monkeypatch):
    monkeypatch.setattr(row_buffers, "MIN_RECYCLED_BYTES", 64)


def generate_rows(rng, count, start, stop, user_count=600, item_count=ITEM_COUNT):
    users = rng.integers(1, user_count, count)
    return pd.DataFrame(
        {
            "user": users,
            "item": (item_count // 10 * rng.random(count) ** 2).astype(int) * 10 + users % 10,
            "event": rng.choice(["view", "buy", "hide"], count, p=[0.6, 0.3, 0.1]),
            "time": rng.integers(start, stop, count),
        }
    )


def generate_catalogue(items):
    rng = np.random.default_rng(1)
    words = rng.integers(30, size=(2, len(items)))
    return pd.DataFrame(
        {
            "item": items,
            "title": [f"k{x % 10}w{a} word{b}" for x, a, b in zip(items, *words, strict=True)],
            "category": [f"c{x % 10}" for x in items],
            "price": rng.integers(100, 9000, len(items)) / 100,
        }
    )


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ScorerWithTables(PopularityScorer):
    """A scorer that forwards updates to the components in `tables`, avoiding a `blend` fit."""

    tables: tuple[Component, ...]

    def apply_update(self, delta):
        counts = delta.dataset.popularity
        tables = tuple(map(delta.apply, self.tables))
        return type(self)(prior=np.log1p(counts), popularity=counts, tables=tables)


def attach_tables(recommender, tables):
    model = recommender.model
    scorer = ScorerWithTables(
        prior=model.scorer.prior, popularity=model.scorer.popularity, tables=tables
    )
    recommender._engine = InferenceEngine(
        dataclasses.replace(model, scorer=scorer, cold_start=None), recommender.runtime
    )


def build_count_tables(recommender):
    dataset = recommender.model.to_dataset()
    has_times = dataset.event_log.times is not None
    half_lives = np.float32([3e3, 5e4, 1e6]) if has_times else None
    statistics = ItemStatistics.from_dataset(dataset, half_lives, True)
    return (
        ItemNeighbours.from_positives(
            dataset.history.positives, dataset.shape[1], recommender.engine.backend, 12
        ),
        TransitionTable.from_dataset(dataset, 3),
        statistics,
        RepeatFeatures(statistics, dataset.earlier_occurrences),
    )


def assert_matrices_equal(actual, expected):
    for column, expected_column in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(column, expected_column)


@pytest.mark.parametrize(
    ("columns", "settings"),
    [
        (["user", "item", "event", "time"], {"repeats": True}),
        (["user", "item", "event", "time"], {"repeats": False, "backend": "torch"}),
        (["user", "item"], {"repeats": False}),
    ],
)
def test_updated_counts_match_rebuild(columns, settings):
    rng = np.random.default_rng(0)
    log = generate_rows(rng, 7000, END - 10**6, END)
    log.loc[:500, "user"] = 700  # a long history, which is split into baskets
    log.loc[600:620, "time"] = END - 10**8  # events older than the maximum event age
    model = Recommender("popular", progress=False, **settings).fit(log[columns])
    attach_tables(model, build_count_tables(model))
    for step in range(8):
        start = END + 2000 * (step - 1)
        batch = generate_rows(rng, 8, start, start + 4000, 650, ITEM_COUNT + 100)
        repeated = log[1000:].sample(3, random_state=step).assign(time=start)
        repeated["event"] = ["hide", "buy", "view"]
        model.update(pd.concat([batch, repeated])[columns])
        if step == 4:
            model.forget(repeated["user"].iloc[0])
        neighbours, transitions, statistics, repeats = model.model.scorer.tables
        expected = build_count_tables(model)
        for table in (neighbours, transitions):
            assert step == 4 or 0 < len(get_changed_rows(table.targets)) < ITEM_COUNT / 2
        assert abs(neighbours.mean_row_sum - 1) <= 0.005
        difference = neighbours.to_csr() / neighbours.mean_row_sum - expected[0].to_csr()
        assert abs(difference).max() < 1e-5
        assert (np.diff(neighbours.weights) <= 0).all()
        assert abs(transitions.to_csr() - expected[1].to_csr()).max() < 1e-6
        np.testing.assert_allclose(statistics.table, expected[2].table, atol=2e-5)
        assert_matrices_equal(repeats.earlier_occurrences, expected[3].earlier_occurrences)
        history = build_history(model.model.event_log, model.model.preprocessing)
        for matrices in zip(model.model.history, history, strict=True):
            assert_matrices_equal(*matrices)


@pytest.fixture(scope="module")
def saved_catalogue_model():
    log = generate_rows(np.random.default_rng(0), 7000, END - 10**6, END).drop(columns="event")
    model = Recommender("softmax", dim=8, epochs=2, dial=0.0, progress=False)
    model.fit(log, items=generate_catalogue(np.arange(CATALOGUE_SIZE))).save(file := io.BytesIO())
    return file.getvalue()


@pytest.fixture
def catalogue_model(saved_catalogue_model):
    return Recommender.load(io.BytesIO(saved_catalogue_model), progress=False)


def build_batch(items, users=range(1, 13)):
    rows = [(user, item, END + 1) for item in items for user in users]
    return pd.DataFrame(rows, columns=["user", "item", "time"])


def test_vocabularies_reproduce_encoding(catalogue_model):
    catalogue, items = catalogue_model.model.catalogue, np.arange(5, CATALOGUE_SIZE, 97)
    terms = ItemTerms.from_catalogue(catalogue, CATALOGUE_SIZE)
    encoded = terms.encode_items(catalogue, items)
    assert terms.names == ("category", "price", "title")
    assert abs(encoded.to_csr() - terms.to_csr()[items]).max() < 1e-6
    np.testing.assert_allclose(encoded.quantiles, terms.quantiles[items], atol=1e-6)
    vectors, vocabularies = compute_tfidf_vectors(catalogue)
    assert abs(encode_tfidf_vectors(catalogue, items, vocabularies) - vectors[items]).max() < 1e-6


def test_patched_cold_start_matches_refit(catalogue_model, monkeypatch):
    model, edited = catalogue_model, generate_catalogue(np.array([2101, 9003, 9004]))
    with monkeypatch.context() as patch:
        patch.delattr(ContentEncoder, "compute_content")
        # Cold-start items 2000 and 2599 become warm with 12 users each, item 7777 is not in the
        # catalogue, and item 2300 gets two users.
        model.update(build_batch([2000, 2599, 7777])).update(build_batch([2300], [1, 2]))
        model.update(items=edited.assign(title=["k5w1 word1", "k3w1 word2", "k4w1 word2"]))
        model.save(file := io.BytesIO())
    patched = Recommender.load(io.BytesIO(file.getvalue())).model
    refitted = attach_catalogue(patched, patched.catalogue, model.runtime, keep_weights=True)
    actual, expected = patched.cold_start, refitted.cold_start
    order = actual.items.argsort()
    np.testing.assert_array_equal(actual.items[order], expected.items)
    assert {2300, 2101, 9003} <= set(cold_ids := patched.catalogue_ids[actual.items].tolist())
    assert not {2000, 2599, 7777} & set(cold_ids)
    np.testing.assert_array_equal(actual.learnt_shares[order], expected.learnt_shares)
    np.testing.assert_allclose(actual.prior[order], expected.prior)
    content = actual.content.take_rows(order)
    cosines = (normalize_rows(content.vectors) * normalize_rows(expected.content.vectors)).sum(1)
    assert cosines.min() > 0.95 and cosines.mean() > 0.999
    assert (content.neighbours[:, 0] == expected.content.neighbours[:, 0]).mean() > 0.98
    np.testing.assert_allclose(actual.profiles.base_rates, expected.profiles.base_rates, atol=0.03)
    titles = dict(zip(patched.catalogue_ids.tolist(), patched.titles, strict=True))
    original = generate_catalogue(np.arange(CATALOGUE_SIZE)).drop(2101)
    assert [titles[x] for x in original["item"]] == original["title"].tolist()
    assert (titles[2101], titles[7777]) == ("k5w1 word1", "")


def test_patched_cold_items_respect_exclusions(catalogue_model):
    catalogue_model.update(build_batch([7777, 7778])).update(build_batch([2000], range(1, 12)))
    cold_ids = catalogue_model.model.catalogue_ids[catalogue_model.model.cold_start.items]
    assert (np.diff(catalogue_model.model.cold_start.items) < 0).any()
    history = [3, *cold_ids[::2].tolist()]
    items = catalogue_model.recommend_for(history, 2000, allow=cold_ids)["item"]
    assert sorted(items) == sorted(cold_ids[1::2])


def test_content_is_refitted_after_enough_rows(catalogue_model):
    pending_counts, models = [], []
    for item in range(4):
        state = catalogue_model.update(build_batch([item], range(900, 950))).model.update_state
        pending_counts.append(state.pending_change_count)
        models.append(catalogue_model.model.cold_start.text_model)
    assert pending_counts == [50, 100, 150, 0]
    assert models[0] is models[2] is not models[3]


def test_attribute_features_of_new_items_match_rebuild(catalogue_model):
    def build_features():
        dataset = catalogue_model.model.to_dataset()
        terms = ItemTerms.from_catalogue(dataset.catalogue, dataset.shape[1])
        statistics = ItemStatistics.from_dataset(dataset, None, False)
        return AttributeFeatures.from_terms(terms, statistics)

    attach_tables(catalogue_model, (build_features(),))
    catalogue_model.update(build_batch([2000, 2599], [1]))
    (actual,), expected = catalogue_model.model.scorer.tables, build_features()
    assert len(get_changed_rows(actual.link_targets)) == 2
    assert abs(actual.terms.to_csr() @ actual.terms.to_csr()[-2:].T).sum() == pytest.approx(
        abs(expected.terms.to_csr() @ expected.terms.to_csr()[-2:].T).sum()
    )
    np.testing.assert_allclose(actual.base_rates, expected.base_rates, atol=1e-3)
    np.testing.assert_allclose(actual.trends[-2:], expected.trends[-2:], atol=0.02)
    assert np.isin(actual.link_targets[-2:], expected.link_targets[-2:]).mean() > 0.8


def test_popular_update_ranks_new_best_seller_first():
    log = pd.DataFrame({"user": list("abcabc"), "item": list("xxyyzz")})
    model = Recommender("popular", progress=False).fit(log)
    with pytest.warns(UserWarning, match="full fit is due"):
        model.update(pd.DataFrame({"user": list("defgh"), "item": "zbest"}))
    assert model.recommend("a", 1)["item"].tolist() == ["zbest"]


def test_replace_rows_never_changes_live_arrays():
    rng = np.random.default_rng(0)
    versions = [(array := rng.random((400, 4)), array.copy())]
    for _ in range(200):
        array, expected = versions[-1 if rng.random() < 0.9 else 0]
        count = len(array) + rng.integers(-1, 3)
        rows, values = rng.permutation(count)[:5], rng.random((5, 4))
        expected = np.vstack([expected, np.zeros((2, 4))])[:count]
        expected[rows] = values
        versions.append((replace_rows(array, rows, values, count), expected))
        # While a NumPy view of an old version is alive, `replace_rows` must not reuse its buffer.
        retained = [(array[3:], expected[3:]) for array, expected in versions[-2:-1]]
        versions = retained * (rng.random() < 0.3) + versions[-1:]
        del array, retained
        for actual, expected in versions:
            np.testing.assert_array_equal(actual, expected)


def test_replace_rows_reuses_unreferenced_buffer():
    first = replace_rows(np.zeros((100, 4)), np.array([0]), np.ones((1, 4)))
    address, second = first.ctypes.data, replace_rows(first, np.array([1]), np.ones((1, 4)))
    assert replace_rows(second, np.array([2]), np.ones((1, 4))).ctypes.data != address
    del first
    gc.collect()
    third = replace_rows(second, np.array([3]), np.ones((1, 4)), 101)
    assert third.ctypes.data == address and np.flatnonzero(third[:, 0]).tolist() == [0, 1, 3]


@pytest.mark.parametrize("id_format", ["{}", "{}.0", "u{}", " u{}"])
@pytest.mark.parametrize("new_id", ["100", "100.0", "web ", "u100"])
def test_extended_id_table_matches_new_table(id_format, new_id):
    ids = np.array([id_format.format(x) for x in range(40)], object)
    ids.flags.writeable = False
    extended = append_ids(ids, np.array([new_id], object))[0]
    queries = ["7", "7.0", "u7", " u7", "100", "100.0", "web", "u100", "other"]
    actual, expected, original = (
        IdIndex(x, "item").find_indices(queries, True) for x in (extended, extended.copy(), ids)
    )
    np.testing.assert_array_equal(actual, expected)
    assert actual.max() == 40 > original.max()


def test_replaced_model_is_freed_without_garbage_collection(shop_model, tmp_path):
    """A reference cycle would make every update of a large model copy its tables."""
    shop_model("blend").save(path := tmp_path / "model.safetensors")
    gc.disable()
    try:
        model = Recommender.load(path, progress=False)
        for step in range(2):
            model.recommend("u1")
            model.save(path)
            reference = weakref.ref(model.model.scorer.base.items)
            model.update(pd.DataFrame({"user": ["u1"], "item": [f"new{step}"], "time": [3000]}))
            assert reference() is None
    finally:
        gc.enable()


def test_subset_index_matches_filtered_search(catalogue_model):
    model, backend = catalogue_model.model, catalogue_model.engine.backend
    scorer, items = model.scorer, np.arange(0, model.shape[1], 3)
    bias = np.full((1, model.shape[1]), -np.inf, np.float32)
    bias[0, items] = scorer.prior[items]
    queries, excluded = scorer.users[10:40], model.history.excluded_items.take_users(slice(10, 40))
    actual = SubsetIndex(scorer.items, items, backend).search(
        queries, 20, scorer.prior[None], excluded
    )
    expected = backend.get_index(scorer.items).search(queries, 20, bias, excluded)
    np.testing.assert_array_equal(actual.items, expected.items)


def test_trend_ranking_is_stable_argsort():
    table = np.random.default_rng(0).integers(-5, 5, (500, 1)).astype(np.float32)
    ranking = TrendRetriever(ItemStatistics(table=table), 0)._ranking
    np.testing.assert_array_equal(ranking[0], np.argsort(-table[:, 0], kind="stable"))
