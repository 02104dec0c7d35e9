"""Prints the tables of docs/blend.md, and draws its figure.

    python benchmarks/blend_results.py rivals [SET ...]
    python benchmarks/blend_results.py ablation [SET ...]
    python benchmarks/blend_results.py figure

The data sets are read from $DCLMDB_DATA. Results are cached in runs/blend/.
"""

import contextlib
import dataclasses
import json
import os
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
from tabulate import tabulate

from dclmdb_ext.data.loading import load_split
from dclmdb_ext.evaluation.evaluator import sample_users
from dclmdb_ext.evaluation.intervals import compute_mean_interval
from dclmdb_ext.methods import Job
from dclmdb_ext.methods.blend import method as blend
from dclmdb_ext.model.base_scorer import Dial
from dclmdb_ext.ops.session import use_runtime
from dclmdb_ext.pipeline.config import FitConfig
from dclmdb_ext.pipeline.method_run import MethodRun
from dclmdb_ext.pipeline.workflow import FitWorkflow

TIME_SPLIT = {"split": "time", "test_share": 0.1}
DATASETS = {
    "online-retail": ("online-retail", TIME_SPLIT),
    "online-retail-repeats": ("online-retail", TIME_SPLIT | {"repeats": True}),
    "amazon-grocery": ("amazon-grocery/reviews.tsv", TIME_SPLIT),
    "ml-100k": ("ml-100k", TIME_SPLIT),
    "ml-latest-small": ("ml-latest-small", TIME_SPLIT),
    "gowalla": ("gowalla", {}),
    "dice-ml10m": ("dice-ml10m", {"average": "all"}),
    "dice-netflix": ("dice-netflix", {"average": "all"}),
    "yahoo-r3": ("yahoo-r3", {}),
    "yahoo-r3-balanced": ("yahoo-r3", {"goal": "balanced"}),
}
BASELINES = ["softmax", "bpr", "ease", "als", "itemknn", "trending"]
DIALS = [Dial(x) for x in (-0.3, 0, 0.2, 0.4, 0.6, 0.8, 1, 1.3, 1.6, 2, 3)]
OUTPUT_DIRECTORY = Path("runs/blend")


def evaluate_method(name, method):
    """Fits `method` on the data set `name`, and evaluates it on the test set.

    A baseline selects its dial by validation recall, unless the data set has another `goal`.
    """
    path, settings = DATASETS[name]
    defaults = {"goal": "logged"} if method != "blend" and name != "yahoo-r3" else {}
    dial = 0 if method == "trending" else "auto"
    config = FitConfig(defaults | settings | {"method": method, "dial": dial, "progress": False})
    split, start = load_split(Path(os.environ["DCLMDB_DATA"], path), config.data, 0), time.time()
    with use_runtime(config.runtime) as device:
        run = MethodRun(*config.resolve_method(split), job := Job(config.runtime, device))
        workflow = FitWorkflow(split, job, run.settings.refit)
        workflow.fit_runs(run)
        evaluator, dataset = workflow.refit_for_test(run), workflow.dataset
    users = evaluator.users
    users = users[evaluator.is_known[users]] if split.is_temporal else users
    result = evaluator.evaluate_scorer(run.scorer, run.dial, users, [20])
    values = result.per_user["ndcg@20" if split.is_temporal else "recall@20"]
    if config.evaluation.average == "all":
        values = np.pad(values, (0, dataset.shape[0] - len(values)))
    dials = [run.dial, *DIALS * (method == "blend")]
    points = evaluator.sweep_dials(run.scorer, dials, sample_users(users, 30_000))
    return {
        "interval": compute_mean_interval(values),
        "values": values.tolist(),
        "dial": run.dial.gamma,
        "seconds": time.time() - start,
        "curve": sorted(
            (dial, x.aggregates["coverage@20"], x.per_user["ndcg@20"].mean())
            for dial, x in points.items()
        ),
    }


