"""Times requests to small and large models, and measures their recall against exact search.

    python benchmarks/large_requests.py sizes DIRECTORY     20,000 items against 500,000 and 1 M
    python benchmarks/large_requests.py history DIRECTORY   1,000 items in a history against 100,000
    python benchmarks/large_requests.py recall MODEL        indexes a saved model of any size

DIRECTORY caches the synthetic models of large_models.py. A time is the median CPU time of a request
on one thread, with the models interleaved. No two requests have the same filter.
"""

import argparse
import dataclasses
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from large_models import SIZES, START, YEAR, build_rows, get_model_path

from dclmdb_ext import Recommender
from dclmdb_ext.data.catalogue import Catalogue, Column
from dclmdb_ext.inference.engine import InferenceEngine
from dclmdb_ext.pipeline import indexing

REQUEST_COUNT, ROUND_SIZE = 200, 25
PAIRS = ("20k", "500k"), ("20k-catalogue", "1m-catalogue")

type Request = Callable[[Recommender, int], tuple[np.ndarray, np.ndarray]]


def create_recommender(source: Recommender, vector_search: str, **changes: object) -> Recommender:
    """Returns a copy of `source` with `vector_search` set and `changes` applied to its model."""
    result = Recommender.__new__(Recommender)
    vars(result).update(vars(source))
    runtime = source.runtime.replace(vector_search=vector_search)
    result._engine = InferenceEngine(dataclasses.replace(source.model, **changes), runtime)
    return result


def add_filter_columns(source: Recommender) -> Recommender:
    """Adds catalogue columns that were not used in training: `percentile`, `shelf` and `is_new`."""
    model, rng = source.model, np.random.default_rng(0)
    catalogue = model.catalogue or Catalogue(model.item_ids, {})
    count = len(catalogue.ids)

    def create_column(values: list[str], codes: np.ndarray) -> Column:
        return Column(np.array(["", *values], object), codes.astype(np.int32) + 1)

    columns = catalogue.columns | {
        "percentile": create_column(
            [str(x / 100) for x in range(10_000)], rng.integers(10_000, size=count)
        ),
        "shelf": create_column([f"s{x}" for x in range(20)], np.arange(count) % 20),
        "is_new": create_column(["no", "yes"], np.arange(count) >= model.shape[1]),
    }
    return create_recommender(
        source, "auto", catalogue=dataclasses.replace(catalogue, columns=columns)
    )


def build_requests(recommender: Recommender) -> dict[str, Request]:
    """Returns a function for each request type, which takes a recommender and a request index."""
    model, rng = recommender.model, np.random.default_rng(1)
    positives = model.history.positives
    indices = rng.choice(np.flatnonzero(positives.count_per_user()), REQUEST_COUNT)
    users = model.user_ids[indices].tolist()
    histories = [
        model.item_ids[positives.items[positives.indptr[x] : positives.indptr[x + 1]][:5]].tolist()
        for x in indices
    ]
    any_items = rng.choice(model.catalogue_ids, (REQUEST_COUNT, 20)).tolist()

    def with_options(get_options: Callable[[int], dict]) -> Request:
        return lambda x, i: x.recommend(users[i], as_frame=False, **get_options(i))

    def select_range(width: float, index: int) -> dict:
        start = index * (100 - width) / REQUEST_COUNT
        return {"percentile": {"gte": start, "lt": start + width}}

    requests = {
        "known user": with_options(lambda i: {}),
        "dial": with_options(lambda i: {"dial": i / REQUEST_COUNT}),
        "deny 20 items": with_options(lambda i: {"deny": any_items[i]}),
        "range, 50% pass": with_options(lambda i: {"where": select_range(50, i)}),
        "range, 10% pass": with_options(lambda i: {"where": select_range(10, i)}),
        "range, 1% pass": with_options(lambda i: {"where": select_range(1, i)}),
        "category, 5% pass": with_options(lambda i: {"where": {"shelf": [f"s{i % 20}"]}}),
        "allow 20 items": with_options(lambda i: {"allow": any_items[i]}),
        "boost 5% by 10": with_options(
            lambda i: {"boost": [{"where": select_range(5, i), "factor": 10}]}
        ),
        "new user, 5 events": lambda x, i: x.recommend_for(histories[i], as_frame=False),
        "known user, 5 events": lambda x, i: x.recommend_for(
            histories[i], user=users[i - 1], as_frame=False
        ),
        "no history": lambda x, i: x.recommend_for([], as_frame=False),
        "similar items": lambda x, i: x.similar_items(histories[i][0], as_frame=False),
        "similar, 10% pass": lambda x, i: x.similar_items(
            any_items[i][0], as_frame=False, where=select_range(10, i)
        ),
    }
    if model.cold_start:
        requests["cold-start items only"] = with_options(lambda i: {"where": {"is_new": ["yes"]}})
    return requests


