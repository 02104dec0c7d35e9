"""Benchmarks `dclmdb serve` with one event write per request, against no event store."""

import statistics
import sys

import pytest
from event_load import measure_list_cost
from servers import serve_model

from dclmdb_ext import Recommender

pytest.importorskip("fastapi_offline")
pytest.importorskip("sqlalchemy")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

ROUND_COUNT, ROUND_SECONDS, TARGET = 3, 3, 0.7


@pytest.mark.parametrize("name", ["online-retail", "gowalla"])
def test_server_throughput_with_event_writes(
    comparison, benchmark, model_file, data, smoke, tmp_path, name
):
    if name == "gowalla" or smoke:
        recommender = Recommender.load(path := model_file("gowalla", "blend"))
    else:  # fit from the log, because a matrix has no timestamps
        recommender = Recommender(device="cpu", progress=False).fit(data(name))
        recommender.save(path := tmp_path / "model.safetensors")
    users, items = recommender.model.user_ids.tolist(), recommender.model.item_ids.tolist()
    round_count, seconds = (1, 0.3) if smoke else (ROUND_COUNT, ROUND_SECONDS)
    with (
        serve_model(path, "--database", tmp_path / "events.db") as server,
        serve_model(path) as baseline,
    ):
        measure_list_cost(server, users, items, 0.1)  # a warm-up, which creates the event store
        sides = (server, items), (baseline, [])
        rounds = benchmark.pedantic(
            lambda: [
                [measure_list_cost(x, users, events, seconds).seconds for x, events in sides]
                for _ in range(round_count)
            ]
        )
    medians = map(statistics.median, zip(*rounds, strict=True))
    comparison.add_row(f"cpu: serve, an event for each list, {name}", "no events", *medians, TARGET)
