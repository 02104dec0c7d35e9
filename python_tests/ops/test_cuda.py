"""GPU-only behaviour: streams, graphs, device memory and tables of over 2^31 elements."""

import pytest
import torch
from processes import read_metrics, run_command
from samples import (
    assert_near,
    build_dataset,
    build_method,
    create_trainer,
    generate_clustered_split,
    generate_skewed_matrix,
)

from dclmdb_ext import Recommender, train
from dclmdb_ext.methods import Batch
from dclmdb_ext.nn import LightGCN, PNSMSampler
from dclmdb_ext.ops import native, use_backend
from dclmdb_ext.ops.csr import Csr
from dclmdb_ext.ops.row_update import Table, update_rows
from dclmdb_ext.training.distributed import TorchProcessGroup, init_process_group


@pytest.fixture(autouse=True)
def _use_native_backend():
    with use_backend("native"):
        yield


def build_all_ops_function(gpu):
    """Returns a function that runs every op forward and backward, and the sampler it uses."""
    matrix = generate_skewed_matrix(300, 200)
    graph, sampler = LightGCN(matrix).to(gpu), PNSMSampler(matrix, 2, pool=5).to(gpu)
    seen = Csr.from_scipy(matrix, gpu)
    users, positives = seen.get_row_indices(), seen.indices.long()
    method = build_method(build_dataset(matrix), gpu, method="bpr", batch_size=500)

    def run_ops(x):
        x = x.detach().requires_grad_()
        w, z = torch.ops.dclmdb.propagate(x, graph.indptr, graph.indices, graph.values).split(
            matrix.shape
        )
        negatives, pools = sampler.sample(users, positives, 2)
        rows = [w[users].detach().requires_grad_(), z[positives].detach(), z[negatives].detach()]
        (gradient,) = torch.autograd.grad(torch.ops.dclmdb.fused_loss(*rows), rows[0])
        tables = (
            Table.create_updatable(w.detach().clone()),
            Table.create_updatable(z.detach().clone()),
        )
        update_rows(tables[0], users, gradient, 0.1, method.settings.l2)
        method.run_fused_steps(
            [tables],
            Batch(users, users, positives, negatives, pools),
            0.1,
            0.0,
            method.settings.l2,
        )
        top_items = torch.ops.dclmdb.topk(w, z, 5, *seen)[1]
        loss = torch.ops.dclmdb.softmax_loss(w, z, positives[: len(w)])
        (item_gradient,) = torch.autograd.grad(loss, z)
        return [
            negatives,
            top_items,
            item_gradient,
            tables[0].values,
            tables[1].values,
            *torch.autograd.grad(w, x, w),
        ]

    return run_ops, sampler


def test_every_op_matches_cpu(gpu):
    x = torch.randn(500, 32)
    for actual, expected in zip(
        build_all_ops_function(gpu)[0](x.to(gpu)),
        build_all_ops_function(x.device)[0](x),
        strict=True,
    ):
        assert actual.device == gpu
        assert_near(actual, expected, 1e-3)


@pytest.mark.parametrize("error", ["no kernel image is available", "operation not supported"])
def test_failed_cooperative_launch_falls_back_to_torch(gpu, monkeypatch, error):
    def fail_launch(*_, **__):
        raise RuntimeError(f"dclmdb CUDA kernel: {error}")

    monkeypatch.setattr(native.kernels.pairwise_steps, "default", fail_launch)
    monkeypatch.setattr(native, "_unavailable_reasons", {})
    with use_backend("auto"), pytest.warns(UserWarning, match=f"{error}.*pure torch"):
        model = Recommender("dclmdb", epochs=2, progress=False).fit(*generate_clustered_split())
    assert (model.metrics["device"], model.metrics["backend"]) == (str(gpu), "torch")


