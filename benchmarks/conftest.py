"""Shared data and model fixtures, and the summary table of speedups over the baselines.

With `--smoke`, every benchmark runs once on a tiny log, without torch.compile.
"""

import functools

import pytest
import torch
from samples import SplitMatrices, write_log
from timing import Comparison, format_results

from dclmdb_ext import Recommender
from dclmdb_ext.data.splitting import Part

CPU_THREADS = 2
ROWS = []


@pytest.fixture(scope="session")
def smoke(request):
    return request.config.option.smoke


@pytest.fixture(scope="session", autouse=True)
def _configure_torch(smoke):
    torch.set_num_threads(1 if smoke else CPU_THREADS)
    with torch.compiler.set_stance("force_eager" if smoke else "default"):
        yield


@pytest.fixture
def comparison(benchmark, smoke):
    comparison = Comparison(benchmark, is_smoke_run=smoke)
    yield comparison
    ROWS.extend(comparison.rows)


@pytest.fixture(scope="session")
def data(local_data, smoke, tmp_path_factory):
    """Returns a function from a data set's name to its path."""
    if not smoke:
        return local_data
    tiny = write_log(tmp_path_factory.mktemp("data") / "log.csv")
    return lambda name: tiny


@pytest.fixture(scope="session")
def split(data, smoke):
    """Returns a function from a data set's name to its split matrices and training `dataset`."""

    @functools.cache
    def load_split(name):
        parts = SplitMatrices(data(name), split="intervened" if smoke else None)
        parts.dataset = parts.split.build_dataset(Part.INTERVENED)
        return parts

    return load_split


@pytest.fixture(scope="session")
def model_file(split, smoke, tmp_path_factory):
    """Returns a function of (data set name, method) that trains a model and returns its path.

    Training uses the training matrix and runs for ten epochs, or one with `--smoke`.
    """

    @functools.cache
    def train_model(name, method):
        settings = {"epochs": 1 if smoke else 10, "validation_users": 2048, "refit": False}
        model = Recommender(method, device="cpu", progress=False, **settings)
        model.fit(split(name).train, split(name).validation)
        model.save(file := tmp_path_factory.mktemp(method) / "model.safetensors")
        return file

    return train_model


@pytest.fixture(scope="session")
def model(model_file):
    return functools.cache(lambda *key: Recommender.load(model_file(*key), device="cpu"))


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if ROWS:
        gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_initialized() else ""
        cpu = f"{CPU_THREADS} {torch.backends.cpu.get_cpu_capability()} threads"
        conditions = "a smoke run, with unreliable times" if config.option.smoke else cpu + gpu
        terminalreporter.section(f"torch {torch.__version__}, {conditions}")
        terminalreporter.write_line(format_results(ROWS))
