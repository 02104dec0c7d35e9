import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import assert_near
from scipy.sparse import csr_array

from dclmdb_ext.ops.csr import Csr
from dclmdb_ext.ops.topk import find_top_items

topk = torch.ops.dclmdb.topk


def assert_exact_topk(users, items, k, seen, bias, device):
    """Asserts that `topk` returns the same scores and indices as a stable sort in float64.

    `users` and `items` must be integer-valued, so that the scores are exact and often tie.
    """
    scores = (users.double() @ items.double().T + bias).masked_fill(seen, -torch.inf)
    scores = torch.nn.functional.pad(scores, (0, k), value=-torch.inf)
    best, order = (x[:, :k] for x in scores.sort(dim=1, descending=True, stable=True))
    mask = Csr.from_scipy(csr_array(seen.numpy()), device)
    actual = topk(users.to(device), items.to(device), k, *mask, bias.to(device))
    assert torch.equal(actual[1].cpu(), order.where(best > -torch.inf, -1))
    assert torch.equal(actual[0].cpu().double(), best)


def make_integer_matrix(*shape, max_value=3):
    return torch.randint(-max_value, max_value + 1, shape).float()


@given(
    users=st.integers(0, 20),
    items=st.integers(0, 150),
    d=st.integers(0, 20),
    k=st.integers(0, 160),
    density=st.sampled_from([0, 0.1, 0.9, 1]),
)
def test_any_small_input_matches_reference(device, backend, users, items, d, k, density):
    seen = torch.rand(users, items) < density
    assert_exact_topk(
        make_integer_matrix(users, d),
        make_integer_matrix(items, d),
        k,
        seen,
        make_integer_matrix(items),
        device,
    )


@pytest.mark.parametrize("k", [1, 50, 256, 1100])
@pytest.mark.parametrize(("users", "items", "d"), [(3, 9001, 1), (31, 2500, 129), (14, 300, 1025)])
def test_large_inputs_match_reference(device, backend, users, items, d, k):
    seen = torch.rand(users, items) < 0.05
    assert_exact_topk(
        make_integer_matrix(users, d),
        make_integer_matrix(items, d),
        k,
        seen,
        torch.zeros(items),
        device,
    )


def test_many_blocks_of_users_match_reference(device, backend):
    seen = torch.rand(1000, 5000) < 0.01
    assert_exact_topk(
        make_integer_matrix(1000, 7, max_value=50),
        make_integer_matrix(5000, 7, max_value=50),
        20,
        seen,
        make_integer_matrix(5000),
        device,
    )


@pytest.mark.parametrize("slope", [0, 1e-9, -1])
def test_zero_vectors_rank_by_bias_and_then_index(device, backend, slope):
    bias = (torch.arange(7000) * slope).float()
    seen = torch.rand(2, 7000) < 0.3
    assert_exact_topk(torch.zeros(2, 4), -torch.zeros(7000, 4), 10, seen, bias, device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_float_scores_match_reference(device, backend, dtype):
    users, items = torch.randn(40, 33).to(device, dtype), torch.randn(900, 33).to(device, dtype)
    scores, indices = topk(users.requires_grad_(), items, 25)
    exact = users.double() @ items.double().T
    assert_near(scores, exact.topk(25).values)
    assert_near(scores, exact.gather(1, indices))
    assert not scores.requires_grad


def test_nan_and_minus_infinity_are_never_returned(device, backend):
    bias = torch.tensor([torch.nan, 1, -torch.inf, torch.inf], device=device)
    users, items = torch.zeros(1, 2, device=device), torch.zeros(4, 2, device=device)
    assert topk(users, items, 3, bias=bias)[1].tolist() == [[3, 1, -1]]


def test_invalid_arguments_raise(device, backend):
    users, items = torch.ones(2, 3, device=device), torch.ones(4, 3, device=device)
    indptr = torch.tensor([0, 1, 1], device=device)
    for item in (4, -1):
        with pytest.raises(IndexError, match="outside"):
            topk(users, items, 2, indptr, torch.tensor([item], device=device))
    with pytest.raises(IndexError, match="indptr"):
        topk(users, items, 2, indptr * 5, indptr[:1])
    for other in (items.double(), items[:, :2]):
        with pytest.raises(ValueError, match="must match"):
            topk(users, other, 2)
    with pytest.raises(ValueError, match="k must"):
        topk(users, items, -1)
    assert topk(users, items, 2, indptr, indptr[:1])[1].tolist() == [[1, 2], [0, 1]]


def assert_topk_near(users, items, k, device, bias=None):
    bias = torch.zeros(len(items)) if bias is None else bias
    scores, indices = (
        x.cpu() for x in topk(users.to(device), items.to(device), k, bias=bias.to(device))
    )
    exact = (users.double() @ items.double().T + bias).nan_to_num(-torch.inf)
    for row in range(len(users)):
        assert_near(scores[row], exact[row].topk(k).values, 2e-6)
        assert_near(scores[row], exact[row, indices[row]], 2e-6)


@pytest.mark.parametrize(("items", "d"), [(400, 8), (4097, 33), (9000, 128)])
def test_many_blocks_with_masks_and_ties_match_reference(device, backend, items, d):
    seen = torch.rand(53, items) < 0.05
    seen[7], seen[8, 5:] = True, True
    assert_exact_topk(
        make_integer_matrix(53, d),
        make_integer_matrix(items, d),
        20,
        seen,
        make_integer_matrix(items),
        device,
    )
    assert_exact_topk(
        torch.zeros(53, d), make_integer_matrix(items, d), 20, seen, torch.zeros(items), device
    )


def test_many_blocks_with_16_bit_ties_match_reference(device, backend):
    items = torch.randn(16) + 3e-5 * torch.randn(5000, 16)
    assert_topk_near(torch.rand(50, 16) * items[0], items, 10, device)


@pytest.mark.parametrize("outlier", [1e4, 1e25, torch.nan])
@pytest.mark.parametrize("scale", [1, 1e-22])
def test_many_blocks_with_outlier_item_match_reference(device, backend, scale, outlier):
    items = torch.randn(9000, 16) * scale
    items[77, 3] = outlier
    assert_topk_near(torch.randn(50, 16), items, 10, device, torch.randn(9000) * scale)


@pytest.mark.parametrize("spread", [1, 3e-5])
def test_screening_in_16_bits_is_exact(device, backend, spread):
    """With `spread=3e-5`, 16-bit screening eliminates no item, so every item is rescored."""
    items = torch.randn(9) + spread * torch.randn(1101, 9)
    assert_topk_near(torch.rand(48, 9) * items[0], items, 3, device, spread * torch.randn(1101))


def test_many_blocks_with_batched_biases_match_single_bias_calls(device, backend):
    users, items, biases = (
        make_integer_matrix(*s).to(device) for s in ((60, 9), (4500, 9), (3, 4500))
    )
    seen = Csr.from_scipy(csr_array((torch.rand(60, 4500) < 0.1).numpy()), device)
    for bias, indices in zip(biases, find_top_items(users, items, 7, seen, biases)[1], strict=True):
        assert torch.equal(indices, topk(users, items, 7, *seen, bias)[1])
