import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import assert_near

from dclmdb_ext.nn import DCLMDBLoss

fused_loss = torch.ops.dclmdb.fused_loss


def make_rows(batch, negatives, d, device="cpu", dtype=torch.float32):
    z_neg = (batch, d) if negatives is None else (batch, negatives, d)
    shapes = [(batch, d), (batch, d), z_neg, (batch, d), (batch, d)]
    return [(torch.randn(s) / max(d, 1) ** 0.25).to(device, dtype).requires_grad_() for s in shapes]


def compute_reference(w, z_pos, z_neg, u, i_pos, weight=None, triplet="distance", reduction="mean"):
    s = torch.einsum("bd,bd->b", w, z_pos)
    negative_scores = torch.einsum("bd,bkd->bk", w, z_neg if z_neg.dim() == 3 else z_neg[:, None])
    loss = 0.05 * torch.logaddexp(negative_scores - s[:, None], torch.zeros(())).mean(1)
    for a, b in ((u, z_pos), (i_pos, w)):
        if a is not None:
            difference = s - torch.einsum("bd,bd->b", a, b)
            loss = (
                loss + 0.005 * ((difference if triplet == "distance" else -difference) + 0.2).relu()
            )
    loss = loss if weight is None else loss * weight.cpu()
    return {"none": loss, "sum": loss.sum(), "mean": loss.sum() / max(len(loss), 1)}[reduction]


def assert_matches_reference(rows, tolerance=1e-5, gradient_tolerance=1e-5, **options):
    exact = [x if x is None else x.detach().cpu().double().requires_grad_() for x in rows]
    loss, expected = fused_loss(*rows, **options), compute_reference(*exact, **options)
    assert_near(loss, expected, tolerance)
    loss_gradient = torch.rand_like(expected) + 0.5
    actual = torch.autograd.grad(loss, [x for x in rows if x is not None], loss_gradient.to(loss))
    expected_gradients = torch.autograd.grad(
        expected, [x for x in exact if x is not None], loss_gradient
    )
    for gradient, expected_gradient in zip(actual, expected_gradients, strict=True):
        assert_near(gradient, expected_gradient, gradient_tolerance)
    return loss


def test_value_matches_manual_calculation(device, backend):
    # `rows` is (w, z_pos, z_neg, u, i_pos). The positive's score <w, z_pos> is 2 and the negatives'
    # scores are 2 and 0. The triplet terms use <u, z_pos> = 1 and <w, i_pos> = 3.
    rows = [[1, 1]], [[2, 0]], [[[1, 1], [1, -1]]], [[0.5, 7]], [[1, 2]]
    rows = [torch.tensor(x, dtype=torch.float32, device=device) for x in rows]
    bpr = (math.log(2) + math.log(1 + math.exp(-2))) / 2
    assert fused_loss(*rows, 2.0, 10.0, 0.5).item() == pytest.approx(2 * bpr + 10 * 1.5)
    flipped = DCLMDBLoss(2.0, 10.0, 1.25, "similarity")(*rows)
    assert flipped.item() == pytest.approx(2 * bpr + 10 * (0.25 + 2.25))


@pytest.mark.parametrize("d", [1, 7, 64, 129, 1025])
@pytest.mark.parametrize(("batch", "negatives"), [(0, 4), (1, None), (33, 5), (300, 4)])
def test_irregular_shapes_match_reference(device, backend, batch, negatives, d):
    assert_matches_reference(make_rows(batch, negatives, d, device))


@given(
    batch=st.integers(0, 9),
    negatives=st.none() | st.integers(1, 9),
    d=st.integers(1, 70),
    hinges=st.tuples(st.booleans(), st.booleans()),
    weighted=st.booleans(),
    triplet=st.sampled_from(["distance", "similarity"]),
    reduction=st.sampled_from(["mean", "sum", "none"]),
)
def test_any_option_combination_matches_reference(
    device, backend, batch, negatives, d, hinges, weighted, triplet, reduction
):
    rows = make_rows(batch, negatives, d, device, torch.float64)
    rows[3:] = [x if keep else None for x, keep in zip(rows[3:], hinges, strict=True)]
    weight = torch.rand(batch, device=device) if weighted else None
    assert_matches_reference(
        rows, 1e-12, 1e-12, weight=weight, triplet=triplet, reduction=reduction
    )


@pytest.mark.parametrize("d", [7, 128])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.real_gpu
def test_half_rows_accumulate_in_float32(device, backend, dtype, d):
    rows = make_rows(20, 3, d, device, dtype)
    loss = assert_matches_reference(rows, gradient_tolerance=1e-2, reduction="sum")
    assert loss.dtype == torch.float32


