"""Checks fused training for reproducibility, and against autograd and a float64 reference."""

import numpy as np
import pytest
import torch
from samples import (
    assert_near,
    build_dataset,
    build_method,
    create_trainer,
    generate_skewed_matrix,
    sample_epoch,
)
from scipy.sparse import csr_array

from dclmdb_ext.methods import Method, Rows, View
from dclmdb_ext.ops import use_backend
from dclmdb_ext.training.lazy_rows import LazyRows
from dclmdb_ext.training.sampling import ExampleSampler

TABLES = ["users", "items", "base_users", "base_items"]


def get_learning_rates(trainer):
    return np.linspace(0.02, 0.01, trainer.steps).tolist()


def train_and_get_state(method, route="auto", epochs=2):
    trainer = create_trainer(method, route)
    metrics = [trainer.run_epoch(epoch, get_learning_rates(trainer)) for epoch in range(epochs)]
    return trainer.get_state() | metrics[-1]


def run_reference_epoch(method, tables, learning_rates):
    """Runs one epoch of the default training recipe with dense float64 arithmetic."""
    s = method.settings
    tables = [x.cpu().double().requires_grad_() for x in tables]
    moments = [torch.zeros(len(x), 1).double() for x in tables]
    steps = [torch.zeros(len(x), 1).double() for x in tables]
    batches = sample_epoch(method).split(s.batch_size)
    for batch, lr in zip(batches, learning_rates, strict=True):
        users, positives, negatives = (
            x.cpu() for x in (batch.users, batch.positives, batch.negatives)
        )
        w, z, u, i = (x[index] for x, index in zip(tables, [users, positives] * 2, strict=True))
        score = (w * z).sum(1)
        gaps = (w[:, None] * tables[1][negatives]).sum(2) - score[:, None]
        sign = 1 if s.triplet == "distance" else -1
        l_u = (sign * (score - (u * z).sum(1)) + s.margin).relu()
        l_i = (sign * (score - (w * i).sum(1)) + s.margin).relu()
        loss = (s.alpha * gaps.exp().log1p().mean(1) + s.beta * (l_u + l_i)).sum()
        touched = (
            users,
            torch.cat([positives, negatives.flatten()]),
            users[l_u > 0],
            positives[l_i > 0],
        )
        gradients = torch.autograd.grad(loss, tables)
        for x, g, v, t, rows in zip(tables, gradients, moments, steps, touched, strict=True):
            n = torch.bincount(rows, minlength=len(x))[:, None].double()
            index = n[:, 0] > 0
            t[index] += 1
            v[index] = 0.99 * v[index] + 0.01 * g[index].square().mean(1, keepdim=True)
            c = lr / ((v[index] / (1 - 0.99 ** t[index])).sqrt() + 1e-8)
            x.data[index] = (x.data[index] - c * g[index]) / (1 + c * n[index] * s.l2 * s.alpha)
    return tables


def create_matrix_with_dominant_item():
    """Returns a matrix in which every user has item 0, so every batch repeats that item."""
    dense = generate_skewed_matrix(500, 30, 0.05).toarray()
    dense[:, 0] = True
    return csr_array(dense)


@pytest.mark.parametrize(
    ("matrix", "settings"),
    [
        *(
            (generate_skewed_matrix(), {"dim": d, "batch_size": 100})
            for d in (1, 7, 64, 128, 129, 256, 1025)
        ),
        (generate_skewed_matrix(), {"dim": 8, "batch_size": 1, "negatives": 1}),
        (
            generate_skewed_matrix(),
            {"dim": 8, "batch_size": 10**6, "negatives": 9, "triplet": "similarity"},
        ),
        (create_matrix_with_dominant_item(), {"dim": 16, "batch_size": 700}),
        (csr_array(np.arange(400)[None] % 2 == 0), {"dim": 16, "batch_size": 150}),
        (generate_skewed_matrix(9000, 600, 0.01), {"dim": 4, "batch_size": 20_000}),
    ],
)
def test_epoch_matches_float64_reference(device, backend, matrix, settings):
    method = build_method(build_dataset(matrix), device, pnsm_margin=2, pnsm_pool=3, **settings)
    trainer = create_trainer(method)
    expected = run_reference_epoch(
        method, [trainer.get_state()[name] for name in TABLES], get_learning_rates(trainer)
    )
    trainer.run_epoch(0, get_learning_rates(trainer))
    for name, table in zip(TABLES, expected, strict=True):
        assert_near(trainer.get_state()[name], table, 1e-4)


