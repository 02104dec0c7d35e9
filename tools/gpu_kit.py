"""Defines the Python packages that benchmarks/gpu_check.sh may import, and its environment.

python tools/gpu_kit.py download WHEELS PYTHON_VERSION   downloads KIT_PACKAGES
python tools/gpu_kit.py install VENV WHEELS              the host's packages plus the wheels
python tools/gpu_kit.py isolate VENV                     HOST_PACKAGES and KIT_PACKAGES only
"""

import contextlib
import site
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

# Packages that must be preinstalled on the GPU host.
HOST_PACKAGES = """
    torch numpy scipy pandas pyarrow safetensors rich matplotlib setuptools cmake ninja pybind11
""".split()
# Packages that the kit includes as wheels, with their dependencies.
KIT_PACKAGES = """
    duckdb filelock jinja2 platformdirs pooch pydantic python-calamine tabulate zlib-ng
    hypothesis pytest-benchmark pytest-xdist
""".split()


def run_pip(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


def download_wheels(wheel_directory: str, python_version: str) -> None:
    platforms = [f"--platform=manylinux{tag}_x86_64" for tag in ("_2_28", "2014")]
    target = ["--only-binary=:all:", f"--python-version={python_version}", *platforms]
    run_pip("download", *target, "--dest", wheel_directory, *KIT_PACKAGES)


def create_venv(directory: str) -> Path:
    """Creates an empty virtual environment and returns its site-packages directory."""
    venv.create(directory, symlinks=True)
    return Path(sysconfig.get_path("purelib", "venv", {"base": directory}))


def install_wheels(venv_directory: str, wheel_directory: str) -> None:
    """Installs the wheels in a venv, because PYTHONPATH would not reach every test subprocess."""
    site_packages = create_venv(venv_directory)
    wheels = sorted(Path(wheel_directory).glob("*.whl"))
    run_pip("install", "--no-index", "--no-deps", "--target", site_packages, *wheels)
    (site_packages / "host.pth").write_text(
        "".join(f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
    )


def find_distributions(names: list[str]) -> list[metadata.Distribution]:
    """Returns the installed distributions among `names` and their required dependencies."""
    distributions: dict[str, metadata.Distribution] = {}
    pending = list(names)
    while pending:
        with contextlib.suppress(metadata.PackageNotFoundError):
            distribution = metadata.distribution(pending.pop())
            if distributions.setdefault(distribution.name, distribution) is distribution:
                requirements = map(Requirement, distribution.requires or [])
                pending += [r.name for r in requirements if not r.marker or r.marker.evaluate()]
    return list(distributions.values())


def isolate_packages(venv_directory: str) -> None:
    """Links only the declared packages into a new environment, which hides all others."""
    site_packages = create_venv(venv_directory)
    distributions = find_distributions(HOST_PACKAGES + KIT_PACKAGES)
    # An installed copy of the project supplies the compiled kernels, but not its dependencies.
    distributions += metadata.distributions(name="dclmdb_ext", path=site.getsitepackages())
    for distribution in distributions:
        for name in {file.parts[0] for file in distribution.files or []} - {"..", "__pycache__"}:
            with contextlib.suppress(FileExistsError):  # a namespace package, such as nvidia
                (site_packages / name).symlink_to(distribution.locate_file(name))


if __name__ == "__main__":
    commands = {"download": download_wheels, "install": install_wheels, "isolate": isolate_packages}
    commands[sys.argv[1]](*sys.argv[2:])
