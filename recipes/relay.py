"""A task for two policies, which neither can do alone.

The reader is told what two people have, and must name the thing that one of them has. The writer sees that one word,
and must give its plural. Both are paid only if the plural is that of the right thing. Held-out rows use other things.
"""

from __future__ import annotations

import random
from typing import Any

from offbeat import Step

# Each of these, and its plural, is one token for the model that has to say it.
THINGS = """
cat dog bird horse cow pig duck frog bear lion snake rabbit goat cup key book pen hat coat shoe ring coin map lamp bag
ball bell bike boat car truck train chair table bed door clock phone camera drum flag rope nail plate bowl fork bottle
basket candle ticket letter card stamp stone shell flower tree plant seed cake cookie banana carrot grape shirt sock
boot belt glove helmet sword shield wheel pipe blanket mirror robot doll toy tent bucket
""".split()  # noqa: SIM905
NAMES = ("Ann", "Bob", "Sam", "Kate", "Tom", "Mary")


class Relay:
    def reset(self, answer: str) -> Step:
        self.plural = answer
        return Step(role="reader", max_tokens=1)

    def step(self, reply: str, role: str) -> Step:
        if role == "reader":
            return Step(f"One {reply.strip()}, two", role="writer", max_tokens=1)
        right = float(reply.strip() == self.plural)
        return Step(done=True, rewards={"reader": right, "writer": right})


def _rows(things: list[str], count: int) -> list[dict[str, Any]]:
    chance, rows = random.Random(0), []
    for index in range(count):
        names, owned, asked = chance.sample(NAMES, 2), chance.sample(things, 2), index % 2
        prompt = f"{names[0]} has a {owned[0]} and {names[1]} has a {owned[1]}. So {names[asked]} has a"
        rows.append({"prompt": prompt, "answer": f"{owned[asked]}s"})
    return rows


def train() -> list[dict[str, Any]]:
    return _rows([thing for index, thing in enumerate(THINGS) if index % 4], 512)


def held_out() -> list[dict[str, Any]]:
    return _rows(THINGS[::4], 64)
