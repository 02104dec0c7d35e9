"""Each CPU library is tested in a subprocess, because a process loads only one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dclmdb_ext.ops import native

LEVELS = ["default", "avx2", "avx512"]
CURRENT = torch.backends.cpu.get_cpu_capability().lower()


def test_library_matches_cpu_capability():
    if "cpu" not in native.libraries:
        pytest.skip(native.load_errors["cpu"])
    assert native.libraries["cpu"].stem == f"cpu_{CURRENT if CURRENT in LEVELS else 'default'}"


@pytest.mark.parametrize("level", LEVELS)
def test_kernels_pass_on_lower_instruction_set(level):
    if "cpu" not in native.libraries or CURRENT not in LEVELS[LEVELS.index(level) :]:
        pytest.skip(f"this machine cannot run the {level} kernels")
    if level == CURRENT:
        pytest.skip(f"the other tests already run on {level}")
    directory = Path(__file__).parent
    selection = "cpu and not torch and not transforms and not lower_instruction"
    command = [sys.executable, "-m", "pytest", "-q", "-k", selection, directory]
    result = subprocess.run(
        [
            *command,
            directory.parent / "training" / "test_routes.py",
            directory.parent / "model" / "test_search.py",
        ],
        env=os.environ | {"ATEN_CPU_CAPABILITY": level},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout
