"""Custom components are fitted, updated, saved, loaded and served."""

import dataclasses
import importlib

import numpy as np
import pandas as pd
import pytest
import shop
from processes import ROOT, run_python
from scipy.sparse.linalg import svds
from servers import serve_model

from dclmdb_ext import InputError, Recommender
from dclmdb_ext.methods import BaseMethod, Fitted
from dclmdb_ext.model.components import CUSTOM_COMPONENTS
from dclmdb_ext.model.scorer import Scorer
from dclmdb_ext.persistence.schema import STORED_TYPES


@pytest.fixture
def brand_model(monkeypatch):
    """Each user buys one brand. The log is too sparse for embeddings to learn brand affinity."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    rng = np.random.default_rng(0)
    users = rng.integers(400, size=2400)
    log = pd.DataFrame({"user": users, "item": rng.integers(30, size=2400) * 50 + users % 50})
    items = pd.DataFrame({"item": np.unique(log.item)}).assign(brand=lambda x: x.item % 50)
    method = importlib.import_module("extend_blend").BrandBlend
    return Recommender(method, dim=2, epochs=1, progress=False).fit(log, items=items)


def test_example_component_affects_ranking_and_persists_after_update(brand_model, tmp_path):
    assert len((ROOT / "examples/extend_blend.py").read_text().splitlines()) < 40
    brand_model.update(pd.DataFrame({"user": [900, 900], "item": [7, 5000]})).forget([3])
    brand_model.save(tmp_path / "model.safetensors")
    model = Recommender.load(tmp_path / "model.safetensors")
    pd.testing.assert_frame_equal(
        lists := model.recommend(range(4, 100), 5), brand_model.recommend(range(4, 100), 5)
    )
    assert (lists.item % 50 == lists.user % 50).mean() > 0.95
    assert model.explain(4, lists.item[0]).parts["brand"] > 0.5


def test_custom_model_requires_plugin_to_load_and_serve(brand_model, tmp_path, monkeypatch):
    brand_model.save(path := tmp_path / "model.safetensors")
    script = "import sys, dclmdb_ext; dclmdb_ext.Recommender.load(sys.argv[1])"
    assert "'extend_blend'; import that module first" in run_python(script, path).stderr
    monkeypatch.chdir(ROOT / "examples")
    with serve_model(path, "--plugin", "extend_blend") as server:
        response = server.http.get("/recommend?user=4")
    assert response.json()["items"] == brand_model.recommend(4).item.tolist()


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class AnnotatedScorer(Scorer):
    singular_values: np.ndarray


class SVD(BaseMethod):
    def fit(self, job):
        u, s, vt = svds(self.split.train.astype(float), 4, random_state=0)
        popularity = self.split.popularity
        return Fitted(
            AnnotatedScorer(
                users=u * s * 5,
                items=vt.T,
                prior=popularity * 0,
                popularity=popularity,
                singular_values=s,
            )
        )


def test_scorer_subclass_folds_in_new_users_and_round_trips(tmp_path, monkeypatch):
    model = Recommender(SVD, dial=0, progress=False).fit(shop.generate_orders())
    expected = model.recommend_for(["i1", "i5", "i9"], 5)
    assert (shop.get_departments(expected.item) == 1).all()
    model.save(path := tmp_path / "model.safetensors")
    assert Recommender.load(path).model.scorer.singular_values.shape == (4,)
    monkeypatch.delitem(CUSTOM_COMPONENTS, "AnnotatedScorer")  # loads as a plain Scorer
    pd.testing.assert_frame_equal(
        Recommender.load(path).recommend_for(["i1", "i5", "i9"], 5), expected
    )


def test_unsupported_attribute_is_rejected_before_writing(tmp_path):
    model = Recommender(SVD, dial=0, progress=False).fit(shop.generate_orders())
    vars(model.model.scorer)["callback"] = print
    with pytest.raises(InputError, match=r"scorer\.callback is a"):
        model.save(tmp_path / "model.safetensors")
    assert not (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize("stored", STORED_TYPES, ids=lambda stored: stored.kind)
def test_schema_declares_every_field(stored):
    names = getattr(stored.cls, "_fields", None) or [x.name for x in dataclasses.fields(stored.cls)]
    assert sorted(stored.fields.values()) == sorted(names)


def test_migrations_import_nothing_from_package():
    for path in (ROOT / "dclmdb_ext/persistence/migrations").glob("format_*.py"):
        assert "dclmdb_ext" not in path.read_text()
