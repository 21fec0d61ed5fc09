"""Subprocesses for code that may hang or crash. A fault costs only the call that caused it.

A plain function has a process to itself while it runs. Coroutines share one; if it dies or freezes under several
calls, each is made again alone, which finds the culprit. A call's clock starts when a process that has already loaded
its function receives it.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, Protocol

from offbeat.envs.child import BEAT, receive, send, tick

LOAD_TIMEOUT = 300.0  # a user's file may load a model as it is imported
STALLED = 4 * BEAT  # a shared process that is silent for so long gets no new work
CROWDED = 128  # calls and sessions in a shared process, before another is started
_BOOT = "import sys; sys.path[:] = sys.argv[3:]; from offbeat.envs.child import main; main(*map(int, sys.argv[1:3]))"


class Job(Protocol):
    """Something picklable that gives a function, once in each process."""

    def load(self) -> Callable[..., Any]: ...


class Failed(Exception):
    """The function raised. The message is one line, already placed in the user's file."""


class Fault(Exception):
    """The call hung, or its process died. The message completes a sentence that starts with the function's name."""


class Lost(Fault):
    """The process ended, and this call may not have been the cause."""


class Process:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        lifeline, self._lifeline = os.pipe()
        passed = (theirs.fileno(), lifeline)
        try:
            # Prints go to standard error: standard output may be carrying a command's results.
            self._popen = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOT, *map(str, passed), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=passed,
                start_new_session=True,
            )
        except OSError:
            ours.close()
            os.close(self._lifeline)
            raise
        finally:
            theirs.close()
            os.close(lifeline)
        self.pid = self._popen.pid
        self.alive = True
        self.retired = False  # a hung thread may be left in it, so it ends once nobody holds it
        self.holders = 0
        self._numbers = itertools.count()
        self._pending: dict[int, asyncio.Future[tuple[str, Any]]] = {}
        self._loads: dict[int, tuple[Job, asyncio.Task[Any]]] = {}
        self._heard = time.monotonic()
        self._streams = asyncio.create_task(asyncio.open_connection(sock=ours))
        self.ended = asyncio.create_task(self._listen())

    @property
    def _loading(self) -> bool:
        return any(not task.done() for _, task in self._loads.values())

    @property
    def stalled(self) -> bool:
        return bool(self._pending) and not self._loading and time.monotonic() - self._heard > STALLED

    async def load(self, job: Job) -> None:
        if id(job) not in self._loads:  # the job is kept, so that its id is never reused
            self._loads[id(job)] = job, asyncio.create_task(self._request(id(job), (job,), LOAD_TIMEOUT, load=True))
        try:
            await asyncio.shield(self._loads[id(job)][1])
        except Failed:
            self.retired = True  # the next call tries the import afresh
            raise

    async def call(self, job: Job, *args: Any, timeout: float) -> Any:
        await self.load(job)
        return await self._request(id(job), args, timeout)

    def release(self) -> None:
        self.holders -= 1
        if self.retired and not self.holders:
            self.kill()

    def kill(self, cause: str = "was stopped with its process") -> None:
        if self.alive:
            self._signal()
            self._fail(cause)

    def _signal(self) -> None:
        self.alive = False
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def _fail(self, cause: str) -> None:
        kind = "fault" if len(self._pending) == 1 else "lost"
        for future in self._pending.values():
            if not future.done():
                future.set_result((kind, cause))

    async def _request(self, key: int, args: tuple[Any, ...], timeout: float, load: bool = False) -> Any:
        _, writer = await asyncio.shield(self._streams)
        if not self.alive:
            raise Lost("lost its process")
        if not self._pending:
            self._heard = time.monotonic()
        number = next(self._numbers)
        future = self._pending[number] = asyncio.get_running_loop().create_future()
        late = f"did not {'load' if load else 'finish'} within {timeout:g} s"
        try:
            send(writer, number, key, args, timeout)
            silence = 0.0
            while not future.done():
                heard = self._heard
                waited = await tick(future, timeout)
                silence = 0.0 if self._heard != heard or (self._loading and not load) else silence + waited
                if silence >= timeout:
                    self.kill(late)
        finally:
            del self._pending[number]
        kind, value = future.result()
        if kind == "value":
            return value
        raise Fault(late) if kind == "timeout" else {"error": Failed, "fault": Fault, "lost": Lost}[kind](value)

    async def _listen(self) -> None:
        reader, writer = await self._streams
        try:
            with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    number, kind, value = await receive(reader)
                    self._heard = time.monotonic()
                    self.retired |= kind == "timeout"
                    if number in self._pending and not self._pending[number].done():
                        self._pending[number].set_result((kind, value))
        finally:
            self._signal()
            writer.close()
            os.close(self._lifeline)
            while (status := self._popen.poll()) is None:
                await asyncio.sleep(0.005)
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            self._fail(f"ended its process ({how})")


class Pool:
    """Up to `size` processes for calls made alone, and as many that are shared. None starts before it is needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._slots = asyncio.Semaphore(size)
        self._idle: list[Process] = []
        self._shared: list[Process] = []
        self._all: set[Process] = set()
        self._closed = False

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._all if process.alive]

    async def warm(self, job: Job, shared: bool = False) -> None:
        if not shared and not self._idle:
            self._idle.append(self._start())
        process = self.hold() if shared else self._idle[-1]
        try:
            await process.load(job)
        finally:
            if shared:
                process.release()

    def hold(self) -> Process:
        """A shared process, which is not replaced for being retired until it is released."""
        self._shared = [process for process in self._shared if process.alive and not process.retired]
        best = min(self._shared, key=lambda process: (process.stalled, process.holders), default=None)
        if best is None or ((best.stalled or best.holders >= CROWDED) and len(self._shared) < self.size):
            self._shared.append(best := self._start())
        best.holders += 1
        return best

    async def call(self, job: Job, *args: Any, timeout: float, shared: bool = False) -> Any:
        """What the job's function returns, or Failed or Fault. Only a coroutine function may be `shared`."""
        if shared:
            process = self.hold()
            try:
                with contextlib.suppress(Lost):
                    return await process.call(job, *args, timeout=timeout)
            finally:
                process.release()
        async with self._slots:
            self._idle = [process for process in self._idle if process.alive]
            process = self._idle.pop() if self._idle else self._start()
            try:
                return await process.call(job, *args, timeout=timeout)
            except (Fault, asyncio.CancelledError):
                process.retired = True
                raise
            finally:
                if process.retired:
                    process.kill()
                else:
                    self._idle.append(process)

    async def close(self) -> None:
        self._closed = True
        for process in self._all:
            process.kill()
        await asyncio.gather(*(process.ended for process in self._all))

    def _start(self) -> Process:
        if self._closed:
            raise Fault("was stopped, because its worker is closing")
        try:
            process = Process()
        except OSError as error:
            raise Fault(f"got no process to run in ({error})") from None
        self._all.add(process)
        process.ended.add_done_callback(lambda _: self._all.discard(process))
        return process
