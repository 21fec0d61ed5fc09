"""The environment worker's shell, and the pool of them as a rollout worker sees it."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import secrets
from collections import Counter
from collections.abc import Collection
from typing import Any

from ray.exceptions import ActorDiedError, ActorUnavailableError, RayTaskError

from offbeat.actors.shell import Shell, collect_seldom
from offbeat.envs.protocol import Attempt, Feedback, Opening, Row, Score, SessionLost
from offbeat.envs.task import Task
from offbeat.envs.worker import EnvWorker
from offbeat.experience.waiting import Watchers
from offbeat.models.messages import Reply

_RETRY_DELAY = 0.2  # seconds, for an actor that may yet answer
_SPACING = 0.03  # seconds, at least, between Ray calls to one worker, which cost more than what they carry

Call = tuple[int, str, tuple[Any, ...]]  # its number, the method and the arguments


class EnvActor(Shell):
    async def start(self, task: Task) -> str:
        """Returns the id with which its sessions' names begin."""
        collect_seldom()
        self._worker = EnvWorker(task)
        self._asked: dict[str, dict[int, asyncio.Task[Any]]] = {}  # by caller and number, until it is answered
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

    async def exchange(self, caller: str, calls: list[Call]) -> dict[int, Any]:
        """Start these calls. Returns once any of the caller's has ended, with each such one's value or exception."""
        own = self._asked.setdefault(caller, {})
        own.update((number, asyncio.create_task(getattr(self, method)(*args))) for number, method, args in calls)
        if own:
            await asyncio.wait(own.values(), return_when=asyncio.FIRST_COMPLETED)
        ended = {number: own.pop(number) for number in list(own) if own[number].done()}
        return {number: task.exception() or task.result() for number, task in ended.items()}


class _Line:
    """Calls to one worker share Ray calls. A lone one goes at once, and a slow one holds no other up."""

    def __init__(self, handle: Any) -> None:
        self._handle, self._name, self._numbers = handle, secrets.token_hex(8), itertools.count()
        self._unsent: list[Call] = []
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._exchanges: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._earliest = 0.0

    def call(self, method: str, *args: Any) -> asyncio.Future[Any]:
        number = next(self._numbers)
        self._unsent.append((number, method, args))
        self._answers[number] = asyncio.get_running_loop().create_future()
        self._send_soon()
        return self._answers[number]

    def _send_soon(self) -> None:
        if self._timer is None and (self._unsent or (self._answers and not self._exchanges)):
            self._timer = asyncio.get_running_loop().call_at(self._earliest, self._send)

    def _send(self) -> None:
        self._timer, self._earliest = None, asyncio.get_running_loop().time() + _SPACING
        calls, self._unsent = self._unsent, []
        self._exchanges.add(asyncio.create_task(self._exchange(calls)))

    async def _exchange(self, calls: list[Call]) -> None:
        try:
            answers = await self._handle.exchange.remote(self._name, calls)
        except Exception as error:  # any answer may have been lost with it
            answers, self._unsent = dict.fromkeys(self._answers, error), []
        for number, answer in answers.items():
            if (future := self._answers.pop(number, None)) is not None and not future.done():
                (future.set_exception if isinstance(answer, BaseException) else future.set_result)(answer)
        self._exchanges.discard(asyncio.current_task())
        self._send_soon()


class EnvClient:
    """A call goes to the worker with the fewest of ours in flight, and on to another if that one dies."""

    def __init__(self) -> None:
        self.unrewarded: Collection[str] = ()  # sources that only their environment scores
        self._handles: dict[str, _Line] = {}
        self._in_flight: Counter[str] = Counter()
        self._calls: Counter[str] = Counter()
        self._watchers = Watchers()

    def update(self, handles: dict[str, Any]) -> None:
        self._handles = {key: self._handles.get(key) or _Line(handle) for key, handle in handles.items()}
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
                    return await self._handles[worker].call(method, *args)
                except RayTaskError as error:
                    raise error.cause from None
                except ActorDiedError:
                    self._handles.pop(worker, None)
                except ActorUnavailableError:
                    await asyncio.sleep(_RETRY_DELAY)
            raise SessionLost(f"environment worker {worker} is gone")
        finally:
            self._in_flight[worker] -= 1
