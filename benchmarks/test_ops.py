"""Benchmarks each op against its PyTorch equivalent."""

import warnings

import pytest
import torch
from timing import Workload
from torch.nn.functional import cross_entropy, normalize
from torch_trainers import compute_reference_loss

from dclmdb_ext.nn import LightGCN, PNSMSampler
from dclmdb_ext.ops import use_backend
from dclmdb_ext.ops.csr import Csr

DATA = ["dice-ml10m", "gowalla"]
# Maps (device, batch size) to the minimum speedup over each baseline.
LOSS_TARGETS = {
    ("cpu", 128): {"eager": 1},
    ("cpu", 4096): {"eager": 3, "compiled": 1.5},
    ("cuda", 4096): {"eager": 5, "compiled": 3},
    ("cuda", 262_144): {"compiled": 1, "a copy of as many bytes": 0.85},
}


@pytest.mark.parametrize("batch", [128, 4096, 262_144])
def test_fused_loss_speedup_over_baselines(comparison, smoke, device, batch):
    if (targets := LOSS_TARGETS.get((device.type, batch))) is None:
        pytest.skip("no target at this size")
    n = 8 if smoke else batch
    shapes = [(n, 128), (n, 128), (n, 4, 128), (n, 128), (n, 128)]
    rows = [(torch.randn(shape, device=device) * 0.1).requires_grad_() for shape in shapes]

    def add_backward(loss):
        return lambda: torch.autograd.grad(loss(*rows), rows)

    # The loss reads `rows` twice and writes their gradients once, which is the same memory traffic
    # as copying 1.5 times their size.
    source = torch.randn(sum(x.numel() for x in rows) * 3 // 2, device=device)
    copy = torch.empty_like(source)
    baselines = {
        "eager": add_backward(compute_reference_loss),
        "compiled": add_backward(torch.compile(compute_reference_loss, dynamic=False)),
        "a copy of as many bytes": lambda: copy.copy_(source),
    }
    label = f"{device.type}: fused_loss and backward, batch {batch}"
    comparison.run_rounds(label, add_backward(torch.ops.dclmdb.fused_loss), baselines, targets)


@pytest.mark.parametrize("op", ["fused_loss", "fused_loss with triplets", "softmax_loss"])
def test_fused_loss_call_overhead_on_cpu(comparison, op):
    """Batch size 1 makes kernel time negligible, so this measures Python and autograd overhead."""

    def make_leaves(*shapes):
        return [torch.randn(shape, requires_grad=True) for shape in shapes]

    def add_backward(function, leaves, *constants):
        return lambda: torch.autograd.grad(function(*leaves, *constants), leaves)

    target = torch.tensor([3])
    rows, tables = (
        make_leaves(*[(1, 128)] * 2, (1, 4, 128), *[(1, 128)] * 2),
        make_leaves((1, 128), (16, 128)),
    )
    workloads = {
        "fused_loss": add_backward(torch.ops.dclmdb.fused_loss, rows[:3]),
        "fused_loss with triplets": add_backward(torch.ops.dclmdb.fused_loss, rows),
        "softmax_loss": add_backward(torch.ops.dclmdb.softmax_loss, tables, target),
    }
    baselines = {
        "cross_entropy": add_backward(cross_entropy, make_leaves((1, 16)), target),
        "matmul + cross_entropy": add_backward(
            lambda users, items: cross_entropy(users @ items.T, target), tables
        ),
    }
    comparison.run_rounds(f"cpu: {op} and backward, batch 1", workloads[op], baselines, 0.5)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("shape", [(1024, 2048), (4096, 16384)])
def test_softmax_loss_speedup_over_baselines(comparison, smoke, device, shape, autocast):
    batch, count = (8, 16) if smoke else shape
    rows = [normalize(torch.randn(n, 128, device=device)).requires_grad_() for n in (batch, count)]
    constants = (
        torch.randint(count, [batch], device=device),
        torch.randn(count, device=device),
        0.15,
    )

    def compute_reference(users, items, targets, offsets, temperature):
        return cross_entropy((users / temperature) @ items.T + offsets, targets)

    def add_backward(function):
        def run_step():
            with torch.autocast(device.type, torch.bfloat16, autocast):
                loss = function(*rows, *constants)
            torch.autograd.grad(loss, rows)

        return run_step

    if autocast and device.type == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("this processor has no bfloat16")
    target = 3 if device.type == "cuda" and shape[0] == 4096 else 2
    dtype_name = "bfloat16" if autocast else "float32"
    baselines = {
        "eager": add_backward(compute_reference),
        "compiled": add_backward(torch.compile(compute_reference, dynamic=False)),
    }
    label = f"{device.type}: softmax_loss and backward, {shape[0]} x {shape[1]}, {dtype_name}"
    comparison.run_rounds(label, add_backward(torch.ops.dclmdb.softmax_loss), baselines, target)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("d", [32, 128, 256])
@pytest.mark.parametrize("name", DATA)
def test_propagate_speedup_over_baselines(comparison, split, device, name, d, autocast):
    if autocast and device.type == "cpu":
        pytest.skip("the CPU kernel has no bfloat16 path")
    graph = LightGCN(split(name).train).to(device)
    x = torch.randn(sum(graph.shape), d, device=device)
    with warnings.catch_warnings(action="ignore"):
        sparse_matrix = torch.sparse_csr_tensor(
            graph.indptr.int(), graph.indices, graph.values, [len(x)] * 2
        )
    label = f"{device.type}: one layer, {name}, d {d}" + (", bfloat16 rows" if autocast else "")
    target = 4 if device.type == "cpu" else 2 if autocast else 1.1
    # Autocast stays on for the whole measurement, as in a model, but not for the baseline.
    baseline = Workload(
        lambda: sparse_matrix @ x, context=lambda: torch.autocast(device.type, enabled=False)
    )
    with use_backend("native"), torch.autocast(device.type, torch.bfloat16, autocast):
        comparison.run_rounds(label, lambda: graph.propagate(x, 1), {"torch CSR": baseline}, target)


def test_pnsm_sample_speedup_over_baselines(comparison, split, device):
    train = split("dice-ml10m").train
    pairs, sampler = Csr.from_scipy(train, device), PNSMSampler(train).to(device)
    order = torch.randperm(train.nnz, device=device)
    users, positives = pairs.get_row_indices()[order], pairs.indices[order].long()

    def sample_in_torch():
        with use_backend("torch"):
            sampler(users, positives, 4)

    label = f"{device.type}: PNSM, {4 * train.nnz / 1e6:.1f} M draws"
    limit = 4 * train.nnz / 40e6 if device.type == "cpu" else None
    comparison.run_rounds(
        label,
        lambda: sampler(users, positives, 4),
        {"our torch version": sample_in_torch},
        5,
        limit=limit,
    )


@pytest.mark.parametrize("method", ["dclmdb", "softmax"])
@pytest.mark.parametrize("name", DATA)
def test_topk_speedup_over_baselines(comparison, split, model, device, name, method):
    """Uses trained embeddings, which have varying norms and nearly tied top scores."""
    train = split(name).train
    train = train[:4096] if device.type == "cpu" and name == "gowalla" else train
    scorer = model(name, method).model.scorer
    users, items = scorer.users, scorer.items
    bias = torch.tensor(scorer.compute_bias(model(name, method).model.dial)).to(device)
    users, items = (torch.tensor(x).to(device) for x in (users[: train.shape[0]], items))
    seen = Csr.from_scipy(train, device)
    rows, bounds = seen.get_row_indices(), train.indptr.tolist()

    def make_blocked_baseline(size):
        block = users.new_empty(size, len(items))

        def rank_blocks():
            for first in range(0, len(users), size):
                queries = users[first : first + size]
                scores = torch.addmm(bias, queries, items.T, out=block[: len(queries)])
                entries = slice(bounds[first], bounds[first + len(queries)])
                scores[rows[entries] - first, seen.indices[entries]] = -torch.inf
                scores.topk(50)

        return rank_blocks

    sizes = (256, 1024) if device.type == "cpu" else (4096, len(users))
    comparison.run_rounds(
        f"{device.type}: masked top-50, {method}, {name}, {len(users)} users",
        lambda: torch.ops.dclmdb.topk(users, items, 50, *seen, bias),
        {f"matmul + topk, {size} at once": make_blocked_baseline(size) for size in sizes},
        2.5 if device.type == "cpu" else 4,
    )
