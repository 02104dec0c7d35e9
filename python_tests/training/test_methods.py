"""Checks each baseline's loss against manually computed values."""

import math

import numpy as np
import pytest
import torch
from samples import build_dataset, build_method, generate_skewed_matrix, sample_epoch
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist

from dclmdb_ext.methods import Batch, Rows, dice

# A users x items matrix in which items 0 to 3 have popularity 3, 2, 1 and 0.
TRAIN = csr_array([[1, 1, 1, 0], [1, 1, 0, 0], [1, 0, 0, 0]], dtype=bool)
INTERVENED = csr_array([[0, 1, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0]], dtype=bool)


def compute_bpr(x):
    return math.log1p(math.exp(-x))


def create_method(name, **settings):
    return build_method(build_dataset(TRAIN, intervened=INTERVENED), method=name, dim=2, **settings)


def create_batch(pairs, pools=None):
    users, positives = (torch.tensor(x[pairs], dtype=torch.int64) for x in TRAIN.nonzero())
    pools = torch.tensor(pools or [[0]] * len(pairs))
    return Batch(torch.tensor(pairs), users, positives, torch.full_like(pools, 3), pools)


def create_rows(*vectors):
    return Rows(*(torch.tensor(x, dtype=torch.float32) for x in vectors))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        # The inverse propensities of items 0 to 2 are 1, 1.5 and 3. They are divided by their mean
        # over the six interactions, 1.5.
        ("ips", [2 / 3, 1, 2]),
        # The inverse propensities (1, 1.5, 3, 3) are capped at their median, 2.25, and divided by
        # their capped mean over the six interactions, 1.375.
        ("ips-c", [1 / 1.375, 1.5 / 1.375, 2.25 / 1.375]),
        # The capped weights form the batches (1, 1.5) and (2.25), and each batch is normalised to a
        # mean weight of 1.
        ("ips-cn", [0.8, 1.2, 1]),
    ],
)
def test_ips_weights_and_loss_match_reference_values(name, expected):
    ips, batch = create_method(name, batch_size=2), create_batch([0, 1, 2])
    assert ips.weights(batch).tolist() == pytest.approx(expected)
    rows = create_rows([[1, 0]] * 3, [[2, 0], [0, 0], [1, 0]], [[[0, 0]]] * 3)
    assert ips.loss(batch, [rows]).sum().item() == pytest.approx(
        np.dot(expected, [compute_bpr(2), compute_bpr(0), compute_bpr(1)])
    )


def test_cause_loss_matches_reference_value():
    users = [[1, 0], [0, 1]]
    control = create_rows(users, [[2, 0], [0, 5]], [[[1, 0]], [[0, 7]]])
    treatment = create_rows(users, [[4, 0], [1, 3]], [[[9, 0]], [[0, -1]]])
    normal, intervened = compute_bpr(2) + compute_bpr(-1), compute_bpr(3) + compute_bpr(1)
    # The `tie` penalty is the mean squared difference between an item's control and treatment
    # embeddings (2 and 2.5), times the mean popularity (6 / 4) over the item's popularity (3 and
    # 2).
    tie = 0.01 * 6 / 4 * (2 / 3 + 2.5 / 2)
    loss = create_method("cause").loss(create_batch([0, 1]), [control, treatment]).sum()
    assert loss.item() == pytest.approx(normal + intervened + tie)


def test_cause_has_two_graphs_and_requires_intervened_data():
    assert [view.graph.nnz for view in create_method("cause").views()] == [5, 1]
    with pytest.raises(ValueError, match="intervened"):
        build_method(build_dataset(TRAIN), method="cause")


def test_dice_ranking_loss_matches_reference_value():
    model = create_method("dice")
    model.epoch = 2
    # The (interest, conformity) score margins are (1, 4) against the negative that is more popular
    # than the positive, and (-2, 2) against the less popular negative.
    rows = create_rows([[1, 2]], [[1, 1]], [[[0, -1], [3, 0]]])
    a = 0.1 * 0.9**2
    expected = (
        compute_bpr(5)
        + a * (compute_bpr(1) + compute_bpr(-4))
        + compute_bpr(0)
        + a * compute_bpr(2)
    ) / 2
    assert model.loss(create_batch([0], [[1, -1]]), [rows]).item() == pytest.approx(expected)


