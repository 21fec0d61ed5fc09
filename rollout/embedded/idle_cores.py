"""The number of threads for an engine that may also use the cores that other processes leave idle."""

from __future__ import annotations

import math
import os
import time
from pathlib import Path

import psutil

_WINDOW = 0.1  # seconds; the kernel counts idle time in hundredths
_NOISE = 0.35  # of a core that others may use, and it still counts as idle
_QUOTAS = Path("/sys/fs/cgroup/cpu.max"), Path("/sys/fs/cgroup/cpu/cpu.cfs_quota_us")  # cgroup v2 and v1


class IdleCores:
    def __init__(self, own: int) -> None:
        self._own = self._threads = own
        self._cores = (
            sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
        )
        # Under a container's quota, the host's idle cores are not ours to take.
        limited = any(path.exists() and path.read_text().split()[0] not in ("max", "-1") for path in _QUOTAS)
        self._most = own if limited else len(self._cores)
        self._last = self._read()

    def threads(self) -> int:
        """One for each core that was idle, or ours, since the last look."""
        if time.monotonic() - self._last[0] >= _WINDOW:
            (began, before), (now, after) = self._last, self._read()
            free = math.floor((after - before) / (now - began) + _NOISE)
            self._threads, self._last = max(self._own, min(free, self._most)), (now, after)
        return self._threads

    def _read(self) -> tuple[float, float]:
        """The time, and the seconds that the cores have been idle or ours."""
        times = psutil.cpu_times(percpu=True)
        return time.monotonic(), time.process_time() + sum(
            times[core].idle for core in self._cores if core < len(times)
        )
