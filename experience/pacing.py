"""The limit on outstanding groups. Rollout runs only as far ahead as keeps the learner fed: more would only add lag.

When a step opens, it wants its groups to be ready. The groups that are unfinished at that moment show how many more
must be under way for that. So the window is a step's groups plus the most that were unfinished at any recent opening.
If rollout is the slower side, all are unfinished, and the window widens by a step's groups at a time until only the
staleness bound limits it. This is a pure state machine.
"""

from __future__ import annotations

import math
from collections import deque

_MEMORY = 6  # openings; with fewer, a run of quick groups would narrow the window just before a slow one


class Pacer:
    def __init__(self, groups_per_step: int, max_staleness: int) -> None:
        self._slots, self._widest = groups_per_step, groups_per_step * (max_staleness + 1)
        self._unfinished: deque[float] = deque(maxlen=_MEMORY)
        self._cuts: deque[float] = deque(maxlen=max_staleness)  # of the window at each opening, the latest first
        self._width = float(self._widest)

    @property
    def window(self) -> int:
        """The most groups that may be outstanding."""
        return math.ceil(self._width)

    @property
    def narrowed(self) -> bool:
        """Whether the window is below what the staleness bound allows, so that rollout has time to spare."""
        return self.window < self._widest

    def opened(self, unfinished: int) -> None:
        self._unfinished.append(unfinished + self._withheld(unfinished))
        # It narrows slowly: the groups of a start all end together, and look like time to spare.
        width = min(max(self._slots + max(self._unfinished), self._width - self._slots / 2), self._widest)
        self._cuts.appendleft(max(self._width - width, 0.0))
        self._width = width

    def _withheld(self, unfinished: float) -> float:
        """How many more would be unfinished, had the window not been narrowing while these were admitted."""
        withheld = 0.0
        for cut in self._cuts:
            share = min(unfinished / (self._slots - cut), 1.0)
            withheld, unfinished = withheld + share * cut, unfinished - share * (self._slots - cut)
        return withheld
