"""The head of the table: versions and the device."""

from __future__ import annotations

import platform
import subprocess
from importlib import metadata
from importlib.util import find_spec

import psutil
import torch

from benchmarks.gpu_check.part import ROOT, Part
from benchmarks.gpu_check.table import Status

_PACKAGES = ("transformers", "peft", "triton", "pyarrow", "ray", "vllm")


def run(part: Part) -> None:
    commit = _output("git", "describe", "--always", "--dirty")
    versions = [f"Offbeat {commit}", f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    part.add("versions", Status.MEASURED, ", ".join([*versions, *map(_version, _PACKAGES)]))
    memory = psutil.virtual_memory().total / 2**30
    part.add("host", Status.MEASURED, f"{platform.platform()}, {psutil.cpu_count()} cores, {memory:.0f} GiB")
    if not part.gpu:
        part.add("device", Status.MEASURED, "cpu, at tiny sizes: the figures say nothing about a GPU")
    elif not torch.cuda.is_available():
        part.add("device", Status.FAILED, "torch sees no CUDA device. Check the driver, or run with DEVICE=cpu.")
    else:
        card = torch.cuda.get_device_properties(0)
        free, total = (size / 2**30 for size in torch.cuda.mem_get_info())
        driver = _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
        part.add(
            "device",
            Status.MEASURED,
            f"{card.name} (the first of {torch.cuda.device_count()}), sm_{card.major}{card.minor}, "
            f"{free:.0f} of {total:.0f} GiB free, driver {driver}, CUDA {torch.version.cuda}, "
            f"cuDNN {torch.backends.cudnn.version()}, NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}",
        )


def _version(package: str) -> str:
    if find_spec(package) is None:
        return f"no {package}"
    return f"{package} {next((found.version for found in metadata.distributions(name=package)), 'unknown')}"


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=10).stdout.split()[0]
    except (OSError, IndexError, subprocess.TimeoutExpired):
        return "unknown"
