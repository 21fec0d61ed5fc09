"""The lock by which learners that share devices take turns on them.

A learner holds it only while it computes. Its state stays on the devices until another one's turn, so one that
is asked twice in a row is not swapped.
"""

from __future__ import annotations

import asyncio
from typing import Protocol


class Swappable(Protocol):
    async def swap_out(self) -> None:
        """Move its state to host memory. Never raises: if that fails, its processes are ended."""

    async def swap_in(self) -> None: ...


class DeviceLock:
    def __init__(self) -> None:
        self._lock = asyncio.Lock()  # first come, first served
        self._holder: Swappable | None = None
        self._resident: Swappable | None = None
        self._whole = False  # whether all of the resident's state is there; a swap may be cancelled half-way

    async def acquire(self, learner: Swappable) -> None:
        if self._holder is learner:
            return
        await self._lock.acquire()
        self._holder = learner
        if self._resident is not learner:
            self._whole = False
            if self._resident is not None:
                await self._resident.swap_out()
            self._resident = learner
        if not self._whole:
            await learner.swap_in()
            self._whole = True

    def release(self, learner: Swappable, gone: bool = False) -> None:
        """Release the lock if this learner holds it. `gone` says that it has nothing left on the devices."""
        if gone and self._resident is learner:
            self._resident = None
        if self._holder is learner:
            self._holder = None
            self._lock.release()
