import hypothesis
import pytest
import torch

from dclmdb_ext.methods import METHODS
from dclmdb_ext.ops import native, use_backend

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def kernels(device):
    """Selects the native backend. Skips if the kernels were not built; other errors fail."""
    if device.type not in native.libraries and "not built" in native.load_errors[device.type]:
        pytest.skip(f"no native kernels: {native.load_errors[device.type]}")
    with use_backend("native"):
        yield


@pytest.fixture(params=["native", "torch"])
def backend(request, device):
    if request.param == "native":
        request.getfixturevalue("kernels")
    with use_backend(request.param):
        yield request.param


@pytest.fixture(autouse=True)
def _restore_method_registry():
    registered = set(METHODS)
    yield
    for name in set(METHODS) - registered:
        del METHODS[name]
