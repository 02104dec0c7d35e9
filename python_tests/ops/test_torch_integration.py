"""The ops under opcheck and torch.compile."""

import pytest
import torch
from samples import assert_near, generate_skewed_matrix

from dclmdb_ext.nn import DCLMDBLoss, LightGCN, LinearScan, PNSMSampler, SoftmaxLoss
from dclmdb_ext.ops import use_backend
from dclmdb_ext.ops.csr import Csr


def build_arguments(device):
    def make_leaf(*shape):
        return torch.randn(shape, device=device, requires_grad=True)

    matrix = generate_skewed_matrix(12, 9, 0.3)
    graph, sampler = LightGCN(matrix).to(device), PNSMSampler(matrix).to(device)
    indices = torch.tensor([0, 5, 7], device=device)
    return {
        "fused_loss": (make_leaf(5, 6), make_leaf(5, 6), make_leaf(5, 2, 6), make_leaf(5, 6), None),
        "linear_scan": (make_leaf(6), make_leaf(7, 6), indices, make_leaf(2, 6)),
        "propagate": (make_leaf(21, 4), graph.indptr, graph.indices, graph.values, 2),
        "_propagate_symmetric": (make_leaf(21, 4), graph.indptr, graph.indices, graph.values, 2),
        "pnsm_sample": (indices, indices, *sampler.tables(), sampler.calls, 3),
        "softmax_loss": (make_leaf(3, 4), make_leaf(9, 4), indices, make_leaf(9).detach(), 0.5),
        "topk": (
            make_leaf(12, 4).detach(),
            make_leaf(9, 4).detach(),
            3,
            *Csr.from_scipy(matrix, device),
        ),
    }


@pytest.mark.parametrize("name", list(build_arguments("cpu")))
@pytest.mark.real_gpu
def test_every_op_passes_opcheck(device, backend, name):
    torch.library.opcheck(getattr(torch.ops.dclmdb, name).default, build_arguments(device)[name])


@pytest.mark.parametrize(
    "name", ["fused_loss", "linear_scan", "propagate", "pnsm_sample", "softmax_loss", "topk"]
)
def test_mixed_devices_raise(gpu, name):
    first, *rest = build_arguments("cpu")[name]
    with pytest.raises(ValueError, match="one device"):
        getattr(torch.ops.dclmdb, name)(first.to(gpu), *rest)


@pytest.mark.real_gpu
def test_compiled_model_uses_selected_backend(device, kernels):
    matrix = generate_skewed_matrix(12, 9, 0.3)
    graph, sampler = LightGCN(matrix).to(device), PNSMSampler(matrix).to(device)
    criterion, softmax = DCLMDBLoss(), SoftmaxLoss(matrix.sum(0), 0.5).to(device)
    scan = LinearScan(8).to(device)
    temperature = torch.tensor(0.7, device=device, requires_grad=True)

    def compute_step(user_table, item_table, users, positives):
        w, z = graph(user_table, item_table)
        negatives = sampler(users, positives, 2)
        loss = criterion(w[users], z[positives], z[negatives], user_table[users])
        loss = loss + softmax(w[users], z, positives)
        sequences = scan(w[users][None], gate=z[positives]), z, positives[None]
        loss = loss + torch.ops.dclmdb.softmax_loss(*sequences, None, temperature, ignore_index=3)
        return loss, torch.ops.dclmdb.topk(w, z, 3)[1]

    tables = [torch.randn(rows, 8, device=device, requires_grad=True) for rows in matrix.shape]
    compiled = torch.compile(compute_step, fullgraph=True, dynamic=True)
    for size in (10, 7):
        pairs = [torch.tensor(x[:size], dtype=torch.int64, device=device) for x in matrix.nonzero()]
        results = []
        for function in (compute_step, compiled):
            sampler.calls.fill_(size)
            loss, best = function(*tables, *pairs)
            results.append(
                [
                    loss,
                    best,
                    sampler.calls.clone(),
                    *torch.autograd.grad(loss, [*tables, temperature]),
                ]
            )
        for eager, traced in zip(*results, strict=True):
            assert_near(traced, eager)

    # The compiled graph selects the backend when it runs, without recompiling.
    for backend in ("torch", "native"):
        sampler.calls.fill_(size)
        with (
            use_backend(backend),
            torch.compiler.set_stance("fail_on_recompile"),
            torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
        ):
            loss, _ = compiled(*tables, *pairs)
            gradients = torch.autograd.grad(loss, [*tables, temperature])
        called = {event.name for event in profile.events() if "dclmdb_native" in event.name}
        assert len(called) == (7 if backend == "native" else 0), called
        for gradient, expected in zip(gradients, results[0][3:], strict=True):
            assert_near(gradient, expected, 1e-4)
