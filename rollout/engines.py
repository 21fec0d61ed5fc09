"""Choose an engine and open it. Importing this loads neither torch nor vLLM."""

from __future__ import annotations

from importlib.util import find_spec

from offbeat.models.config import ModelConfig
from offbeat.rollout.config import ImagesExpected, RolloutConfig, RolloutError
from offbeat.rollout.engine import Engine
from offbeat.weight_sync.config import WeightSyncConfig


def choose_engine(config: RolloutConfig, gpus: float) -> tuple[str, str]:
    """The engine for a worker that has `gpus` GPUs, and the reason."""
    installed = find_spec("vllm") is not None
    if config.engine != "auto":
        name, why = str(config.engine), "set by rollout.engine"
    elif not gpus:
        name, why = "embedded", "the rollout workers have no GPU"
    elif not installed:
        name, why = "embedded", "vLLM is not installed"
    else:
        name, why = "vllm", "vLLM is installed and the rollout workers have a GPU"

    if name == "vllm" and not installed:
        raise RolloutError(
            "rollout.engine is vllm, but vLLM is not installed. "
            "Run `pip install 'offbeat[vllm]'`, or set rollout.engine=embedded."
        )
    if name == "embedded":
        if not isinstance(config.engine_options.get("enable_prefix_caching", True), bool):
            raise RolloutError("rollout.engine_options.enable_prefix_caching: give true or false.")
        options = config.engine_options.keys() - {"enable_prefix_caching"}
        for key, used in ("tensor_parallel", config.tensor_parallel > 1), ("engine_options", options):
            if used:
                raise RolloutError(
                    f"rollout.{key} needs vLLM, but the engine is the embedded one ({why}). "
                    f"Set rollout.engine=vllm, or remove rollout.{key}."
                )
    return name, why


async def open_engine(
    name: str,
    model: ModelConfig,
    sync: WeightSyncConfig,
    config: RolloutConfig,
    threads: int,
    gpus: float | None = None,
    images: ImagesExpected = "no",
    chain: str | None = None,
    idle_cores: bool = False,
) -> Engine:
    """An engine that serves version 0. `gpus` is the worker's share; None takes a whole GPU if one is visible.

    vLLM must know at start whether `images` can come. The embedded engine takes them in any case. Engines on one node
    that name the same `chain` share a host copy, which only `catch_up.fetched` may then change. With `idle_cores`,
    the embedded engine adds a thread for each core that is idle.
    """
    if name == "embedded":
        from offbeat.rollout.embedded.engine import EmbeddedEngine

        return await EmbeddedEngine.open(model, sync, config, threads, gpus, chain, idle_cores)
    if find_spec("vllm") is None:
        raise RolloutError("vLLM is not installed on this rollout node. Run `pip install 'offbeat[vllm]'` there.")
    from offbeat.rollout.vllm_engine.engine import VllmEngine

    return await VllmEngine.open(model, sync, config, threads, gpus, images, chain)
