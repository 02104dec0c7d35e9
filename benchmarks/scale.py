"""Times a default fit on a synthetic log: `python benchmarks/scale.py MILLIONS [FLAGS]`.

The log has times, 50 rows for each user and 500 for each item. It is cached in runs/. The flags
are passed to `dclmdb train`, which runs in a subprocess. With `--ranks N` as the first flag it runs
under torchrun, and the peak memory is that of the largest rank.
"""

import json
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

CLUSTER_COUNT, CHUNK_COUNT = 20, 100
START, YEAR = 1_700_000_000, 365 * 86_400


def write_log(path: Path, rows: int) -> None:
    """Writes a clustered log whose item popularity is skewed and drifts over a year."""
    rng, size, cluster_size = (
        np.random.default_rng(0),
        rows // CHUNK_COUNT,
        max(rows // 500 // CLUSTER_COUNT, 5),
    )
    schema = pa.schema([(name, pa.int64()) for name in ("user", "item", "timestamp")])
    path.parent.mkdir(exist_ok=True)
    with pyarrow.csv.CSVWriter(temporary_path := path.with_suffix(".part"), schema) as file:
        for chunk in range(CHUNK_COUNT):
            users = rng.integers(rows // 50, size=size)
            time_fractions = (chunk + np.sort(rng.random(size))) / CHUNK_COUNT
            ranks = (cluster_size * (rng.random(size) ** 2 + time_fractions / 10)).astype(
                int
            ) % cluster_size
            random_clusters = rng.integers(CLUSTER_COUNT, size=size)
            clusters = np.where(rng.random(size) < 0.7, users % CLUSTER_COUNT, random_clusters)
            columns = [
                users,
                ranks * CLUSTER_COUNT + clusters,
                START + (time_fractions * YEAR).astype(int),
            ]
            file.write_table(pa.table(columns, schema=schema))
    temporary_path.rename(path)


def main(millions: str, *flags: str) -> None:
    log, out = Path(f"runs/scale-{millions}.csv"), Path("runs/scale")
    rows = round(float(millions) * 1e6)
    if not log.exists():
        write_log(log, rows)
    launcher, rank_count = [], "1"
    if flags[:1] == ("--ranks",):
        rank_count, flags = flags[1], flags[2:]
        launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1".split()
        launcher += ["--nproc-per-node", rank_count]
    shutil.rmtree(out, ignore_errors=True)  # the quality gate would load an earlier model
    command = [sys.executable, *launcher, "-m", "dclmdb_ext.train", "--data", log, "--out", out]
    start = time.perf_counter()
    subprocess.run([*command, *flags], check=True)
    seconds, record = time.perf_counter() - start, json.loads((out / "metrics.json").read_text())
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_seconds, peak_gigabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9
    print(
        f"{millions} M rows, {record['method']}, {rank_count} ranks: {seconds:.1f} s, "
        f"{cpu_seconds:.1f} s of CPU, "
        f"which is {cpu_seconds / rows * 1e6:.2f} us a row; peak {peak_gigabytes:.2f} GB"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
