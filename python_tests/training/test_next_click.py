"""Next-click prediction in `blend`, which omits its sequence components if uninformative."""

import copy
import io

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from visits import CATEGORY_COUNT, CATEGORY_SIZE, generate_visits, get_categories

from dclmdb_ext import Recommender
from dclmdb_ext.config.data import DataSettings
from dclmdb_ext.data.loading import load_split
from dclmdb_ext.data.splitting import Part
from dclmdb_ext.evaluation.next_click import NextClickSample
from dclmdb_ext.ranking.two_stage import TwoStageScorer

SETTINGS = {"dim": 16, "epochs": 4, "progress": False, "device": "cpu"}
LOG = generate_visits()


@pytest.fixture(scope="module")
def model():
    return Recommender(**SETTINGS).fit(LOG)


def find_new_categories(user):
    return np.setdiff1d(range(CATEGORY_COUNT), get_categories(LOG["item"][LOG["user"] == user]))


def measure_successor_share(model, build_events=lambda item: [item - 1, item]):
    """Returns the fraction of requests whose top item is the last clicked item's id + 1.

    In the training log, 60% of the clicks follow this pattern.
    """
    items = [item for item in range(1, 200, 5) if 0 < item % CATEGORY_SIZE < CATEGORY_SIZE - 1]
    return np.mean([model.recommend_for(build_events(x), 1)["item"][0] == x + 1 for x in items])


def test_three_clicks_in_new_category_promote_category_to_top_10(model):
    for user in range(20):
        category = find_new_categories(user)[0]
        items = model.recommend_for(category * CATEGORY_SIZE + np.arange(3), 10, user=user)["item"]
        assert (get_categories(items) == category).sum() >= 5
        assert (get_categories(model.recommend(user, 10)["item"]) == category).sum() <= 2


@pytest.mark.parametrize("user", [None, 3])
def test_recent_category_outranks_earlier_category(model, user):
    first, second = (x * CATEGORY_SIZE + np.arange(3) for x in find_new_categories(3)[:2])
    for earlier, later in ((first, second), (second, first)):
        categories = get_categories(model.recommend_for([*earlier, *later], 10, user=user)["item"])
        later_count = (categories == get_categories(later[0])).sum()
        assert (
            later_count >= 6 and later_count > 2 * (categories == get_categories(earlier[0])).sum()
        )


def test_successor_of_last_click_ranks_first(model):
    assert measure_successor_share(model) > 0.75


def test_sequence_setting_does_not_affect_requests_without_events(model):
    unordered = Recommender(sequence=False, **SETTINGS).fit(LOG)
    assert type(unordered.model.scorer) is TwoStageScorer
    assert_frame_equal(model.recommend(range(50)), unordered.recommend(range(50)))


@pytest.mark.parametrize("change", ["shuffled times", "no times"])
def test_sequence_components_are_omitted_when_order_is_uninformative(change):
    log = LOG.assign(time=np.random.default_rng(0).permutation(LOG["time"]))
    log = log.drop(columns="time") if change == "no times" else log
    assert type(Recommender(**SETTINGS).fit(log).model.scorer) is TwoStageScorer


@pytest.mark.parametrize("split", ["last", "random", "leave-one-out"])
def test_next_item_prediction_is_accurate_on_non_default_splits(split):
    other = Recommender(split=split, **SETTINGS).fit(LOG)
    assert measure_successor_share(other) > 0.6


def test_explanation_attributes_score_to_last_click(model):
    explanation = model.explain(None, 6, items=[43, 5])
    assert sum(explanation.parts.values()) == pytest.approx(explanation.score, abs=1e-3)
    assert explanation.score == pytest.approx(model.recommend_for([43, 5], 1)["score"][0], abs=1e-3)
    assert explanation.parts["sequence"] > 1
    assert next(iter(explanation.items)) == 5


def test_next_item_prediction_ignores_disliked_last_item(model):
    def build_events(item):
        other = (item + 100) % 200
        return [{"item": item}, {"item": other}, {"item": other, "event": "dislike"}]

    assert measure_successor_share(model, build_events) > 0.6


def test_sequence_scorer_saves_and_loads_after_update_and_deletion(model):
    updated, file = copy.copy(model), io.BytesIO()
    rows = pd.DataFrame({"user": np.arange(1000, 1030).repeat(2), "item": [199, 777] * 30})
    updated.update(rows.assign(time=LOG["time"].max() + np.arange(60))).forget([0]).save(file)
    loaded = Recommender.load(io.BytesIO(file.getvalue()))
    assert 777 in loaded.recommend_for([199], 10)["item"].tolist()
    assert_frame_equal(loaded.recommend_for([41], user=7), updated.recommend_for([41], user=7))


def test_reference_kernels_match_native_recommendations(model):
    model.save(file := io.BytesIO())
    reference = Recommender.load(io.BytesIO(file.getvalue()), backend="torch")
    for user in (None, 7):
        lists = (x.recommend_for([41, 5, 6], 3, user=user) for x in (reference, model))
        assert_frame_equal(*lists, atol=0.05)


def test_next_click_metric_ranking_matches_recommend_for():
    split = load_split(LOG[LOG["user"] < 280 + LOG["time"] // 450_000], DataSettings(), 0)
    dataset = split.build_dataset(Part.VALIDATION)
    held_out = split.build_held_out(Part.TEST, Part.VALIDATION, dataset.history)
    rows = split.event_log.select(split.labels <= Part.VALIDATION)
    training = pd.DataFrame(
        {"user": split.user_ids[rows.get_row_indices()], "item": split.item_ids[rows.items]}
    ).merge(LOG)
    fitted = Recommender(**SETTINGS).fit(training)
    assert np.array_equal(fitted.model.user_ids, dataset.user_ids)
    sample = NextClickSample(dataset, held_out, 200)
    lists = sample.rank_items(fitted.model.scorer, [fitted.model.dial], fitted.engine.backend)[0]
    later = held_out.event_log.sort_chronologically()
    assert (sample.users >= dataset.shape[0]).any() and (sample.earlier_counts > 0).all()
    for user, count, actual in zip(sample.users, sample.earlier_counts, lists, strict=True):
        items = dataset.item_ids[later.items[later.indptr[user] :][:count]]
        user_id = dataset.user_ids[user] if user < dataset.shape[0] else None
        expected = fitted.recommend_for(items, 10, user=user_id)["item"]
        assert dataset.item_ids[actual[:3]].tolist() == expected[:3].tolist()
