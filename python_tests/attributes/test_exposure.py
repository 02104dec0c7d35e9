"""Exposure debiasing with impressions and randomized rows."""

import copy

import numpy as np
import pandas as pd
import pytest
from attribute_data import create_model, generate_exposure_logs

from dclmdb_ext import InputError, Recommender
from dclmdb_ext.config.data import DataSettings
from dclmdb_ext.data.impressions import drop_random_pairs
from dclmdb_ext.data.loading import load_split
from dclmdb_ext.data.splitting import Part

ORDINARY, RANDOM, APPEAL = generate_exposure_logs()


@pytest.fixture(scope="module")
def model():
    settings = {"dim": 16, "epochs": 4, "sequence": False, "progress": False}
    return Recommender(**settings).fit(ORDINARY, intervened=RANDOM)


def correlate_with_appeal(model):
    items = model.model.item_ids[model.model.scorer.popularity > 0]
    scores = np.mean([model.score(user, items) for user in range(1, 40, 2)], 0)
    return np.corrcoef(scores, APPEAL[items])[0, 1]


def test_randomized_rows_correct_exposure_bias(model):
    assert correlate_with_appeal(create_model().fit(ORDINARY)) < -0.3
    assert correlate_with_appeal(model) > 0.7
    assert (model.model.settings["method"], model.model.dial.gamma) == ("blend", 0)


def test_update_and_deletion_keep_debiased_ranker(model):
    rows = ORDINARY[:2000].assign(user=lambda x: x.user + 1, time=lambda x: 10**6 + x.time // 100)
    updated = copy.copy(model).update(rows).forget([0, 2])
    assert correlate_with_appeal(updated) > 0.7
    np.testing.assert_array_equal(*(x.model.scorer.ranker.weights[0] for x in (model, updated)))


@pytest.mark.parametrize("row_count", [100, len(RANDOM)])
def test_insufficient_or_uninformative_randomized_rows_skip_debiasing(row_count):
    random = RANDOM[:row_count].assign(
        click=lambda x: np.random.default_rng(0).permutation(x.click)
    )
    assert not create_model().fit(ORDINARY, intervened=random).model.scorer.is_debiased


def test_randomized_rows_are_weighted_by_inverse_propensity():
    is_reversed = np.arange(len(RANDOM)) // 12 % 2 == 0
    random = RANDOM.assign(click=np.where(is_reversed, 1 - RANDOM.click, RANDOM.click))
    correlations = [
        correlate_with_appeal(
            create_model().fit(
                ORDINARY, intervened=random.assign(propensity=np.where(is_rare, 0.01, 1))
            )
        )
        for is_rare in (is_reversed, ~is_reversed)
    ]
    assert correlations[0] < -0.3 and correlations[1] > 0.3


@pytest.mark.parametrize("value", [0, 1.5, None])
def test_invalid_propensity_is_rejected(value):
    random = RANDOM.assign(propensity=0.5)
    random.loc[3, "propensity"] = value
    with pytest.raises(InputError, match=r"'propensity'.*not above 0 and at most 1"):
        create_model().fit(ORDINARY, intervened=random)


@pytest.mark.parametrize("kind", [None, "random"])
def test_randomized_rows_preserve_ground_truth_and_respect_time_cutoff(kind):
    settings = DataSettings(split=kind)
    plain, split = (load_split(ORDINARY, settings, 0, x) for x in ({}, {"intervened": RANDOM}))
    assert split.kind == plain.kind
    for part in (Part.VALIDATION, Part.TEST):
        np.testing.assert_array_equal(
            *(x.get_positives(part).get_pair_keys() for x in (plain, split))
        )
    if kind is None:
        times, cutoff = (
            split.event_log.times,
            plain.event_log.times[plain.labels > Part.INTERVENED].min(),
        )
        assert times[split.labels <= Part.INTERVENED].max() <= cutoff


def test_holding_out_randomized_pair_removes_its_observational_duplicate():
    log = pd.concat([ORDINARY, RANDOM[RANDOM.click == 1]])
    dataset = load_split(log, DataSettings(), 0, {"intervened": RANDOM}).build_dataset(Part.TEST)
    positives = drop_random_pairs(dataset, np.ones(dataset.shape[0], bool)).history.positives
    pairs = zip(
        dataset.user_ids[positives.get_row_indices()],
        dataset.item_ids[positives.items],
        strict=True,
    )
    assert len(positives.items) and set(zip(RANDOM.user, RANDOM.item, strict=True)).isdisjoint(
        pairs
    )
