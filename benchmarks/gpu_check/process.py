"""Run a part in a child process, under a time limit. However it ends, its rows are kept and the device is free."""

from __future__ import annotations

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.gpu_check.part import ROOT, Part
from benchmarks.gpu_check.table import Status

# Ray, vLLM and the ranks stay on this machine and report nothing.
_LOCAL = {
    "RAY_ADDRESS": "local",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NCCL_SOCKET_IFNAME": "lo",
}


def run_part(part: Part, function: str, seconds: float, log: Path) -> None:
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))  # Offbeat need not be installed
    environment = {**os.environ, **_LOCAL, "PYTHONPATH": path}
    if not part.gpu:
        environment |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}  # at tiny sizes more threads only wait
    with log.open("w") as output:
        child = subprocess.Popen(
            part.command(function),
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    fault = None
    try:
        if code := child.wait(seconds):
            fault = f"ended by {signal.strsignal(-code)!r}" if code < 0 else f"exited with status {code}"
        elif not part.rows():
            fault = "reported nothing"
    except subprocess.TimeoutExpired:
        fault = f"stopped at its limit of {seconds:.0f} s (--slower gives it more)"
    except KeyboardInterrupt:
        fault = "interrupted"
        raise
    finally:
        _end(child)
        if fault:
            part.add("the rest of the part", Status.FAILED, f"{fault}. See {log.name}")


def _end(child: subprocess.Popen[bytes]) -> None:
    """The child and all that it started. Ray's processes leave its group, and orphans leave its tree."""
    if child.returncode is None:
        for process in psutil.Process(child.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):  # a process that hangs in the driver cannot be killed
        child.wait(10)
