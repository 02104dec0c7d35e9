"""Benchmarks `linear_scan`, and the training of `recurrent` on sasrec-ml1m."""

import functools
from unittest import mock

import pytest
import torch
from samples import build_job, build_method
from timing import Workload

from dclmdb_ext.config.data import DataSettings
from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.data.loading import load_split
from dclmdb_ext.data.splitting import Part
from dclmdb_ext.evaluation.evaluator import Evaluator
from dclmdb_ext.methods.families.sequential import build_training_sequences
from dclmdb_ext.methods.recurrent import network, trainer
from dclmdb_ext.model.base_scorer import Dial
from dclmdb_ext.ops import use_backend

# With these settings, recurrent reaches NDCG@10 0.18. sasrec uses its default schedule.
RECURRENT_SETTINGS = {"dim": 64, "epochs": 8}
SASREC_SETTINGS = {"compile": True}


@pytest.fixture(scope="module")
def sequences(data, smoke):
    """Returns the leave-one-out split, and a dataset of all rows that precede the test rows."""
    path = data("sasrec-ml1m")
    settings = DataSettings(split="leave-one-out")
    split = load_split(path if smoke else path / "log.parquet", settings, 0, {}, True)
    return split, split.build_dataset(Part.VALIDATION)


@pytest.mark.parametrize(("sequence_count", "length"), [(512, 128), (1, 65_536)])
def test_linear_scan_speedup_over_baselines(comparison, smoke, device, sequence_count, length):
    shape = (2, 8, 8) if smoke else (sequence_count, length, 128)
    leaves = [torch.rand(shape, device=device, requires_grad=True) for _ in range(2)]
    upstream = torch.randn(shape, device=device)

    def run_scan(backend):
        with use_backend(backend):
            return torch.autograd.grad(torch.ops.dclmdb.linear_scan(*leaves), leaves, upstream)

    # The copy baseline has the memory traffic of the scan, which reads or writes three arrays in
    # the forward pass and five in the backward pass.
    source, copy = torch.randn(2, 4, *shape, device=device)
    baselines = {
        "pure torch": functools.partial(run_scan, "torch"),
        "a copy of as many bytes": lambda: copy.copy_(source),
    }
    label = f"{device.type}: linear_scan and backward, {sequence_count} x {length:,} x 128"
    comparison.run_rounds(label, lambda: run_scan("native"), baselines, {"pure torch": 3})


def test_recurrent_training_step_time_on_cpu(comparison, sequences):
    """All variants share the batch and optimisers, so only the gradient computation differs."""
    method = build_method(sequences[1], method="recurrent")
    training_data = build_training_sequences(method.split, method.settings.seed)[0]

    def make_step(route):
        instance = trainer.RecurrentTrainer(
            method.settings, training_data, build_job(method, route)
        )
        batch = next(instance.sampler.iterate_batches(0))
        return lambda: instance.run_step(batch, 1e-3)

    torch.compiler.allow_in_graph(network.scan_rows)
    compiled = torch.compile(network.compute_loss, fullgraph=True, dynamic=False)
    baselines = {
        "compiled PyTorch, on our linear_scan": Workload(
            make_step("autograd"),
            context=lambda: mock.patch.object(trainer, "compute_loss", compiled),
        ),
        "the same, eager": make_step("autograd"),
    }
    label = f"cpu: a step of recurrent, {method.settings.batch_size:,} events"
    comparison.run_rounds(label, make_step("auto"), baselines, 3)


def test_recurrent_time_to_target_ndcg_on_cpu(comparison, sequences, smoke):
    split, dataset = sequences
    held_out = split.build_held_out(Part.TEST, Part.VALIDATION, dataset.history)
    evaluator, scorers = Evaluator(dataset, held_out, RuntimeSettings(device="cpu")), {}

    def fit_scorer(name, settings):
        method = build_method(dataset, method=name, **settings | ({"epochs": 1} if smoke else {}))
        scorers[name] = method.fit(build_job(method)).scorer

    def describe_accuracy(name):
        result = evaluator.evaluate_scorer(scorers[name], Dial(), evaluator.users, [10])
        return f"{name} to NDCG@10 {result.compute_summary()['ndcg@10']:.4f}"

    baselines = {"sasrec": lambda: fit_scorer("sasrec", SASREC_SETTINGS)}
    comparison.run_rounds(
        "recurrent", lambda: fit_scorer("recurrent", RECURRENT_SETTINGS), baselines, 20, rounds=1
    )
    comparison.rows[0].update(
        work=f"cpu: {describe_accuracy('recurrent')}", against=describe_accuracy("sasrec")
    )