def measure_milliseconds(calls: list[Callable[[int], object]], count: int) -> list[float]:
    """Returns the median CPU time in ms of each of `calls`.

    The calls are interleaved in rounds of `ROUND_SIZE`.
    """
    times: list[list[float]] = [[] for _ in calls]
    for first in range(0, count, ROUND_SIZE):
        for call, samples in zip(calls, times, strict=True):
            for index in range(first, min(first + ROUND_SIZE, count)):
                start = time.thread_time()
                call(index)
                samples.append(time.thread_time() - start)
    return [1e3 * float(np.median(samples)) for samples in times]


def compare_models(
    small: Recommender | None, large: Recommender, recall_count: int = 100
) -> pd.DataFrame:
    """Returns each request type's latencies, and `large`'s recall on `recall_count` requests."""
    models = [add_filter_columns(x) for x in (small, large) if x]
    exact, rows = create_recommender(models[-1], "exact"), {}
    requests = [build_requests(x) for x in models]
    for name in requests[-1]:
        functions = [x[name] for x in requests]
        calls = [lambda i, f=f, m=m: f(m, i) for f, m in zip(functions, models, strict=True)]
        *small_times, large_time = measure_milliseconds(calls, REQUEST_COUNT)
        found, exact_times = [], []
        for index in range(0, REQUEST_COUNT, REQUEST_COUNT // recall_count):
            start = time.thread_time()
            expected = functions[-1](exact, index)[0]
            exact_times.append(time.thread_time() - start)
            found.append(np.isin(expected, calls[-1](index)[0]))
        rows[name] = {"ms": large_time, "exact ms": 1e3 * np.median(exact_times)}
        rows[name]["recall"] = np.concatenate(found).mean()
        if small_times:
            rows[name] |= {"small ms": small_times[0], "ratio": large_time / small_times[0]}
    return pd.DataFrame(rows).T


def compare_sizes(directory: Path) -> None:
    for names in PAIRS:
        small, large = (Recommender.load(get_model_path(x, directory), threads=1) for x in names)
        table = compare_models(small, large, 20 if large.model.cold_start else 100)
        print(" against ".join(names), table.round(3), sep="\n", flush=True)


def compare_histories(directory: Path) -> None:
    model = Recommender.load(get_model_path("500k", directory), threads=1, progress=False)
    rng, lengths = np.random.default_rng(0), (1_000, 100_000)
    items = np.concatenate([rng.permutation(SIZES["500k"].item_count)[:x] for x in lengths])
    times = START + YEAR + rng.integers(86_400, size=len(items))
    model.update(build_rows(-np.repeat(lengths, lengths), items, times))
    requests = {
        "recommend": lambda user, i: model.recommend(user, as_frame=False),
        "with an event": lambda user, i: model.recommend_for(
            [f"sku{i}"], user=user, as_frame=False
        ),
        "explain": lambda user, i: model.explain(user, f"sku{i}"),
    }
    for name, request in requests.items():
        calls = [lambda i, f=request, x=x: f(f"u-{x}", i) for x in lengths]
        short, long = measure_milliseconds(calls, 2 * ROUND_SIZE)
        print(f"{name}: {short:.2f} ms with 1,000 items, {long:.2f} ms with 100,000")


def measure_recall(path: Path) -> None:
    source, indexing.MIN_INDEXED_ITEMS = Recommender.load(path, threads=1), 1_000
    model, metrics = indexing.add_search_indexes(source.model, source.runtime)
    indexed = create_recommender(source, "auto", search_indexes=model.search_indexes)
    print(pd.DataFrame(metrics).T, compare_models(None, indexed).round(3), sep="\n")


if __name__ == "__main__":
    commands = {"sizes": compare_sizes, "history": compare_histories, "recall": measure_recall}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command", choices=commands)
    parser.add_argument("path", type=Path)
    flags = parser.parse_args()
    commands[flags.command](flags.path)
