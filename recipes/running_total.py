"""A two-turn task: a sum, and then a second number to add to it. The second turn makes sense only after the first."""

from __future__ import annotations

import itertools
import random
import re
from typing import Any

HELD_OUT = 96


class RunningTotal:
    def reset(self, a: int, b: int, c: int) -> None:
        """Returning nothing starts the episode with the row's own prompt."""
        self.totals, self.more = [a + b, a + b + c], c

    def step(self, reply: str, finish_reason: str) -> tuple[str | None, float, bool]:
        numbers, total = re.findall(r"\d+", reply), self.totals.pop(0)
        reward = 0.5 if finish_reason == "stop" and numbers[-1:] == [str(total)] else 0.0
        if self.totals:
            return f"What is that + {self.more}?", reward, False
        return None, reward, True


def _rows() -> list[dict[str, Any]]:
    triples = list(itertools.product(range(2, 10), repeat=3))
    random.Random(0).shuffle(triples)
    return [{"prompt": f"What is {a} + {b}?", "a": a, "b": b, "c": c} for a, b, c in triples]


def train() -> list[dict[str, Any]]:
    return _rows()[HELD_OUT:]


def held_out() -> list[dict[str, Any]]:
    return _rows()[:HELD_OUT]
