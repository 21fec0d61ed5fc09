"""The experience store: prompts go out to workers, and finished groups go on to steps.

It joins the lanes (one for each trained policy, named here by its index), the workers and the groups in flight, and has
no clock, I/O or task of its own. Whoever drives it writes `changes()` to the journal and `closing()` to the logs.
Evaluation takes the same path to the workers, with negative group ids, and stays out of the ledgers.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from offbeat.experience.balancer import LoadBalancer, Worker
from offbeat.experience.config import StoreError
from offbeat.experience.journal import Admitted, Dropped, Event
from offbeat.experience.messages import Orders, Progress, Report, Sampling
from offbeat.experience.pending import PendingGroup
from offbeat.experience.policy_queue import PolicyQueue
from offbeat.experience.records import DropReason, Group, Prompt


class Store:
    def __init__(
        self,
        lanes: Sequence[PolicyQueue],
        prompts: Iterable[Prompt],
        sampling: Sampling,
        *,
        max_bytes: float = float("inf"),
        pacing: bool = True,
        journal: Iterable[Event] = (),
    ) -> None:
        self.lanes, self.sampling = lanes, sampling
        self.balancer = LoadBalancer()
        self.admitting = False
        self.held_bytes = 0
        self.sampled_tokens = 0
        self.failure: StoreError | None = None
        self._max_bytes, self._pacing = max_bytes, pacing
        self._lane_of = {role: index for index, lane in enumerate(lanes) for role in lane.roles}
        self._announced = [lane.head for lane in lanes]
        self._flights: dict[int, PendingGroup] = {}
        self._unassigned: list[tuple[int, int]] = []  # a heap of (deadline, group id)
        self._changes: list[Event] = []
        self._evaluations: dict[str, list[int]] = {}
        self._evaluation_ids = itertools.count(-1, -1)
        self._restore(journal)
        restored = set(self._flights)
        self._prompts = (entry for entry in enumerate(prompts) if entry[0] not in restored)
        self._next = next(self._prompts, None)

    @property
    def heads(self) -> tuple[int, ...]:
        return tuple(lane.head for lane in self.lanes)

    # Rollout workers

    def join(self, name: str, capacity: int, foreign: bool = False) -> None:
        self.balancer.workers[name] = Worker(name, capacity, foreign)

    def leave(self, name: str) -> None:
        """Its episodes go on elsewhere, from their last reported token. Whatever it says later is ignored."""
        if (worker := self.balancer.workers.pop(name, None)) is not None:
            self.balancer.note(worker)
            self.balancer.hold(worker, -worker.held)
            for flight in worker.flights.values():
                self._queue(flight)
        self.dispatch()

    def report(self, name: str, report: Report) -> None:
        if (worker := self.balancer.workers.get(name)) is None:
            return
        updated = report.versions != worker.versions
        worker.versions, worker.waiting = report.versions, report.waiting
        for progress in report.progress:
            flight = worker.flights.get(progress.group_id)
            if flight is None or flight.episodes[progress.member].outcome:
                continue
            self._absorb(flight, progress)
            self.sampled_tokens += sum(int(np.count_nonzero(span.versions >= 0)) for span in progress.spans)
            worker.episodes -= progress.outcome is not None
            if progress.group_id >= 0:
                self._changes.append(progress)
            if not flight.unfinished:
                self.balancer.release(flight)
                self._settle(flight)
        for group_id in worker.flights.keys() & report.returned:
            self._queue(worker.flights[group_id])
        self.balancer.note(worker)
        held = worker.held if updated else 0
        self.balancer.hold(worker, -held)
        self.dispatch([worker] * held)
        if not self._unassigned:
            self.balancer.relieve(worker, self.heads)

    def news(self) -> set[str]:
        """The workers that were given orders since the last call. A new version is for all, and is not among them."""
        told, self.balancer.told = self.balancer.told, set()
        return told

    def has_orders(self, name: str) -> bool:
        worker = self.balancer.workers.get(name)
        return worker is not None and bool(
            worker.assignments or worker.cancelled or worker.recalled or worker.heads != self.heads
        )

    def orders(self, name: str) -> Orders:
        if (worker := self.balancer.workers.get(name)) is None:
            return Orders(self.heads)
        assignments = [each for each in worker.assignments if each.group_id not in worker.cancelled]
        orders = Orders(self.heads, assignments, worker.cancelled, worker.recalled)
        worker.heads, worker.assignments, worker.cancelled, worker.recalled = self.heads, [], [], []
        return orders

    # Steps

    def take(self, step: int, policy: int = 0) -> list[Group]:
        """Seat what can be seated in this step now."""
        lane, seated = self.lanes[policy], []
        ledger = lane.ledger
        if self._pacing:
            lane.open(step)
        while ledger.step == step:
            if (group := lane.seat()) is not None:
                seated.append(group)
            elif lane.config.on_deadline == "drop" and (late := ledger.blocker()) is not None:
                self._abandon(self._flights[late])
            elif self.exhausted(policy) and ledger.free < ledger.groups_per_step:
                ledger.close()
            else:
                break
        self.dispatch()
        return seated

    def exhausted(self, policy: int = 0) -> bool:
        """Whether every prompt of every epoch has been seated or dropped."""
        return not self.lanes[policy].ledger.outstanding and not self._takers() and self._next is None

    def can_take(self, policy: int = 0) -> bool:
        """Whether `take` would get further now."""
        lane = self.lanes[policy]
        can_drop = lane.config.on_deadline == "drop" and lane.ledger.ready > 0
        return lane.ledger.can_seat or can_drop or self.exhausted(policy)

    def closing(self, step: int | None, policy: int = 0) -> list[Group]:
        return self.lanes[policy].closing(step)

    def committed(self, step: int | None, groups: Sequence[Group], policy: int = 0) -> None:
        self.lanes[policy].committed(step, (group.group_id for group in groups))
        for flight in [self._flights[group.group_id] for group in groups]:
            flight.lanes.remove(policy)
            self._lighten(flight)
            if not flight.lanes:
                del self._flights[flight.group_id]
        self.dispatch()

    def announce(self, version: int, policy: int = 0) -> None:
        """Workers hear of it at once, or else when the evaluations are over."""
        self._announced[policy] = max(self._announced[policy], version)
        if not self._evaluations:
            for lane, announced in zip(self.lanes, self._announced, strict=True):
                lane.head = announced
        self.dispatch()

    def changes(self, snapshot: bool = False) -> list[Event]:
        """Of the uncommitted groups: the events since the last call or, for a snapshot, those that rebuild them."""
        changes, self._changes = self._changes, []
        if snapshot:
            return [event for group_id, flight in self._flights.items() if group_id >= 0 for event in flight.events()]
        return [event for event in changes if event.group_id in self._flights]

    # Evaluation

    def evaluate(self, name: str, prompt_ids: Iterable[int], samples: int, sampling: Sampling) -> None:
        """Sample these prompts under the newest versions, and no others."""
        self._evaluations[name] = []
        for prompt_id in prompt_ids:
            prompt = Prompt(name, 0, int(prompt_id))
            flight = PendingGroup(
                Admitted(next(self._evaluation_ids), prompt, self.heads, samples, sampling), deadline=-1
            )
            self._flights[flight.group_id] = flight
            self._evaluations[name].append(flight.group_id)
            self._queue(flight)
        self.dispatch()

    def has_evaluated(self, name: str) -> bool:
        return not any(self._flights[group_id].unfinished for group_id in reversed(self._evaluations[name]))

    def evaluated(self, name: str) -> list[Group]:
        flights = [self._flights.pop(group_id) for group_id in self._evaluations.pop(name)]
        self.held_bytes -= sum(flight.bytes for flight in flights)
        self.announce(0)  # lets through the versions that waited for the evaluation
        return [flight.whole() for flight in flights]

    # Scheduling

    def dispatch(self, due: Sequence[Worker] = ()) -> None:
        """Hand out groups that have no worker, nearest deadline first, and then admit new ones, first to `due`."""
        while self._unassigned:
            flight = self._flights.get(self._unassigned[0][1])
            if flight is not None and (flight.live_lanes or flight.group_id < 0):
                if (worker := self.balancer.lightest(flight)) is None:
                    return
                self.balancer.assign(flight, worker)
            heapq.heappop(self._unassigned)
        if not self.admitting or self.failure or not (takers := self._takers()):
            return
        lanes = [self.lanes[index] for index in takers]
        room = min(lane.ledger.room(lane.head) for lane in lanes)
        wanted = max(lane.pacer.window - lane.ledger.outstanding for lane in lanes)
        size = lanes[0].config.size_at(lanes[0].ledger.step)
        due = due[: max(min(room, wanted), 0)]
        for worker in itertools.chain(
            due, self.balancer.shares(min(room, wanted) - len(due) - self.balancer.held, size)
        ):
            full = self.held_bytes > self._max_bytes
            if full and all(lane.ledger.outstanding >= lane.ledger.free for lane in lanes):
                return
            if self._takers() != takers:
                return self.dispatch()
            if not self._admit(worker, takers, size) and not worker.foreign and worker.versions != self.heads:
                self.balancer.hold(worker, 1)  # so that no later report has to deal all the shares again

    def _takers(self) -> list[int]:
        """The lanes that the next prompt is for: after a resume, a log may have it already."""
        open_lanes = [index for index, lane in enumerate(self.lanes) if not lane.done]
        while open_lanes and self._next is not None:
            if takers := [index for index in open_lanes if self._next[0] not in self.lanes[index].settled]:
                return takers
            self._next = next(self._prompts, None)
        return []

    def _admit(self, worker: Worker, takers: list[int], size: int) -> bool:
        assert self._next is not None and worker.versions is not None
        versions = self.heads if worker.foreign else worker.versions
        if not all(self.lanes[index].ledger.room(versions[index]) for index in takers):
            return False
        if versions != self.heads and all(self.lanes[index].pacer.narrowed for index in takers):
            return False  # there is time to wait for its update, which spares a lag and a second prefill
        floors = tuple(version if index in takers else None for index, version in enumerate(versions))
        flight = PendingGroup(Admitted(*self._next, floors, size, self.sampling, worker.foreign))
        self._next = next(self._prompts, None)
        self._flights[flight.group_id], flight.lanes = flight, set(takers)
        self._reserve(flight)
        self._changes.append(flight.admission)
        self.balancer.assign(flight, worker)
        return True

    def _reserve(self, flight: PendingGroup) -> None:
        floors = flight.admission.floors
        deadlines = [self.lanes[index].ledger.admit(flight.group_id, floors[index] or 0) for index in flight.live_lanes]
        flight.deadline = sum(deadlines)  # lanes count their own steps, and the sum keeps the order of each

    def _queue(self, flight: PendingGroup) -> None:
        self.balancer.release(flight)
        flight.note_versions(self._lane_of)
        heapq.heappush(self._unassigned, (flight.deadline, flight.group_id))

    # How a group ends

    def _absorb(self, flight: PendingGroup, progress: Progress) -> None:
        self.held_bytes -= flight.bytes
        flight.absorb(progress)
        self.held_bytes += flight.bytes

    def _settle(self, flight: PendingGroup) -> None:
        for index in flight.live_lanes:
            lane = self.lanes[index]
            group = flight.part(index, lane.roles)
            try:
                reason = lane.settle(group, flight.admission.sampling.max_new_tokens)
            except StoreError as error:
                self.failure = self.failure or error
                return
            if reason is not None:
                self._drop(flight, index, group, reason)
                self.failure = self.failure or lane.hopeless(group)
        if flight.lanes:
            self._lighten(flight)

    def _lighten(self, flight: PendingGroup) -> None:
        """A policy that seldom speaks seldom commits, and must not keep the others' tokens meanwhile."""
        if all(flight.dropped.get(lane) is DropReason.UNUSED for lane in flight.lanes):
            self.held_bytes -= flight.bytes
            flight.forget_tokens()

    def _abandon(self, flight: PendingGroup) -> None:
        if worker := self.balancer.release(flight):
            worker.cancelled.append(flight.group_id)
            self.balancer.told.add(worker.name)
        for index in flight.live_lanes:
            self._drop(flight, index, flight.part(index, self.lanes[index].roles), DropReason.DEADLINE)

    def _drop(self, flight: PendingGroup, index: int, group: Group, reason: DropReason) -> None:
        flight.dropped[index] = reason
        self.lanes[index].ledger.drop(flight.group_id, reason)
        self.lanes[index].set_aside(group, reason)
        self._changes.append(Dropped(flight.group_id, reason, index))

    def _restore(self, events: Iterable[Event]) -> None:
        flights: dict[int, PendingGroup] = {}
        for event in events:
            if isinstance(event, Admitted):
                flights[event.group_id] = PendingGroup(event)
            elif isinstance(event, Dropped):
                flights[event.group_id].dropped[event.lane] = event.reason
            else:
                flights[event.group_id].absorb(event)
        for flight in sorted(flights.values(), key=lambda each: (sum(each.least_versions), each.group_id)):
            for index, (lane, floor) in enumerate(zip(self.lanes, flight.admission.floors, strict=True)):
                if flight.group_id in lane.settled or (floor is None and lane.done):
                    continue
                flight.lanes.add(index)
                if index in flight.dropped or floor is None or not lane.ledger.room(floor):
                    reason = flight.dropped.setdefault(index, DropReason.RESIZED)
                    if reason is DropReason.UNUSED and flight.unfinished:  # its tokens were forgotten
                        flight.forget_tokens()
                    lane.set_aside(flight.part(index, lane.roles), reason)
            if not flight.lanes:
                continue
            self._flights[flight.group_id] = flight
            self.held_bytes += flight.bytes
            self._reserve(flight)
            if flight.unfinished:
                self._queue(flight)
            else:
                self._settle(flight)
