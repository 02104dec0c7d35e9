"""The rating threshold for positives, repeated (user, item) pairs and the k-core filter."""

import numpy as np
import pandas as pd
import pytest
from samples import SplitMatrices


def load_matrices(columns, **settings):
    return SplitMatrices(pd.DataFrame(columns), **settings)


def find_positive_values(values, column="rating", **settings):
    split = load_matrices({"user": 0, "item": range(len(values)), column: values}, **settings)
    assert split.seen.nnz == sum(value not in (99, 999) for value in values)
    return {values[item] for item in split.whole.indices}


@pytest.mark.parametrize(
    ("ratings", "positives"),
    [
        ([1, 2, 3, 4, 5], {4, 5}),
        ([0.5, 3.5, 3.75, 4.5], {4.5}),
        ([0, 1, 1], {1}),
        ([0] * 200 + [1], {1}),
        ([-1, 1], {1}),
        ([1, 1, 1, 5], {5}),
        ([2, 5, 7, 8, 10], {8, 10}),
        ([0, 50, 80, 100], {80, 100}),
        ([3, 4, 5, 99], {4, 5}),
        ([3, 4, 5] * 10 + [99, 99, 999], {4, 5}),
        ([3, 4, 5] * 40 + [6], {4, 5, 6}),
        ([True, False], {True}),
    ],
)
def test_positives_are_top_20_percent_of_rating_scale(ratings, positives):
    assert find_positive_values(ratings) == positives


def test_any_count_above_zero_is_positive():
    assert find_positive_values([0, 0.5, 1, 4000], "plays") == {0.5, 1, 4000}


def test_min_rating_overrides_default_threshold():
    assert find_positive_values([1, 3, 5], min_rating=3) == {3, 5}
    assert find_positive_values([1, 3, 5], "quantity", min_rating=5) == {5}
    assert len(find_positive_values(np.float32([0.6, 0.7]), min_rating=0.7)) == 1


def test_notes_report_rating_threshold_and_row_counts():
    split = load_matrices({"user": [1, 1, 1, 2], "item": [8, 8, 9, 8], "rating": [5, 4, 2, 4]})
    notes = "\n".join(split.notes)
    assert "at least 4" in notes
    assert (
        "Of 4 rows:\n  1 low ratings\n  1 that repeat a positive's user and item\n  2 kept" in notes
    )
    assert split.train.nnz == 2


@pytest.mark.parametrize(
    ("columns", "settings", "message"),
    [
        ({"rating": [1, 2]}, {"min_rating": 3}, "no positives are left in its 2 rows.*min.rating"),
        ({"rating": [0, 0]}, {}, "no positives are left"),
        ({"rating": [150, 9000]}, {}, "not a known rating scale.*min.rating"),
        ({}, {"min_rating": 3}, "has no ratings"),
        ({}, {"k_core": 2}, "removes all 2.*`k_core`"),
    ],
)
def test_log_without_positives_raises_descriptive_error(columns, settings, message):
    with pytest.raises(ValueError, match=message):
        load_matrices({"user": [1, 2], "item": [1, 2], **columns}, **settings)


@pytest.mark.parametrize("seed", range(5))
def test_k_core_matches_reference_implementation(seed):
    rng = np.random.default_rng(seed)
    log = pd.DataFrame(rng.integers([40, 30, 6], size=(600, 3)), columns=["user", "item", "rating"])
    core = log[log.rating >= 4].drop_duplicates(["user", "item"])
    for _ in range(70):
        has_enough = [core[side].map(core[side].value_counts()) >= 3 for side in ("user", "item")]
        core = core[has_enough[0] & has_enough[1]]

    split = load_matrices(log, k_core=3)
    users, items = split.whole.nonzero()
    actual = zip(split.user_ids[users], split.item_ids[items], strict=True)
    assert set(actual) == set(zip(core.user, core.item, strict=True))
    assert split.train.shape == (core.user.nunique(), core.item.nunique())
