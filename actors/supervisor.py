"""Starting actors, noticing their end, and deciding whether the run goes on.

Every wait in the controller runs under `Supervisor.run`, so it ends when any role fails for good.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
import uuid
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol, TypeVar

import ray
from ray.exceptions import ActorUnavailableError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from offbeat.actors.config import ClusterConfig, ClusterError
from offbeat.actors.layout import Amounts, Demand, describe, misfit
from offbeat.actors.shell import PULSE_INTERVAL, Pulse, Shell, Whereabouts
from offbeat.experience.waiting import first, within
from offbeat.storage.paths import POLICY

T = TypeVar("T")

_REMINDER = 10.0  # seconds between lines that say what the run is waiting for
_CONCURRENCY = 100_000  # calls in one actor; polls and episodes that wait must never crowd out its pulse
_GROUP_LABEL = "ray.io/node-group"  # KubeRay and `ray up` put this on their nodes; Ray has no surer sign of scaling


class Observer(Protocol):
    def event(self, kind: str, message: str | None = None, policy: str = POLICY, **fields: Any) -> None:
        """Something happened. A `message` is for the user."""

    def pulse(self, role: str, actor: str, pulse: Pulse) -> None: ...


@dataclass
class Member:
    name: str
    role: str
    handle: Any
    where: Whereabouts | None = None

    async def call(self, method: str, *args: Any) -> Any:
        try:
            return await getattr(self.handle, method).remote(*args)
        except RayTaskError as error:
            raise Lost(self, f"raised {type(error.cause).__name__}: {error.cause}", error.cause, str(error)) from None
        except RayError as error:
            raise Lost(self, _death(error)) from None


class Lost(Exception):
    """An actor died, froze or raised."""

    def __init__(
        self, member: Member, cause: str, error: BaseException | None = None, details: str | None = None
    ) -> None:
        super().__init__(f"{member.name} {cause}")
        self.member, self.error, self.details = member, error, details


def _death(error: RayError) -> str:
    text = " ".join(str(error).split())
    if "Worker unexpectedly exits" in text or isinstance(error, ActorUnavailableError):
        return "died (it was killed or crashed, perhaps for lack of memory)"
    return f"died ({text[-300:]})"


def nodes() -> list[Amounts]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


class Supervisor:
    def __init__(self, config: ClusterConfig, demands: dict[str, Demand], observer: Observer) -> None:
        self.config, self.demands, self.observer = config, demands, observer
        self.restarts = 0
        self._first_loss: Lost | None = None
        self._failure: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._namespace = f"offbeat-{uuid.uuid4().hex[:8]}"
        self._tasks: set[asyncio.Task[Any]] = set()
        self._members: dict[str, Member] = {}
        self._reservations: list[Any] = []
        self._reminded = 0.0

    async def run(self, job: Coroutine[Any, Any, T]) -> T:
        return await first(asyncio.shield(self._failure), job)

    def spawn(self, job: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """A background task whose failure ends the run."""

        def ended(task: asyncio.Task[Any]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()) and not self._failure.done():
                self._failure.set_exception(error)
                self._failure.exception()  # it counts as seen, should the run be ending for another reason

        task = asyncio.create_task(job)
        self._tasks.add(task)
        task.add_done_callback(ended)
        return task

    async def stop_tasks(self) -> None:
        tasks = list(self._tasks)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def release(self) -> None:
        """Leave nothing running and nothing reserved."""
        for member in list(self._members.values()):
            self.kill(member)
        for reservation in self._reservations:
            ray.util.remove_placement_group(reservation)

    # Placement

    def check_fit(self) -> None:
        demands, present = list(self.demands.values()), nodes()
        autoscaling = self.config.autoscaling
        if autoscaling is None:
            autoscaling = any(node.get("Labels", {}).get(_GROUP_LABEL) for node in ray.nodes())
        if (why := misfit(demands, present)) and not autoscaling:
            raise ClusterError(
                f"The layout does not fit this cluster: {why}. {describe(demands, present)} Lower the role's workers, "
                "cpus, gpus or resources, or add nodes. To wait for nodes, set cluster.autoscaling=true."
            )

    def reserve(self, role: str, count: int = 1) -> Any:
        """Room for `count` actors, granted together and kept through their restarts. None if they ask for nothing."""
        if not (amounts := self.demands[role].amounts):
            return None
        self._reservations.append(ray.util.placement_group([amounts] * count, strategy="PACK"))
        return self._reservations[-1]

    def create(
        self, shell: type[Shell], role: str, name: str, reservation: Any, index: int = 0, sharers: int = 1
    ) -> Member:
        """Several `sharers` each take a part of the same room, and so are given the same devices."""
        amounts = {key: int(1e4 * amount / sharers + 1e-6) / 1e4 for key, amount in self.demands[role].amounts.items()}
        strategy: Any = "SPREAD"
        if reservation is not None:
            strategy = PlacementGroupSchedulingStrategy(reservation, index)
        elif role == "store":  # the controller's node sees the run folder, and the run ends with that node anyway
            strategy = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        options = {"num_cpus": amounts.pop("CPU", 0), "num_gpus": amounts.pop("GPU", 0), "resources": amounts}
        options["enable_task_events"] = False  # Ray's head would keep a record of every poll and pulse
        actor = ray.remote(shell).options(
            name=name, namespace=self._namespace, scheduling_strategy=strategy, max_concurrency=_CONCURRENCY, **options
        )
        member = self._members[name] = Member(name, role, actor.remote(name))
        return member

    async def arrival(self, member: Member, reservation: Any, patient: Callable[[], bool] = bool) -> None:
        """Wait until the actor's process runs. The deadline for room does not run while `patient()` holds."""
        where = member.where = await first(member.call("whereabouts"), self._await_room(member, reservation, patient))
        self.observer.event("started", actor=member.name, role=member.role, **vars(where))

    async def _await_room(self, member: Member, reservation: Any, patient: Callable[[], bool]) -> NoReturn:
        since = placed = time.monotonic()
        while True:
            await asyncio.sleep(1)
            now = time.monotonic()
            if reservation is None or ray.util.placement_group_table(reservation)["state"] == "CREATED":
                since = now
                if now - placed > self.config.start_timeout:
                    raise Lost(member, "did not start within cluster.start_timeout")
                continue
            placed, since = now, now if patient() else since
            if patient():
                continue
            layout, left = describe(list(self.demands.values()), nodes()), self.config.wait_timeout - (now - since)
            if left <= 0:
                why = misfit(list(self.demands.values()), nodes())
                cause = f"It does not fit these nodes: {why}." if why else "Other jobs may hold these."
                raise ClusterError(
                    f"No room for {member.name} after {self.config.wait_timeout:g} s. {layout} {cause} "
                    "Free or add resources, ask for fewer, or raise cluster.wait_timeout."
                )
            if now - self._reminded >= _REMINDER and now - since >= 2:
                self._reminded = now
                self.observer.event("waiting", f"Waiting up to {left:.0f} s more for room for {member.name}. {layout}")

    # Life and death

    async def starting(self, member: Member, method: str, *args: Any) -> Any:
        """A call that may load a model, during which the pulse may go unanswered."""
        try:
            return await within(self.config.start_timeout, member.call(method, *args))
        except TimeoutError:
            raise Lost(member, "did not start within cluster.start_timeout") from None

    async def watch(self, member: Member) -> NoReturn:
        """Raises Lost when the actor dies, raises or falls silent."""
        while True:
            await self.feel(member)

    async def feel(self, member: Member) -> None:
        """Take one pulse, which only an actor that is alive now can give."""
        timeout = self.config.heartbeat_timeout
        try:
            pulse = await within(timeout + PULSE_INTERVAL, member.call("pulse"))
        except TimeoutError:
            raise Lost(member, f"froze: it gave no sign of life for {timeout:g} s") from None
        self.observer.pulse(member.role, member.name, pulse)

    def kill(self, member: Member) -> None:
        if self._members.pop(member.name, None):
            with contextlib.suppress(RayError):
                ray.kill(member.handle)

    async def spend(self, loss: Lost) -> None:
        """Account for a restart, or raise if the budget is spent."""
        node_lost = await self._node_lost(loss)
        fields: dict[str, Any] = {
            "actor": loss.member.name,
            "role": loss.member.role,
            "cause": str(loss),
            "details": loss.details,
        }
        if node_lost:
            self.observer.event(
                "lost", f"{loss.member.name} was lost with its node. Replacing it.", node_lost=True, **fields
            )
            return
        self._first_loss = self._first_loss or loss
        self.restarts += 1
        if self.restarts > self.config.max_restarts:
            self.observer.event("lost", **fields)
            raise ClusterError(
                f"Gave up after {self.config.max_restarts} restarts. The first cause: {self._first_loss}. "
                "events.jsonl in the run folder has the details. Mend that, or raise cluster.max_restarts; "
                "the same command resumes the run."
            )
        self.observer.event("lost", f"{loss}. Restart {self.restarts} of {self.config.max_restarts}.", **fields)

    async def _node_lost(self, loss: Lost) -> bool:
        """A node's processes are seen to die before Ray declares the node dead, so the node itself is asked."""
        where = loss.member.where
        if loss.error is not None:
            return False
        if where is None:
            return "node" in str(loss).lower() and "died" in str(loss)
        node = next((node for node in ray.nodes() if node["NodeID"] == where.node_id), None)
        if node is None or not node["Alive"]:
            return True
        try:
            async with asyncio.timeout(5):
                _, line = await asyncio.open_connection(node["NodeManagerAddress"], node["NodeManagerPort"])
        except (OSError, TimeoutError):
            return True
        line.close()
        return False
