"""The controller's handles on the store and on the pools of workers. Recovery happens behind them."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator
from typing import Any

from offbeat.actors.config import ClusterError
from offbeat.actors.env_actor import EnvActor
from offbeat.actors.rollout_actor import RolloutActor
from offbeat.actors.shell import Shell
from offbeat.actors.specs import RolloutSpec, SeatedGroup, StoreSpec
from offbeat.actors.store_actor import Opened, StoreActor
from offbeat.actors.supervisor import Lost, Member, Supervisor
from offbeat.envs.task import Task
from offbeat.errors import OffbeatError
from offbeat.experience.waiting import Watchers


class OutOfPrompts(Exception):
    """Every epoch is over, so the step that was asked for does not exist."""


def fatal(supervisor: Supervisor, loss: Lost) -> BaseException:
    """A loss that no restart follows, as the error that ends the run."""
    if isinstance(loss.error, OffbeatError):
        error = loss.error
        return getattr(error, "cause", error)  # Ray wraps what passed through a second actor
    supervisor.observer.event("lost", actor=loss.member.name, cause=str(loss), details=loss.details)
    return ClusterError(f"{loss}. events.jsonl in the run folder has the details; the same command resumes the run.")


class StoreHandle:
    """The store is never replaced within a job: its files are, by the next one."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._reservation = supervisor.reserve("store")
        self._member: Member | None = None
        self._opened = asyncio.Event()
        self._first_steps: tuple[int, ...] = ()

    async def start(self, spec: StoreSpec) -> Opened:
        with self._fatal():
            member = self._supervisor.create(StoreActor, "store", "store", self._reservation)
            await self._supervisor.arrival(member, self._reservation)
            opened = await self._supervisor.starting(member, "start", spec)
        self._member, self._first_steps = member, opened.steps
        self._opened.set()
        self._supervisor.spawn(self._watch(member))
        return opened

    async def take(self, step: int, lane: int) -> AsyncIterator[SeatedGroup]:
        """The step's groups, as they finish."""
        while True:
            taken = await self.call("take", step, lane)
            for group in taken.groups:
                yield group
            if taken.exhausted:
                raise OutOfPrompts
            if taken.closed:
                return

    async def first_step(self, lane: int) -> int:
        """The first that the log did not have once this store held the lease. Until then an old one may add to it."""
        await self._opened.wait()
        return self._first_steps[lane]

    async def actor(self) -> Any:
        await self._opened.wait()
        assert self._member is not None
        return self._member.handle

    async def call(self, method: str, *args: Any) -> Any:
        await self._opened.wait()
        assert self._member is not None
        with self._fatal():
            return await self._member.call(method, *args)

    async def flush(self, timeout: float) -> None:
        """On the way out, whatever the reason."""
        if self._member is not None:
            with contextlib.suppress(Lost, TimeoutError):
                await asyncio.wait_for(self._member.call("close"), timeout)

    async def _watch(self, member: Member) -> None:
        with self._fatal():
            await self._supervisor.watch(member)

    @contextlib.contextmanager
    def _fatal(self) -> Any:
        try:
            yield
        except Lost as loss:
            raise fatal(self._supervisor, loss) from None


class _Pool:
    """Interchangeable workers. Each slot keeps one alive; slots beyond the minimum fill when there is room."""

    shell: type[Shell]
    role: str

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._demand = supervisor.demands[self.role]
        self._live: dict[str, Member] = {}
        self._placed: set[int] = set()
        self._watchers = Watchers()
        self._proven = False  # one has started, so a failure to start is not the recipe's fault
        for slot in range(self._demand.fewest):
            supervisor.spawn(self._keep(slot, supervisor.reserve(self.role)))

    async def ready(self) -> None:
        await self._watchers.until(lambda: len(self._live) >= self._demand.fewest)

    def grow(self) -> None:
        """Ask for the optional workers. This waits until all other roles have their room."""
        for slot in range(self._demand.fewest, self._demand.most):
            self._supervisor.spawn(self._keep(slot, self._supervisor.reserve(self.role)))

    async def _keep(self, slot: int, reservation: Any) -> None:
        supervisor = self._supervisor
        for life in itertools.count():
            name = f"{self.role}-{slot}" + (f".{life}" if life else "")
            member = supervisor.create(self.shell, self.role, name, reservation)
            try:
                await supervisor.arrival(member, reservation, patient=self._enough)
                self._placed.add(slot)
                await self._start(member)
                self._proven, self._live[name] = True, member
                self._watchers.wake()
                await supervisor.watch(member)
            except Lost as loss:
                self._placed.discard(slot)
                self._live.pop(name, None)
                supervisor.kill(member)
                await self._remove(member)
                if loss.error is not None and not self._proven:
                    raise fatal(supervisor, loss) from None
                await supervisor.spend(loss)

    def _enough(self) -> bool:
        return len(self._placed) >= self._demand.fewest

    async def _start(self, member: Member) -> None:
        raise NotImplementedError

    async def _remove(self, member: Member) -> None:
        raise NotImplementedError


class EnvPool(_Pool):
    shell, role = EnvActor, "env"

    def __init__(self, supervisor: Supervisor, task: Task) -> None:
        self._task = task
        self._workers: dict[str, Member] = {}  # by the id that begins its sessions' names
        self._callers: dict[str, Member] = {}
        super().__init__(supervisor)

    def subscribe(self, caller: Member) -> None:
        self._callers[caller.name] = caller
        caller.handle.set_environments.remote({key: member.handle for key, member in self._workers.items()})

    def unsubscribe(self, caller: Member) -> None:
        self._callers.pop(caller.name, None)

    async def _start(self, member: Member) -> None:
        self._workers[await self._supervisor.starting(member, "start", self._task)] = member
        self._tell_callers()

    async def _remove(self, member: Member) -> None:
        self._workers = {key: each for key, each in self._workers.items() if each is not member}
        self._tell_callers()

    def _tell_callers(self) -> None:
        for caller in list(self._callers.values()):
            self.subscribe(caller)


class RolloutPool(_Pool):
    shell, role = RolloutActor, "rollout"

    def __init__(self, supervisor: Supervisor, spec: RolloutSpec, store: StoreHandle, environments: EnvPool) -> None:
        self._foreign = any(engine.foreign for engine in spec.engines)
        self.role = "foreign" if self._foreign else "rollout"
        self._spec, self._store, self._environments = spec, store, environments
        self._engines: set[str] = set()
        super().__init__(supervisor)

    def adopt(self, version: int, lane: int) -> None:
        """Announce a published version. Workers fetch it while they sample, and episodes in flight carry on."""
        self._supervisor.spawn(self._store.call("announce", version, lane))

    async def _start(self, member: Member) -> None:
        arguments = self._spec, await self._store.actor(), self._demand.threads, self._demand.gpus
        engine = await self._supervisor.starting(member, "start", *arguments)
        if engine not in self._engines:
            self._engines.add(engine)
            message = f"{'Foreign engine' if self._foreign else 'Engine'}: {engine}"
            self._supervisor.observer.event("engine", message, engine=engine, gpus=self._demand.gpus)
        self._environments.subscribe(member)
        await self._store.call("join", member.name, self._spec.config.concurrency, self._foreign)
        await self._supervisor.starting(member, "serve")

    async def _remove(self, member: Member) -> None:
        self._environments.unsubscribe(member)
        await self._store.call("leave", member.name)
