"""The ops under torch.func transforms, forward-mode AD and batched gradients."""

import pytest
import torch
from samples import assert_near, generate_skewed_matrix
from torch.autograd import forward_ad
from torch.autograd.functional import jacobian

from dclmdb_ext.nn import LightGCN, PNSMSampler

pytestmark = pytest.mark.real_gpu
ops = torch.ops.dclmdb


def build_functions(device):
    """Returns, for each differentiable op, a function of a [7, 3] tensor that calls it."""
    graph = LightGCN(generate_skewed_matrix(4, 3, 0.5)).to(device)
    asymmetric = graph.indptr, graph.indices, torch.rand_like(graph.values)
    targets = torch.tensor([2, -100, 0, 2], device=device)
    indptr = torch.tensor([0, 3, 5], device=device)
    sampler = PNSMSampler(generate_skewed_matrix(4, 3, 0.3)).to(device)
    users, positives = torch.tensor([[0, 1], [1, 0]], device=device)

    def compute_sampled_loss(x):
        with torch._C._DisableFuncTorch():
            sampler.calls.zero_()
        return ops.fused_loss(x[:2], x[2:4], x[4 + sampler(users, positives, 2)])

    return {
        "fused_loss": lambda x: ops.fused_loss(x[:2], x[2:4], x[4:6], x[1:3], x[5:], beta=1.0),
        "softmax_loss": lambda x: ops.softmax_loss(x[:4], x[4:], targets, None, x[0, 0].exp()),
        "unreduced": lambda x: ops.softmax_loss(x[:4], x[4:], targets, reduction="none"),
        "propagate": lambda x: ops.propagate(x, *asymmetric).square(),
        "linear_scan": lambda x: ops.linear_scan(x[:5].sigmoid(), x[2:], indptr, x[:2]),
        "LightGCN": lambda x: torch.cat(graph(x[:4], x[4:])).square(),
        "topk": lambda x: x[4 + ops.topk(x[:4], x[4:], 2)[1]].square(),
        "PNSMSampler": compute_sampled_loss,
    }


@pytest.fixture(params=list(build_functions("cpu")))
def function(request, device, backend):
    return build_functions(device)[request.param]


@pytest.fixture
def x(device):
    return torch.randn(7, 3, device=device)


def test_jacobians_match_autograd(function, x):
    expected = jacobian(function, x)
    assert expected.any()
    assert_near(torch.func.jacrev(function)(x), expected)
    assert_near(torch.func.jacfwd(function)(x), expected)
    assert_near(jacobian(function, x, vectorize=True), expected)
    assert_near(torch.func.grad(lambda x: function(x).sum())(x), expected.view(-1, 7, 3).sum(0))


def test_jvp_matches_autograd(function, x):
    tangent = torch.randn_like(x)
    expected = (jacobian(function, x) * tangent).sum((-2, -1))
    assert_near(torch.func.jvp(function, (x,), (tangent,))[1], expected)
    with forward_ad.dual_level():
        output = function(forward_ad.make_dual(x, tangent))
        assert_near(forward_ad.unpack_dual(output).tangent, expected)


def test_hessian_matches_autograd(function, x):
    expected = torch.autograd.functional.hessian(lambda x: function(x).sum(), x)
    assert_near(torch.func.hessian(lambda x: function(x).sum())(x), expected)


def test_vmap_matches_loop(function, device):
    batch = torch.randn(7, 2, 3, device=device)
    expected = torch.stack([function(x) for x in batch.unbind(1)])
    assert_near(torch.func.vmap(function, in_dims=1)(batch), expected)


def test_propagate_rejects_derivatives_for_values(device, backend, x):
    graph = LightGCN(generate_skewed_matrix(4, 3, 0.5)).to(device)

    def compute_sum(values):
        return ops.propagate(x, graph.indptr, graph.indices, values).sum()

    with pytest.raises(ValueError, match="no gradient for values"):
        torch.func.grad(compute_sum)(graph.values)
    with pytest.raises(ValueError, match="no gradient for values"):
        torch.func.jvp(compute_sum, (graph.values,), (graph.values,))
