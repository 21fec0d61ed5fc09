"""The rollout worker's actor: its engines, the episode loop, and clients of the store and the environments."""

from __future__ import annotations

import asyncio

from offbeat.actors.base import BaseActor, import_models, reduce_gc
from offbeat.actors.env_actor import EnvActor
from offbeat.actors.env_client import EnvClient
from offbeat.actors.fetching import Fetcher
from offbeat.actors.model_copy import local_model
from offbeat.actors.specs import EngineSpec, RolloutSpec
from offbeat.actors.store_actor import StoreActor
from offbeat.experience.messages import PollResponse, Report
from offbeat.models.chat import Chat
from offbeat.rollout.engines import choose_engine, open_engine
from offbeat.rollout.worker import RolloutWorker, ServedPolicy


class RolloutActor(BaseActor):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._environments = EnvClient()
        self._serving = False

    async def start(self, spec: RolloutSpec, store: StoreActor, threads: int, gpus: float, idle_cores: bool) -> str:
        """Load the models. Returns which engines it runs, and why."""
        await asyncio.to_thread(import_models)
        reduce_gc()
        share = gpus / len(spec.engines)  # they share the worker's devices, and so their memory
        idle_cores = idle_cores and len(spec.engines) == 1
        policies = [await self._load(each, store, threads, share, idle_cores) for each in spec.engines]
        self._environments.unrewarded = spec.unrewarded
        client = _StoreClient(store, self.name)
        self._worker = RolloutWorker(
            policies, spec.config, spec.env, spec.seed, client, self._environments, self._activity, self.name
        )
        self._environments.images = self._worker.images if spec.sends_row_images else None
        return ", ".join(dict.fromkeys("{} ({})".format(*choose_engine(each.config, gpus)) for each in spec.engines))

    async def _load(
        self, spec: EngineSpec, store: StoreActor, threads: int, gpus: float, idle_cores: bool
    ) -> ServedPolicy:
        model = await local_model(spec.model, store)
        parser = await asyncio.to_thread(spec.parser.load) if spec.parser else None
        chat = await asyncio.to_thread(Chat, model, spec.config.token_limit, spec.config.stop, parser, spec.legacy_chat)
        sampler = await local_model(spec.foreign, store) if spec.foreign else model
        name, _ = choose_engine(spec.config, gpus)
        chain = await store.chain_name(spec.policy_index)
        engine = await open_engine(name, sampler, spec.sync, spec.config, threads, gpus, spec.images, chain, idle_cores)
        versions = None if spec.policy_index is None else Fetcher(store, spec.policy_index)
        return ServedPolicy(engine, chat, versions, spec.roles)

    async def serve(self) -> None:
        self._serving = True
        self._tasks.spawn(self._worker.run())

    async def hand_back(self) -> None:
        if self._serving:
            await self._worker.hand_back()

    async def set_environments(self, workers: dict[str, EnvActor]) -> None:
        self._environments.update(workers)


class _StoreClient:
    def __init__(self, store: StoreActor, worker: str) -> None:
        self._store, self._worker = store, worker

    async def poll(self) -> PollResponse:
        return await self._store.poll(self._worker)

    async def report(self, report: Report) -> None:
        await self._store.report(self._worker, report)

    async def missing_images(self, names: list[str]) -> list[str]:
        return await self._store.missing_images(names)

    async def put_images(self, images: dict[str, bytes]) -> None:
        await self._store.put_images(images)

    async def image(self, name: str) -> bytes:
        return await self._store.image(name)
