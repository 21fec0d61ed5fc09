"""What every actor has: a name and a state for the dashboard, a pulse for its supervisor, and a record of its work."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import importlib
import os
import sys
import time
from collections import Counter
from collections.abc import Coroutine, Iterator
from dataclasses import dataclass
from typing import Any

import ray

PULSE_INTERVAL = 0.5  # seconds
_YOUNG_OBJECTS = 20_000  # that outlive their making, between two searches for cycles
_GAP = 0.02  # seconds; stretches of the same work that lie closer than this are one


@dataclass
class Stretch:
    activity: str
    start: float  # seconds since the epoch
    end: float


@dataclass(frozen=True)
class Pulse:
    start: float
    end: float
    stretches: list[Stretch]  # what the actor did between the two


@dataclass(frozen=True)
class Whereabouts:
    node_id: str
    address: str
    pid: int


def import_models() -> None:
    """Import torch and transformers. Collecting garbage meanwhile, and searching them ever after, would find none."""
    if "torch" not in sys.modules:  # later, it could freeze a model that is to be freed
        gc.disable()
        try:
            importlib.import_module("transformers.modeling_layers")
            gc.freeze()
        finally:
            gc.enable()


def collect_seldom() -> None:
    """For a process that handles episodes: many small objects, which Python would keep searching for cycles."""
    if "torch" not in sys.modules:  # as in `import_models`
        gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)


class Shell:
    def __init__(self, name: str) -> None:
        self.name = name
        self._failure: BaseException | None = None
        self._failed = asyncio.Event()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._depth: Counter[str] = Counter()
        self._open: dict[str, float] = {}
        self._stretches: list[Stretch] = []
        self._last_pulse = time.time()
        # Ray would overwrite our title with the name of each call, which is nearly always `pulse`.
        ray._private.worker._changeproctitle = lambda *_: contextlib.nullcontext()

    def __repr__(self) -> str:
        return f"offbeat {self.name}"

    async def whereabouts(self) -> Whereabouts:
        self._title("starting")
        return Whereabouts(ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address(), os.getpid())

    async def pulse(self) -> Pulse:
        """Answers after a short while, or raises at once what a background task raised."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._failed.wait(), PULSE_INTERVAL)
        if self._failure is not None:
            raise self._failure
        self._title(", ".join(sorted(self._open)) or "idle")
        start, now = self._last_pulse, time.time()
        for activity, since in self._open.items():
            self._note(activity, since, now)
        stretches, self._stretches = self._stretches, []
        self._open, self._last_pulse = dict.fromkeys(self._open, now), now
        return Pulse(start, now, stretches)

    @contextlib.contextmanager
    def _activity(self, name: str) -> Iterator[None]:
        """Uses that overlap count once."""
        self._depth[name] += 1
        self._open.setdefault(name, time.time())
        try:
            yield
        finally:
            self._depth[name] -= 1
            if not self._depth[name]:
                self._note(name, self._open.pop(name), time.time())

    def _note(self, activity: str, start: float, end: float) -> None:
        last = self._stretches[-1] if self._stretches else None
        if last and last.activity == activity and start - last.end < _GAP:
            last.end = end
        else:
            self._stretches.append(Stretch(activity, start, end))

    def _background(self, job: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        def ended(task: asyncio.Task[Any]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._fail(error)

        task = asyncio.create_task(job)
        self._tasks.add(task)
        task.add_done_callback(ended)
        return task

    def _fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self._failed.set()

    def _title(self, state: str) -> None:
        # Ray reads `__repr__` once, but the dashboard's list of workers shows their process titles as they change.
        # A title is also a label of Ray's own metrics, so it holds no count: each one would start new series.
        ray._raylet.setproctitle(f"ray::{self!r}: {state}")
