"""Benchmarks training epochs on dice-ml10m."""

import pytest
import torch_trainers as trainers
from samples import build_method, create_trainer


def make_epoch_run(method):
    trainer = create_trainer(method)
    return lambda: trainer.run_epoch(0, [method.settings.lr] * trainer.steps)


@pytest.mark.parametrize(
    ("batch_size", "d", "target"), [(4096, 128, 10), (128, 128, 20), (4096, 32, 8), (4096, 256, 8)]
)
def test_epoch_time_against_baselines_on_cpu(comparison, split, batch_size, d, target):
    method = build_method(split("dice-ml10m").dataset, batch_size=batch_size, dim=d)
    arguments = method.split.shape, d, method.device
    steps = {
        "PyTorch, manual gradients": trainers.make_manual_step(*arguments),
        "the same, compiled": trainers.make_manual_step(*arguments, compiled="step"),
    }
    if (batch_size, d) == (4096, 128):  # extra baselines for the main configuration
        steps["the same, partly compiled"] = trainers.make_manual_step(
            *arguments, compiled="gradients"
        )
        steps["PyTorch, fused Adam"] = trainers.make_adam_step(*arguments)
        steps["fused Adam, compiled"] = trainers.make_adam_step(*arguments, compiled=True)
    epochs = {
        name: trainers.make_epoch_workload(step, method, fraction=1 / 8)
        for name, step in steps.items()
    }
    comparison.run_rounds(
        f"cpu: DCLMDB-MF epoch, batch {batch_size}, d {d}", make_epoch_run(method), epochs, target
    )


@pytest.mark.parametrize("negatives", [4, 1])
def test_bpr_training_time_against_implicit_on_cpu(comparison, split, negatives):
    """Both libraries train on eight (user, positive, negative) triples per positive.

    implicit uses 127 factors and a bias.
    """
    from implicit_models import fit_bpr, to_float_csr

    dataset = split("dice-ml10m").dataset
    matrix = to_float_csr(dataset.train)

    def run_epochs():
        trainer = create_trainer(build_method(dataset, method="bpr", negatives=negatives))
        for epoch in range(8 // negatives):
            trainer.run_epoch(epoch, [0.01] * trainer.steps)

    label = f"cpu: {8 * matrix.nnz / 1e6:.1f} M BPR triples, {negatives} for each positive"
    comparison.run_rounds(
        label,
        run_epochs,
        {"implicit": lambda: fit_bpr(matrix, factors=127, iterations=8)},
        2,
        rounds=3,
    )


@pytest.mark.parametrize(
    ("name", "backbone"),
    [
        *((name, "mf") for name in ("ips-cn", "cause", "dice", "dccl", "softmax")),
        ("dclmdb", "lightgcn"),
        ("softmax", "history"),
    ],
)
def test_epoch_time_per_method_on_cpu(comparison, split, name, backbone):
    dataset = split("dice-ml10m").dataset
    run_epochs = make_epoch_run(build_method(dataset, method=name, backbone=backbone))
    baselines = {"dclmdb on mf": make_epoch_run(build_method(dataset))}
    comparison.run_rounds(
        f"cpu: epoch of {name} on {backbone}", run_epochs, baselines, 0.1, rounds=2
    )


@pytest.mark.parametrize(("batch_size", "target", "limit"), [(None, 5, 0.004), (128, 10, None)])
def test_epoch_time_against_baselines_on_cuda(comparison, split, gpu, batch_size, target, limit):
    method = build_method(split("dice-ml10m").dataset, gpu, batch_size=batch_size)
    arguments = method.split.shape, 128, gpu
    steps = {
        "compiled + graphs, manual gradients": trainers.make_manual_step(
            *arguments, compiled="step"
        ),
        "compiled + graphs, fused Adam": trainers.make_adam_step(*arguments, compiled=True),
    }
    epochs = {name: trainers.make_epoch_workload(step, method) for name, step in steps.items()}
    label = f"cuda: DCLMDB-MF epoch, batch {method.settings.batch_size}"
    comparison.run_rounds(label, make_epoch_run(method), epochs, target, limit=limit)
