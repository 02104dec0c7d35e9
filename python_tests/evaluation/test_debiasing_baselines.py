"""The losses of PDA, MACR, BC loss and SimGCL, against analytically derived values."""

import dataclasses
import math

import numpy as np
import pandas as pd
import pytest
import torch
from samples import build_dataset, build_method, generate_skewed_matrix, sample_epoch
from scipy.sparse import csr_array

from dclmdb_ext import Recommender, measure
from dclmdb_ext.methods import Batch, Rows

# A users x items matrix in which items 0 to 3 have popularity 3, 2, 1 and 0.
TRAIN = csr_array([[1, 1, 1, 0], [1, 1, 0, 0], [1, 0, 0, 0]], dtype=bool)


def compute_bpr_loss(x):
    return math.log1p(math.exp(-x))


def create_method(name, fold=None, **settings):
    return build_method(fold or build_dataset(TRAIN), method=name, dim=2, **settings)


def compute_loss(model, pairs, *vectors):
    """Computes the loss with item 3 as the only negative of every example."""
    users, positives = (torch.tensor(x[pairs], dtype=torch.int64) for x in TRAIN.nonzero())
    negatives = torch.full((len(pairs), 1), 3)
    batch = Batch(torch.tensor(pairs), users, positives, negatives, 0 * negatives)
    return model.loss(batch, [Rows(*map(torch.Tensor, vectors))]).tolist()


def test_pda_scales_interest_by_popularity():
    # With add-one smoothing, the normalised popularities are 1, 3/4, 1/2 and 1/4.
    model = create_method("pda", popularity_power=0.5)
    expected = compute_bpr_loss((2 + 1) * math.sqrt(1 / 2) - math.exp(-1) * math.sqrt(1 / 4))
    assert compute_loss(model, [2], [[1, 0]], [[2, 5]], [[[-1, 5]]]) == pytest.approx([expected])
    assert model.prior()[:3].exp().tolist() == pytest.approx(np.sqrt([1, 3 / 4, 1 / 2]))


def test_pda_uses_per_stage_popularity_and_extrapolates_its_drift():
    # The first time stage contains only item 0. The smoothed, normalised item popularities are (1,
    # 1/4, 1/4, 1/4) in the first stage and (1/3, 1, 2/3, 1/3) in the second.
    fold = build_dataset(TRAIN)
    positives = fold.history.positives._replace(times=np.array([1, 7, 8, 2, 9, 3]))
    fold = dataclasses.replace(fold, history=fold.history._replace(positives=positives))
    model = create_method("pda", fold, popularity_power=1, stages=2)
    actual = compute_loss(model, [0, 2], [[0, 0]] * 2, [[0, 0]] * 2, [[[0, 0]]] * 2)
    assert actual == pytest.approx([compute_bpr_loss(1 - 1 / 4), compute_bpr_loss(2 / 3 - 1 / 3)])
    forecast = [1 / 3, 1 + 0.2 * 3 / 4, 2 / 3 + 0.2 * (2 / 3 - 1 / 4)]
    assert model.prior()[:3].exp().tolist() == pytest.approx(forecast)


@pytest.mark.parametrize(("alpha", "beta"), [(0, 0), (1, 0), (0, 1)])
def test_macr_loss_and_scores_match_reference_values(alpha, beta):
    # The branch outputs after the sigmoid are 3/4 for the user, 9/10 for the positive item and 1/4
    # for the negative item.
    model = create_method("macr", item_branch=alpha, user_branch=beta, counterfactual=3)
    log_three = math.log(3)
    model.user_head.data, model.item_head.data = torch.Tensor([[log_three, 0], [0, log_three]])
    fused = compute_bpr_loss(4 * 3 / 4 * 9 / 10) + compute_bpr_loss(-1 * 3 / 4 * 1 / 4)
    item, user = -math.log(9 / 10 * 3 / 4), -math.log(3 / 4 * 1 / 4)
    actual = compute_loss(model, [0], [[1, 1]], [[2, 2]], [[[2, -1]]])
    assert actual == pytest.approx([fused + alpha * item + beta * user])
    users, items = model.ranking_vectors(torch.Tensor([[1, 1]]), torch.Tensor([[2, 2], [2, -1]]))
    assert (users @ items.T)[0].tolist() == pytest.approx([(4 - 3) * 9 / 10, (1 - 3) / 4])


