"""The code that runs inside each of vLLM's workers. Only they import this.

A call gives `{"error": ...}` rather than raising: after one rank raises, vLLM pairs later calls with stale replies.
"""

from __future__ import annotations

import functools
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil
import torch
from safetensors.torch import load
from vllm.model_executor.model_loader import checkpoint_weight_patch as patching

from offbeat.rollout.vllm_engine.layout import Shard, digest, storage, trace, vector_digests
from offbeat.rollout.vllm_engine.options import OWNER


def _answering(method: Callable[..., Any]) -> Callable[..., dict[str, Any]]:
    @functools.wraps(method)
    def call(*args: Any) -> dict[str, Any]:
        try:
            with torch.inference_mode():
                return {"value": method(*args)}
        except Exception as error:
            return {"error": str(error).partition("\n")[0][:400] or type(error).__name__}

    return call


class WorkerExtension:
    """vLLM mixes this into its worker class, hence the prefix on every name."""

    get_model: Callable[[], Any]
    offbeat_shards: dict[str, list[Shard]]
    offbeat_shapes: dict[str, list[int]]

    @_answering
    def offbeat_round(self, dtype: str) -> None:
        """From the source checkpoint to version 0."""
        for parameter in self.get_model().parameters():
            if parameter.is_floating_point() and parameter.dtype != getattr(torch, dtype):
                parameter.data.copy_(parameter.data.to(getattr(torch, dtype)))

    @_answering
    def offbeat_survey(self, shapes: dict[str, list[int]], dtype: str) -> dict[str, list]:
        """Find each parameter. Gives the view and the digest of each shard that this rank holds."""
        model, published = self.get_model(), getattr(torch, dtype)
        self.offbeat_shapes, self.offbeat_shards = shapes, {}
        parameters = {storage(parameter): name for name, parameter in model.named_parameters()}
        reached: set[int] = set()
        for name, shape in shapes.items():
            try:
                shards = self.offbeat_shards[name] = trace(model, name, shape, published)
            except Exception as error:
                raise ValueError(f"{name}: {error or type(error).__name__}") from error
            reached.update(storage(shard.live) for shard in shards)
            if not reached <= parameters.keys():
                raise ValueError(f"{name}: vLLM converts it while loading")
        for address, name in parameters.items():
            if "lm_head" in name and address not in reached:
                raise ValueError(f"{name}: vLLM keeps a copy of its own")
        return {
            name: [(tuple(shard.view), digest(shard.live.to(published))) for shard in shards]
            for name, shards in self.offbeat_shards.items()
        }

    @_answering
    def offbeat_write(self, payload: bytes) -> int:
        """Have vLLM's loader write each tensor's changes, then read them back. Gives the number of tensors."""
        model, tensors = self.get_model(), load(payload)
        device = next(model.parameters()).device
        names = [name for name in tensors if name in self.offbeat_shapes]
        for name in names:
            values, indices = tensors[name].to(device), tensors.get(f"{name}/indices")
            indices = None if indices is None else indices.to(device, torch.int64)
            patch = patching.CheckpointWeightPatch(
                name, tuple(self.offbeat_shapes[name]), values.dtype, values, indices
            )
            patching.load_checkpoint_weight_patches(model, [patch], validate_unique_indices=False)
            for view, live in self.offbeat_shards[name]:
                if indices is None:
                    held, sent = live, view.of(values)
                else:
                    inside, coordinates = view.locate(indices)
                    held, sent = live[coordinates], values[inside]
                if not torch.equal(held.reshape(sent.shape), sent.to(held.dtype)):
                    raise ValueError(f"{name} does not hold the values that were sent")
        return len(names)

    @_answering
    def offbeat_adapter(self) -> bytes:
        """The digests of the rank-long vectors in the adapter slots that the kernels read."""
        matrices = []
        for layer in self.get_model().modules():
            for kind in ("lora_a_stacked", "lora_b_stacked"):
                stacks = getattr(layer, kind, ())
                for stack in [stacks] if isinstance(stacks, torch.Tensor) else stacks:
                    matrices.append((stack.mT if kind == "lora_a_stacked" else stack).flatten(0, -2))
        return vector_digests(matrices).numpy().tobytes()


def _end_with(owner: int) -> None:
    """vLLM's scheduler does not notice that our process was killed, and would hold its GPUs for good."""
    try:
        process = psutil.Process(owner)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    except psutil.NoSuchProcess:
        pass
    parent = multiprocessing.parent_process()
    if parent is not None and parent.pid != owner and parent.pid == os.getppid():
        os.kill(os.getppid(), signal.SIGKILL)  # the scheduler, when it is a process apart from its workers
    os.kill(os.getpid(), signal.SIGKILL)


# At import, because that is before the model loads, and no call of ours arrives until it has.
if multiprocessing.parent_process() is not None and os.environ.get(OWNER, str(os.getpid())) != str(os.getpid()):
    threading.Thread(target=_end_with, args=(int(os.environ[OWNER]),), daemon=True).start()
