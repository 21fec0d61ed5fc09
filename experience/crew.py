"""The rollout workers as the store sees them, and the choice of who gets the next group.

A group goes whole to one worker, so that its prompt is computed once: the least loaded one. A worker that is still
fetching the newest version has its share of new groups held for it, or the first to update would take them all.
This is a pure state machine.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field

from experience.messages import Assignment


@dataclass
class Worker:
    name: str
    capacity: int  # episodes
    version: int | None = None  # unknown until its first report
    episodes: int = 0  # assigned and unfinished
    waiting: int = 0  # of those, the ones that leave the engine room
    head: int | None = None  # the newest version that it was told of
    assignments: list[Assignment] = field(default_factory=list)  # not yet fetched
    cancelled: list[int] = field(default_factory=list)

    @property
    def load(self) -> int:
        return max(self.episodes - self.waiting, 0)


class Crew:
    def __init__(self) -> None:
        self.workers: dict[str, Worker] = {}

    def lightest(self, version: int) -> Worker | None:
        """The least loaded worker that has room, and at least this version."""
        able = [worker for worker in self._with_room() if (worker.version or 0) >= version]
        return min(able, key=lambda worker: worker.load, default=None)

    def shares(self, groups: int, size: int) -> Iterator[Worker]:
        """For each of up to `groups` new groups, the worker whose turn it is. The caller may pass one over."""
        heap = [(worker.load, -(worker.version or 0), worker.name) for worker in self._with_room()]
        heapq.heapify(heap)
        for _ in range(groups):
            if not heap:
                return
            load, newest, name = heapq.heappop(heap)
            yield self.workers[name]
            if load + size < self.workers[name].capacity:
                heapq.heappush(heap, (load + size, newest, name))

    def _with_room(self) -> list[Worker]:
        return [each for each in self.workers.values() if each.version is not None and each.load < each.capacity]
