"""Waiting until something is true, for state that is changed in many places."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

T = TypeVar("T")

_TICK = 0.5  # seconds


class Watchers:
    """Whoever changes the state calls `wake`."""

    def __init__(self) -> None:
        self._waiting: dict[asyncio.Event, Callable[[], object]] = {}

    async def until(self, holds: Callable[[], object], timeout: float | None = None) -> None:
        """Also returns, quietly, at the timeout."""
        if holds():
            return
        event = asyncio.Event()
        self._waiting[event] = holds
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await event.wait()
        finally:
            del self._waiting[event]

    def wake(self) -> None:
        for event, holds in self._waiting.items():
            if not event.is_set() and holds():
                event.set()


async def first(*jobs: Coroutine[Any, Any, T] | asyncio.Future[T]) -> T:
    """The result or exception of the job that ends first; of several, the earliest given. The rest are cancelled."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def within(seconds: float, job: Awaitable[T]) -> T:
    """Like `asyncio.wait_for`, but it counts its own ticks and not the clock, so a pause of the machine is forgiven."""
    task = asyncio.ensure_future(job)
    try:
        while seconds > 0:
            if (await asyncio.wait([task], timeout=min(seconds, _TICK)))[0]:
                return task.result()
            seconds -= _TICK
        raise TimeoutError
    finally:
        if not task.cancel() and not task.cancelled():
            task.exception()  # it counts as seen, should we have been cancelled just as it failed


async def all_of(jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `gather`, but the first failure cancels the rest."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in jobs]
    except BaseExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]
