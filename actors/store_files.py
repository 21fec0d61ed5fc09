"""The store's side of the disk. Writes go through one thread, in order, each after a check of the lease."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

import ray

from offbeat.experience.config import StoreError
from offbeat.experience.log import Log
from offbeat.experience.records import Group
from offbeat.experience.waiting import within
from offbeat.storage.lease import Lease
from offbeat.storage.paths import RunPaths
from offbeat.weight_sync.chain import Chain, Link

T = TypeVar("T")

_DISK_TIMEOUT = 1800.0  # seconds; the pulse goes on while a lost network disk holds the writing thread
_CACHED_LINKS = 2  # workers are at most about a version apart; one that is further behind reads from the disk


class Disk:
    lease: Lease

    def __init__(self, root: Path, activity: Callable[[str], AbstractContextManager[object]]) -> None:
        self._root, self._activity = root, activity
        self._thread = ThreadPoolExecutor(1, "store-disk")

    async def write(self, job: Callable[[], Any]) -> None:
        def write() -> None:
            self.lease.check()
            job()

        with self._activity("write"):
            await self.run(write)

    async def run(self, job: Callable[[], T]) -> T:
        try:
            return await within(_DISK_TIMEOUT, asyncio.get_running_loop().run_in_executor(self._thread, job))
        except OSError as error:  # TimeoutError is one
            cause = error.strerror or str(error) or f"no answer for {_DISK_TIMEOUT:g} s"
            raise StoreError(
                f"Cannot write {error.filename or self._root}: {cause}. Free some space or mend the disk; "
                "the same command then resumes the run."
            ) from None


class PolicyFiles:
    """One trained policy's log and delta chain, and what the store remembers of them."""

    def __init__(self, paths: RunPaths, disk: Disk, policies: Mapping[str, str]) -> None:
        self.log, self.chain = Log(paths.experience, policies), Chain(paths.weights)
        self.first_step = step = self.log.count()
        if not step - 1 <= self.chain.head <= step:
            raise StoreError(
                f"{paths.root}: the log has {step} steps but the weights end at version {self.chain.head}, so files "
                "are missing. Restore them from a copy, or fork a new run from a checkpoint with run.from."
            )
        self.learner = -1  # the incarnation that may publish
        self.commits: dict[int, asyncio.Task[None]] = {}
        self.recent: tuple[int, list[Group]] = (-1, [])  # the last commit, so that it need not be read back
        self._disk = disk
        self._parts: dict[Link, asyncio.Task[list[ray.ObjectRef]]] = {}

    async def groups(self, step: int) -> list[Group]:
        if self.recent[0] != step:
            self.recent = step, await self._disk.run(lambda: self.log.groups(step))
        return self.recent[1]

    async def parts(self, link: Link) -> list[ray.ObjectRef]:
        """The store owns these objects, so they outlive the learner that made them and are shared by all workers."""
        if link not in self._parts:
            self._parts[link] = asyncio.create_task(self._put_parts(link))
        task = self._parts[link]
        try:
            return await asyncio.shield(task)
        finally:
            kept = sorted(self._parts, key=lambda each: each.version)[-_CACHED_LINKS:]
            failed = task.done() and task.exception() is not None
            self._parts = {each: self._parts[each] for each in kept if not (failed and each == link)}

    async def _put_parts(self, link: Link) -> list[ray.ObjectRef]:
        return [await self._disk.run(lambda i=i: ray.put(self.chain.read(link, i))) for i in range(link.parts)]  # type: ignore[misc]

    def require(self, learner: int) -> None:
        if learner != self.learner:
            raise StoreError("A learner that has been replaced tried to publish weights, and was refused.")
