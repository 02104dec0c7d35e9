"""DCLMDB with matrix factorisation in plain PyTorch: baselines for the fused trainer."""

import torch
from timing import Workload
from torch.nn.functional import embedding, logsigmoid

from dclmdb_ext.ops import use_backend
from dclmdb_ext.training.sampling import ExampleSampler


def compute_reference_loss(w, z_pos, z_neg, u, i_pos):
    s = (w * z_pos).sum(1)
    bpr = -logsigmoid(s[:, None] - (w[:, None] * z_neg).sum(2)).mean(1)
    hinges = (s - (u * z_pos).sum(1) + 0.2).relu() + (s - (w * i_pos).sum(1) + 0.2).relu()
    return (0.05 * bpr + 0.005 * hinges).mean()


def _create_tables(shape, d, device):
    return [torch.randn(rows, d, device=device).mul_(0.05) for rows in shape * 2]


def make_adam_step(shape, d, device, compiled=False):
    """Returns a training step that uses autograd and fused Adam."""
    tables = w, z, u, i = [table.requires_grad_() for table in _create_tables(shape, d, device)]
    optimizer = torch.optim.Adam(tables, fused=True, capturable=device.type == "cuda")

    def compute_loss(users, positives, negatives):
        lookups = (w, users), (z, positives), (z, negatives), (u, users), (i, positives)
        return compute_reference_loss(*(embedding(indices, table) for table, indices in lookups))

    compute_loss = torch.compile(compute_loss, dynamic=False) if compiled else compute_loss

    def run_step(*batch):
        optimizer.zero_grad()
        compute_loss(*batch).backward()
        optimizer.step()

    return run_step


def make_manual_step(shape, d, device, compiled=None):
    """Returns a training step with analytic gradients and the package's sparse update rule.

    `compiled="step"` applies torch.compile to the whole step. `compiled="gradients"` compiles only
    the gradient computation, which avoids copying the embedding tables.
    """
    tables = _create_tables(shape, d, device)
    sums = [torch.zeros_like(table) for table in tables]
    moments = [torch.ones(len(table), 1, device=device) for table in tables]

    def update_rows(table_index, rows, gradients):
        x, total, moment = tables[table_index], sums[table_index], moments[table_index]
        total.index_add_(0, rows, gradients)
        if len(rows) >= len(x):  # a dense update is faster for this many rows
            moment.lerp_(total.square().mean(1, keepdim=True), 0.01)
            x.mul_(0.9999).addcmul_(total, moment.rsqrt(), value=-0.01)
            total.zero_()
            return
        g = total.index_select(0, rows)
        v = moment.index_select(0, rows).lerp_(g.square().mean(1, keepdim=True), 0.01)
        moment[rows] = v
        x[rows] = x.index_select(0, rows).mul_(0.9999).addcmul_(g, v.rsqrt(), value=-0.01)
        total.index_fill_(0, rows, 0)

    def compute_gradients(users, items):
        w, z, u, i = map(embedding, (users, items, users, items[:, 0]), tables)
        scores = (w[:, None] * z).sum(2)
        s = scores[:, :1]
        u_slope = -0.005 * (s - (u * z[:, 0]).sum(1, keepdim=True) + 0.2 > 0)
        i_slope = -0.005 * (s - (w * i).sum(1, keepdim=True) + 0.2 > 0)
        negative_slopes = (scores[:, 1:] - s).sigmoid() * (0.05 / (items.shape[1] - 1))
        positive_slope = -(negative_slopes.sum(1, keepdim=True) + u_slope + i_slope)
        slopes = torch.cat([positive_slope, negative_slopes], 1)[:, :, None]
        dz = slopes * w[:, None]
        dz[:, 0] += u_slope * u
        return (slopes * z).sum(1) + i_slope * i, dz.flatten(0, 1), u_slope * z[:, 0], i_slope * w

    if compiled == "gradients":
        compute_gradients = torch.compile(compute_gradients, dynamic=False)

    def run_step(users, positives, negatives):
        items = torch.cat([positives[:, None], negatives], 1)
        row_indices = users, items.flatten(), users, positives
        for table_index, gradients in enumerate(compute_gradients(users, items)):
            update_rows(table_index, row_indices[table_index], gradients)

    return torch.compile(run_step, dynamic=False) if compiled == "step" else run_step


def capture_cuda_graph(run_step, example):
    """Returns a function that replays `run_step` on a batch that is packed in one tensor."""
    static_batch = example.clone()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            run_step(static_batch[:, 0], static_batch[:, 1], static_batch[:, 2:])
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_step(static_batch[:, 0], static_batch[:, 1], static_batch[:, 2:])

    def replay_graph(batch, _keep_alive=run_step):
        static_batch.copy_(batch)
        graph.replay()

    return replay_graph


def make_epoch_workload(run_step, method, fraction=1):
    """Returns a `Workload` that runs `run_step` over one training epoch.

    Shuffling and negative sampling run in torch, many batches at a time. Every step costs the same,
    so only a `fraction` of the steps is run and the epoch time is extrapolated.
    """
    sampler, size = ExampleSampler(method, method.recipe), method.settings.batch_size
    steps = max(int(sampler.count // size * fraction), 1)

    def iterate_batches():
        with use_backend("torch"):
            sampler.start_epoch(0)
            chunks = [chunk for _, chunk in sampler.iterate_chunks(range(steps))]
        for chunk in chunks:
            columns = chunk.users[:, None], chunk.positives[:, None], chunk.negatives
            yield from torch.cat(columns, 1).split(size)

    def run_eagerly(batch):
        run_step(batch[:, 0].contiguous(), batch[:, 1].contiguous(), batch[:, 2:].contiguous())

    run = (
        capture_cuda_graph(run_step, next(iterate_batches()))
        if method.device.type == "cuda"
        else run_eagerly
    )

    def run_epoch():
        for batch in iterate_batches():
            run(batch)

    return Workload(run_epoch, fraction=min(steps * size / sampler.count, 1))
