"""Finds the compiled libraries that were built from this package's sources."""

import ctypes
import functools
import importlib.machinery
import importlib.util
import os
import sys
import threading
from pathlib import Path
from types import ModuleType

from dclmdb_ext.runtime.source_digest import DIGEST_FILE_NAME, compute_source_digest

_INSTRUCTION_SETS = ("default", "avx2", "avx512")
# Prevents a second thread from getting a partially initialised extension module.
_load_lock = threading.Lock()


@functools.cache
def find_build_directory() -> Path:
    """Returns the directory of the compiled libraries.

    In a source checkout, Python imports the checkout, while pip puts the libraries in the installed
    package. Those libraries are used if their source digest matches the checkout's.

    Raises:
        OSError: If the libraries are missing or out of date.
    """
    package = Path(__file__).resolve().parents[1]
    csrc = package.parent / "csrc"
    is_checkout = (csrc / "bindings" / "torch_device.h").exists()
    directories = [package, *(Path(entry, package.name) for entry in sys.path if is_checkout)]
    builds = [
        directory / "lib"
        for directory in directories
        if (directory / "lib" / DIGEST_FILE_NAME).exists()
    ]
    if not builds:
        raise OSError(
            f"the native kernels were not built, as there is no library in {package / 'lib'}; "
            "install a C++ compiler and run `pip install .`"
        )
    if is_checkout:
        digest = compute_source_digest(csrc)
        builds = [build for build in builds if (build / DIGEST_FILE_NAME).read_text() == digest]
    if not builds:
        raise OSError(
            f"{csrc}/ has changed since the kernels were built; run `pip install .` again"
        )
    return builds[0]


def find_library(*names: str) -> Path:
    """Finds a compiled library.

    Args:
        *names: File names without the platform's suffix, in order of preference.

    Returns:
        The path of the first library that exists.

    Raises:
        OSError: If none exists.
    """
    directory = find_build_directory()
    for name in names:
        for path in directory.glob(f"{name}.*"):
            if path.suffix != ".log":
                return path
    if (log := directory / f"{names[-1].partition('_')[0]}.log").exists():
        raise OSError(f"the library {names[-1]!r} was not built; the compiler's output is in {log}")
    raise OSError(
        f"the library {names[-1]!r} was not built; run `pip install .` with nvcc installed, and "
        "with a GPU present or TORCH_CUDA_ARCH_LIST set"
    )


@functools.cache
def load_inference_kernels() -> ModuleType:
    """Loads the inference extension for the best instruction set, up to ATEN_CPU_CAPABILITY."""
    level = ctypes.CDLL(str(find_library("requests_default"))).dclmdb_get_instruction_level()
    if (requested := os.environ.get("ATEN_CPU_CAPABILITY")) in _INSTRUCTION_SETS:
        level = min(level, _INSTRUCTION_SETS.index(requested))
    path = str(find_library(f"requests_{_INSTRUCTION_SETS[level]}"))
    loader = importlib.machinery.ExtensionFileLoader("dclmdb_ext.lib.requests", path)
    try:
        with _load_lock:
            module = importlib.util.module_from_spec(
                importlib.machinery.ModuleSpec(loader.name, loader, origin=path)
            )
            loader.exec_module(module)
    except ImportError as error:
        raise OSError(f"cannot load the inference kernels: {error}") from error
    return module
