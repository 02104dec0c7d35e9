"""Default settings produce correct recommendations and unbiased metrics."""

import numpy as np
import pandas as pd
import pytest
import torch
from processes import read_metrics, run_command
from scipy.sparse import csr_array

from dclmdb_ext import Recommender, compare, train
from dclmdb_ext.methods import Method, register

FAST_SETTINGS = {"dim": 16, "epochs": 10, "progress": False}


def get_pairs(frame):
    return set(zip(frame["user"], frame["item"].astype(int), strict=True))


def compute_mean_popularity(model, shop, **options):
    return model.recommend(**options)["item"].map(shop["item"].value_counts()).mean()


def test_explicit_validation_selects_dial_and_is_refitted(shop):
    validation = shop.sample(frac=0.2, random_state=0)
    model = Recommender("dclmdb", pnsm_margin=0, pnsm_pool=1, goal="logged", **FAST_SETTINGS).fit(
        shop.drop(validation.index), validation
    )
    assert compute_mean_popularity(model, shop) > 1.2 * compute_mean_popularity(model, shop, dial=0)
    assert not get_pairs(model.recommend(k=50)) & get_pairs(validation)


def test_default_model_trains_on_and_excludes_all_rows(model, shop):
    assert get_pairs(model.positives()) == get_pairs(shop)
    assert not get_pairs(model.recommend(k=50)) & get_pairs(shop)


def test_presplit_data_trains_on_training_set_only(tmp_path):
    # Item n has 30 - n training users, so holding out 10% of the training rows would change the
    # popularity ranking.
    rows = [(user, item) for item in range(30) for user in range(30 - item)]
    (data := tmp_path / "data").mkdir()
    pd.DataFrame(rows, columns=["user", "item"]).to_csv(data / "train.csv", index=False)
    (data / "test.csv").write_text(
        "user,item\n" + "".join(f"{user},{30 - user}\n" for user in range(1, 30))
    )
    assert run_command(train, "--data", data, "--method", "popular", "--out", tmp_path / "run") == 0
    assert read_metrics(tmp_path / "run")["test"]["ndcg@20"] == 1
    assert Recommender.load(tmp_path / "run").recommend("29", 29)["item"].tolist() == list(
        map(str, range(1, 30))
    )


def test_dial_is_selected_for_twenty_items(shop):
    subset = shop[shop["item"] % 15 == 0]
    model = Recommender("dclmdb", pnsm_margin=0, pnsm_pool=1, **FAST_SETTINGS).fit(subset)
    assert compute_mean_popularity(model, subset, k=3) > compute_mean_popularity(
        model, subset, k=3, dial=0
    )


def test_time_split_reports_known_and_new_users(shop, log, train_on_log, tmp_path):
    start_times = shop["user"].str[7:].astype(int)
    shop.assign(time=start_times + 60 * np.random.default_rng(0).random(len(shop))).to_csv(log)
    assert train_on_log("--split", "time") == 0
    test = read_metrics(tmp_path / "run")["test"]
    assert test["new_users"] > test["known_users"] > 0
    parts = (test[f"{group}_users"] * test[f"{group}_recall@20"] for group in ("known", "new"))
    assert sum(parts) == pytest.approx(test["users"] * test["recall@20"])


def test_model_below_popularity_baseline_warns(shop, train_on_log, capsys):
    assert train_on_log("--method", "bpr", "--dial", "3") == 0
    assert "validation, this model loses to the popular list" in capsys.readouterr().out[-500:]
    with pytest.warns(UserWarning, match="loses to the popular list"):
        Recommender("bpr", dial=3, refit=False, **FAST_SETTINGS).fit(shop)


@pytest.mark.parametrize("method", ["auto", "softmax"])
def test_similar_items_omit_single_user_items(shop, method):
    rare = shop.sample(600, random_state=0).assign(item=range(1000, 1600))
    model = Recommender(method, **FAST_SETTINGS).fit(pd.concat([shop, rare]))
    counts = shop["item"].value_counts()
    assert (model.similar_items(counts.index[counts >= 20])["item"] < 1000).all()


def test_custom_parameter_is_trained_and_used_in_scores(shop):
    @register
    class WithBias(Method):
        name = "with-bias"

        def __init__(self, settings, split, device):
            super().__init__(settings, split, device)
            self.bias = torch.nn.Parameter(torch.zeros(split.train.shape[1], device=device))

        def loss(self, batch, rows):
            gaps = self.bias[batch.negatives] - self.bias[batch.positives, None]
            return torch.nn.functional.softplus(gaps).sum() + 0 * rows[0].user.sum()

        def prior(self):
            return self.bias.detach()

    _, _, items, vectors = Recommender("with-bias", dial=0, **FAST_SETTINGS).fit(shop).vectors()
    assert np.corrcoef(vectors[:, -1], np.log(shop["item"].value_counts()[items]))[0, 1] > 0.8


def test_compare_selects_dial_for_every_method(log, tmp_path):
    flags = "--split intervened --methods bpr softmax --seeds 1 --epochs 3 --dim 8 --no-progress"
    assert run_command(compare, "--data", log, "--out", tmp_path, *flags.split()) == 0
    assert (pd.read_csv(tmp_path / "table.csv")["dial"] != 0).all()
    assert "chose its dial on validation" in (tmp_path / "table.md").read_text()


def test_negative_entries_are_dislikes():
    model = Recommender("popular").fit(csr_array([[-1, 0, 0], [-1, 1, 0], [-5, 1, 2], [0, 0, 0]]))
    assert model.recommend([0, 3])["item"].tolist() == [1, 2, 1, 2, 0]


def test_imprecise_float_ids_are_rejected(model):
    ids = np.float32([2**24, 2**24 + 1])
    with pytest.raises(ValueError, match="float32"):
        Recommender("popular").fit(pd.DataFrame({"user": ids, "item": [1, 2]}))
    calls = model.recommend, model.recommend_for, model.similar_items, model.audience
    for call in (*calls, lambda ids: model.recommend("person-1", deny=ids)):
        with pytest.raises(ValueError, match="float32"):
            call(ids)


def test_bytes_value_is_treated_as_single_id():
    model = Recommender("popular").fit(pd.DataFrame({"user": [12, 49, 50], "item": [1, 2, 3]}))
    assert set(model.recommend(b"12")["user"]) == {12}