def load_or_compute(name, label, compute_result):
    if not (file := OUTPUT_DIRECTORY / f"{name}.{label}.json").exists():
        OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
        try:
            file.write_text(json.dumps(compute_result()))
        except MemoryError:
            return None
    return json.loads(file.read_text())


def format_cell(result):
    if result is None:
        return "too large"
    value, low, high = result["interval"]
    return f"{value:.4f} ± {(high - low) / 2:.4f}"


def build_baseline_row(name):
    results = {
        x: load_or_compute(name, x, lambda x=x: evaluate_method(name, x))
        for x in ["blend", *BASELINES]
    }
    best = max((x for x in BASELINES if results[x]), key=lambda x: results[x]["interval"][0])
    gain = compute_mean_interval(np.subtract(results["blend"]["values"], results[best]["values"]))
    row = {"Data": name} | {f"`{x}`": format_cell(result) for x, result in results.items()}
    return row | {"Gain over the best baseline": "{:+.4f} ({:+.4f} to {:+.4f})".format(*gain)}


@contextlib.contextmanager
def mask_feature_group(group):
    """Masks the ranker features of the feature group `group` during ranker training."""
    train_ranker = blend.Blend.train_ranker

    def train_masked_ranker(self, datasets, features, job):
        mask = np.array([feature.group != group for feature in features])
        datasets = [data._replace(features=data.features * mask) for data in datasets]
        features = [
            x._replace(initial_weight=x.initial_weight * (x.group != group)) for x in features
        ]
        return train_ranker(self, datasets, features, job)

    with mock.patch.object(blend.Blend, "train_ranker", train_masked_ranker):
        yield


def build_ablation_row(name):
    fit_base, bases = blend.Blend._fit_base, {}

    def fit_cached_base(self, dataset, job):
        if (key := len(dataset.event_log.items)) not in bases:
            bases[key] = fit_base(self, dataset, job)
        return dataclasses.replace(bases[key])

    changes = {
        "Whole": contextlib.nullcontext(),
        "No learned ranker": mock.patch.object(
            blend.Blend,
            "train_ranker",
            lambda _, data, features, job: blend.create_initial_ranker(features),
        ),
        "No earlier cutoffs": mock.patch.object(blend, "iterate_earlier_cutoffs", lambda *_: ()),
        **{f"No {x}": mask_feature_group(x) for x in ("taste", "neighbours", "trend", "own")},
    }
    row = {"Data": name}
    for label, change in changes.items():
        with change, mock.patch.object(blend.Blend, "_fit_base", fit_cached_base):
            result = load_or_compute(name, label, lambda: evaluate_method(name, "blend"))
            row[label] = f"{result['interval'][0]:.4f}"
    return row


def draw_figure():
    from matplotlib.figure import Figure

    figure = Figure((9, 3.6), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2), ["online-retail", "gowalla"], strict=True):
        for index, (method, marker) in enumerate(
            zip(["blend", *BASELINES], "osD^vPX", strict=True)
        ):
            if not (file := OUTPUT_DIRECTORY / f"{name}.{method}.json").exists():
                continue
            curve = json.loads(file.read_text())["curve"]
            _, coverage, ndcg = zip(*curve, strict=True)
            axes.plot(coverage, ndcg, marker + "-" * (index == 0), color=f"C{index}", label=method)
            for dial, *point in curve if method == "blend" else ():
                if dial in (0, 0.6, 1):
                    axes.annotate(f"dial {dial:g}", point, (5, 4), textcoords="offset points")
        axes.set(title=name, xlabel="catalogue coverage@20", ylabel="NDCG@20")
        axes.set(xlim=(-0.02, 1.1), ylim=(0, 0.18))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig("docs/blend_curve.png", dpi=110)


if __name__ == "__main__":
    task, *names = sys.argv[1:]
    if task == "figure":
        draw_figure()
    else:
        rows = [
            {"rivals": build_baseline_row, "ablation": build_ablation_row}[task](name)
            for name in names or DATASETS
        ]
        print(tabulate(rows, "keys", "github", disable_numparse=True))
