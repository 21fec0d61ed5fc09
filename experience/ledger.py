"""The ledger: which groups are outstanding, and which step may take which.

A group admitted at version `floor` is due by step `min(floor + max_staleness, last step)`. One rule keeps every group
inside that bound without dropping any:

    for every step D, the unseated groups due by D do not outnumber the free seats through D.

A group is admitted, and a finished one is seated, only if the rule still holds afterwards. The group that is due first
can always be seated, so a step waits for nothing but generation. This is a pure state machine.
"""

from __future__ import annotations

import heapq
from collections import Counter


class Ledger:
    def __init__(self, groups_per_step: int, max_staleness: int, steps: int, step: int = 0) -> None:
        self.groups_per_step = groups_per_step
        self.max_staleness = max_staleness
        self.last_step = steps - 1
        self.step = step  # the one whose seats are being filled
        self.free_slots = groups_per_step  # its empty seats
        self.admitted = 0
        self.placed = 0
        self.dropped: Counter[str] = Counter()
        self._deadlines: dict[int, int] = {}  # of every unseated group
        self._due: Counter[int] = Counter()
        self._unfinished: set[int] = set()
        self._finished: list[tuple[int, int]] = []  # a heap of (deadline, group id)

    @property
    def outstanding(self) -> int:
        return len(self._deadlines)

    @property
    def ready(self) -> int:
        return len(self._finished)

    @property
    def can_place(self) -> bool:
        """Whether the finished group that is due first leaves a seat for every group that is due before it."""
        if not self._finished:
            return False
        return all(slack > 0 for step, slack in self._slack() if step < self._finished[0][0])

    def deadline(self, floor: int) -> int:
        return min(floor + self.max_staleness, self.last_step)

    def room(self, floor: int) -> int:
        """How many more groups may be admitted at version `floor`."""
        deadline = self.deadline(floor)
        if deadline < self.step:
            return 0
        return min(slack for step, slack in self._slack(deadline) if step >= deadline)

    def admit(self, group_id: int, floor: int) -> int:
        """Give the group a seat to come, and return its deadline."""
        assert self.room(floor) > 0 and group_id not in self._deadlines
        deadline = self._deadlines[group_id] = self.deadline(floor)
        self._due[deadline] += 1
        self._unfinished.add(group_id)
        self.admitted += 1
        return deadline

    def finish(self, group_id: int) -> None:
        self._unfinished.remove(group_id)
        heapq.heappush(self._finished, (self._deadlines[group_id], group_id))

    def drop(self, group_id: int, reason: str) -> None:
        """End a group that was not marked finished, and return its seat."""
        self._unfinished.remove(group_id)
        self._release(group_id)
        self.dropped[reason] += 1

    def place(self) -> int | None:
        """Seat the finished group that is due first, if the rule allows. A full step opens the next one."""
        if not self.can_place:
            return None
        _, group_id = heapq.heappop(self._finished)
        self._release(group_id)
        self.placed += 1
        self.free_slots -= 1
        if not self.free_slots:
            self.close()
        return group_id

    def close(self) -> None:
        """Open the next step. Only a run that is out of prompts closes one that has seats left."""
        assert not self.free_slots or not self._deadlines
        self.step += 1
        self.free_slots = self.groups_per_step

    def blocker(self) -> int | None:
        """An unfinished group for which the step holds a seat that a finished one could fill."""
        if not self._finished or self.can_place:
            return None
        return min((self._deadlines[group_id], group_id) for group_id in self._unfinished)[1]

    def _slack(self, *also: int) -> list[tuple[int, int]]:
        """Free seats less groups due, through each deadline. Between deadlines the slack only grows."""
        slack, due = [], 0
        for step in sorted({*self._due, *also}):
            due += self._due[step]
            slack.append((step, self.free_slots + (step - self.step) * self.groups_per_step - due))
        return slack

    def _release(self, group_id: int) -> None:
        deadline = self._deadlines.pop(group_id)
        self._due[deadline] -= 1
        if not self._due[deadline]:
            del self._due[deadline]
