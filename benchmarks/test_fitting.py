"""Benchmarks complete fits, including validation and dial selection."""

import os
import subprocess
import sys

import numpy as np
import pytest
from accuracy import compute_model_recall, compute_recall
from processes import read_metrics

from dclmdb_ext import Recommender

# The default settings for an intervened split. They are explicit because `fit` cannot infer the
# split type from a training and a validation matrix.
INTERVENED_SETTINGS = {"goal": "logged", "refit": False, "progress": False}


@pytest.mark.parametrize(("epochs", "target"), [(None, 1), (4, 1), (1, 3)])
def test_softmax_fit_time_against_als_on_cpu(comparison, split, smoke, epochs, target):
    """A one-epoch softmax fit must reach the Recall@20 of ALS; longer fits must reach 0.21."""
    from implicit_models import fit_als, to_float_csr

    parts, als_models = split("dice-ml10m"), []
    matrix = to_float_csr(parts.train)
    subject = Recommender("softmax", device="cpu", epochs=epochs, **INTERVENED_SETTINGS)
    comparison.run_rounds(
        f"cpu: softmax fit, {epochs or 'default'} epochs",
        lambda: subject.fit(parts.train, parts.validation),
        {"10 iterations of ALS": lambda: als_models.append(fit_als(matrix))},
        target,
        rounds=3,
    )
    lists = als_models[-1].recommend(np.arange(matrix.shape[0]), matrix, 20)[0]
    recall, baseline_recall = (
        compute_model_recall(subject, parts.test),
        compute_recall(lists, parts.test),
    )
    comparison.add_recalls(recall, baseline_recall)
    assert smoke or recall >= (baseline_recall if epochs == 1 else 0.21)


@pytest.mark.parametrize("name", ["online-retail", "amazon-grocery/reviews.tsv"])
def test_blend_fit_time_against_softmax_on_cpu(comparison, data, name):
    def make_fit(method):
        return lambda: Recommender(method, device="cpu", progress=False).fit(data(name))

    label = f"cpu: blend fit with its refit, {name.partition('/')[0]}"
    comparison.run_rounds(
        label, make_fit("blend"), {"our softmax fit": make_fit("softmax")}, 1 / 3, rounds=1
    )


@pytest.mark.parametrize(("method", "flags"), [("softmax", ""), ("dclmdb", "--epochs 20")])
def test_two_rank_training_speedup_on_cpu(comparison, data, smoke, tmp_path, method, flags):
    def make_training_run(directory, *launcher):
        command = [sys.executable, *launcher, "-m", "dclmdb_ext.train", "--method", method]
        command += ["--data", data("dice-ml10m"), "--out", tmp_path / directory, "--average", "all"]
        command += [
            "--device",
            "cpu",
            "--threads",
            "1",
            *("--epochs 2" if smoke else flags).split(),
        ]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        return lambda: subprocess.run(command, env=environment, capture_output=True, check=True)

    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    label, baseline = f"cpu: two ranks, {method} {flags}".strip(), "one one-thread process"
    subject = make_training_run("two", *torchrun.split())
    comparison.run_rounds(
        f"{label}, whole command", subject, {baseline: make_training_run("one")}, 1.5, rounds=1
    )
    distributed, single = read_metrics(tmp_path / "two"), read_metrics(tmp_path / "one")
    comparison.add_row(
        f"{label}, the fit alone", baseline, distributed["seconds"], single["seconds"], 1.5
    )
    comparison.add_recalls(distributed["test"]["recall@20"], single["test"]["recall@20"])
    # Test recall is not compared, because dial selection noise exceeds the effect of world size.
    assert smoke or distributed["validation_score"] >= 0.99 * single["validation_score"]


@pytest.mark.parametrize(("method", "limit"), [("softmax", 0.5), ("dclmdb", 1)])
def test_full_fit_time_on_cuda(comparison, split, smoke, gpu, method, limit):
    parts, smoke_settings = split("dice-ml10m"), {"epochs": 1} if smoke else {}
    threads = min(8, os.cpu_count())
    subject = Recommender(
        method, device=gpu, threads=threads, **INTERVENED_SETTINGS, **smoke_settings
    )
    label = f"cuda: default {method} fit"
    comparison.run_rounds(
        label, lambda: subject.fit(parts.train, parts.validation), {}, limit=limit
    )
    assert smoke or compute_model_recall(subject, parts.test) >= (
        0.21 if method == "softmax" else 0.1724
    )
