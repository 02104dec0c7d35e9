"""Selects the GPU architectures to compile for. setup.py runs it, so it must not import torch."""

import re
import shutil
import subprocess

MIN_CAPABILITY = 75  # compute capability 7.5


def detect_gpu_capabilities() -> list[int]:
    """Returns the distinct compute capabilities of this machine's GPUs, such as 86 for 8.6."""
    if not (nvidia_smi := shutil.which("nvidia-smi")):
        return []
    command = [nvidia_smi, "--query-gpu=compute_cap", "--format=csv,noheader"]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    versions = re.findall(r"^(\d+)\.(\d)\s*$", output, re.MULTILINE)
    return sorted({int(major + minor) for major, minor in versions})


def list_supported_capabilities(nvcc: str) -> list[int]:
    """Returns the capabilities from MIN_CAPABILITY up that `nvcc` compiles for, ascending."""
    output = subprocess.run([nvcc, "--list-gpu-code"], capture_output=True, text=True).stdout
    capabilities = {int(number) for number in re.findall(r"sm_(\d+)", output)}
    return sorted(capability for capability in capabilities if capability >= MIN_CAPABILITY)


def parse_architecture_list(text: str) -> list[str]:
    """Converts a value of TORCH_CUDA_ARCH_LIST to entries of CMAKE_CUDA_ARCHITECTURES.

    Raises:
        ValueError: An entry is not of the form 8.6 or 9.0+PTX.
    """
    architectures = []
    for entry in re.findall(r"[^\s;,]+", text):
        if not (match := re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)):
            raise ValueError(
                f"TORCH_CUDA_ARCH_LIST takes entries such as 8.6 or 9.0+PTX, got {entry!r}"
            )
        architectures.append(f"{match[1]}{match[2]}-real")
        if match[3]:
            architectures.append(f"{match[1]}{match[2]}-virtual")
    return architectures


def select_architectures(capabilities: list[int], supported: list[int]) -> list[str]:
    """Returns the entries of CMAKE_CUDA_ARCHITECTURES that cover some GPUs.

    The highest entry is also compiled to PTX, which the driver compiles for any newer GPU.

    Args:
        capabilities: The GPUs' compute capabilities.
        supported: The capabilities that nvcc compiles for.

    Raises:
        ValueError: Every GPU is older than all supported capabilities.
    """
    nearest = (max((x for x in supported if x <= gpu), default=0) for gpu in capabilities)
    if not (selected := sorted(set(nearest) - {0})):
        raise ValueError(
            f"the GPUs have the compute capabilities {capabilities}, but the kernels need at least "
            f"{MIN_CAPABILITY} and nvcc supports {supported}"
        )
    return [*(f"{capability}-real" for capability in selected), f"{selected[-1]}-virtual"]
