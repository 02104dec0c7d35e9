"""Drives CMakeLists.txt. `python setup.py build_ext --inplace` builds into the source tree."""

import contextlib
import os
import re
import runpy
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pybind11
from setuptools import Distribution, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
PROGRESS_INTERVAL_SECONDS = 10
find_torch = runpy.run_path(str(ROOT / "tools/backend.py"))["find_torch"]
cuda_module = runpy.run_path(str(ROOT / "tools/cuda_architectures.py"))
digest_module = runpy.run_path(str(ROOT / "dclmdb_ext/runtime/source_digest.py"))


class BuildError(Exception):
    """A component did not build. The message is the compiler's output."""


def report_progress(message: str) -> None:
    """Writes to stderr, and also to the terminal, because pip and uv capture a build's output."""
    print(f"dclmdb_ext: {message}", file=sys.stderr, flush=True)
    if not sys.stderr.isatty():
        with contextlib.suppress(OSError), Path("/dev/tty").open("r+b", buffering=0) as terminal:
            # The escape sequence erases pip's spinner line.
            terminal.write(f"\r\x1b[K  dclmdb_ext: {message}\n".encode())


def find_nvcc() -> str | None:
    cuda_homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    directories = [
        *(f"{home}/bin" for home in cuda_homes if home),
        os.environ.get("PATH", ""),
        "/usr/local/cuda/bin",
    ]
    return shutil.which("nvcc", path=os.pathsep.join(directories))


def get_cuda_options() -> dict[str, object] | None:
    """Returns CMake's options for the CUDA kernels, or None if this build omits them.

    Raises:
        BuildError: The requested or detected architectures are not supported.
    """
    if os.environ.get("DCLMDB_CUDA", "").upper() in ("OFF", "0"):
        return None
    requested = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    capabilities = [] if requested else cuda_module["detect_gpu_capabilities"]()
    if not (requested or capabilities):
        report_progress("skipping CUDA: nvidia-smi lists no GPU, and TORCH_CUDA_ARCH_LIST is unset")
        return None
    if not (nvcc := find_nvcc()):
        report_progress("skipping CUDA: nvcc is not in CUDA_HOME, on PATH or in /usr/local/cuda")
        return None
    try:
        if requested:
            architectures = cuda_module["parse_architecture_list"](requested)
        else:
            supported = cuda_module["list_supported_capabilities"](nvcc)
            architectures = cuda_module["select_architectures"](capabilities, supported)
    except ValueError as error:
        raise BuildError(str(error)) from error
    report_progress(f"the CUDA architectures are {', '.join(architectures)}")
    return {"CMAKE_CUDA_COMPILER": nvcc, "CMAKE_CUDA_ARCHITECTURES": ";".join(architectures)}


def run_cmake(component: str, *arguments: str | Path) -> None:
    """Runs CMake, and reports Ninja's step counter at intervals.

    Raises:
        BuildError: CMake failed.
    """
    lines, next_report_time = [], 0.0
    with subprocess.Popen(
        ["cmake", *arguments],
        env=os.environ | {"NINJA_STATUS": "[%f/%t] "},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        for line in process.stdout:
            lines.append(line)
            step = re.match(r"\[([1-9]\d*/\d+)\]", line)
            if step and time.monotonic() >= next_report_time:
                report_progress(f"compiling the {component} kernels, step {step[1]}")
                next_report_time = time.monotonic() + PROGRESS_INTERVAL_SECONDS
    if process.returncode:
        raise BuildError("".join(lines))


class BuildKernels(build_ext):
    """Omits a component that fails to compile, and saves its log for the runtime warning."""

    def run(self) -> None:
        in_tree = self.inplace or self.editable_mode
        root = ROOT if in_tree else Path(self.build_lib).resolve()
        library_directory = root / "dclmdb_ext" / "lib"
        shutil.rmtree(library_directory, ignore_errors=True)
        library_directory.mkdir(parents=True)
        for component in ("cpu", "requests", "cuda"):
            try:
                self.build_component(component, library_directory)
            except BuildError as error:
                (library_directory / f"{component}.log").write_text(str(error), encoding="utf-8")
                print(error, file=sys.stderr)
                report_progress(f"the {component} kernels did not build; using slower fallbacks")
        (library_directory / digest_module["DIGEST_FILE_NAME"]).write_text(
            digest_module["compute_source_digest"](ROOT / "csrc")
        )

    def build_component(self, component: str, library_directory: Path) -> None:
        if (options := get_cuda_options() if component == "cuda" else {}) is None:
            return
        options |= {
            "DCLMDB_PART": component,
            "TORCH_ROOT": find_torch(),
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": library_directory,
            "Python_EXECUTABLE": sys.executable,
            "PYBIND11_INCLUDE": pybind11.get_include(),
        }
        build_directory = Path(self.build_temp, component)
        flags = [f"-D{name}={value}" for name, value in options.items()]
        flags += ["--fresh", "--no-warn-unused-cli", "-G", "Ninja"]
        run_cmake(component, *flags, "-S", ROOT, "-B", build_directory)
        run_cmake(component, "--build", build_directory)


class BuildModules(build_py):
    """Clears the staging directory, so that a wheel has no module that the clone has removed."""

    def run(self) -> None:
        shutil.rmtree(Path(self.build_lib, "dclmdb_ext"), ignore_errors=True)
        super().run()


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


setup(distclass=NativeDistribution, cmdclass={"build_ext": BuildKernels, "build_py": BuildModules})
