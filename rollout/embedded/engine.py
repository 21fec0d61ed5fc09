"""Continuous batching. The event loop seats requests and hands out tokens; one thread does all else.

Steps and updates queue for that one thread, so an update falls between two steps and a step has one version.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from numpy.typing import NDArray

from offbeat.errors import OffbeatError
from offbeat.models.config import ModelConfig, ModelError
from offbeat.models.experts import Routers
from offbeat.models.kernels import use_gpu_kernels
from offbeat.models.loading import load_model, published_parameters
from offbeat.models.processor import image_token_id
from offbeat.models.source import resolve
from offbeat.rollout.config import RolloutConfig, RolloutError
from offbeat.rollout.embedded.encoder import ImageEncoder
from offbeat.rollout.embedded.idle_cores import IdleCores
from offbeat.rollout.embedded.packed import Weights
from offbeat.rollout.embedded.probe import PREFILL, choose_runner
from offbeat.rollout.embedded.sampler import sample
from offbeat.rollout.embedded.stream import Stream
from offbeat.rollout.engine import Chunk, Request, check_request
from offbeat.weight_sync.config import WeightSyncConfig
from offbeat.weight_sync.host_copy import Patch
from offbeat.weight_sync.node_copy import worker_copy

GATHER = 0.002  # seconds that an idle engine waits for the rest of a group, so that its members share passes


class EmbeddedEngine:
    @classmethod
    async def open(
        cls,
        model: ModelConfig,
        sync: WeightSyncConfig,
        config: RolloutConfig,
        threads: int,
        gpus: float | None,
        chain: str | None = None,
        idle_cores: bool = False,
    ) -> EmbeddedEngine:
        thread = ThreadPoolExecutor(1, "engine", initializer=_prepare_thread, initargs=(threads,))
        device = "cuda" if gpus != 0 and torch.cuda.is_available() else "cpu"
        cores = IdleCores(threads) if idle_cores else None
        return await asyncio.wrap_future(thread.submit(cls, model, sync, config, device, thread, chain, cores))

    def __init__(
        self,
        model: ModelConfig,
        sync: WeightSyncConfig,
        config: RolloutConfig,
        device: str,
        thread: ThreadPoolExecutor,
        chain: str | None = None,
        cores: IdleCores | None = None,
    ) -> None:
        # Most CPUs multiply 16-bit matrices several times slower than 32-bit ones.
        self.module = load_model(
            model, sync.dtype, torch.float32 if device == "cpu" else getattr(torch, sync.dtype), device
        )
        if device == "cuda":
            use_gpu_kernels(self.module)
        self.version = 0
        self.weights = worker_copy(published_parameters(self.module), model, sync, chain)
        self._served = Weights(self.module)
        share = config.engine_options.get("enable_prefix_caching", True)
        routers = _routers(self.module) if config.record_experts else None
        self.runner = choose_runner(self.module, self._served, config.concurrency, share, routers)
        self._encoder = ImageEncoder(self.module, model, self._served, PREFILL[device])
        self._image_token = image_token_id(resolve(model))
        self._config, self._thread, self._cores = config, thread, cores
        self._vocabulary = self.module.get_input_embeddings().weight.shape[0]
        self._readers: dict[Stream, asyncio.Queue[Chunk | OffbeatError]] = {}  # unfinished, in order of arrival
        self._stepping: asyncio.Task[None] | None = None
        self._failure: RolloutError | None = None

    async def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        if self._failure:
            raise self._failure
        check_request(request, self._vocabulary, self._image_token)
        stream = Stream(request)
        queue = self._readers[stream] = asyncio.Queue()
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._step_while_busy())
        try:
            while True:
                chunk = await queue.get()
                if isinstance(chunk, OffbeatError):
                    raise chunk
                yield chunk
                if chunk.finish_reason:
                    return
        finally:
            self._readers.pop(stream, None)

    async def update(self, version: int, patches: Sequence[Patch]) -> None:
        if self._failure:
            raise self._failure
        await asyncio.shield(asyncio.wrap_future(self._thread.submit(self._write, version, patches)))

    async def close(self) -> None:
        self._fail(RolloutError("The embedded engine is closed."))
        if self._stepping is not None and not self._stepping.done():
            await self._stepping
        self._thread.shutdown(wait=False)

    async def _step_while_busy(self) -> None:
        await asyncio.sleep(GATHER)
        running: list[Stream] = []
        try:
            while self._readers:
                running = self._seat(running)
                for stream, chunk in await asyncio.wrap_future(self._thread.submit(self._step, running)):
                    if stream in self._readers:
                        self._readers[stream].put_nowait(chunk)
                        if isinstance(chunk, OffbeatError) or chunk.finish_reason:
                            del self._readers[stream]
        except Exception as error:
            self._fail(_explained(error, "failed"))

    def _seat(self, running: list[Stream]) -> list[Stream]:
        """A running stream keeps its seat; free seats go by priority, then by arrival."""
        seated = dict.fromkeys(stream for stream in running if stream in self._readers)
        if len(seated) < min(self._config.concurrency, len(self._readers)):
            waiting = sorted((stream for stream in self._readers if stream not in seated), key=_priority)
            seated.update(dict.fromkeys(waiting[: self._config.concurrency - len(seated)]))
        return sorted(seated, key=_priority)

    def _fail(self, failure: RolloutError) -> None:
        self._failure = self._failure or failure
        for queue in self._readers.values():
            queue.put_nowait(self._failure)
        self._readers.clear()

    def _step(self, streams: list[Stream]) -> list[tuple[Stream, Chunk | OffbeatError]]:
        if self._failure:
            raise self._failure
        if self._cores and (threads := self._cores.threads()) != torch.get_num_threads():
            torch.set_num_threads(threads)
        with torch.inference_mode():
            encoded = self._encoder.prepare(streams).items()
            notices = [(stream, error or Chunk([], [], self.version, encoding=True)) for stream, error in encoded]
            if not (streams := [stream for stream in streams if stream.can_advance]):
                return notices
            ready, rows, logits = self.runner.advance(streams)
            drawn = sample(ready, rows, logits)
        return notices + [
            (stream, Chunk([token], [logprob], self.version, stream.append(token), _extras(stream)))
            for stream, (token, logprob) in zip(ready, drawn, strict=True)
        ]

    def _write(self, version: int, patches: Sequence[Patch]) -> None:
        try:
            self._served.write(patches)
        except Exception as error:
            self._failure = _explained(error, f"could not take version {version}")
            raise self._failure from error
        if patches:
            self._encoder.invalidate(patches, keep_running=self._config.keep_cache)
            self.runner.invalidate(keep_running=self._config.keep_cache)
        self.version = version


def _prepare_thread(threads: int) -> None:
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)


def _routers(module: torch.nn.Module) -> Routers:
    try:
        return Routers(module)
    except ModelError as error:
        raise RolloutError(
            f"The embedded engine cannot record experts: {error}. "
            "Turn off rollout.record_experts and algorithm.routing_replay."
        ) from error


def _extras(stream: Stream) -> dict[str, NDArray[Any]]:
    return {} if stream.experts is None else {"routed_experts": stream.experts}


def _priority(stream: Stream) -> int:
    return stream.request.priority


def _explained(error: Exception, what: str) -> RolloutError:
    if isinstance(error, RolloutError):
        return error
    remedy = " Lower rollout.concurrency." if isinstance(error, torch.OutOfMemoryError | MemoryError) else ""
    failure = RolloutError(f"The embedded engine {what}: {type(error).__name__}: {error}{remedy}")
    failure.__cause__ = error
    return failure