@pytest.mark.parametrize("backbone", ["mf", "lightgcn"])
@pytest.mark.parametrize(
    "name", ["dclmdb", "dclmdb-user", "dclmdb-item", "bpr", "bpr-pnsm", "ips", "ips-c", "ips-cn"]
)
@pytest.mark.parametrize("weighted", [False, True])
def test_fused_autograd_and_torch_routes_agree(device, kernels, name, backbone, weighted):
    settings = {"method": name, "backbone": backbone, "dim": 12, "batch_size": 90, "init_std": 0.3}
    weights = (
        np.random.default_rng(0).uniform(0.2, 4, generate_skewed_matrix().nnz).astype("f")
        if weighted
        else None
    )
    method = build_method(
        build_dataset(generate_skewed_matrix(), weights=weights), device, **settings
    )
    fused, by_autograd = train_and_get_state(method), train_and_get_state(method, "autograd")
    with use_backend("torch"):
        in_torch = train_and_get_state(method)
    for key, tensor in fused.items():
        assert_near(by_autograd[key], tensor, 1e-3)
        assert_near(in_torch[key], tensor, 1e-3)


@pytest.mark.parametrize(("dim", "batch_size"), [(12, 300), (7, 170)])
def test_softmax_fused_and_autograd_routes_agree(device, kernels, dim, batch_size):
    """User 3 has 40 positives, more than a CUDA warp's 32 lanes, and every user has item 0."""
    dense = generate_skewed_matrix(330, 50, 0.05).toarray()
    dense[3, :40] = dense[:, 0] = True
    weights = np.random.default_rng(0).uniform(0.2, 4, dense.sum()).astype("f")
    settings = {"dim": dim, "batch_size": batch_size, "candidates": 37, "rounding": False}
    method = build_method(
        build_dataset(csr_array(dense), weights=weights), device, "softmax", **settings
    )
    by_autograd = train_and_get_state(method, "autograd", epochs=1)
    for key, tensor in train_and_get_state(method, epochs=1).items():
        assert_near(tensor, by_autograd[key], 1e-3)


@pytest.mark.parametrize("backbone", ["mf", "lightgcn"])
def test_training_is_bitwise_reproducible_across_thread_counts(device, kernels, backbone):
    split, previous_threads = (
        build_dataset(generate_skewed_matrix(3000, 500, 0.04)),
        torch.get_num_threads(),
    )
    states = []
    try:
        for threads, seed in ((1, 0), (2, 0), (5, 0), (2, 1)):
            torch.set_num_threads(threads)
            method = build_method(
                split, device, backbone=backbone, dim=37, batch_size=7000, seed=seed
            )
            states.append(train_and_get_state(method))
    finally:
        torch.set_num_threads(previous_threads)
    for name in TABLES:
        assert [torch.equal(states[0][name], s[name]) for s in states[1:]] == [True, True, False]


def test_epoch_contains_each_usable_pair_once(device, backend):
    dense = generate_skewed_matrix().toarray()
    dense[7] = True
    method = build_method(build_dataset(csr_array(dense)), device)
    chunk = sample_epoch(method)
    users, positives, negatives = (
        x.cpu().numpy() for x in (chunk.users, chunk.positives, chunk.negatives)
    )
    assert not dense[users[:, None], negatives].any()
    dense[7] = False
    assert sorted(zip(users, positives, strict=True)) == list(zip(*dense.nonzero(), strict=True))
    assert ExampleSampler(method, method.recipe).skipped_user_count == 1
    assert not torch.equal(chunk.pairs, sample_epoch(method, 1).pairs)


class MixedAccess(Method):
    """Uses every accessor of `Rows`, in two views that share their item table."""

    def views(self):
        return [View(), View("other_users")]

    def loss(self, batch, rows):
        with torch.no_grad():
            weights = rows[0].scores()[0].sigmoid()
        positive, negatives = rows[0].part_scores(3)
        positive *= weights[:, None]
        return (
            (negatives - positive[:, None]).square().sum()
            + rows[0].scores()[1].sigmoid().sum()
            + rows[0].positive.sin().sum()
            + sum(scores.square().sum() for scores in rows[1].scores())
        )


@pytest.mark.parametrize("name", ["cause", "dice", "dccl", "mixed"])
def test_lazy_scores_match_gathered_rows(device, backend, monkeypatch, name):
    matrix = generate_skewed_matrix(30, 20)
    split = build_dataset(matrix, intervened=matrix * generate_skewed_matrix(30, 20, 0.3, seed=1))
    method = build_method(split, device, method=name.replace("mixed", "bpr"), dim=18, init_std=0.3)
    method = MixedAccess(method.settings, split, device) if name == "mixed" else method
    lazy = train_and_get_state(method, epochs=1)
    monkeypatch.setattr(LazyRows, "part_scores", Rows.part_scores)
    for key, tensor in train_and_get_state(method, epochs=1).items():
        assert_near(lazy[key], tensor, 1e-3)