@pytest.mark.real_gpu
def test_kernels_run_on_current_stream(gpu):
    (run, sampler), x = build_all_ops_function(gpu), torch.randn(500, 32, device=gpu)
    expected, stream_input = run(x), torch.zeros_like(x)
    sampler.calls.zero_()
    torch.cuda.synchronize()
    torch.cuda._sleep(10**9)  # a kernel launched on the default stream would wait behind this
    with torch.cuda.stream(torch.cuda.Stream()):
        results = [result.cpu() for result in run(stream_input.copy_(x))]
    assert all(torch.equal(a, b.cpu()) for a, b in zip(results, expected, strict=True))


@pytest.mark.real_gpu
def test_graph_replay_uses_new_input_and_new_samples(gpu):
    (run, sampler), x = build_all_ops_function(gpu), torch.randn(500, 32, device=gpu)
    run(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(x)
    for _ in range(2):
        x.normal_()
        graph.replay()
        sampler.calls.sub_(1)
        assert all(torch.equal(a, b) for a, b in zip(results, run(x), strict=True))


@pytest.mark.real_gpu
def test_invalid_indices_in_graph_cause_no_cuda_error(gpu):
    matrix, x = generate_skewed_matrix(), torch.randn(105, 8, device=gpu)
    lightgcn, sampler = LightGCN(matrix).to(gpu), PNSMSampler(matrix).to(gpu)
    seen, invalid_indices = Csr.from_scipy(matrix, gpu), torch.tensor([10**9, -5], device=gpu)
    torch.ops.dclmdb.topk(x[:60], x[60:], 3)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.ops.dclmdb.propagate(
            x, lightgcn.indptr * 9, lightgcn.indices - 10**8, lightgcn.values
        )
        torch.ops.dclmdb.topk(x[:60], x[60:], 3, seen.indptr * 9, seen.indices + 10**8)
        torch.ops.dclmdb.softmax_loss(x[:2], x, invalid_indices)
        negatives = sampler(invalid_indices, invalid_indices, 2)
    graph.replay()
    assert (negatives < 0).all()


@pytest.mark.parametrize("backbone", ["mf", "lightgcn"])
@pytest.mark.real_gpu
def test_epoch_never_synchronises(gpu, backbone):
    learner = create_trainer(
        build_method(build_dataset(generate_skewed_matrix()), gpu, backbone=backbone, batch_size=64)
    )
    torch.cuda.set_sync_debug_mode("error")
    try:
        epoch_metrics = learner.run_epoch(0, [0.01] * learner.steps)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert 0 < epoch_metrics["loss"] < 1


class _SingleRankPair(TorchProcessGroup):
    def all_gather(self, value):
        return [value]


@pytest.mark.parametrize("name", ["dclmdb", "softmax"])
@pytest.mark.real_gpu
def test_nccl_matches_gloo(gpu, monkeypatch, name):
    """NCCL needs one GPU per rank, so a single rank is configured with a world size of 2."""
    environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "RANK": "0", "WORLD_SIZE": "1"}
    for variable, value in (
        environment | {"TORCHELASTIC_RUN_ID": "", "NCCL_SOCKET_IFNAME": "lo"}
    ).items():
        monkeypatch.setenv(variable, value)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    settings = {"method": name, "dim": 8} | ({"rounding": False} if name == "softmax" else {})
    learners = []
    with init_process_group():
        for device in ("cpu", gpu):
            dataset = build_dataset(generate_skewed_matrix())
            vars(dataset)["process_group"] = _SingleRankPair(0, 2)
            method = build_method(dataset, device, batch_size=32, **settings)
            learners.append(create_trainer(method))
        for key, tensor in learners[1].get_state().items():
            tensor.copy_(learners[0].get_state()[key])
        for learner in learners:
            learner.run_epoch(0, [0.01] * learner.steps)
    assert_near(*(learner.get_state()["items"] for learner in learners), 1e-3)


def test_auto_device_selects_gpu_and_model_loads_on_cpu(gpu, tmp_path):
    model = Recommender("dclmdb", epochs=3, progress=False).fit(*generate_clustered_split())
    assert model.metrics["device"] == str(gpu)
    model.save(tmp_path / "m")
    on_cpu = Recommender.load(tmp_path / "m", device="cpu").recommend(range(50))
    on_gpu = Recommender.load(tmp_path / "m", device=gpu).recommend(range(50))
    assert on_cpu["item"].equals(on_gpu["item"])


