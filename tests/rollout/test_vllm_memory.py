"""The size of vLLM's cache on a shared GPU. No test here has a GPU: they check what vLLM is asked for."""

import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from offbeat.models.config import ModelConfig
from offbeat.models.loading import load_model
from offbeat.rollout.config import RolloutConfig, RolloutError
from offbeat.rollout.vllm_engine.engine import VllmEngine
from offbeat.rollout.vllm_engine.memory import PASS_TOKENS, ModelSize, with_stated_cache
from offbeat.rollout.vllm_engine.options import engine_arguments
from offbeat.weight_sync.config import WeightSyncConfig
from tests.rollout.engine_rig import require_vllm

GIB = 2**30
SIZE = ModelSize(parameters=GIB // 2, vocabulary=2**17, hidden=1024)  # about Qwen3-0.6B


def stated(gpus=0.4, tensor_parallel=1, **options):
    config = RolloutConfig(concurrency=128, tensor_parallel=tensor_parallel, engine_options=options)
    model, sync = ModelConfig("m"), WeightSyncConfig()
    arguments = engine_arguments(Path("m"), model, sync, config, on_cpu=False, gpus=gpus, context=None)
    return with_stated_cache(arguments, SIZE, 24 * GIB)


@pytest.mark.parametrize(
    ("settings", "budget", "weights", "activations"),
    [
        ({}, 8.16, 1, 0.125),
        ({"gpu_memory_utilization": 0.5}, 12, 1, 0.125),
        ({"dtype": "float32"}, 8.16, 2, 0.25),
        ({"max_num_batched_tokens": 16384}, 8.16, 1, 1),
        ({"gpus": 1, "tensor_parallel": 2}, 10.2, 0.5, 0.125),
    ],
)
def test_the_cache_gets_what_the_rest_leaves_of_the_share(settings, budget, weights, activations):
    graphs = logits = 0.5
    left = budget - weights - activations - graphs - logits
    assert stated(**settings)["kv_cache_memory_bytes"] / GIB == pytest.approx(left)


@pytest.mark.parametrize(
    "options",
    [
        {"kv_cache_memory_bytes": 123},
        {"kv_cache_memory_bytes": None},
        {"num_gpu_blocks_override": 100},
        {"enable_extensible_kv_cache": True},
        {"gpu_memory_utilization": None},
    ],
)
def test_a_users_own_sizing_is_left_alone(options):
    arguments = stated(gpus=0.05, **options)
    assert arguments.items() >= options.items()
    assert arguments.get("kv_cache_memory_bytes") == options.get("kv_cache_memory_bytes")


def test_a_share_with_no_room_for_a_cache_is_refused():
    with pytest.raises(RolloutError, match=r"2\.0 GiB, leaves no room.*weights take 1\.0 GiB.*Raise rollout\.gpus"):
        stated(gpus=0.1)


def test_tied_weights_count_once(model_folder):
    tied, untied = (
        ModelSize.of(load_model(ModelConfig(str(model_folder(tie_word_embeddings=tie))), "bfloat16", torch.half))
        for tie in (True, False)
    )
    assert tied.hidden == 128 and untied.parameters - tied.parameters == tied.vocabulary * 128


@pytest.mark.vllm
@pytest.mark.parametrize(("gpus", "shared"), [(0.4, True), (1, False), (None, False)])
def test_vllm_is_told_its_caches_size_only_on_a_shared_gpu(model_folder, gpus, shared):
    require_vllm()
    from vllm.v1.engine.async_llm import AsyncLLM

    import offbeat.rollout.vllm_engine.writers  # noqa: F401  (so that vLLM's modules see the real platform)

    gpu = SimpleNamespace(is_cpu=lambda: False, is_cuda_alike=lambda: True)
    model = ModelConfig(str(model_folder()))
    with (
        mock.patch.dict(os.environ),
        mock.patch("vllm.platforms._current_platform", gpu),
        mock.patch("torch.cuda.get_device_properties", return_value=SimpleNamespace(total_memory=24 * GIB)),
        mock.patch.object(AsyncLLM, "from_engine_args") as start,
    ):
        VllmEngine(model, WeightSyncConfig(), RolloutConfig(), gpus)
    [asked] = start.call_args.args
    assert asked.kv_cache_memory_bytes == (pytest.approx(7.66 * GIB, rel=0.01) if shared else None)
    config = asked.create_engine_config()
    assert config.cache_config.kv_cache_memory_bytes == asked.kv_cache_memory_bytes
    assert config.kernel_config.moe_backend == "triton"


@pytest.mark.vllm
def test_the_estimate_assumes_vllms_own_tokens_for_a_pass():
    require_vllm()
    from vllm.config import SchedulerConfig

    assert SchedulerConfig.DEFAULT_MAX_NUM_BATCHED_TOKENS == PASS_TOKENS
