"""The long-tail workload's environment: it sets each turn's length, and makes the episode wait between turns."""

from __future__ import annotations

import asyncio
import os
import random
from dataclasses import dataclass
from pathlib import Path

from offbeat import Step

MEDIAN_TOKENS, TOKENS_SIGMA, MOST_TOKENS = 12, 0.7, 64
MEDIAN_DELAY, DELAY_SIGMA, MOST_DELAY = 0.25, 1.0, 2.0  # in learner steps
OBSERVATION = "ok"


@dataclass(frozen=True)
class Draw:
    lengths: list[int]
    delays: list[float]  # in learner steps
    reward: float  # never equal within a group, so none is skipped

    @classmethod
    def of(cls, seed: int, member: int, turns: int = 3) -> Draw:
        chance = random.Random(f"{seed}/{member}")
        lengths = [round(MEDIAN_TOKENS * chance.lognormvariate(0, TOKENS_SIGMA)) for _ in range(turns)]
        delays = [min(MEDIAN_DELAY * chance.lognormvariate(0, DELAY_SIGMA), MOST_DELAY) for _ in range(turns - 1)]
        return cls([min(max(length, 1), MOST_TOKENS) for length in lengths], delays, chance.random())


class LongTail:
    def __init__(self, tickets: str, step_seconds: float, turns: int = 3, length: int | None = None) -> None:
        """With `length`, every turn has that many tokens."""
        self._tickets, self._step_seconds, self._turns, self._length = Path(tickets), step_seconds, turns, length
        self._turn = 0

    async def reset(self, seed: int) -> Step:
        self._draw = Draw.of(seed, self._ticket(seed), self._turns)
        return Step(max_tokens=self._length or self._draw.lengths[0])

    async def step(self, reply: str) -> Step:
        self._turn += 1
        if self._turn == self._turns:
            return Step(reward=self._draw.reward, done=True)
        await asyncio.sleep(self._draw.delays[self._turn - 1] * self._step_seconds)
        return Step(OBSERVATION, max_tokens=self._length or self._draw.lengths[self._turn])

    def _ticket(self, seed: int) -> int:
        """A group's members are given one seed, perhaps in several processes. An append tells them apart."""
        with (self._tickets / str(seed)).open("ab", buffering=0) as file:
            file.write(b".")
            return file.seek(0, os.SEEK_CUR) - 1
