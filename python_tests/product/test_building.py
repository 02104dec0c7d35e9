"""The build selects CUDA architectures, reports its progress and tolerates a failing nvcc."""

import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest
from processes import ROOT

architectures = runpy.run_path(str(ROOT / "tools" / "cuda_architectures.py"))
SUPPORTED = [75, 80, 86, 89, 90]


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("9.0\n8.6\n9.0\n12.0", [86, 90, 120]),
        ("NVIDIA-SMI has failed\nNVML library version: 535.1", []),
    ],
)
def test_gpu_detection_parses_nvidia_smi(tmp_path, monkeypatch, output, expected):
    write_script(tmp_path / "nvidia-smi", f"echo '{output}'")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert architectures["detect_gpu_capabilities"]() == expected


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [
        ([86], "86-real 86-virtual"),
        ([61, 75, 90], "75-real 90-real 90-virtual"),
        ([120], "90-real 90-virtual"),
    ],
)
def test_architectures_cover_each_supported_gpu(capabilities, expected):
    assert architectures["select_architectures"](capabilities, SUPPORTED) == expected.split()


def test_unsupported_gpu_is_rejected():
    with pytest.raises(ValueError, match=r"capabilities \[61\]"):
        architectures["select_architectures"]([61], SUPPORTED)


def test_architecture_list_uses_torch_syntax():
    parse = architectures["parse_architecture_list"]
    assert parse("8.6;9.0a 12.0+PTX") == ["86-real", "90a-real", "120-real", "120-virtual"]
    with pytest.raises(ValueError, match="got 'Ampere'"):
        parse("8.6 Ampere")


@pytest.fixture
def clone(tmp_path):
    """A clone with empty C++ sources, which compile quickly, and an nvcc that fails."""
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    for name in ("setup.py", "pyproject.toml", "CMakeLists.txt", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    for name in ("tools", "dclmdb_ext"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("lib"))
    for path in ("cpu/topk.cpp", *(f"bindings/{x.name}" for x in ROOT.glob("csrc/bindings/*"))):
        (tmp_path / "csrc" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "csrc" / path).touch()
    write_script(tmp_path / "bin" / "nvcc", '[ "$1" = --list-gpu-code ] && echo sm_80 sm_86')
    return tmp_path


def run_setup(clone, gpu_list, *arguments):
    """Runs setup.py with an nvidia-smi that prints `gpu_list`, and returns its stderr."""
    write_script(clone / "bin" / "nvidia-smi", f"echo '{gpu_list}'")
    paths = [str(clone / "bin"), sysconfig.get_path("scripts"), os.environ["PATH"]]
    variables = {"CUDA_HOME": str(clone), "DCLMDB_CUDA": "", "TORCH_CUDA_ARCH_LIST": ""}
    result = subprocess.run(
        [sys.executable, "setup.py", *arguments],
        cwd=clone,
        env=os.environ | variables | {"PATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
        start_new_session=True,  # detaches from the terminal, to which the build also writes
    )
    assert result.returncode == 0, result.stderr
    return result.stderr


def test_failing_nvcc_omits_cuda_and_saves_log(clone):
    stderr = run_setup(clone, "8.6", "build_ext", "--inplace")
    assert "the CUDA architectures are 86-real, 86-virtual" in stderr
    assert "the cuda kernels did not build" in stderr
    file_names = {path.name for path in (clone / "dclmdb_ext" / "lib").iterdir()}
    assert {"cpu_default.so", "cuda.log"} <= file_names
    assert "cuda.so" not in file_names


def test_wheel_without_gpu_skips_cuda_and_stale_modules(clone):
    (stale := clone / "staging" / "dclmdb_ext" / "removed.py").parent.mkdir(parents=True)
    stale.touch()
    (clone / "setup.cfg").write_text("[build]\nbuild_lib = staging\n")
    stderr = run_setup(clone, "No devices were found", "bdist_wheel")
    assert "skipping CUDA" in stderr
    assert "compiling the cpu kernels, step 1/" in stderr
    names = zipfile.ZipFile(next(clone.glob("dist/*.whl"))).namelist()
    assert {"dclmdb_ext/lib/cpu_default.so", "dclmdb_ext/serving/page.html"} <= set(names)
    assert not {"dclmdb_ext/lib/cuda.log", "dclmdb_ext/removed.py"} & set(names)
