import numpy as np
import pytest
import torch
from samples import assert_near
from torch.nn.functional import cross_entropy

from dclmdb_ext.nn import SoftmaxLoss
from dclmdb_ext.ops.log_partition import compute_log_partition

softmax_loss = torch.ops.dclmdb.softmax_loss


def make_inputs(device, batch, count, d, dtype=torch.float32):
    rng = torch.Generator().manual_seed(batch + count)
    users, items, offsets, weight = (
        torch.randn(shape, generator=rng).to(device, dtype)
        for shape in ((batch, d), (count, d), count, batch)
    )
    targets = torch.randint(count, [batch], generator=rng).to(device)
    return users.requires_grad_(), items.requires_grad_(), targets, offsets, weight


def compute_reference(users, items, targets, offsets, temperature, weight, reduction):
    logits = users.double() @ items.double().T / temperature + offsets
    losses = cross_entropy(logits, targets, reduction="none") * weight
    return {"none": losses, "sum": losses.sum(), "mean": losses.mean()}[reduction]


def compute_with_gradients(loss, *rows):
    loss_gradient = torch.linspace(0.5, 2, loss.numel()).view(loss.shape).to(loss)
    return [loss.float(), *torch.autograd.grad(loss, rows, loss_gradient)]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (3, 20, 19), (5, 3, 7), (33, 65, 64), (70, 260, 100), (35, 130, 129)]
)
def test_loss_matches_cross_entropy(device, backend, shape, reduction):
    users, items, targets, offsets, weight = make_inputs(device, *shape)
    results = (
        compute_with_gradients(
            f(users, items, targets, offsets, 4.0, weight, reduction), users, items
        )
        for f in (softmax_loss, compute_reference)
    )
    for actual_tensor, expected_tensor in zip(*results, strict=True):
        torch.testing.assert_close(actual_tensor, expected_tensor, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("ignore_index", [-100, 0, 4])
def test_padded_sequences_match_cross_entropy(device, backend, ignore_index, reduction):
    states = torch.randn(3, 5, 8, device=device, requires_grad=True)
    items = torch.randn(11, 8, device=device, requires_grad=True)
    temperature = torch.tensor(2.0, device=device, requires_grad=True)
    targets = torch.randint(11, (3, 5))
    targets[0, :2] = targets[2] = ignore_index
    targets, options = targets.to(device), {"reduction": reduction, "ignore_index": ignore_index}
    padded = states.where((targets != ignore_index)[..., None], torch.nan)

    actual = softmax_loss(padded, items, targets, temperature=temperature, **options)
    reference = cross_entropy((states @ items.T / temperature).mT, targets, **options)
    results = (
        compute_with_gradients(loss, states, items, temperature) for loss in (actual, reference)
    )
    for tensor, expected_tensor in zip(*results, strict=True):
        assert_near(tensor, expected_tensor, 5e-5)


def test_ignored_rows_add_no_loss_and_other_targets_are_validated(device, backend):
    users, items, targets, _, weight = make_inputs(device, 4, 6, 3)
    is_ignored = torch.tensor([False, True, False, True], device=device)
    padded_targets = targets.where(~is_ignored, -100)
    assert_near(
        softmax_loss(users, items, padded_targets, weight=weight),
        softmax_loss(users[::2], items, targets[::2], weight=weight[::2]),
    )
    loss = softmax_loss(users, items, torch.full_like(targets, -100))
    assert loss == 0 and not any(x.any() for x in torch.autograd.grad(loss, [users, items]))
    with pytest.raises(IndexError, match="contains -100"):
        softmax_loss(users, items, padded_targets, ignore_index=-1)
    with pytest.raises(IndexError, match="contains 6"):
        softmax_loss(users, items, padded_targets.where(is_ignored, 6))


@pytest.mark.parametrize("temperature", [2, np.float32(2), np.float64(2), torch.tensor([2.0])[0]])
def test_temperature_accepts_scalar_types(device, backend, temperature):
    users, items, targets, *_ = make_inputs(device, 4, 6, 3)
    actual = softmax_loss(users, items, targets, temperature=temperature)
    assert_near(actual, cross_entropy(users @ items.T / 2, targets))


def test_backward_can_run_twice(device, backend):
    users, items, targets, *_ = make_inputs(device, 4, 6, 3)
    loss = softmax_loss(users, items, targets)
    (expected_gradient,) = torch.autograd.grad(2 * softmax_loss(users, items, targets), items)
    loss.backward(retain_graph=True)
    loss.backward()
    assert_near(items.grad, expected_gradient)


def test_module_learns_temperature(device, backend):
    users, items, targets, *_ = make_inputs(device, 4, 6, 3)
    criterion = SoftmaxLoss(temperature=torch.nn.Parameter(torch.tensor(0.5)), ignore_index=1)
    (temperature,) = criterion.to(device).parameters()
    reference = cross_entropy(users @ items.T / temperature, targets, ignore_index=1)
    losses = criterion(users, items, targets), reference
    assert_near(*(torch.autograd.grad(loss, temperature)[0] for loss in losses), 5e-5)


def test_many_blocks_give_same_bits_for_any_thread_count(device, backend):
    users, items, targets, offsets, _ = make_inputs(device, 600, 5000, 8)
    actual = compute_with_gradients(softmax_loss(users, items, targets, offsets), users, items)
    expected = compute_with_gradients(
        compute_reference(users, items, targets, offsets, 1, 1, "mean"), users, items
    )
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert_near(actual_tensor, expected_tensor)
    if backend == "native":
        threads = torch.get_num_threads()
        torch.set_num_threads(threads + 2)
        repeated = compute_with_gradients(
            softmax_loss(users, items, targets, offsets), users, items
        )
        torch.set_num_threads(threads)
        assert all(map(torch.equal, actual, repeated))


def test_large_logits_match_reference_and_masked_items_have_zero_gradient(device, backend):
    users, items, targets, offsets, _ = make_inputs(device, 9, 40, 5)
    offsets[20:], targets = -torch.inf, targets % 20
    actual = softmax_loss(users, items, targets, offsets, 0.002)
    assert_near(actual, compute_reference(users, items, targets, offsets, 0.002, 1, "mean").float())
    assert not torch.autograd.grad(actual, items)[0][20:].any()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_first_and_second_order_gradcheck_passes(device, backend, reduction):
    users, items, targets, offsets, weight = make_inputs(device, 3, 4, 2, torch.float64)

    def compute_loss(users, items):
        return softmax_loss(users, items, targets, offsets, 0.7, weight, reduction)

    assert torch.autograd.gradcheck(compute_loss, (users, items))
    assert torch.autograd.gradgradcheck(compute_loss, (users, items))


@pytest.mark.real_gpu
def test_autocast_accepts_mixed_dtypes(device, backend):
    users, items, targets, offsets, _ = make_inputs(device, 40, 70, 48)
    with torch.autocast(device.type, torch.bfloat16):
        loss = softmax_loss(users.bfloat16(), items, targets, offsets, 7.0)
    assert loss.dtype == torch.float32
    expected = compute_with_gradients(
        compute_reference(users, items, targets, offsets, 7, 1, "mean"), users, items
    )
    for actual_tensor, expected_tensor in zip(
        compute_with_gradients(loss, users, items), expected, strict=True
    ):
        assert (actual_tensor - expected_tensor).norm() < 0.02 * expected_tensor.norm()


@pytest.mark.parametrize("d", [48, 128])
def test_bfloat16_products_are_within_tolerance(device, kernels, d):
    w, z, _, offsets, weights = (x.detach() for x in make_inputs(device, 140, 70, d))
    exact, rounded = (
        compute_log_partition(w / d**0.5, z, offsets, weights, matmul_dtype=x)
        for x in (None, torch.bfloat16)
    )
    for actual_tensor, expected_tensor in zip(rounded, exact, strict=True):
        assert (actual_tensor - expected_tensor).norm() < 0.02 * expected_tensor.norm()


def test_loss_supports_empty_batch_and_no_grad_mode(device, backend):
    users, items, targets, *_ = make_inputs(device, 4, 6, 3)
    loss = softmax_loss(users[:0], items, targets[:0])
    assert loss == 0 and not torch.autograd.grad(loss, items)[0].any()
    with torch.no_grad():
        assert_near(softmax_loss(users, items, targets), cross_entropy(users @ items.T, targets))


def test_invalid_arguments_raise(device, backend):
    users, items, targets, offsets, _ = make_inputs(device, 4, 6, 3)
    with pytest.raises(IndexError, match="outside"):
        softmax_loss(users, items, targets + 6)
    for message, arguments in {
        "widths": (users[:, :2], items, targets),
        "targets must be": (users, items, targets[:2]),
        "offsets must be": (users, items, targets, offsets[:2]),
        "offsets are fixed": (users, items, targets, offsets.clone().requires_grad_()),
        "temperature": (users, items, targets, offsets, 0.0),
        "one element": (users, items, targets, offsets, offsets),
        "at least one": (users, items[:0], targets),
    }.items():
        with pytest.raises(ValueError, match=message):
            softmax_loss(*arguments)


def test_penalties_mask_logits(device, backend):
    w, z, _, offsets, weights = (x.detach() for x in make_inputs(device, 3, 4, 5))
    logits = w @ z.T + offsets
    logits[1, 2] = -torch.inf
    penalties = torch.tensor([1, 6, 6], device=device), w.new_tensor([0, -1e3, 0])
    actual = compute_log_partition(w, z, offsets, weights, penalties=penalties)
    assert_near(actual.log_sums, logits.logsumexp(1))
    assert_near(actual.w_gradient, (logits.softmax(1) * weights[:, None]) @ z)


def test_module_corrects_for_popularity_and_sampling(device, backend):
    users, items, targets, *_ = make_inputs(device, 4, 3, 5)
    candidates, chances = torch.tensor([4, 0, 2], device=device), users.new_tensor([1, 0.5, 0.25])
    loss = SoftmaxLoss([3, 9, 0, 9, 6], 2.0).to(device)(users, items, targets, candidates, chances)
    offsets = users.new_tensor([7, 8, 4]).log()
    assert_near(loss, cross_entropy(users @ items.T / 2 + offsets, targets))
