"""Training under torchrun, on loopback and on hosts that are network namespaces."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pandas as pd
import pytest
from processes import ROOT, build_interrupt_script, read_metrics, run_command
from ranks import train_in_threads
from samples import write_log

from dclmdb_ext import Recommender, evaluate, train

TIMEOUT_SECONDS = 600


def launch_torchrun(*arguments, prefix=(), interface="lo", directory=None):
    paths = os.pathsep.join(map(str, (ROOT, ROOT / "python_tests")))
    variables = {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": interface}
    return subprocess.Popen(
        list(map(str, [*prefix, sys.executable, "-m", "torch.distributed.run", *arguments])),
        env=os.environ | variables,
        cwd=directory,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait_for_jobs(*jobs):
    """Returns the exit codes, and the joined output."""
    try:
        output = "".join(job.communicate(timeout=TIMEOUT_SECONDS)[0] for job in jobs)
    finally:
        for job in jobs:
            job.terminate()
    return [job.returncode for job in jobs], output


def test_distributed_run_matches_single_process_recall(tmp_path, capsys):
    log, single, distributed = write_log(tmp_path / "log.csv"), tmp_path / "one", tmp_path / "many"
    sample = ["--most-users", 150]
    flags = ["--data", log, "--dim", 16, "--epochs", 25, "--no-refit", "--device", "cpu", *sample]
    launcher = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    codes, output = wait_for_jobs(
        launch_torchrun(*launcher, "-m", "dclmdb_ext.train", *flags, "--out", distributed)
    )
    assert codes == [0], output
    assert output.count("saved to") == output.count("The method is blend") == 1
    assert run_command(train, *flags, "--out", single) == 0
    record = read_metrics(distributed)
    assert record["ranks"] == 2
    assert {x.name for x in distributed.iterdir()} == {x.name for x in single.iterdir()} | {
        f"model-0000{rank}-of-00002.safetensors" for rank in range(2)
    }

    def evaluate_run(directory, *flags):
        capsys.readouterr()
        assert run_command(evaluate, "--model", directory, "--json", *flags) == 0
        return json.loads(capsys.readouterr().out)

    assert evaluate_run(distributed, *sample)["test"] == pytest.approx(record["test"])
    actual, expected = evaluate_run(distributed), evaluate_run(single)
    assert actual["popular"]["recall@20"] == pytest.approx(expected["popular"]["recall@20"])
    assert actual["test"]["recall@20"] == pytest.approx(expected["test"]["recall@20"], rel=0.02)
    lists = Recommender.load(distributed).recommend(k=3)
    clusters = [lists[column].str[1:].astype(int) % 4 for column in ("user", "item")]
    assert (clusters[0] == clusters[1]).mean() > 0.9


@pytest.fixture
def hosts():
    """Yields the command prefixes of two network namespaces that only a veth pair connects."""
    if not all(map(shutil.which, ["unshare", "nsenter", "ip"])):
        pytest.skip("util-linux or iproute2 is missing")
    if subprocess.run(["unshare", "-rn", "ip", "link", "add", "type", "veth"]).returncode:
        pytest.skip("this machine refuses to create network namespaces")
    with contextlib.ExitStack() as stack:

        def start_namespace(*command):
            process = stack.enter_context(subprocess.Popen([*command, "sleep", "infinity"]))
            stack.callback(process.kill)
            while Path(f"/proc/{process.pid}/comm").read_text() != "sleep\n":
                assert process.poll() is None
                time.sleep(0.01)
            return ["nsenter", "-U", "-n", "--preserve-credentials", "-t", str(process.pid)]

        first = start_namespace("unshare", "-rn")
        second = start_namespace(*first, "unshare", "-n")
        link = f"ip link add name eth0 type veth peer name eth0 netns {second[-1]}"
        subprocess.run([*first, *link.split()], check=True)
        for number, prefix in enumerate([first, second], 1):
            script = f"ip address add 10.0.0.{number}/24 dev eth0 && ip link set eth0 up"
            subprocess.run([*prefix, "sh", "-c", f"{script} && ip link set lo up"], check=True)
        yield first, second


def test_killed_rank_on_second_host_resumes_to_identical_shards(hosts, tmp_path, capsys):
    """Each host has its own run directory, as if there were no shared storage."""
    log, script = write_log(tmp_path / "log.csv"), tmp_path / "interrupted_training.py"
    script.write_text(textwrap.dedent(build_interrupt_script(3, "SIGKILL")))
    directories = [tmp_path / name for name in ("host0", "host1")]
    runs = [directory / "run" for directory in directories]

    def run_on_hosts(port, *arguments):
        jobs = []
        for rank, (prefix, directory) in enumerate(zip(hosts, directories, strict=True)):
            directory.mkdir(exist_ok=True)
            launcher = f"--nnodes 2 --node-rank {rank} --master-addr 10.0.0.1 --master-port {port}"
            jobs.append(
                launch_torchrun(
                    *launcher.split(),
                    *arguments,
                    "--out",
                    "run",
                    prefix=prefix,
                    interface="eth0",
                    directory=directory,
                )
            )
        return wait_for_jobs(*jobs)

    flags = ["--data", log, "--dim", 8, "--epochs", 25, "--no-refit", "--device", "cpu"]
    codes, output = run_on_hosts(29500, script, "--checkpoint-seconds", 0, *flags)
    assert all(codes) and "lost the connection to another rank" in output, output
    for run in runs:
        assert list(run.glob(".unfinished/*.safetensors")) and not list(run.glob("model*"))
    assert run_command(train, "--resume", "--out", runs[0]) == 2
    assert "began on 2 ranks" in capsys.readouterr().err

    codes, output = run_on_hosts(29501, "-m", "dclmdb_ext.train", "--resume")
    assert codes == [0, 0], output
    assert read_metrics(runs[0])["test"] == read_metrics(runs[1])["test"]
    train_in_threads(2, log, expected := tmp_path / "uninterrupted", dim=8, epochs=25, refit=False)
    for rank, run in enumerate(runs):
        (shard,) = run.glob("model-*")
        assert shard.name == f"model-0000{rank}-of-00002.safetensors"
        assert shard.read_bytes() == (expected / shard.name).read_bytes()
        assert not (run / ".unfinished").exists()
    shutil.copy(shard, runs[0])
    pd.testing.assert_frame_equal(
        *(Recommender.load(x).recommend(k=3) for x in (runs[0], expected))
    )
