"""Arrays of every dtype round-trip through model files and checkpoints."""

import numpy as np
import pytest
import torch

from dclmdb_ext import InputError, Recommender
from dclmdb_ext.methods.bpr import BPR
from dclmdb_ext.runtime.array_files import read_arrays, write_arrays

DTYPES = "? i1 u1 i2 u2 u4 u8 f2 c8 c16 >i4 U3 m8[s]".split()


@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_every_dtype_round_trips(tmp_path, shape):
    expected = {f"array {dtype}": np.ones(shape, dtype) for dtype in DTYPES}
    write_arrays(tmp_path / "file", "checkpoint", expected, None)
    actual = read_arrays(tmp_path / "file", "checkpoint").arrays
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, strict=True)


def test_array_name_sorting_after_checksum_is_rejected(tmp_path):
    with pytest.raises(InputError, match="must sort before"):
        write_arrays(tmp_path / "file", "checkpoint", {"é": np.ones(4, np.uint8)}, None)


class MethodWithBuffers(BPR):
    name = "with-buffers"

    def __init__(self, settings, split, device):
        super().__init__(settings, split, device)
        self.extra = torch.nn.Linear(1, 1)
        self.extra.register_buffer("mask", torch.tensor([True, False] * 4))
        self.extra.register_buffer("codes", torch.tensor([-128, 127], dtype=torch.int8))


def test_custom_method_buffers_round_trip(shop, tmp_path):
    Recommender(MethodWithBuffers, dim=4, epochs=1, progress=False).fit(shop).save(tmp_path)
    parameters = Recommender.load(tmp_path).model.parameters
    np.testing.assert_array_equal(parameters["extra.mask"], [True, False] * 4, strict=True)
    np.testing.assert_array_equal(parameters["extra.codes"], np.int8([-128, 127]), strict=True)