def test_dice_loss_includes_user_and_item_distance_correlation():
    # With only two distinct users or items, the distance correlation of the interest and conformity
    # embeddings is 1. Each negative equals its positive, so every score margin is 0.
    items = [[1, 1], [2, 3]]
    rows = create_rows([[0, 1], [2, 0]], items, [[item] for item in items])
    loss = create_method("dice").loss(create_batch([1, 3], [[-1], [-1]]), [rows])
    assert loss.item() == pytest.approx(2 * (1.1 * compute_bpr(0) + 0.01 * (1 + 1)), rel=1e-4)


def test_distance_correlation_ignores_duplicates_and_handles_constant_input():
    ids = torch.tensor([4, 1, 4, 0, 2, 1, 3])
    x, y = torch.randn(2, 5, 3).unbind()
    a, c = (cdist(v, v) for v in (x, y))
    a, c = (m - m.mean(0) - m.mean(1)[:, None] + m.mean() for m in (a, c))
    expected = math.sqrt((a * c).mean() / math.sqrt((a * a).mean() * (c * c).mean()))
    actual = dice.compute_distance_correlation(x[ids], y[ids], dice.mark_first_occurrences(ids))
    assert actual.item() == pytest.approx(expected, rel=1e-3)

    constant = torch.ones(7, 3, requires_grad=True)
    actual = dice.compute_distance_correlation(constant, y[ids], dice.mark_first_occurrences(ids))
    assert actual.item() < 0.01
    assert torch.autograd.grad(actual, constant)[0].isfinite().all()


def test_dccl_loss_matches_reference_value():
    # User 0 has items 1 and 2, of popularity 2 and 1; user 1 has item 0, of popularity 3. The
    # interest and conformity embeddings are scalars, so each cosine is a product of signs.
    rows = create_rows([[1, 2], [1, 2], [-1, 1]], [[1, 1], [-2, 3], [1, -1]], [[[0, 0]]] * 3)
    e = math.e
    interest = [math.log((2 * e + 1 / e) / (e + 1 / e))] * 2 + [math.log((e + 2 / e) * e)]
    # Item 0 is more popular than user 0's items, so it is masked in that user's conformity loss.
    conformity = [
        0,
        0,
        math.log((2 * e + 1 / e) * e),
    ]
    shares = np.exp(-np.array([2, 1, 3]) / 3)
    contrast = shares @ interest + (1 - shares) @ conformity
    loss = create_method("dccl").loss(create_batch([1, 2, 3]), [rows]).sum()
    assert loss.item() == pytest.approx(
        compute_bpr(3) + compute_bpr(4) + compute_bpr(-2) + 0.1 * contrast
    )


def test_dccl_contrasts_within_groups():
    model = build_method(build_dataset(generate_skewed_matrix()), method="dccl", dim=4)
    batch = next(sample_epoch(model).split(300))
    rows = Rows(torch.randn(300, 4), torch.randn(300, 4), torch.randn(300, 4, 4))
    groups = zip(batch.split(128), *(x.split(128) for x in vars(rows).values()), strict=True)
    expected = sum(model.loss(group, [Rows(*part)]).sum() for group, *part in groups)
    assert model.loss(batch, [rows]).sum().item() == pytest.approx(expected.item(), rel=1e-5)


def test_paper_recipe_samples_negatives_under_half_popularity():
    train = generate_skewed_matrix(300, 80)
    model = build_method(build_dataset(train), recipe="paper", pnsm_margin=5, pnsm_pool=3)
    chunk = sample_epoch(model)
    ratios = model.popularity[chunk.negatives] / model.popularity[chunk.positives, None]
    assert 0.45 < ratios[chunk.pools < 0].max() < 0.5
