"""Pick the fastest runner that computes what the model's plain forward pass computes.

The config rules out what only long sequences would show. The rest is measured, on a few short ones.
"""

from __future__ import annotations

import logging
import random
from typing import get_args

import torch
from transformers import PreTrainedModel

from offbeat.experience.messages import Sampling
from offbeat.rollout.embedded import attention
from offbeat.rollout.embedded.flat import FlatRunner
from offbeat.rollout.embedded.packed import Weights, can_pack
from offbeat.rollout.embedded.plain import Feeding, PlainRunner
from offbeat.rollout.embedded.stream import Runner, Stream
from offbeat.rollout.engine import Request

logger = logging.getLogger(__name__)

# Tokens of prefill in one pass. This bounds the memory of a pass, and how long an update waits for one.
PREFILL = {"cpu": 256, "cuda": 8192}


def choose_runner(module: PreTrainedModel, weights: Weights, concurrency: int, share: bool = True) -> Runner:
    prefill = PREFILL[module.device.type]
    probe = Probe(module)
    original = module.config._attn_implementation
    obstacle = _obstacle(module)
    if obstacle is None:
        module.set_attn_implementation(attention.NAME)
        trial = FlatRunner(module, concurrency, prefill=16)
        obstacle = probe.fault(trial) or _missed(module, trial.pool)
        if obstacle is None:
            if module.device.type == "cpu" and can_pack():
                weights.pack()
                if probe.fault(FlatRunner(module, concurrency, prefill=16)):
                    weights.unpack()
            return FlatRunner(module, concurrency, prefill, share)
        module.set_attn_implementation(original)
    logger.warning("%s is sampled one sequence at a time, which is slow: %s.", type(module).__name__, obstacle)
    *cached, uncached = get_args(Feeding)
    feeding = next((way for way in cached if probe.fault(PlainRunner(module, way, prefill=4)) is None), uncached)
    return PlainRunner(module, feeding, prefill)


def _obstacle(module: PreTrainedModel) -> str | None:
    config = module.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if kinds or getattr(module, "_is_stateful", False) or getattr(config, "attention_chunk_size", None):
        return f"it has {', '.join(sorted(kinds)) or 'recurrent or chunked'} layers"
    if not module.is_backend_compatible():
        return "its attention cannot be replaced"
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if settings.get("rope_type") in ("dynamic", "longrope"):
            return "its rotary embedding depends on the length of the input"
    return None


def _missed(module: PreTrainedModel, pool: attention.Pool) -> str | None:
    """What the config promises and our attention was not asked for."""
    config = module.config.get_text_config()
    if len(pool.tensors) < 2 * config.num_hidden_layers:
        return "not every layer is an attention layer"
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    if getattr(config, "sliding_window", None) and "sliding_attention" in kinds and not pool.windowed:
        return "it keeps its sliding window in a mask"
    return None


class Probe:
    """Two sequences that part after a common prefix, each prefilled and then extended by one token."""

    def __init__(self, module: PreTrainedModel) -> None:
        ids = random.Random(0).choices(range(module.get_input_embeddings().weight.shape[0]), k=10)
        self.sequences = [ids[:7], ids[:2] + ids[7:]]
        with torch.no_grad():
            inputs = (torch.tensor([tokens], device=module.device) for tokens in self.sequences)
            self.expected = [module(input_ids=ids, use_cache=False).logits[0].float() for ids in inputs]
        self.tolerance = 1e-4 if module.dtype == torch.float32 else 0.1  # relative to the spread of the logits

    def fault(self, runner: Runner) -> str | None:
        whole = {
            Stream(Request(tokens[:-1], Sampling(), frozenset(), 0)): (tokens, expected)
            for tokens, expected in zip(self.sequences, self.expected, strict=True)
        }
        while whole:
            try:
                ready, rows, logits = runner.advance(list(whole))
            except Exception as error:  # a model's own code may object in any way
                return str(error) or type(error).__name__
            for stream, row in zip(ready, rows, strict=True):
                tokens, expected = whole[stream]
                plain = expected[len(stream.tokens) - 1]
                finite = plain.isfinite()
                if not (logits[row].float() - plain)[finite].std() <= self.tolerance * plain[finite].std():
                    return "its logits change when sequences share a pass"
                if len(stream.tokens) == len(tokens):
                    del whole[stream]
                else:
                    stream.append(tokens[-1])
        return None
