import asyncio
import subprocess
import sys

import pytest

from offbeat.models.config import ModelConfig
from offbeat.rollout import engines
from offbeat.rollout.config import RolloutConfig, RolloutError
from offbeat.weight_sync.config import WeightSyncConfig


@pytest.mark.parametrize(
    ("asked", "installed", "gpus", "name", "why"),
    [
        ("auto", True, 0.5, "vllm", "have a GPU"),
        ("auto", True, 0, "embedded", "no GPU"),
        ("auto", False, 1, "embedded", "not installed"),
        ("vllm", True, 0, "vllm", "rollout.engine"),
        ("embedded", True, 1, "embedded", "rollout.engine"),
    ],
)
def test_auto_takes_vllm_only_with_a_gpu(monkeypatch, asked, installed, gpus, name, why):
    monkeypatch.setattr(engines, "find_spec", lambda _: installed or None)
    chosen, reason = engines.choose_engine(RolloutConfig(engine=asked), gpus)
    assert chosen == name and why in reason


def test_what_needs_a_missing_vllm_is_refused(monkeypatch):
    monkeypatch.setattr(engines, "find_spec", lambda _: None)
    with pytest.raises(RolloutError, match=r"pip install 'offbeat\[vllm\]'"):
        engines.choose_engine(RolloutConfig(engine="vllm"), 1)
    with pytest.raises(RolloutError, match="not installed on this rollout node"):
        asyncio.run(engines.open_engine("vllm", ModelConfig("m"), WeightSyncConfig(), RolloutConfig(), 1))
    with pytest.raises(RolloutError, match=r"rollout\.tensor_parallel needs vLLM"):
        engines.choose_engine(RolloutConfig(tensor_parallel=2), 2)
    with pytest.raises(RolloutError, match=r"rollout\.engine_options needs vLLM"):
        engines.choose_engine(RolloutConfig(engine_options={"enforce_eager": True}), 1)


def test_choosing_imports_no_torch():
    code = "from offbeat.rollout.engines import *; import sys; choose_engine(RolloutConfig(), 1)"
    code += "; exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
