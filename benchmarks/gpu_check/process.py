"""Run parts in child processes, under a time limit. However one ends, its rows are kept and the device is free."""

from __future__ import annotations

import math
import os
import signal
import subprocess
import time
from collections.abc import Sequence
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
TIME_SPENT = "the time that the parts share is spent (--slower gives more)"


def run_parts(parts: Sequence[tuple[Part, str]], seconds: float, logs: Path, budget: float = math.inf) -> None:
    """Run these parts side by side, each by its function.

    A part that overruns its own `seconds` fails. One that the shared `budget` stops sooner counts as not run.
    """
    deadline, unfinished = time.monotonic() + min(seconds, budget), (Status.FAILED, "interrupted")
    children: dict[str, subprocess.Popen[bytes]] = {}
    try:
        for part, function in parts:
            children[part.name] = _start(part, function, logs / f"{part.name}.log")
        for child in children.values():
            with suppress(subprocess.TimeoutExpired):
                child.wait(max(0, deadline - time.monotonic()))
        overrun = f"stopped at its limit of {seconds:.0f} s (--slower gives it more)"
        unfinished = (Status.NOT_RUN, TIME_SPENT) if budget < seconds else (Status.FAILED, overrun)
    finally:
        codes = {name: _end(child) for name, child in children.items()}
        for part, _ in parts:
            if (code := codes.get(part.name)) != 0 or not part.rows():
                status, cause = unfinished if code is None else (Status.FAILED, _ending(code))
                part.add("the rest of the part", status, f"{cause}. See {part.name}.log")


def _start(part: Part, function: str, log: Path) -> subprocess.Popen[bytes]:
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))  # Offbeat need not be installed
    environment = {**os.environ, **_LOCAL, "PYTHONPATH": path}
    if not part.gpu:
        environment |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}  # at tiny sizes more threads only wait
    with log.open("w") as output:
        return subprocess.Popen(
            part.command(function),
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )


def _ending(code: int) -> str:
    if code < 0:
        return f"ended by the signal {signal.strsignal(-code)!r}"
    return f"exited with status {code}" if code else "reported nothing"


def _end(child: subprocess.Popen[bytes]) -> int | None:
    """End the child and all that it started. Returns its exit status, or None if it was still running."""
    # Both its tree and its group: Ray's processes leave the group, and orphans leave the tree.
    if (code := child.poll()) is None:
        for process in psutil.Process(child.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):  # a process that hangs in the driver cannot be killed
        child.wait(10)
    return code
