"""Times loading and updating models of several sizes: `python benchmarks/large_updates.py [NAMES]`.

The names are those of `large_models.SIZES`. Each model is fitted once and cached in `--directory`,
which takes about a quarter of an hour for all of them. Times are medians of CPU seconds on one
thread, and every model is measured in a new process.
"""

import argparse
import json
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from large_models import SIZES, generate_batch, generate_catalogue, get_model_path
from tabulate import tabulate

from dclmdb_ext import Recommender

ROW_COUNT = 100


def time_call(function: Callable[..., object], *arguments: object, **keywords: object) -> float:
    """Returns the CPU seconds of one call, excluding the deallocation of its result."""
    start = time.process_time()
    _result = function(*arguments, **keywords)
    return time.process_time() - start


def measure_updates(name: str, path: Path, repeats: int) -> dict[str, float]:
    """Returns the times of loading, of successive updates, and of the requests after them."""
    size, options = SIZES[name], {"threads": 1, "progress": False}
    pairs = [
        (time_call(np.fromfile, path, np.uint8), time_call(Recommender.load, path, **options))
        for _ in range(repeats)
    ]
    read, load = np.median(pairs, 0)
    results = {"file, MB": path.stat().st_size / 1e6, "read": read, "load": load}
    model = Recommender.load(path, **options)
    results["first request"] = time_call(model.recommend, "u1", as_frame=False)
    updates, requests = [], []
    for index in range(repeats + 1):
        updates.append(time_call(model.update, generate_batch(size, ROW_COUNT, index)))
        requests.append(time_call(model.recommend, "u1", as_frame=False))
    results["first update"], results["update"] = updates[0], statistics.median(updates[1:])
    results["next request"] = statistics.median(requests)
    if size.catalogue_size:
        items = generate_catalogue(size._replace(catalogue_size=ROW_COUNT))
        batches = (items.assign(item=f"new{i}-" + items["item"]) for i in range(3))
        results["100 new items"] = statistics.median(
            time_call(model.update, items=x) for x in batches
        )
    results["peak, GB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return results


def measure_command(name: str, path: Path) -> dict[str, float]:
    """Times the `dclmdb update` command, including model loading, the quality gate and saving."""
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        shutil.copyfile(path, model := Path(directory, path.name))
        batch = Path(directory, "rows.csv")
        generate_batch(SIZES[name], ROW_COUNT, 0).to_csv(batch, index=False)
        command = ["-m", "dclmdb_ext.update", "--model", model, "--data", batch, "--threads", "1"]
        before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
        subprocess.run([sys.executable, *command], check=True, capture_output=True)
        elapsed, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return {"dclmdb update": seconds, "dclmdb update, elapsed": elapsed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(SIZES))
    parser.add_argument("--directory", type=Path, default=Path("runs/large"))
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments, columns = parser.parse_args(), {}
    for name in arguments.names:
        path = get_model_path(name, arguments.directory)
        if arguments.worker:
            print(json.dumps(measure_updates(name, path, arguments.repeats)))
            return
        options = ["--directory", arguments.directory, "--repeats", str(arguments.repeats)]
        output = subprocess.check_output([sys.executable, __file__, name, "--worker", *options])
        columns[name] = json.loads(output) | measure_command(name, path)
    labels = dict.fromkeys(label for column in columns.values() for label in column)
    rows = [[label, *(column.get(label) for column in columns.values())] for label in labels]
    print(tabulate(rows, ["", *columns], "github", floatfmt=".3f"))


if __name__ == "__main__":
    main()