def test_any_stride_layout_matches_reference(device, backend):
    block = torch.randn(11, 9, 17, device=device, requires_grad=True)
    transposed = torch.randn(16, 11, device=device, requires_grad=True).T
    shared = torch.randn(1, 16, device=device, requires_grad=True).expand(11, 16)
    assert_matches_reference([block[:, 0, 1:], transposed, block[:, 2::2, :16], shared, None])


def test_many_negatives_and_huge_scores_stay_finite(device, backend):
    assert_matches_reference(
        [x.detach().mul(0.01).requires_grad_() for x in make_rows(3, 400, 8, device)]
    )
    w = torch.full((2, 1), 100.0, device=device, requires_grad=True)
    z = torch.tensor([[100.0], [-100.0]], device=device)
    loss = fused_loss(w, z, -z, alpha=1.0, reduction="none")
    assert loss.tolist() == [0, 2e4]
    assert torch.autograd.grad(loss.sum(), w)[0].flatten().tolist() == [0, 200]


def test_nan_propagates(device, backend):
    for nan_index in range(5):
        rows = [x.detach() for x in make_rows(2, 2, 3, device)]
        rows[nan_index][0] = torch.nan
        assert fused_loss(*rows, reduction="none").isnan().tolist() == [True, False]


def test_duplicated_batch_has_same_mean(device, backend):
    rows = make_rows(37, 4, 16, device)
    assert_near(fused_loss(*(torch.cat([x, x]) for x in rows)), fused_loss(*rows))


def test_hinge_at_zero_has_zero_gradient(device, backend):
    w, z, z_neg, _, _ = make_rows(4, 1, 1, device)
    u = w.detach().clone().requires_grad_()
    assert not torch.autograd.grad(fused_loss(w, z, z_neg, u, margin=0.0), u)[0].any()


def test_first_and_second_derivatives_pass_numerical_check(device, backend):
    rows = make_rows(3, 2, 4, device, torch.float64)
    assert torch.autograd.gradcheck(fused_loss, rows)
    assert torch.autograd.gradgradcheck(fused_loss, rows)
    w, z, z_neg = rows[:3]
    (first_order,) = torch.autograd.grad(fused_loss(w, z, z_neg, w, z), w)
    (with_graph,) = torch.autograd.grad(fused_loss(w, z, z_neg, w, z), w, create_graph=True)
    assert_near(with_graph, first_order)


def test_weight_receives_no_gradient(device, backend):
    weight = torch.ones(5, device=device, requires_grad=True)
    fused_loss(*make_rows(5, 2, 3, device), weight=weight).backward()
    assert weight.grad is None


def test_autocast_accepts_mixed_rows(device, backend):
    rows = make_rows(6, 2, 8, device)
    rows[0] = rows[0].bfloat16()
    with torch.autocast(device.type, torch.bfloat16):
        loss = fused_loss(*rows)
    assert loss.dtype == torch.float32
    assert_near(loss, fused_loss(*(x.float() for x in rows)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"z_pos": torch.zeros(4, 5)}, "z_pos is"),
        ({"z_neg": torch.zeros(3, 2, 6)}, "z_neg is"),
        ({"z_neg": torch.zeros(4, 0, 6)}, "at least one negative"),
        ({"u": torch.zeros(4, 6, dtype=torch.float64)}, "one dtype"),
        ({"w": torch.zeros(4, 6, dtype=torch.int64)}, "floating point"),
        ({"weight": torch.zeros(3)}, "weight must be"),
        ({"triplet": "angle"}, "triplet must be"),
        ({"reduction": "max"}, "reduction must be"),
    ],
)
def test_invalid_arguments_raise(device, backend, change, message):
    rows = dict(zip(["w", "z_pos", "z_neg"], make_rows(4, 2, 6, device), strict=False))
    change = {name: x.to(device) if torch.is_tensor(x) else x for name, x in change.items()}
    with pytest.raises(ValueError, match=message):
        fused_loss(**rows | change)


def test_precomputed_gradients_are_scaled_and_not_reused(device, backend):
    rows = [torch.randn(6, 5, device=device, requires_grad=True) for _ in range(5)]
    loss = torch.ops.dclmdb.fused_loss(*rows)
    first = [x.clone() for x in torch.autograd.grad(torch.ops.dclmdb.fused_loss(*rows) * 2, rows)]
    loss.backward(retain_graph=True)
    loss.backward()
    for row, doubled in zip(rows, first, strict=True):
        assert_near(row.grad, doubled)
