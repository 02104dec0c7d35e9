"""Every code path of every op under CUDA graph capture, where indices cannot be validated."""

import pytest
import torch
from samples import assert_near, generate_skewed_matrix

from dclmdb_ext.nn import LightGCN, PNSMSampler
from dclmdb_ext.ops import native, use_backend
from dclmdb_ext.ops.csr import Csr

ops = torch.ops.dclmdb


@pytest.fixture(params=["native", "torch"], autouse=True)
def gpu_backend(request, gpu):
    with use_backend(request.param):
        yield request.param


def capture_and_replay(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = function()
    graph.replay()
    return outputs


@pytest.mark.parametrize(
    ("k", "dtype"), [(5, torch.float32), (300, torch.float32), (5, torch.float64)]
)
def test_topk_on_cuda_matches_eager(gpu, k, dtype):
    users, items = (torch.randint(-2, 3, (rows, 8)).to(gpu, dtype) for rows in (60, 400))
    seen = Csr.from_scipy(generate_skewed_matrix(60, 400, 0.4), gpu)
    expected = ops.topk(users, items, k, *seen)
    assert all(
        map(torch.equal, capture_and_replay(lambda: ops.topk(users, items, k, *seen)), expected)
    )


def test_topk_on_cuda_ignores_invalid_seen_items(gpu):
    users, items = torch.randn(2, 8, device=gpu), torch.randn(400, 8, device=gpu)
    indptr, seen = torch.tensor([0, 1, 9], device=gpu), torch.tensor([400, -3], device=gpu)
    expected = ops.topk(users, items, 300)[1]
    assert torch.equal(
        capture_and_replay(lambda: ops.topk(users, items, 300, indptr, seen))[1], expected
    )


@pytest.mark.parametrize(
    ("d", "dtype"), [(16, torch.float32), (160, torch.float32), (16, torch.float64)]
)
def test_softmax_loss_on_cuda_omits_invalid_and_ignored_targets(gpu, d, dtype):
    users, items = (torch.randn(rows, d).mul(0.2).to(gpu, dtype) for rows in (5, 9))
    targets = torch.tensor([3, -100, 9, -5, 0], device=gpu)

    def compute_with_gradients(function):
        leaves = [x.detach().requires_grad_() for x in (users, items)]
        loss = function(*leaves)
        return loss.detach(), *torch.autograd.grad(loss, leaves)

    def compute_expected(w, z):
        logits = w @ z.T
        return (logits[[0, 2, 3, 4]].logsumexp(1).sum() - logits[0, 3] - logits[4, 0]) / 4

    expected = compute_with_gradients(compute_expected)
    compute_with_gradients(lambda w, z: ops.softmax_loss(w, z, targets.clamp(0, 8)))  # warm-up
    actual = capture_and_replay(
        lambda: compute_with_gradients(lambda w, z: ops.softmax_loss(w, z, targets))
    )
    for tensor, expected_tensor in zip(actual, expected, strict=True):
        assert_near(tensor, expected_tensor, 1e-4)


def test_propagate_on_cuda_clamps_invalid_indices(gpu, gpu_backend, request):
    if gpu_backend == "native" and request.config.option.fake_gpu:
        pytest.skip("the fake GPU runs the CPU kernel, which does not clamp")
    graph, x = LightGCN(generate_skewed_matrix(6, 5, 0.5)).to(gpu), torch.randn(11, 4, device=gpu)
    invalid = graph.indices + 3
    expected = ops.propagate(x, graph.indptr, invalid.clamp(max=10), graph.values)
    actual = capture_and_replay(lambda: ops.propagate(x, graph.indptr, invalid, graph.values))
    assert_near(actual, expected)


def test_linear_scan_on_cuda_matches_eager(gpu):
    decay, x = torch.rand(2, 70, 4, device=gpu)
    indptr = torch.tensor([0, 5, 70], device=gpu)
    expected = ops.linear_scan(decay, x, indptr)
    assert_near(capture_and_replay(lambda: ops.linear_scan(decay, x, indptr)), expected)


def test_sampler_on_cuda_marks_invalid_indices(gpu):
    sampler = PNSMSampler(generate_skewed_matrix()).to(gpu)
    users, positives = torch.tensor([[3, 60, 3], [4, 4, -1]], device=gpu)
    expected = sampler(users[:1], positives[:1], 2).tolist()
    sampler.calls.zero_()
    actual = capture_and_replay(lambda: sampler(users, positives, 2))
    assert actual.tolist() == [*expected, [-2, -2], [-2, -2]]


def test_first_call_on_cuda_defers_probe(gpu, monkeypatch):
    rows = torch.randn(3, 4, 8, device=gpu)
    expected = ops.fused_loss(*rows)
    monkeypatch.setattr(native, "_unavailable_reasons", {})
    assert_near(capture_and_replay(lambda: ops.fused_loss(*rows)), expected)
    assert not native._unavailable_reasons
