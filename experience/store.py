"""The experience store: prompts go out to workers, and finished groups go on to steps.

It joins the ledger, the workers and the groups in flight, and has no clock, I/O or task of its own. Whoever drives it
writes `changes()` to the journal and `closing()` to the log. Evaluation takes the same path to the workers, with
negative group ids, and stays out of the ledger.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Collection, Iterable, Sequence

from experience.advantages import Advantage, settle
from experience.config import GroupConfig, StoreError
from experience.crew import Crew, Worker
from experience.flight import Flight
from experience.journal import Admitted, Dropped, Event
from experience.ledger import Ledger
from experience.messages import Orders, Progress, Report, Sampling
from experience.records import DropReason, Group, Prompt

_FILTERED_STEPS = 20  # steps' worth of groups filtered in a row, after which nothing is being learnt
_LEAST_UNSCORED = 8  # groups in a row; fewer could be a run of bad rows


class Store:
    def __init__(
        self,
        config: GroupConfig,
        prompts: Iterable[Prompt],
        sampling: Sampling,
        steps: int,
        *,
        max_bytes: float = float("inf"),
        advantage: Advantage | None = None,
        step: int = 0,
        head: int = 0,
        settled: Collection[int] = (),
        journal: Iterable[Event] = (),
    ) -> None:
        """A resumed run gives its committed steps, its newest version, the log's group ids and the journal."""
        self.config, self.sampling, self.head = config, sampling, head
        self.ledger = Ledger(config.groups_per_step, config.max_staleness, steps, step)
        self.crew = Crew()
        self.admitting = False
        self.held_bytes = 0
        self.sampled_tokens = 0
        self.failure: StoreError | None = None
        self._max_bytes, self._advantage = max_bytes, advantage
        self._flights: dict[int, Flight] = {}
        self._unassigned: list[tuple[int, int]] = []  # a heap of (deadline, group id)
        self._seats: dict[int, list[int]] = {}  # by step, until it is committed
        self._dropped: list[int] = []  # since the last commit
        self._dropped_in_a_row = self._unscored_in_a_row = 0
        self._changes: list[Event] = []
        self._evaluations: dict[str, list[int]] = {}
        self._evaluation_ids = itertools.count(-1, -1)
        self._restore(event for event in journal if event.group_id not in settled)
        known = {*settled, *self._flights}
        self._prompts = (entry for entry in enumerate(prompts) if entry[0] not in known)
        self._next = next(self._prompts, None)

    # Rollout workers

    def join(self, name: str, capacity: int) -> None:
        self.crew.workers[name] = Worker(name, capacity)

    def leave(self, name: str) -> None:
        """Its episodes go on elsewhere, from their last reported token. Whatever it says later is ignored."""
        self.crew.workers.pop(name, None)
        for flight in self._flights.values():
            if flight.worker == name and flight.unfinished and not flight.dropped:
                self._queue(flight)
        self.dispatch()

    def report(self, name: str, report: Report) -> None:
        if (worker := self.crew.workers.get(name)) is None:
            return
        worker.version, worker.waiting = report.version, report.waiting
        for progress in report.progress:
            flight = self._flights.get(progress.group_id)
            if flight is None or flight.worker != name or flight.episodes[progress.member].outcome:
                continue
            self._absorb(flight, progress)
            self.sampled_tokens += sum(int((span.versions >= 0).sum()) for span in progress.spans)
            worker.episodes -= progress.outcome is not None
            if progress.group_id >= 0:
                self._changes.append(progress)
                if not flight.unfinished:
                    self._settle(flight)
        self.dispatch()

    def has_orders(self, name: str) -> bool:
        worker = self.crew.workers.get(name)
        return worker is not None and bool(worker.assignments or worker.cancelled or worker.head != self.head)

    def orders(self, name: str) -> Orders:
        if (worker := self.crew.workers.get(name)) is None:
            return Orders(self.head)
        assignments = [each for each in worker.assignments if each.group_id not in worker.cancelled]
        orders = Orders(self.head, assignments, worker.cancelled)
        worker.head, worker.assignments, worker.cancelled = self.head, [], []
        return orders

    # Steps

    def take(self, step: int) -> list[Group]:
        """Seat what can be seated in this step now."""
        seated = []
        while self.ledger.step == step:
            if (group_id := self.ledger.seat()) is not None:
                seated.append(group_id)
            elif self.config.on_deadline == "drop" and (late := self.ledger.blocker()) is not None:
                self._drop(self._flights[late], DropReason.DEADLINE)
            elif self.exhausted and self.ledger.free < self.config.groups_per_step:
                self.ledger.close()
            else:
                break
        self._seats.setdefault(step, []).extend(seated)
        self.dispatch()
        return self.groups(seated)

    @property
    def exhausted(self) -> bool:
        """Whether every prompt of every epoch has been seated or dropped."""
        return self._next is None and not self.ledger.outstanding

    @property
    def can_take(self) -> bool:
        """Whether `take` would get further now."""
        return self.ledger.can_seat or self.exhausted or (self.config.on_deadline == "drop" and self.ledger.ready > 0)

    def holds(self, group_id: int) -> bool:
        return group_id in self._flights

    def groups(self, group_ids: Iterable[int]) -> list[Group]:
        return [group for group_id in group_ids if (group := self._flights[group_id].group)]

    def closing(self, step: int | None) -> list[Group]:
        """What the step's commit holds: its groups in order, and those dropped so far."""
        return self.groups([*(self._seats[step] if step is not None else []), *self._dropped])

    def committed(self, step: int | None, groups: Sequence[Group]) -> None:
        if step is not None:
            del self._seats[step]
        for group in groups:
            self.held_bytes -= self._flights.pop(group.group_id).bytes
        self._dropped = [group_id for group_id in self._dropped if group_id in self._flights]
        self.dispatch()

    def announce(self, version: int) -> None:
        self.head = max(self.head, version)
        self.dispatch()

    def changes(self, snapshot: bool = False) -> list[Event]:
        """The events since the last call or, for a snapshot, those that rebuild everything uncommitted."""
        changes, self._changes = self._changes, []
        if snapshot:
            return [event for group_id, flight in self._flights.items() if group_id >= 0 for event in flight.events()]
        return changes

    # Evaluation

    def evaluate(self, name: str, prompt_ids: Iterable[int], samples: int, sampling: Sampling) -> None:
        """Sample these prompts under the newest version. Announce no other until `has_evaluated`."""
        self._evaluations[name] = []
        for prompt_id in prompt_ids:
            admission = Admitted(
                next(self._evaluation_ids), Prompt(name, 0, int(prompt_id)), self.head, samples, sampling
            )
            self._flights[admission.group_id] = flight = Flight(admission, deadline=-1)
            self._evaluations[name].append(admission.group_id)
            self._queue(flight)
        self.dispatch()

    def has_evaluated(self, name: str) -> bool:
        return not any(self._flights[group_id].unfinished for group_id in reversed(self._evaluations[name]))

    def evaluated(self, name: str) -> list[Group]:
        flights = [self._flights.pop(group_id) for group_id in self._evaluations.pop(name)]
        self.held_bytes -= sum(flight.bytes for flight in flights)
        return [flight.assemble() for flight in flights]

    # Scheduling

    def dispatch(self) -> None:
        """Hand out groups that lost their worker, nearest deadline first, and then admit new ones."""
        while self._unassigned:
            flight = self._flights.get(self._unassigned[0][1])
            if flight is not None and not flight.dropped:
                if (worker := self.crew.lightest(flight.least_version)) is None:
                    return
                self._assign(flight, worker)
            heapq.heappop(self._unassigned)
        if not self.admitting or self.failure:
            return
        size = self.config.size_at(self.ledger.step)
        for worker in self.crew.shares(self.ledger.room(self.head), size):
            if self._next is None or (
                self.held_bytes > self._max_bytes and self.ledger.outstanding >= self.ledger.free
            ):
                return
            assert worker.version is not None
            if self.ledger.room(worker.version):
                admission = Admitted(*self._next, worker.version, size, self.sampling)
                self._next = next(self._prompts, None)
                flight = Flight(admission, self.ledger.admit(admission.group_id, admission.floor))
                self._flights[admission.group_id] = flight
                self._changes.append(admission)
                self._assign(flight, worker)

    def _assign(self, flight: Flight, worker: Worker) -> None:
        flight.worker = worker.name
        worker.episodes += flight.unfinished
        worker.assignments.append(flight.assignment())

    def _queue(self, flight: Flight) -> None:
        flight.worker = None
        heapq.heappush(self._unassigned, (flight.deadline, flight.admission.group_id))

    # How a group ends

    def _absorb(self, flight: Flight, progress: Progress) -> None:
        self.held_bytes -= flight.bytes
        flight.absorb(progress)
        self.held_bytes += flight.bytes

    def _settle(self, flight: Flight) -> None:
        group = flight.assemble()
        try:
            reason = settle(group, self.config, flight.admission.sampling.max_new_tokens, self._advantage)
        except StoreError as error:
            self.failure = self.failure or error
            return
        self._unscored_in_a_row = self._unscored_in_a_row + 1 if reason is DropReason.UNSCORED else 0
        self._dropped_in_a_row = self._dropped_in_a_row + 1 if reason else 0
        if reason is None:
            flight.group = group
            self.ledger.finish(group.group_id)
            return
        self._drop(flight, reason)
        per_step = self.config.groups_per_step
        most_filtered = self.config.max_filtered or _FILTERED_STEPS * per_step
        if self._unscored_in_a_row >= max(_LEAST_UNSCORED, 2 * per_step):
            self.failure = self.failure or StoreError(
                f"Nothing is being scored: {self._unscored_in_a_row} groups in a row got no reward. The last error: "
                f"{group.episodes[0].outcome.info.get('error')} Try the reward alone with `offbeat score`."
            )
        elif reason is DropReason.FILTERED and self._dropped_in_a_row >= most_filtered:
            self.failure = self.failure or StoreError(
                f"Every group is being filtered: {self._dropped_in_a_row} in a row had equal scores (the last: "
                f"{group.episodes[0].outcome.reward}). Use prompts that the model sometimes solves, or raise "
                "algorithm.group_size or algorithm.max_filtered."
            )

    def _drop(self, flight: Flight, reason: DropReason) -> None:
        self.ledger.drop(flight.admission.group_id, reason)
        self._changes.append(Dropped(flight.admission.group_id, reason))
        self._set_aside(flight, reason)

    def _set_aside(self, flight: Flight, reason: DropReason) -> None:
        if flight.unfinished and (worker := self.crew.workers.get(flight.worker or "")):
            worker.episodes -= flight.unfinished
            worker.cancelled.append(flight.admission.group_id)
        flight.worker, flight.dropped = None, reason
        flight.group = flight.assemble()
        self._dropped.append(flight.admission.group_id)

    def _restore(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, Admitted):
                self._flights[event.group_id] = Flight(event)
            elif isinstance(event, Dropped):
                self._flights[event.group_id].dropped = event.reason
            else:
                self._absorb(self._flights[event.group_id], event)
        for group_id, flight in sorted(self._flights.items(), key=lambda item: (item[1].admission.floor, item[0])):
            if flight.dropped or not self.ledger.room(flight.admission.floor):
                self._set_aside(flight, flight.dropped or DropReason.RESIZED)
                continue
            flight.deadline = self.ledger.admit(group_id, flight.admission.floor)
            if flight.unfinished:
                self._queue(flight)
            else:
                self._settle(flight)
