"""A simulated engine. All running sequences gain a token a pass, and prefills and updates hold all of them up.

Progress is counted in passes, so the cost of simulating a reply does not grow with its length.
"""

from __future__ import annotations

import heapq
import itertools
import math
from dataclasses import dataclass

from offbeat.analysis.plan.costs import Costs
from offbeat.analysis.plan.workload import EpisodeTrace

_ROUNDING = 1e-6  # passes


@dataclass(eq=False, slots=True)
class SimEpisode:
    """The state of a trace that is being replayed."""

    trace: EpisodeTrace
    group_id: int
    member: int
    deadline: int
    turn: int = 0
    sampled: float = 0.0  # of this turn's tokens
    mark: float = 0.0  # the engine's passes when `sampled` was last brought up to date
    versions: float = 0.0  # summed over its tokens
    oldest: int | None = None
    newest: int = -1
    cached: int | None = None  # the version under which its engine holds its context
    waiting: bool = False  # for the environment
    done: bool = False


class Engine:
    """A simulated engine. Call `advance` before anything else that happens at a new time."""

    def __init__(self, costs: Costs, concurrency: int, keep_cache: bool) -> None:
        self.version = 0
        self.busy = 0.0  # seconds
        self._costs, self._concurrency, self._keep_cache = costs, concurrency, keep_cache
        self._now = self._passes = self._held = 0.0
        self._running: list[tuple[float, int, SimEpisode]] = []  # a heap, by the pass at which each ends
        self._queue: list[tuple[int, int, SimEpisode]] = []  # a heap, by deadline
        self._prompts: set[int] = set()  # groups whose prompt is cached
        self._order = itertools.count()

    @property
    def next_end(self) -> float:
        """When the next reply ends, if nothing else happens."""
        if not self._running:
            return math.inf
        return self._now + self._held + max(self._running[0][0] - self._passes, 0) * self._pass_seconds

    def advance(self, now: float) -> None:
        elapsed, self._now = now - self._now, now
        held = min(elapsed, self._held)
        self._held -= held
        if self._running:
            self.busy += elapsed
            self._passes += (elapsed - held) / self._pass_seconds

    def submit(self, episode: SimEpisode) -> None:
        heapq.heappush(self._queue, (episode.deadline, next(self._order), episode))
        self._start_queued()

    def finish(self) -> list[SimEpisode]:
        """Remove and return the episodes whose reply ends at `next_end`."""
        self._passes, ended = max(self._passes, self._running[0][0]), []
        while self._running and self._running[0][0] <= self._passes + _ROUNDING:
            episode = heapq.heappop(self._running)[2]
            self._credit(episode)
            episode.turn, episode.sampled = episode.turn + 1, 0.0
            ended.append(episode)
        self._start_queued()
        return ended

    def withdraw(self, group_id: int) -> None:
        for _, _, episode in self._running:
            if episode.group_id == group_id:
                self._credit(episode)
        self._running = sorted(each for each in self._running if each[2].group_id != group_id)
        self._queue = sorted(each for each in self._queue if each[2].group_id != group_id)
        self._prompts.discard(group_id)
        self._start_queued()

    def update(self, version: int) -> None:
        for _, _, episode in self._running:
            self._credit(episode)
        self.version = version
        self._held += self._costs.engine_update
        self._prompts.clear()
        if not self._keep_cache:
            for _, _, episode in self._running:
                self._prefill(episode)

    @property
    def _pass_seconds(self) -> float:
        return max(self._costs.engine_pass + self._costs.engine_row * len(self._running), 1e-9)

    def _start_queued(self) -> None:
        while self._queue and len(self._running) < self._concurrency:
            _, order, episode = heapq.heappop(self._queue)
            self._prefill(episode)
            episode.mark = self._passes
            left = episode.trace.turns[episode.turn].tokens - episode.sampled
            heapq.heappush(self._running, (self._passes + left, order, episode))

    def _prefill(self, episode: SimEpisode) -> None:
        turn = episode.trace.turns[episode.turn]
        tokens = turn.fresh if episode.cached == self.version else turn.context + episode.sampled
        if episode.group_id not in self._prompts:
            self._prompts.add(episode.group_id)
            tokens += episode.trace.prompt
        episode.cached = self.version
        self._held += tokens * self._costs.prefill_token

    def _credit(self, episode: SimEpisode) -> None:
        if gained := self._passes - episode.mark:
            episode.mark, episode.sampled, episode.newest = self._passes, episode.sampled + gained, self.version
            episode.versions += gained * self.version
            episode.oldest = self.version if episode.oldest is None else episode.oldest
