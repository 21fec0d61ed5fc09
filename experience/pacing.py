"""How far ahead of the learner rollout runs: no further than keeps the learner fed, since the rest is only lag.

When a step opens, it wants its groups to be ready. The groups that are unfinished at that moment show how many more
must be under way for that. So the window is a step's groups plus the most that were unfinished at any recent opening.
If rollout is the slower side, all are unfinished, and the window widens by a step's groups at a time until only the
staleness bound limits it. This is a pure state machine.
"""

from __future__ import annotations

from collections import deque

_MEMORY = 6  # openings; with fewer, a run of quick groups would narrow the window just before a slow one


class Pacer:
    def __init__(self, groups_per_step: int, max_staleness: int) -> None:
        self._seats, self._widest = groups_per_step, groups_per_step * (max_staleness + 1)
        self._unfinished: deque[int] = deque(maxlen=_MEMORY)
        self.window = self._widest  # the most groups that are outstanding

    @property
    def narrowed(self) -> bool:
        """Whether rollout has time to spare."""
        return self.window < self._widest

    def opened(self, unfinished: int) -> None:
        self._unfinished.append(unfinished)
        if len(self._unfinished) > 1:  # one opening is too little to go by
            # It narrows slowly: the groups of a start all end together, and look like time to spare.
            least = self.window - max(self._seats // 2, 1)
            self.window = min(max(self._seats + max(self._unfinished), least), self._widest)
