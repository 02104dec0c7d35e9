import numpy as np
import pytest
import torch
from processes import ROOT
from samples import assert_near, generate_skewed_matrix
from scipy.sparse import coo_array, csr_array

from dclmdb_ext.nn import LightGCN
from dclmdb_ext.ops import use_backend
from dclmdb_ext.ops.backend import UNVERIFIED_CUDA_KERNELS, should_use_cuda_kernel

propagate = torch.ops.dclmdb.propagate


def convert_to_csr(dense, device, dtype=torch.float32):
    matrix = csr_array(dense.numpy())
    indptr, indices = (torch.tensor(x, device=device) for x in (matrix.indptr, matrix.indices))
    return indptr, indices, torch.tensor(matrix.data, device=device, dtype=dtype)


def compute_mean_of_powers(a, x, layers):
    return sum(a.matrix_power(power) @ x for power in range(layers + 1)) / (layers + 1)


def make_skewed_matrix(nodes):
    """Returns an asymmetric matrix whose rows range from empty to dense."""
    density = torch.rand(nodes, 1) ** 4
    density[::7], density[1::50], density[-1] = 0, 1, 1
    return torch.randn(nodes, nodes).double() * (torch.rand(nodes, nodes) < density) / nodes**0.5


@pytest.mark.parametrize("d", [1, 7, 64, 129, 1025])
@pytest.mark.parametrize(("nodes", "layers"), [(1, 1), (9, 0), (40, 3), (700, 2)])
def test_output_and_gradient_match_reference_on_asymmetric_matrix(
    device, backend, nodes, layers, d
):
    a, x, output_gradient = make_skewed_matrix(nodes), torch.randn(nodes, d), torch.randn(nodes, d)
    actual = x.to(device, copy=True).requires_grad_()
    out = propagate(actual, *convert_to_csr(a, device), layers)
    assert_near(out, compute_mean_of_powers(a, x.double(), layers))
    out.backward(output_gradient.to(device))
    assert_near(actual.grad, compute_mean_of_powers(a.T, output_gradient.double(), layers))


@pytest.mark.parametrize("nodes", [0, 5])
def test_graph_without_edges_returns_scaled_input(device, backend, nodes):
    x = torch.randn(nodes, 4, device=device)
    assert_near(propagate(x, *convert_to_csr(torch.zeros(nodes, nodes), device), 1), x / 2)


def test_gradcheck_passes_on_strided_rows(device, backend):
    graph = convert_to_csr(make_skewed_matrix(8), device, torch.float64)
    x = torch.randn(3, 8, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: propagate(x.T, *graph, 2), x)
    assert torch.autograd.gradgradcheck(lambda x: propagate(x.T, *graph, 2), x)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5), (torch.bfloat16, 2e-2)]
)
def test_lightgcn_matches_definition(device, backend, dtype, tolerance):
    r = torch.tensor(generate_skewed_matrix(30, 20).toarray()).double()
    r[3], r[:, 5] = 0, 0  # isolated nodes
    a = torch.zeros(50, 50).double()
    a[:30, 30:], a[30:, :30] = r, r.T
    scale = a.sum(1).clamp(min=1) ** -0.5
    x = torch.randn(50, 6).to(device, dtype).requires_grad_()
    output_gradient = torch.randn(50, 6).to(dtype)

    out = torch.cat(LightGCN(csr_array(3 * r.numpy())).to(device)(x[:30], x[30:]))
    out.backward(output_gradient.to(device))
    for actual, source in ((out, x), (x.grad, output_gradient)):
        expected = compute_mean_of_powers(
            scale[:, None] * a * scale, source.detach().cpu().double(), 2
        )
        assert_near(actual, expected, tolerance)


def test_huge_sparse_graph_uses_memory_linear_in_node_count(device, backend):
    pairs = coo_array((np.ones(2), ([0, 999_999], [299_999, 299_999])), shape=(10**6, 300_000))
    tables = (torch.ones(rows, 1, device=device) for rows in pairs.shape)
    users, items = LightGCN(pairs, layers=1).to(device)(*tables)
    assert users[[0, 1], 0].tolist() == pytest.approx([(1 + 0.5**0.5) / 2, 0.5])
    assert items[-1].item() == pytest.approx((1 + 2**0.5) / 2)


def test_invalid_arguments_raise(device, backend):
    x = torch.randn(3, 2, device=device)
    indptr, indices, values = convert_to_csr(torch.ones(3, 3), device)
    for invalid in (indices + 1, indices - 1, indices.long() + 2**32):
        with pytest.raises(IndexError, match="outside"):
            propagate(x, indptr, invalid, values)
    for invalid in (indptr + 1, indptr.flip(0), indptr[[0, 2, 1, 3]]):
        with pytest.raises(IndexError, match="indptr"):
            propagate(x, invalid, indices, values)
    with pytest.raises(ValueError, match="indptr must have 3"):
        propagate(x[:2], indptr, indices, values)
    with pytest.raises(ValueError, match="no gradient for values"):
        propagate(x, indptr, indices, values.clone().requires_grad_())
    with pytest.raises(ValueError, match="rows"):
        LightGCN(generate_skewed_matrix(4, 3)).to(device)(x, x)
    assert_near(propagate(x, indptr, indices, values, 1), (x + x.sum(0)) / 2)


@pytest.mark.parametrize("d", [5, 16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_rounds_only_gathered_rows(device, kernels, dtype, d):
    a, x = make_skewed_matrix(150), torch.randn(150, d).to(dtype)
    rounds_rows = should_use_cuda_kernel("propagate_layer_bfloat16", device)
    gathered = x.bfloat16() if rounds_rows else x
    graph, leaf = convert_to_csr(a, device), x.to(device, copy=True).requires_grad_()
    with torch.autocast(device.type, torch.bfloat16):
        one_layer, three_layers = (propagate(leaf, *graph, layers) for layers in (1, 3))
    assert one_layer.dtype == three_layers.dtype == dtype
    tolerance = 1e-5 if dtype == torch.float32 else 2**-8
    assert_near(one_layer, (x.double() + a @ gathered.double()) / 2, tolerance)
    assert_near(three_layers, compute_mean_of_powers(a, x.double(), 3), 1e-2)
    three_layers.backward(leaf.detach())
    assert_near(leaf.grad, compute_mean_of_powers(a.T, x.double(), 3), 1e-2)


def test_auto_backend_on_cuda_skips_unverified_kernel(gpu, monkeypatch):
    graph, x = LightGCN(generate_skewed_matrix(30, 20)).to(gpu), torch.randn(50, 8, device=gpu)
    expected = graph.propagate(x, 2)
    with use_backend("auto"), torch.autocast("cuda", torch.bfloat16):
        monkeypatch.setitem(UNVERIFIED_CUDA_KERNELS, "propagate_layer_bfloat16", "")
        assert torch.equal(graph.propagate(x, 2), expected)
        monkeypatch.delitem(UNVERIFIED_CUDA_KERNELS, "propagate_layer_bfloat16")
        assert not torch.equal(graph.propagate(x, 2), expected)


@pytest.mark.parametrize("description", UNVERIFIED_CUDA_KERNELS.values())
def test_readme_limitations_list_unverified_kernel(description):
    limits = (ROOT / "README.md").read_text().partition("## Limits")[2].partition("\n## ")[0]
    assert description in " ".join(limits.split())
