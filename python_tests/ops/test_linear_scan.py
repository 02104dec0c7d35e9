"""`linear_scan` against a Python loop, on both backends."""

import itertools

import pytest
import torch
from samples import assert_near

from dclmdb_ext.nn import LinearScan

linear_scan = torch.ops.dclmdb.linear_scan


def scan_with_loop(decay, x, indptr, initial=None):
    decay, states = decay.expand_as(x).unbind(), []
    steps = x.unbind()
    for sequence, (begin, end) in enumerate(itertools.pairwise(indptr.tolist())):
        state = 0 if initial is None else initial[sequence]
        for row in range(begin, end):
            states.append(state := decay[row] * state + steps[row])
    return torch.stack(states)


def build_inputs(lengths, d, device, dtype=torch.float32):
    indptr = torch.tensor([0, *itertools.accumulate(lengths)])
    decay = torch.rand(sum(lengths), d) * 0.3 + 0.72
    tensors = decay, torch.randn_like(decay), torch.randn(len(lengths), d)
    return *(x.to(device, dtype).requires_grad_() for x in tensors), indptr.to(device)


@pytest.mark.parametrize(
    ("lengths", "d"),
    [([1], 1), ([0, 3, 0, 0, 1, 2, 0], 5), ([32, 31, 2, 64, 1], 16), ([1060, 7, 40], 37)],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("decay_kind", ["per_step", "per_channel", "per_row"])
def test_states_and_gradients_match_loop(device, backend, lengths, d, dtype, decay_kind):
    decay, x, initial, indptr = build_inputs(lengths, d, device, dtype)
    decay = {"per_step": decay, "per_channel": decay[0] * 0.97, "per_row": decay[:, :1]}[decay_kind]
    upstream = torch.randn_like(x)
    for optional in ([], [initial]):
        leaves = [decay, x, *optional]
        copies = [leaf.detach().cpu().double().requires_grad_() for leaf in leaves]
        actual = linear_scan(*leaves[:2], indptr, *leaves[2:])
        expected = scan_with_loop(*copies[:2], indptr, *copies[2:])
        assert actual.dtype == dtype
        assert_near(actual, expected)
        gradients = torch.autograd.grad(actual, leaves, upstream)
        expected_gradients = torch.autograd.grad(expected, copies, upstream.cpu().double())
        for gradient, expected_gradient in zip(gradients, expected_gradients, strict=True):
            assert_near(gradient, expected_gradient, 1e-4)


def test_padded_and_strided_inputs_match_packed(device, backend):
    decay, x, initial, indptr = build_inputs([6] * 3, 4, device)
    expected = linear_scan(decay, x, indptr.int(), initial)
    strided = x.T.contiguous().T.unflatten(0, (3, 6))
    assert_near(linear_scan(decay.view(3, 6, 4), strided, None, initial).flatten(0, 1), expected)
    assert_near(linear_scan(decay[:6], x[:6], None, initial[:1]), expected[:6])


def test_initial_state_continues_sequence(device, backend):
    decay, x, *_ = build_inputs([9], 3, device)
    states = linear_scan(decay, x)
    assert_near(linear_scan(decay[5:], x[5:], None, states[4:5]), states[5:])


@pytest.mark.parametrize("shape", [(0, 3), (4, 0), (0, 2, 3), (2, 0, 3)])
def test_empty_input_returns_empty_output(device, backend, shape):
    decay, x = (torch.ones(shape, device=device, requires_grad=True) for _ in range(2))
    states = linear_scan(decay, x)
    states.sum().backward()
    assert states.shape == decay.grad.shape == x.grad.shape == shape


def test_nan_does_not_propagate_across_sequences(device, backend):
    decay, x, _, indptr = build_inputs([35, 36, 40], 2, device)
    with torch.no_grad():
        decay[35:71], x[35:71] = torch.nan, torch.inf
    states = linear_scan(decay, x, indptr)
    for tensor in (states, *torch.autograd.grad(states.square().sum(), (decay, x))):
        assert tensor[:35].isfinite().all()
        assert tensor[71:].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_accumulates_in_float32(device, backend, dtype):
    ones = torch.ones(4096, 1, device=device, dtype=dtype)
    with torch.autocast(device.type, dtype):
        states = linear_scan(ones, ones)
        assert linear_scan(ones[0].float(), ones).dtype == torch.float32
    assert (states.dtype, states[-1].item()) == (dtype, 4096)


def test_first_and_second_order_gradcheck_passes(device, backend):
    decay, x, initial, indptr = build_inputs([3, 0, 4], 2, device, torch.float64)
    assert torch.autograd.gradcheck(linear_scan, (decay, x, indptr, initial))
    assert torch.autograd.gradgradcheck(linear_scan, (decay, x, indptr, initial))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": torch.ones(4)}, ValueError, "x must be"),
        ({"x": torch.ones(1, 4, 3)}, ValueError, "without indptr"),
        ({"x": torch.ones(4, 3).long()}, ValueError, "x must be floating point"),
        ({"decay": torch.ones(4)}, ValueError, "decay must broadcast"),
        ({"initial": torch.ones(3, 3)}, ValueError, r"initial must have shape \[2, 3\]"),
        ({"indptr": torch.tensor([0.0, 4.0])}, ValueError, "indptr must be 1-D"),
        ({"indptr": torch.tensor([]).long()}, ValueError, "at least 1 entry"),
        ({"indptr": torch.tensor([0, 5])}, IndexError, "from 0 to 4"),
        ({"indptr": torch.tensor([0, 3, 2, 4])}, IndexError, "non-decreasing"),
    ],
)
def test_invalid_arguments_raise(changes, error, message):
    arguments = {"decay": torch.ones(3), "x": torch.ones(4, 3), "indptr": torch.tensor([0, 1, 4])}
    with pytest.raises(error, match=message):
        linear_scan(**arguments | changes)


def test_module_state_decays_by_half_per_half_life(device, backend):
    module = LinearScan(3, 1, 4).to(device)
    zeros, ones = torch.zeros(1, 4, 3, device=device), torch.ones(1, 3, device=device)
    states = module(zeros, initial=ones)[0]
    assert_near(torch.stack([states[0, 0], states[1, 1], states[3, 2]]), torch.full([3], 0.5))
    assert_near(module(zeros + 1, initial=ones), zeros + 1)
    assert_near(module(zeros, initial=ones, gate=zeros - 200), zeros)
    states.sum().backward()
    assert (module.decay_logits.grad > 0).all()
