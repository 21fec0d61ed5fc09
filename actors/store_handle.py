"""The store, as the controller sees it. It is not restarted within a job: the next job resumes from its files."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any

from offbeat.actors.handle import Actor, ActorLost
from offbeat.actors.rpc import client
from offbeat.actors.store_actor import StoreActor
from offbeat.actors.supervisor import Role, Supervisor
from offbeat.experience.specs import Recovered, StoreSpec


class StoreHandle(Role[StoreActor]):
    kind, role = StoreActor, "store"
    kill_when_lost = False  # one that raised can still flush its journal

    def __init__(self, supervisor: Supervisor, spec: StoreSpec) -> None:
        self.client = client(StoreActor, self._send)  # its calls wait for the store to start; a failure ends the run
        self._supervisor, self._spec = supervisor, spec
        self._started = asyncio.Event()
        supervisor.tasks.spawn(supervisor.supervise(self, ["store"], supervisor.reserve("store")))

    async def start(self, actors: list[Actor[StoreActor]], incarnation: int) -> None:
        (self._actor,) = actors
        self._recovered = await self._supervisor.starting(self._actor).start(self._spec)
        self._started.set()

    def is_fatal(self, loss: ActorLost) -> bool:
        return True

    async def recovered(self) -> Recovered:
        """What the run folder held once this store had the lease. Until then an earlier store may add to it."""
        await self._started.wait()
        return self._recovered

    async def actor(self) -> Actor[StoreActor]:
        await self._started.wait()
        return self._actor

    async def flush(self, timeout: float) -> None:
        """Save the work in flight if that is still possible, however the run ends."""
        if self._started.is_set():
            with contextlib.suppress(ActorLost):
                await self._actor.client(timeout).close()

    async def _send(self, method: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return await getattr((await self.actor()).client(), method)(*args, **kwargs)
        except ActorLost as loss:
            raise self._supervisor.fatal(loss) from None
