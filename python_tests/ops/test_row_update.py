import pytest
import torch
from samples import assert_near

from dclmdb_ext.ops.row_update import Table, update_rows


def test_two_steps_match_manual_calculation(device, backend):
    table = Table.create_updatable(torch.ones(3, 2, device=device))
    rows = torch.tensor([1, -1, 1], device=device)
    gradients = torch.tensor([[1.0, 0], [9, 9], [1, -2]], device=device)
    # Row 1 occurs twice and its summed gradient is (2, -2), so the bias-corrected second moment is
    # 4 at both steps and the step size is lr / sqrt(4) = 0.05. L2 regularisation divides the row by
    # 1 + step size * occurrences * l2 = 1.25.
    update_rows(table, rows, gradients, lr=0.1, l2=2.5)
    assert_near(table.values, torch.tensor([[1, 1], [0.9 / 1.25, 1.1 / 1.25], [1, 1]]))
    update_rows(table, rows, gradients, lr=0.1, l2=2.5)
    assert_near(table.values[1], torch.tensor([0.62, 0.98]) / 1.25)


@pytest.mark.parametrize("d", [1, 7, 128, 129, 256, 1025])
@pytest.mark.parametrize(("rows", "occurrences"), [(5, 0), (1, 700), (90, 1500), (40_000, 333)])
def test_update_matches_float64_reference(device, backend, rows, occurrences, d):
    rows = min(rows, 10**6 // d)
    x, index = torch.randn(rows, d), torch.randint(-1, rows, (occurrences,))
    gradients = torch.randn(occurrences, d)
    g = torch.zeros(rows + 1, d).double().index_add_(0, index + 1, gradients.double())[1:]
    n = torch.bincount(index + 1, minlength=rows + 1)[1:, None]
    c = 0.1 / (g.square().mean(1, keepdim=True).sqrt() + 1e-8)

    updated, collected = (
        Table.create_updatable(x.to(device, copy=True)),
        Table.create_with_gradient_buffer(x.to(device)),
    )
    for table in (updated, collected):
        update_rows(table, index.to(device), gradients.to(device), 0.1, 0.01)
    assert_near(updated.values, (x - c * g) / (1 + c * n * 0.01))
    assert_near(collected.buffer, g + n * 0.01 * x)


def test_autograd_detects_mutation(device, backend):
    table = Table.create_updatable(torch.ones(2, 2, device=device))
    loss = (table.values * torch.ones(2, 2, device=device, requires_grad=True)).sum()
    update_rows(table, torch.tensor([0], device=device), torch.ones(1, 2, device=device), 0.1, 0)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
