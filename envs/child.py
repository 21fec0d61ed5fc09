"""The program of a pooled process: load functions and answer calls, until the parent goes.

A plain function runs on the main thread with no event loop running, so alarms and `asyncio.run` work inside it.
Coroutines overlap on the same thread. The channel is a socket of its own, which no `print` can reach.
"""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import inspect
import os
import pickle
import signal
import socket
import time
from collections.abc import Callable
from typing import Any

from offbeat.envs.protocol import TaskError

BEAT = 0.25  # seconds between signs of life, while a coroutine runs


def send(writer: asyncio.StreamWriter, *message: Any) -> None:
    data = pickle.dumps(message)
    writer.write(len(data).to_bytes(8, "little") + data)


async def receive(reader: asyncio.StreamReader) -> Any:
    size = int.from_bytes(await reader.readexactly(8), "little")
    return pickle.loads(await reader.readexactly(size))


async def tick(future: asyncio.Future[Any], timeout: float) -> float:
    """Wait a little for `future`, and give the seconds to charge to its `timeout`.

    The charge is capped, so that a neighbour which blocks the event loop cannot use up this call's time.
    """
    start = time.monotonic()
    await asyncio.wait([future], timeout=min(BEAT, timeout / 20))
    return min(time.monotonic() - start, timeout / 10)


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, TaskError) else f"{type(error).__name__}: {error}"


def _die_with_parent(lifeline: int) -> None:
    """Have the kernel kill this process group when the parent's end of the pipe closes, even if the GIL is held."""
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    else:
        signal.signal(signal.SIGIO, lambda *_: os.killpg(0, signal.SIGKILL))
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


async def _answer(writer: asyncio.StreamWriter, number: int, function: Any, args: Any, timeout: float) -> None:
    async def run() -> None:
        try:
            send(writer, number, "value", await function(*args))
        except BaseException as error:
            send(writer, number, "error", describe(error))

    task, spent = asyncio.create_task(run()), 0.0
    while spent < timeout:
        spent += await tick(task, timeout)
        if task.done():
            return
        send(writer, None, "beat", None)
    send(writer, number, "timeout", None)
    task.cancel()


def main(channel: int, lifeline: int) -> None:
    _die_with_parent(lifeline)
    os.set_inheritable(channel, False)
    loop = asyncio.new_event_loop()
    reader, writer = loop.run_until_complete(asyncio.open_connection(sock=socket.socket(fileno=channel)))
    functions: dict[int, Callable[..., Any]] = {}
    running: set[asyncio.Task[None]] = set()
    with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            number, key, args, timeout = loop.run_until_complete(receive(reader))
            try:
                if key not in functions:  # the first message under a key carries its job
                    functions[key] = args[0].load()
                    send(writer, number, "value", None)
                elif inspect.iscoroutinefunction(functions[key]):
                    task = loop.create_task(_answer(writer, number, functions[key], args, timeout))
                    running.add(task)
                    task.add_done_callback(running.discard)
                else:
                    send(writer, number, "value", functions[key](*args))
            except BaseException as error:
                send(writer, number, "error", describe(error))
    os.killpg(0, signal.SIGKILL)
