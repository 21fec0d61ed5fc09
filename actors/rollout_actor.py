"""The rollout worker's shell: an engine, the episode loop, and their lines to the store and the environments."""

from __future__ import annotations

import asyncio
from typing import Any

from ray.exceptions import RayTaskError

from offbeat.actors.env_actor import EnvClient
from offbeat.actors.model_copy import local_model
from offbeat.actors.shell import Shell, collect_seldom, import_models
from offbeat.actors.specs import EngineSpec, RolloutSpec
from offbeat.experience.messages import PollResponse, Report
from offbeat.experience.waiting import within
from offbeat.models.chat import Chat
from offbeat.rollout.engines import choose_engine, open_engine
from offbeat.rollout.worker import RolloutWorker, Served
from offbeat.weight_sync.chain import Link
from offbeat.weight_sync.config import WeightsError

_PART_TIMEOUT = 600.0  # seconds


class RolloutActor(Shell):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._environments = EnvClient()

    async def start(self, spec: RolloutSpec, store: Any, threads: int, gpus: float) -> str:
        """Returns which engines it runs, and why."""
        await asyncio.to_thread(import_models)
        collect_seldom()
        share = gpus / len(spec.engines)  # they share the worker's devices, and so their memory
        policies = [await self._load(each, store, threads, share) for each in spec.engines]
        self._environments.unrewarded = spec.unrewarded
        line = _StoreLine(store, self.name)
        self._worker = RolloutWorker(
            policies, spec.config, spec.env, spec.seed, line, self._environments, self._activity, self.name
        )
        return ", ".join(dict.fromkeys("{} ({})".format(*choose_engine(each.config, gpus)) for each in spec.engines))

    async def _load(self, spec: EngineSpec, store: Any, threads: int, gpus: float) -> Served:
        model = await local_model(spec.model, store)
        chat = await asyncio.to_thread(Chat, model, spec.config.token_limit, spec.config.stop)
        sampler = await local_model(spec.foreign, store) if spec.foreign else model
        engine = await open_engine(choose_engine(spec.config, gpus)[0], sampler, spec.sync, spec.config, threads, gpus)
        return Served(engine, chat, None if spec.lane is None else _StoreLine(store, self.name, spec.lane), spec.roles)

    async def serve(self) -> None:
        self._background(self._worker.run())

    async def set_environments(self, handles: dict[str, Any]) -> None:
        self._environments.update(handles)


class _StoreLine:
    def __init__(self, store: Any, worker: str, lane: int = 0) -> None:
        self._store, self._worker, self._lane = store, worker, lane

    async def poll(self) -> PollResponse:
        return await self._call("poll", self._worker)

    async def report(self, report: Report) -> None:
        await self._call("report", self._worker, report)

    async def route(self, have: int | None, want: int) -> list[Link]:
        return await self._call("route", have, want, self._lane)

    async def parts(self, link: Link) -> list[bytes]:
        """They are fetched side by side. A worker that waited for ever would hold its share of the groups."""
        arrivals: list[asyncio.Future[bytes]] = []
        try:
            arrivals += map(asyncio.ensure_future, await within(_PART_TIMEOUT, self._call("parts", link, self._lane)))
            return [await within(_PART_TIMEOUT, arrival) for arrival in arrivals]
        except TimeoutError:
            raise WeightsError(
                f"A part of version {link.version} did not arrive within {_PART_TIMEOUT:g} s. "
                "Check the network between this node and the store's."
            ) from None
        finally:
            for arrival in arrivals:
                arrival.cancel()

    async def _call(self, method: str, *args: Any) -> Any:
        try:
            return await getattr(self._store, method).remote(*args)
        except RayTaskError as error:
            raise error.cause from None
