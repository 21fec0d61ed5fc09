"""Held-out reward of either side's weights, by one evaluator with the same random draws, outside the clock.

It lives in a process of its own that starts at the first request, so that it shares no pages with a run being measured.
"""

from __future__ import annotations

import asyncio
import functools
import os
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file

from offbeat.experience.messages import Sampling
from offbeat.models.chat import Chat
from offbeat.models.config import ModelConfig
from offbeat.rollout.config import RolloutConfig
from offbeat.rollout.engine import Request
from offbeat.rollout.engines import open_engine
from offbeat.weight_sync.chain import Chain
from offbeat.weight_sync.config import WeightSyncConfig
from offbeat.weight_sync.host_copy import Patch
from recipes import arithmetic

# Weights that get at most 6 of the first 32 right are not scored further. At a reward of 0.5, 3 in 10,000 do.
SCREEN, HOPELESS = 32, 6


class Scorer:
    def __init__(self, model: str, max_new_tokens: int, seed: int) -> None:
        source, config = ModelConfig(model), RolloutConfig(concurrency=arithmetic.HELD_OUT)
        threads = min(torch.get_num_threads(), len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 8)
        self._wait = asyncio.Runner().run
        self._engine = self._wait(open_engine("embedded", source, WeightSyncConfig(), config, threads, gpus=0))
        self._chat, self._sampling, self._seed = Chat(source), Sampling(max_new_tokens=max_new_tokens), seed

    def score(self, weights: Path, version: int, screen: bool) -> float:
        """`weights` is a chain, asked for in rising versions, or a safetensors file, which is taken unrounded."""
        patches: list[Patch] = []
        if weights.is_dir():
            chain, held = Chain(weights), self._engine.weights
            for link in chain.route(held.version, version):
                patches += held.apply(link.version, chain.parts(link))
        else:
            patches = [Patch(name, each.shape, 0, None, each.flatten()) for name, each in load_file(weights).items()]
        if version:
            self._wait(self._engine.update(version, patches))
        rewards = self._wait(self._rewards(range(SCREEN if screen else arithmetic.HELD_OUT)))
        if screen and sum(rewards) > HOPELESS:
            rewards += self._wait(self._rewards(range(SCREEN, arithmetic.HELD_OUT)))
        return sum(rewards) / len(rewards)

    async def _rewards(self, questions: Sequence[int]) -> list[float]:
        rows = arithmetic.held_out()

        async def reward(index: int) -> float:
            prompt, seed = self._chat.render(rows[index]["prompt"]), self._seed * len(rows) + index
            request = Request(prompt, self._sampling, self._chat.stop_ids, seed)
            chunks = [chunk async for chunk in self._engine.generate(request)]
            tokens = [token for chunk in chunks for token in chunk.tokens]
            text = self._chat.tokenizer.decode(tokens, skip_special_tokens=True)
            return arithmetic.correct(text, rows[index]["answer"], str(chunks[-1].finish_reason))

        return await asyncio.gather(*map(reward, questions))


scorer = functools.cache(Scorer)
