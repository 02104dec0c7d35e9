"""Runs the kernel tests on csrc/cuda itself, with no GPU, under AddressSanitizer.

The sources are compiled as plain C++ against the CUDA emulator in include/, and replace the
CPU library in a copy of the package. It needs g++ and Boost.Context.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dclmdb_ext.runtime.source_digest import DIGEST_FILE_NAME

DIRECTORY = Path(__file__).parent
ROOT = DIRECTORY.parents[1]
TEST_FILES = [
    f"ops/test_{op}.py"
    for op in "fused_loss linear_scan propagate pnsm_sample topk row_update softmax_loss".split()
]
# Tests that are too slow on fibers, or use k > 256, which is never dispatched to the CUDA kernel.
EXCLUDED_KEYWORDS = [
    "huge_sparse",
    "many_blocks",
    "1100",
    "same_bits",
    "matrix11",
    "gradcheck",
    "derivatives",
    "ips",
    "True",
]


def find_system_library(name):
    path = shutil.which("g++") and subprocess.getoutput(f"g++ -print-file-name={name}")
    if not path or not Path(path).is_absolute():
        pytest.skip(f"needs g++ with {name}")
    return path


def build_library(output_directory):
    torch_root = Path(torch.__file__).parent
    output_directory.mkdir()
    (output_directory / DIGEST_FILE_NAME).touch()
    command = [
        *["g++", "-std=c++20", "-O1", "-shared", "-fPIC", "-fvisibility=hidden"],
        # The sanitizer cannot follow stack switches between fibers, so it checks only the heap.
        *["-fsanitize=address,alignment,bounds", "-fno-sanitize-recover", "--param=asan-stack=0"],
        *["-DTORCH_TARGET_VERSION=0x020a000000000000", "-isystem", torch_root / "include"],
        *[
            "-I",
            ROOT / "csrc",
            "-I",
            DIRECTORY / "include",
            "-o",
            output_directory / "cpu_default.so",
        ],
        *["-x", "c++", DIRECTORY / "scheduler.cpp"],
        *(ROOT / f"csrc/bindings/{name}.cpp" for name in ("ops", "cuda_ops")),
        *ROOT.glob("csrc/cuda/*.cu"),
        *["-lboost_context", "-L", torch_root / "lib", "-ltorch_cpu"],
    ]
    subprocess.run(command, check=True)


@pytest.mark.slow
def test_cuda_sources_pass_kernel_tests(tmp_path):
    find_system_library("libboost_context.so")
    preloaded = f"{find_system_library('libasan.so')} {find_system_library('libstdc++.so')}"
    package = tmp_path / "dclmdb_ext"
    shutil.copytree(ROOT / "dclmdb_ext", package, ignore=shutil.ignore_patterns("lib"))
    build_library(package / "lib")
    shutil.copytree(DIRECTORY.parent, tmp_path / "python_tests")
    for name in ("conftest.py", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    with (package / "ops" / "backend.py").open("a") as backend:
        backend.write("_CPU_DEVICE_TYPE = None  # this library has only the CUDA kernels\n")
    result = subprocess.run(
        [
            *[sys.executable, "-m", "pytest", "-q", "-x", "-p", "cpu_half_matmul", "-k"],
            " and not ".join(["cpu", "torch", *EXCLUDED_KEYWORDS]),
            *[f"python_tests/{name}" for name in [*TEST_FILES, "training/test_routes.py"]],
        ],
        cwd=tmp_path,
        env=os.environ | {"LD_PRELOAD": preloaded, "ASAN_OPTIONS": "detect_leaks=0"},
        capture_output=True,
        text=True,
    )
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    assert "skipped" not in result.stdout
