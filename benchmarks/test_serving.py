"""`dclmdb serve` on one core under 16 connections, against implicit behind the same framework.

The load comes from wrk, on another core. Each request is for a random user's top 10.
"""

import os
import re
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
from accuracy import compute_recall
from implicit_models import fit_als, to_float_csr
from scipy.sparse import save_npz
from servers import run_server, serve_model

pytest.importorskip("fastapi_offline")
pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("wrk"), reason="needs wrk, on Linux"
)

ROUND_COUNT, ROUND_SECONDS, MEASURED_USERS = 3, 3, 500
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
SCRIPT = """
request = function() return wrk.format("GET", "/recommend?k=10&user=" .. math.random(0, %d)) end
done = function(all, latency)
  local failed = 0
  for _, count in pairs(all.errors) do failed = failed + count end
  print("results", all.duration / all.requests, latency:percentile(99), failed)
end
"""


@pytest.fixture(scope="module")
def baseline_server(split, tmp_path_factory):
    directory, train = tmp_path_factory.mktemp("als"), to_float_csr(split("gowalla").train)
    fit_als(train).save(directory / "als.npz")
    save_npz(directory / "train.npz", train)
    with run_server(
        Path(__file__).with_name("implicit_server.py"), directory, **ONE_THREAD
    ) as server:
        yield server


def measure_under_load(server, script, seconds):
    """Returns the seconds per request and the 99th percentile latency."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(server.process.pid, cores[:1])
    load = f"taskset -c {cores[-1]} wrk -t1 -c16 -d{seconds}s -s".split()
    report = subprocess.check_output([*load, script, server.url], text=True)
    value, p99, failed = map(float, re.search(r"results(.*)", report)[1].split())
    assert not failed
    return value / 1e6, p99 / 1e6


@pytest.mark.parametrize(("method", "target"), [("dclmdb", 2), ("softmax", 2), ("blend", 1)])
def test_server_throughput_against_implicit_on_cpu(
    comparison, benchmark, split, model_file, baseline_server, smoke, tmp_path, method, target
):
    parts = split("gowalla")
    (script := tmp_path / "load.lua").write_text(SCRIPT % (parts.train.shape[0] - 1))
    round_count, seconds = (1, 1) if smoke else (ROUND_COUNT, ROUND_SECONDS)
    with serve_model(model_file("gowalla", method), **ONE_THREAD) as server:
        users, servers = range(min(MEASURED_USERS, parts.train.shape[0])), (server, baseline_server)
        lists = [
            [x.http.get(f"/recommend?k=20&user={u}").json()["items"] for u in users]
            for x in servers
        ]
        results = benchmark.pedantic(
            lambda: [
                [measure_under_load(x, script, seconds) for x in servers]
                for _ in range(round_count)
            ]
        )
    for index, (metric, minimum) in enumerate([("time per request", target), ("p99", 1)]):
        medians = (
            statistics.median(round_results[side][index] for round_results in results)
            for side in (0, 1)
        )
        comparison.add_row(
            f"cpu: serve, {metric}, {method}, gowalla", "implicit on FastAPI", *medians, minimum
        )
    comparison.add_recalls(*(compute_recall(value, parts.test[list(users)]) for value in lists))
