"""Benchmarks CLI commands, model I/O and batch recommendation against lower-bound baselines."""

import os
import subprocess
import sys

import pytest
import torch

from dclmdb_ext import Recommender
from dclmdb_ext.ops.csr import Csr


def make_python_run(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return lambda: subprocess.run(command, capture_output=True, check=True)


def test_help_command_startup_time_on_cpu(comparison):
    comparison.run_rounds(
        "cpu: dclmdb train --help",
        make_python_run("-m", "dclmdb_ext", "train", "--help"),
        {},
        limit=0.3,
    )


@pytest.mark.parametrize(
    ("name", "method"), [("dice-ml10m", "dclmdb"), ("gowalla", "softmax"), ("gowalla", "blend")]
)
def test_recommend_command_latency_on_cpu(comparison, model_file, name, method):
    subject = make_python_run(
        "-m", "dclmdb_ext", "recommend", "--model", model_file(name, method), "--users", 0
    )
    baselines = {"importing torch": make_python_run("-c", "import torch")}
    comparison.run_rounds(
        f"cpu: dclmdb recommend for one user, {method}, {name}", subject, baselines, 2
    )


def test_batch_recommendation_throughput_on_cpu(comparison, model, split):
    subject, seen = model("dice-ml10m", "softmax"), Csr.from_scipy(split("dice-ml10m").train)
    users, items = map(torch.tensor, (subject.model.scorer.users, subject.model.scorer.items))
    baselines = {"the topk op": lambda: torch.ops.dclmdb.topk(users, items, 20, *seen)}
    comparison.run_rounds(
        "cpu: all users' top 20 as a DataFrame", lambda: subject.recommend(k=20), baselines
    )


def test_model_save_time_on_cpu(comparison, model, model_file, tmp_path):
    subject, contents = model("gowalla", "softmax"), model_file("gowalla", "softmax").read_bytes()

    def write_contents():
        with (tmp_path / "bytes").open("wb") as out:
            out.write(contents)
            os.fsync(out.fileno())

    comparison.run_rounds(
        "cpu: save, gowalla",
        lambda: subject.save(tmp_path / "model"),
        {"writing the bytes": write_contents},
    )


def test_model_load_time_on_cpu(comparison, model_file):
    file = model_file("gowalla", "softmax")
    comparison.run_rounds(
        "cpu: load, gowalla", lambda: Recommender.load(file), {"reading the bytes": file.read_bytes}
    )
