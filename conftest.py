"""Options and fixtures that the tests and the benchmarks share."""

import os
from pathlib import Path

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--benchmark", action="store_true", help="run the benchmarks, not the tests")
    parser.addoption("--smoke", action="store_true", help="run each benchmark once, on a tiny log")
    parser.addoption("--slow", action="store_true", help="also run the tests that take minutes")
    parser.addoption("--fake-gpu", action="store_true", help="run CUDA tests on a fake GPU")


def pytest_configure(config):
    config.addinivalue_line("markers", "real_gpu: needs features that the fake GPU lacks")
    config.addinivalue_line("markers", "slow: takes minutes, and runs only with --slow")
    if getattr(config.option, "numprocesses", None):
        # Each file runs on one worker, so that its cached models are fitted once.
        config.option.dist, config.option.loadscopereorder = "loadfile", False
        # Workers inherit this. Busy-waiting OpenMP threads would starve the other workers.
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    if config.option.fake_gpu:
        import fake_gpu

        fake_gpu.install()
    if config.option.benchmark and config.args_source != config.ArgsSource.ARGS:
        config.args = [str(config.rootpath / "benchmarks")]


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return torch.empty(0, device=request.param).device


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return torch.empty(0, device="cuda").device


def pytest_runtest_setup(item):
    if item.config.option.fake_gpu and item.get_closest_marker("real_gpu"):
        pytest.skip("needs a real GPU")
    if item.get_closest_marker("slow") and not item.config.option.slow:
        pytest.skip("needs --slow")


@pytest.fixture(scope="session")
def local_data():
    """Returns a function from a data set's name to its path in $DCLMDB_DATA."""

    def find_dataset(name):
        path = Path(os.environ.get("DCLMDB_DATA", "."), name)
        if not path.exists():
            pytest.skip(f"{name} is not in $DCLMDB_DATA")
        return path

    return find_dataset
