"""The store's actor: `StoreService`, and the chains of weight versions, of which it is the only writer."""

from __future__ import annotations

import asyncio
import tempfile
from pathlib import Path

import ray

from offbeat.actors.base import BaseActor, reduce_gc
from offbeat.experience.config import StoreError
from offbeat.experience.service import StoreService
from offbeat.experience.specs import Recovered, StoreSpec, Summary
from offbeat.storage.disk import Disk
from offbeat.storage.paths import RunPaths
from offbeat.weight_sync.chain import Chain, Link

_CACHED_LINKS = 2  # workers are at most about a version apart; one that is further behind reads from the disk


class StoreActor(BaseActor, StoreService):
    _chains: list[Chain]

    async def start(self, spec: StoreSpec) -> Recovered:
        reduce_gc()
        if spec.paths:
            spec.paths.require_visible(spec.run_id, "store", ray.util.get_node_ip_address())
        else:
            self._scratch = tempfile.TemporaryDirectory(prefix="offbeat-eval-")
        self._publishers = [-1 for _ in spec.queues]  # the incarnation of each learner that may publish
        self._parts: list[dict[Link, asyncio.Task[list[ray.ObjectRef]]]] = [{} for _ in spec.queues]
        disk = Disk(spec.paths or RunPaths(Path(self._scratch.name)), self._activity)
        await disk.take_lease()
        chains = await disk.run(lambda: [Chain(disk.paths.of(each.name).weights) for each in spec.queues])
        return await self._open_store(spec, disk, chains)

    async def close(self) -> None:
        await super().close()
        if self._spec.paths is None:
            self._scratch.cleanup()

    async def summary(self, step: int, policy_index: int = 0) -> Summary:
        summary, chain = await super().summary(step, policy_index), self._chains[policy_index]
        if link := chain.link(step + 1) or chain.link(step + 1, anchor=True):
            summary.metrics.update({"sync/bytes": link.bytes, "sync/dense_bytes": link.dense_bytes})
        return summary

    # Reading weights

    async def route(self, have: int | None, want: int, policy_index: int = 0) -> list[Link]:
        return await self._disk.run(lambda: self._chains[policy_index].route(have, want))

    async def parts(self, link: Link, policy_index: int = 0) -> list[ray.ObjectRef]:
        """A link's parts in Ray's object store. This actor owns them, so they outlive the learner that made them."""
        cache = self._parts[policy_index]
        if link not in cache:
            cache[link] = asyncio.create_task(self._put_parts(self._chains[policy_index], link))
        task = cache[link]
        try:
            return await asyncio.shield(task)
        finally:
            if task.done() and task.exception() is not None:
                cache.pop(link, None)
            for old in sorted(cache, key=lambda each: each.version)[:-_CACHED_LINKS]:
                del cache[old]

    async def _put_parts(self, chain: Chain, link: Link) -> list[ray.ObjectRef]:
        return [await self._disk.run(lambda i=i: ray.put(chain.read(link, i))) for i in range(link.parts)]  # type: ignore[misc]

    async def model_bytes(self, fingerprint: str, name: str, offset: int, count: int) -> bytes:
        """A piece of a source model, for a node that has no copy."""

        def read() -> bytes:
            with (self._spec.models[fingerprint] / name).open("rb") as file:
                file.seek(offset)
                return file.read(count)

        return await asyncio.to_thread(read)

    # Writing weights

    async def fence(self, learner: int, policy_index: int = 0) -> int:
        """Let only this incarnation of the learner publish from now on. Returns the chain's head."""
        self._publishers[policy_index] = learner
        await self._disk.write(self._chains[policy_index].discard_unpublished)
        return self._chains[policy_index].head

    async def put_part(self, learner: int, version: int, part: bytes, anchor: bool, policy_index: int = 0) -> None:
        chain = self._writable(learner, policy_index)
        await self._disk.write(lambda: chain.write_part(version, part, anchor))

    async def publish(self, learner: int, version: int, dense_bytes: int, anchor: bool, policy_index: int = 0) -> None:
        chain = self._writable(learner, policy_index)
        await self._disk.write(lambda: chain.publish(version, dense_bytes, anchor))

    async def needs_anchor(self, version: int, limit: float, policy_index: int = 0) -> bool:
        """Whether the chain is over the limit, and cannot yet be cut at this version."""
        chain = self._chains[policy_index]
        return await self._disk.run(lambda: chain.size > limit and chain.link(version, anchor=True) is None)

    async def prune(self, keep_from: int, limit: float, policy_index: int = 0) -> None:
        chain = self._chains[policy_index]
        await self._disk.write(lambda: chain.prune(keep_from) if chain.size > limit else None)

    async def check_lease(self) -> None:
        await self._disk.run(self._disk.lease.check)

    def _writable(self, learner: int, policy_index: int) -> Chain:
        if learner != self._publishers[policy_index]:
            raise StoreError("A learner that has been replaced tried to publish weights, and was refused.")
        return self._chains[policy_index]
