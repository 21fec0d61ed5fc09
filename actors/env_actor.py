"""The environment worker's shell, and the pool of them as a rollout worker sees it."""

from __future__ import annotations

import asyncio
import contextlib
from collections import Counter
from collections.abc import Collection
from typing import Any

from ray.exceptions import ActorDiedError, ActorUnavailableError, RayTaskError

from actors.shell import Shell
from actors.waiting import Watchers
from envs.protocol import Attempt, Feedback, Opening, Reply, Row, Score, SessionLost
from envs.task import Task
from envs.worker import EnvWorker

_RETRY_DELAY = 0.2  # seconds, for an actor that may yet answer


class EnvActor(Shell):
    async def start(self, task: Task) -> str:
        """Returns the id with which its sessions' names begin."""
        self._worker = EnvWorker(task)
        await self._worker.start()
        return self._worker.id

    async def score(self, attempt: Attempt) -> Score:
        with self._activity("score"):
            return await self._worker.score(attempt)

    async def reset(self, source: str, row: Row, seed: int) -> Opening:
        with self._activity("environment"):
            return await self._worker.reset(source, row, seed)

    async def step(self, session: str, turn: int, reply: Reply) -> Feedback:
        with self._activity("environment"):
            return await self._worker.step(session, turn, reply)

    async def cut_short(self, session: str, limit: str) -> Feedback:
        with self._activity("environment"):
            return await self._worker.cut_short(session, limit)

    async def end(self, session: str) -> None:
        await self._worker.end(session)


class EnvClient:
    """A call goes to the worker with the fewest of ours in flight, and on to another if that one dies."""

    def __init__(self) -> None:
        self.unrewarded: Collection[str] = ()  # sources that only their environment scores
        self._handles: dict[str, Any] = {}
        self._in_flight: Counter[str] = Counter()
        self._calls: Counter[str] = Counter()
        self._watchers = Watchers()

    def update(self, handles: dict[str, Any]) -> None:
        self._handles = dict(handles)
        self._calls.clear()
        self._watchers.wake()

    async def score(self, attempt: Attempt) -> Score:
        return Score(0.0) if attempt.source in self.unrewarded else await self._anywhere("score", attempt)

    async def reset(self, source: str, row: Row, seed: int) -> Opening:
        return await self._anywhere("reset", source, row, seed)

    async def step(self, session: str, turn: int, reply: Reply) -> Feedback:
        return await self._call(session.partition("/")[0], "step", session, turn, reply)

    async def cut_short(self, session: str, limit: str) -> Feedback:
        return await self._call(session.partition("/")[0], "cut_short", session, limit)

    async def end(self, session: str) -> None:
        with contextlib.suppress(SessionLost):
            await self._call(session.partition("/")[0], "end", session)

    async def _anywhere(self, method: str, *args: Any) -> Any:
        """The episode's own deadline bounds this."""
        while True:
            await self._watchers.until(lambda: self._handles)
            worker = min(self._handles, key=lambda each: (self._in_flight[each], self._calls[each]), default="")
            with contextlib.suppress(SessionLost):
                return await self._call(worker, method, *args)

    async def _call(self, worker: str, method: str, *args: Any) -> Any:
        self._in_flight[worker] += 1
        self._calls[worker] += 1
        try:
            while worker in self._handles:
                try:
                    return await getattr(self._handles[worker], method).remote(*args)
                except RayTaskError as error:
                    raise error.cause from None
                except ActorDiedError:
                    self._handles.pop(worker, None)
                except ActorUnavailableError:
                    await asyncio.sleep(_RETRY_DELAY)
            raise SessionLost(f"environment worker {worker} is gone")
        finally:
            self._in_flight[worker] -= 1
