"""Both engines on a CUDA device, without Ray."""

import pytest
import torch

from offbeat.rollout.embedded.flat import FlatRunner
from offbeat.weight_sync.config import WeightSyncConfig
from tests.rollout.engine_rig import Setup, on_bench, request, require_vllm

TOLERANCE = {"float32": 1e-3, "bfloat16": 0.1}
CASES = [
    pytest.param(engine, rank, dtype, marks=[pytest.mark.vllm] if engine == "vllm" else [])
    for engine in ("embedded", "vllm")
    for rank in (0, 8)
    for dtype in TOLERANCE
    if (engine, rank, dtype) != ("vllm", 8, "float32")  # vLLM's LoRA kernels for GPUs are 16-bit
]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize(("engine", "rank", "dtype"), CASES)
def test_on_a_gpu_sequences_go_on_under_each_version(tmp_path, engine, rank, dtype):
    if engine == "vllm":
        require_vllm()

    async def scenario(bench):
        if engine == "embedded":
            assert bench.engine.module.device.type == "cuda" and type(bench.engine.runner) is FlatRunner
        deltas = [bench.train(share=0.3), bench.train(share=1)]
        replies, tasks = bench.start(*(request(count=4000, seed=seed) for seed in range(3)))
        for parts in deltas:
            await bench.until_sampled(replies)
            await bench.adopt(parts)
        await bench.until_sampled(replies)
        await bench.cancel(tasks)
        assert max(map(bench.error, replies)) < TOLERANCE[dtype]

    setup = Setup(engine, "qwen3", {"max_position_embeddings": 4096}, rank=rank, gpus=0.25)
    on_bench(scenario, tmp_path, setup, sync=WeightSyncConfig(dtype=dtype))
