"""Benchmarks the fit and request overhead of `blend`'s sequence components."""

import time

import numpy as np
import pandas as pd
import pytest
from visits import generate_visits

from dclmdb_ext import Recommender


@pytest.mark.parametrize("name", ["amazon-beauty", "sasrec-ml1m"])
def test_sequence_component_overhead_on_cpu(comparison, data, smoke, name):
    log = generate_visits(60) if smoke else pd.read_parquet(data(name) / "log.parquet")
    settings = {"device": "cpu", "progress": False} | ({"epochs": 1, "dim": 8} if smoke else {})
    subject, baseline = (Recommender(sequence=x, **settings) for x in (True, False))
    label, baseline_name = f"cpu: blend fit, {name}", "blend without its sequence parts"
    comparison.run_rounds(
        label, lambda: subject.fit(log), {baseline_name: lambda: baseline.fit(log)}, 1 / 3, rounds=1
    )

    users = log["user"].value_counts().index
    events = log["item"].sample(500, random_state=0).to_numpy().reshape(-1, 10).tolist()
    for length, group in {"longest": users[:50], "shortest": users[-50:]}.items():
        queries = list(zip(group, events, strict=True))

        def time_requests(model, queries=queries):
            start = time.perf_counter()
            for user, items in queries:
                model.recommend_for(items, 10, user=user, as_frame=False)
            return (time.perf_counter() - start) / len(queries)

        rounds = [
            (time_requests(subject), time_requests(baseline)) for _ in range(1 if smoke else 9)
        ]
        label = f"cpu: a request with ten events, the {length} histories of {name}"
        comparison.add_row(label, baseline_name, *np.median(rounds, 0), 1 / 1.5)