@pytest.mark.real_gpu
def test_train_command_on_online_retail_matches_cpu_accuracy(gpu, local_data, tmp_path):
    results = {}
    for device in ("cuda", "cpu"):
        paths = ["--data", local_data("online-retail"), "--out", tmp_path / device]
        flags = f"--device {device} --backend native --threads 8 --no-progress"
        assert run_command(train, *paths, *flags.split()) == 0
        results[device] = read_metrics(tmp_path / device)
    assert (results["cuda"]["device"], results["cuda"]["backend"]) == (str(gpu), "native")
    assert results["cuda"]["test"]["ndcg@20"] >= 0.93 * results["cpu"]["test"]["ndcg@20"]


@pytest.mark.parametrize("settings", [{"dim": 2048}, {"dim": 4, "negatives": 255}])
@pytest.mark.real_gpu
def test_out_of_memory_error_names_settings(gpu, settings):
    matrices = generate_clustered_split(6000, 400)
    torch.cuda.empty_cache()
    memory_fraction = (torch.cuda.memory_reserved() + 2**28) / torch.cuda.get_device_properties(
        0
    ).total_memory
    torch.cuda.set_per_process_memory_fraction(memory_fraction)
    try:
        with pytest.raises(MemoryError, match="lower --batch-size"):
            Recommender("dclmdb", batch_size=2**16, progress=False, **settings).fit(*matrices)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.fixture
def huge_table(gpu):
    """A table of more than 2^31 elements."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 48 * 2**30:
        pytest.skip("needs 48 GB of free GPU memory")
    yield torch.randn(2**24 + 64, 128, device=gpu).mul_(0.1)
    torch.cuda.empty_cache()


@pytest.mark.real_gpu
def test_tables_beyond_int32_indexing(gpu, huge_table):
    x, n = huge_table, len(huge_table)
    tail = x[-8:].clone()

    z = x[:1].expand(n, 128)
    losses = torch.ops.dclmdb.fused_loss(x.requires_grad_(), z, z[:, None], reduction="none")
    assert_near(losses[-8:], torch.full((8,), 0.05 * 0.6931472))
    x.requires_grad_(False)
    del losses
    halves = x.half().requires_grad_(), x[:1].half().expand(n, 128), x[1:2].half().expand(n, 128)
    small = [rows[-8:].detach().requires_grad_() for rows in halves]
    gradients = [
        torch.autograd.grad(torch.ops.dclmdb.fused_loss(*rows, reduction="sum"), rows[0])[0][-8:]
        for rows in (halves, small)
    ]
    assert torch.equal(*gradients)
    del halves, small, gradients

    indptr = torch.arange(n + 1, device=gpu)  # each node has one edge, from the previous node
    out = torch.ops.dclmdb.propagate(x, indptr, (indptr[:-1] - 1) % n, x.new_ones(n), 1)
    assert_near(out[-7:], (tail[1:] + tail[:-1]) / 2)
    del out

    assert torch.equal(torch.ops.dclmdb.topk(x, tail, 1)[1][-8:, 0], (tail @ tail.T).argmax(1))

    method = build_method(build_dataset(generate_skewed_matrix()), gpu, method="bpr")
    ids = torch.arange(8, device=gpu)
    results = []
    for table, first in ((x, n - 8), (tail, 0)):
        rows, shared_table = ids + first, Table.create_updatable(table)
        batch = Batch(ids[:2], rows[:2], rows[2:4], rows[4:].view(2, 2), ids[:2])
        method.run_fused_steps([(shared_table, shared_table)], batch, 0.1, 0.0, method.settings.l2)
        update_rows(shared_table, rows, torch.ones(8, 128, device=gpu), 0.1, 0.01)
        results.append(table[-8:])
    assert torch.equal(*results)