def test_bc_loss_and_scores_match_reference_values():
    model = create_method("bc-loss", temperature=0.5)
    # The bias extractor has one embedding per popularity count, 0 to 3. Item 0's bias embedding is
    # parallel to every user's (dot product ln 3, angular margin 1/4); those of the other items are
    # orthogonal (angular margin 1/2).
    model.user_bias.data = torch.Tensor([[1, 0]] * 3)
    model.item_bias.data = torch.Tensor([[0, 1]] * 3 + [[math.log(3), 0]])
    actual = compute_loss(model, [0, 1], [[2, 0], [0, 3]], [[1, 1], [0, -1]], [[[0, 1]], [[-4, 0]]])

    def compute_cross_entropy(target, *others):
        return math.log(sum(map(math.exp, (target, *others)))) - target

    first = compute_cross_entropy(2 * math.cos(math.pi / 4 + 1 / 4), 0, -2) + compute_cross_entropy(
        10, 0, 0
    )
    # In the second example, the user-positive angle plus the margin is clamped to 180 degrees.
    second = compute_cross_entropy(-2, 2, 0) + compute_cross_entropy(0, 0, 0)
    assert actual == pytest.approx([first, second], rel=1e-5)
    users, items = model.ranking_vectors(torch.Tensor([[2, 0]]), torch.Tensor([[3, 4]]))
    assert (users @ items.T).item() == pytest.approx(0.6 / 0.5)


def test_simgcl_contrasts_each_distinct_id_once():
    model = create_method("simgcl", noise=0, temperature=0.5, contrast=0.25)
    # The batch has users 0, 0, 1 and items 0, 1, 0. The embeddings of the two distinct users are
    # orthogonal, and those of the two distinct items are opposite.
    vectors = [[1, 0], [1, 0], [0, 2]], [[1, 0], [-3, 0], [1, 0]], [[[0, 0]]] * 3
    expected = (
        compute_bpr_loss(1)
        + compute_bpr_loss(-3)
        + compute_bpr_loss(0)
        + 0.25 * 3 * (compute_bpr_loss(2) + compute_bpr_loss(4))
    )
    assert sum(compute_loss(model, [0, 1, 3], *vectors)) == pytest.approx(expected)


def test_simgcl_noise_has_configured_norm_and_embedding_signs():
    model, vectors = create_method("simgcl", noise=0.3), torch.randn(50, 8)
    first, second = (model.add_noise(vectors) - vectors for _ in range(2))
    assert first.norm(dim=1).tolist() == pytest.approx([0.3] * 50, rel=1e-4)
    assert (first * vectors >= 0).all() and not torch.allclose(first, second)


def test_dccl_samples_by_popularity_only_with_pnsm_sampler():
    for sampler, is_by_popularity in (("uniform", False), ("pnsm", True)):
        model = create_method(
            "dccl", build_dataset(generate_skewed_matrix(300, 80)), sampler=sampler, pnsm_pool=3
        )
        assert sample_epoch(model).pools.any() == is_by_popularity


@pytest.mark.parametrize("name", ["pda", "macr", "bc-loss", "simgcl"])
def test_default_settings_learn_from_very_sparse_log(name):
    """Each user has 3 of a cluster's 6 items in the training set.

    Ranking by popularity has a Recall@10 of about 0.02.
    """
    rng = np.random.default_rng(0)
    items = [user % 100 * 6 + rng.permutation(6)[:4] for user in range(600)]
    log = pd.DataFrame({"user": np.arange(600).repeat(4), "item": np.ravel(items)})
    model = Recommender(name, progress=False).fit(log[log.index % 4 > 0])
    assert measure(model.recommend(), log[::4], k=10).loc["recall@10", "value"] > 0.7
