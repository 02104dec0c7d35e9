"""Notebook output, model versions, title search and the diversity metric."""

import hashlib
import itertools
import pickle

import numpy as np
import pytest
import shop

from dclmdb_ext import Recommender, measure
from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.evaluation import diversity
from dclmdb_ext.serving.title_search import TitleSearch


def test_model_and_explanation_html_escapes_titles(catalogue):
    titles = catalogue.name + " <b>"
    model = shop.fit_model("itemknn", shop.generate_orders(), catalogue.assign(name=titles))
    assert repr(model) == "<Recommender: itemknn, 240 users, 88 items>"
    assert "not fitted" in repr(Recommender()) and Recommender()._repr_html_() is None
    html = model.set_rules(deny=["i3"])._repr_html_()
    assert model.recommend_for([]).title[0].replace("<b>", "&lt;b&gt;") in html
    assert "price (number)" in html and "i3" in html and "u1" not in html

    first = model.recommend("u1").iloc[0]
    explanation = pickle.loads(pickle.dumps(model.explain("u1", first["item"])))
    _, _, items = explanation
    reason = titles[int(next(iter(items))[1:])]
    assert explanation.summary.startswith(f"Because they liked “{reason}”")
    for title in (first.title, reason):
        assert title.replace("<b>", "&lt;b&gt;") in explanation._repr_html_()


def test_explanation_attributes_unpopular_item_to_dial(fit_shop):
    model = fit_shop("blend")
    item = model.recommend("u1", dial=5, deny=shop.NEW_ITEMS).item[0]
    explanation = model.explain("u1", item, dial=5)
    assert explanation.parts["dial"] < 0 < explanation.relative_parts["The dial"]
    assert "the dial favours" in explanation.summary


def test_model_version_is_hash_of_saved_file(fit_shop, tmp_path):
    model = fit_shop("blend")
    version = next(model.stream()).attrs["version"]
    model.save(path := tmp_path / "model.safetensors")
    assert version == hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    loaded = Recommender.load(path)
    model.set_rules(deny=["i1"]).save(path)
    assert loaded.version == version != model.version == Recommender.load(path).version


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("leon", "Léon: The Professional (1994)"),
        ("spiderman", "Spider-Man (2002)"),
        ("Her", "Her (2013)"),
        ("300", "300 (2007)"),
        ("the matrix", "Matrix, The (1999)"),
        ("318", "Napoleon (2023)"),
        ("oceans 11", "Ocean's 11"),
    ],
)
def test_title_search_ranks_exact_match_first(text, expected):
    titles = ["Napoleon (2023)", "Godfather, The (1972)", "Her Alibi", "Spider-Man 2 (2004)"]
    titles += ["Matrix Reloaded, The (2003)", "Mr. 3000", "Léon: The Professional (1994)"]
    titles += ["Spider-Man (2002)", "Her (2013)", "300 (2007)", "Matrix, The (1999)", "Ocean's 11"]
    ids = ["318", "300", *(f"x{index}" for index in range(10))]
    search = TitleSearch(np.array(ids), np.array(titles, object), np.arange(12.0)[::-1])
    assert titles[search.find_items(text, ids.index(text) if text in ids else -1, 3)[0]] == expected


def test_intra_list_diversity_matches_reference():
    matrix = np.random.default_rng(0).random((30, 9)) < 0.4
    matrix[:, 8] = False
    train = InteractionMatrix.from_pairs(*matrix.nonzero(), 30)
    vectors = matrix / np.sqrt(matrix.sum(0)).clip(1)
    lists = np.array([[4, 1, 8, 2], [3, 0, -1, -1], [5, -1, -1, -1]])
    expected = [
        np.mean([1 - vectors[:, a] @ vectors[:, b] for a, b in itertools.combinations(items, 2)])
        for items in ([4, 1, 8, 2], [3, 0])
    ]
    item_users = diversity.build_item_user_matrix(train, 9)
    result = diversity.compute_intra_list_diversity(lists, item_users)
    assert result == pytest.approx(np.mean(expected), abs=1e-6)


def test_diversity_option_increases_measured_diversity(fit_shop):
    orders, model = shop.generate_orders(), fit_shop("itemknn")
    held_out = orders[:50].assign(item="i85")
    low, high = (
        measure(model.recommend(k=6, diversity=x), held_out, orders, 6).value["diversity@6"]
        for x in (0, 1)
    )
    assert 0 < low < high - 0.1 < 1
