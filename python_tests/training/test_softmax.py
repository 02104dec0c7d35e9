import numpy as np
import pandas as pd
import pytest
import torch
from samples import (
    assert_near,
    build_dataset,
    build_method,
    create_trainer,
    evaluate_scorer,
    fit_method,
    generate_clustered_split,
    generate_skewed_matrix,
)
from torch.nn.functional import normalize

from dclmdb_ext import Recommender
from dclmdb_ext.methods.softmax.candidates import CandidateSampler
from dclmdb_ext.model.base_scorer import Dial
from dclmdb_ext.model.user_encoders import subtract_history_direction


def test_candidates_are_distinct_and_unbiased(device):
    popularity = torch.tensor([0.0, 900, 3, 40, 1, 0, 12, 5, 300, 2], device=device)
    sampler, rng = CandidateSampler(popularity, 5), torch.Generator(device).manual_seed(0)
    totals = torch.zeros(10, device=device)
    for _ in range(4000):
        items, offsets = sampler.sample(rng)
        assert len(set(items.tolist())) == 5
        totals[items] += offsets.exp()
    torch.testing.assert_close(totals / 4000, popularity + 1, rtol=0.15, atol=0)


def test_loss_equals_negative_log_likelihood(device, backend):
    matrix = generate_skewed_matrix()
    settings = {"method": "softmax", "batch_size": 25, "temperature": 0.3, "rounding": False}
    trainer = create_trainer(build_method(build_dataset(matrix), device, **settings))
    w, z = (normalize(trainer.get_state()[name]) for name in ("users", "items"))
    likelihood = (w @ z.T / 0.3 + (trainer.objective.popularity + 1).log()).log_softmax(1)
    expected = -likelihood[torch.tensor(matrix.toarray(), device=device)].mean()
    assert_near(trainer.run_epoch(0, [0.0] * trainer.steps)["loss"], expected)


@pytest.mark.parametrize("backbone", ["mf", "lightgcn"])
@pytest.mark.parametrize("weighted", [False, True])
def test_fused_step_matches_autograd(device, kernels, backbone, weighted):
    matrix = generate_skewed_matrix(90, 150, 0.1).astype("float32")
    matrix.data *= 1 + weighted * (np.arange(matrix.nnz) % 7)
    settings = {"backbone": backbone, "dim": 20, "candidates": 70, "batch_size": 40, "l2": 0.01}

    def fit_embeddings(route, rounding=False):
        model = Recommender(
            "softmax", route=route, rounding=rounding, epochs=2, dial=0, device=device, **settings
        )
        users, items = matrix.nonzero()
        model.fit(pd.DataFrame({"user": users, "item": items, "count": matrix.data}))
        return torch.tensor(np.vstack(model.vectors()[1::2]))

    assert_near(fit_embeddings("auto"), fit_embeddings("autograd"), 1e-4)
    assert_near(fit_embeddings("auto", rounding=True), fit_embeddings("autograd"), 0.02)


@pytest.mark.parametrize("backbone", ["mf", "history"])
def test_sampled_softmax_recovers_clusters_with_small_batches(device, backbone):
    matrix, test = generate_clustered_split()
    settings = {"backbone": backbone, "dim": 16, "candidates": 20, "batch_size": 4, "epochs": 8}
    method = build_method(build_dataset(matrix), device, method="softmax", **settings)
    scorer = fit_method(method).scorer
    assert (
        evaluate_scorer(scorer, matrix, test, [12]).compute_summary("held-out")["recall@12"] > 0.8
    )


@pytest.mark.parametrize("dim", [4, 200])
def test_spectral_initialisation_recovers_clusters(device, dim):
    matrix, test = generate_clustered_split()
    scorer = fit_method(
        build_method(build_dataset(matrix), device, method="softmax", dim=dim, epochs=1, lr=0.0)
    ).scorer
    recall = evaluate_scorer(scorer, matrix, test, [12], Dial(1)).compute_summary("held-out")[
        "recall@12"
    ]
    assert recall > (0.8 if dim == 4 else 0.25)  # a random ranking has a recall of 0.17


def test_history_correction_subtracts_mean_history_direction():
    users, history_sums = torch.tensor([[3.0, 0], [0, 0]]), torch.tensor([[0.0, 7], [0, 0]])
    expected = torch.tensor([[1, -0.2], [0, 0]]) / 1.04**0.5 / 0.5
    assert_near(
        torch.as_tensor(subtract_history_direction(users.numpy(), history_sums.numpy(), 0.2, 2)),
        expected,
    )


def test_zero_initial_loss_is_not_reported_as_divergence():
    settings = {"method": "softmax", "backbone": "history", "batch_size": 1, "epochs": 1, "dim": 4}
    split = build_dataset(generate_skewed_matrix(30, 20, 0.05))
    runs = [fit_method(build_method(split, seed=seed, **settings)) for seed in range(8)]
    assert any(run.history[0]["opening_loss"] == 0 for run in runs)


def test_zero_init_std_is_rejected():
    with pytest.raises(ValueError, match="init_std"):
        build_method(build_dataset(generate_skewed_matrix()), method="softmax", init_std=0.0)