def test_lightgcn_step_matches_backpropagated_gradient(device, backend):
    matrix = generate_skewed_matrix()
    settings = {"method": "bpr", "backbone": "lightgcn", "batch_size": matrix.nnz, "dim": 6}
    method = build_method(build_dataset(matrix), device, l2=0.002, **settings)
    trainer, batch = create_trainer(method), sample_epoch(method)
    x = torch.cat([trainer.get_state()["users"], trainer.get_state()["items"]]).cpu().double()

    edges = torch.zeros(len(x), len(x)).double()
    edges[:60, 60:] = torch.tensor(matrix.toarray())
    scale = (edges + edges.T).sum(1).clamp(min=1).rsqrt()
    a = scale[:, None] * (edges + edges.T) * scale
    m = (torch.eye(len(x)) + a + a @ a) / 3
    e = (m @ x).requires_grad_()
    w, z, z_negatives = (
        e[index.cpu()] for index in (batch.users, 60 + batch.positives, 60 + batch.negatives)
    )
    loss = ((w[:, None] * z_negatives).sum(2) - (w * z).sum(1, True)).exp().log1p().mean(1).sum()
    (g,) = torch.autograd.grad(loss, e)
    step = -0.1 * g / (g.square().mean(1, True).sqrt() + 1e-8)

    trainer.run_epoch(0, [0.1])
    snapshot = trainer.take_snapshot()
    assert_near(
        torch.cat([snapshot["users"], snapshot["items"]]),
        m @ (x * np.exp(-0.2) + 2 * m @ step),
        1e-4,
    )


@pytest.mark.parametrize("backbone", ["mf", "lightgcn"])
def test_paper_optimizer_matches_torch_amsgrad(device, backend, backbone):
    matrix, size = generate_skewed_matrix(), 64
    settings = {"backbone": backbone, "recipe": "paper", "dim": 6, "batch_size": size}
    method = build_method(
        build_dataset(matrix), device, **settings, **({"layers": 0} if backbone != "mf" else {})
    )
    trainer = create_trainer(method)
    tables = [trainer.get_state()[name].cpu().double().requires_grad_() for name in TABLES]
    adam = torch.optim.Adam(tables, 0.01, (0.5, 0.99), weight_decay=5e-8, amsgrad=True)
    for batch in sample_epoch(method).split(size):
        users, positives, negatives = (
            x.cpu() for x in (batch.users, batch.positives, batch.negatives)
        )
        rows = (
            x[index]
            for x, index in zip(
                [*tables[:2], *tables[1:]],
                [users, positives, negatives, users, positives],
                strict=True,
            )
        )
        with use_backend("torch"):
            loss = torch.ops.dclmdb.fused_loss(*rows, method.settings.alpha, reduction="sum")
        adam.zero_grad()
        (loss / size).backward()
        adam.step()
    trainer.run_epoch(0, [0.01] * trainer.steps)
    for name, table in zip(TABLES, tables, strict=True):
        assert_near(trainer.get_state()[name], table, 1e-3)


def test_sample_weights_apply_equally_to_summed_and_per_example_losses(device, backend):
    class PerExampleLoss(Method):
        def loss(self, batch, rows):
            positive, negatives = rows[0].scores()
            return (negatives - positive[:, None]).sigmoid().sum(1) + rows[0].user.sin().sum(1)

    class SummedLoss(PerExampleLoss):
        def loss(self, batch, rows):
            return super().loss(batch, rows).sum()

    weights = np.random.default_rng(0).uniform(0.2, 4, generate_skewed_matrix().nnz).astype("f")
    settings = build_method(build_dataset(generate_skewed_matrix()), method="bpr", dim=8).settings
    per_example, summed, unweighted = (
        train_and_get_state(
            method_class(
                settings, build_dataset(generate_skewed_matrix(), weights=sample_weights), device
            )
        )["items"]
        for method_class, sample_weights in (
            (PerExampleLoss, weights),
            (SummedLoss, weights),
            (PerExampleLoss, None),
        )
    )
    assert_near(summed, per_example, 1e-3)
    assert (unweighted - per_example).abs().max() > 0.05 * per_example.abs().max()
