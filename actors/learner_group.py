"""The controller's handle on the learner ranks.

One task drives the ranks through every step, in the order: commit, update, write the delta, checkpoint. If a rank is
lost, that task ends with the whole group, and a new group does the same from the last checkpoint: steps that the log
has are replayed from it, and versions that the chain has are adopted, not published.
"""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from offbeat.actors.handles import StoreHandle, fatal
from offbeat.actors.learner_actor import LearnerActor
from offbeat.actors.specs import LearnerSpec, SeatedGroup, StepSettings
from offbeat.actors.supervisor import Lost, Member, Supervisor
from offbeat.actors.turns import Turns
from offbeat.errors import OffbeatError
from offbeat.experience.log import Commit
from offbeat.experience.waiting import Watchers, all_of, first, within
from offbeat.storage.paths import POLICY


@dataclass
class _OpenStep:
    step: int
    batches: list[list[int]] = field(default_factory=list)  # given to the learner, perhaps to a lost one
    pending: list[int] = field(default_factory=list)  # arrived while it was busy; they will be the next batch
    closed: bool = False


class Room:
    """Devices for the ranks of one learner group, or of several that take turns."""

    def __init__(self, supervisor: Supervisor, role: str, groups: int = 1) -> None:
        self.role, self.groups, self.turns = role, groups, Turns()
        self.reservation = supervisor.reserve(role, supervisor.demands[role].fewest)


class LearnerGroup:
    def __init__(self, supervisor: Supervisor, spec: LearnerSpec, store: StoreHandle, room: Room) -> None:
        self.policy, self.lane = spec.policy, spec.lane
        self.metrics: dict[int, dict[str, float]] = {}  # of the last update
        self._supervisor, self._spec, self._store = supervisor, spec, store
        self._room, self._demand = room, supervisor.demands[room.role]
        self._loaded = False  # whether the ranks have a model
        self._open = _OpenStep(-1)  # until the store has opened
        self._version = -1  # that the ranks hold
        self._ranks: list[Member] = []
        self._incarnation = 0
        self._checkpointed: int | None = None
        self._export_to: Path | None = None
        self._watchers = Watchers()
        self._task = supervisor.spawn(self._keep())

    def accumulate(self, group: SeatedGroup) -> None:
        """Start on this group's gradient. Returns at once."""
        self._open.pending.append(group.group_id)
        self._watchers.wake()

    async def step(self) -> int:
        """Commit the step, update the weights and publish them. Returns the new version."""
        closing = self._open
        closing.closed = True
        self._watchers.wake()
        await self._watchers.until(lambda: self._open is not closing)
        return closing.step + 1

    @property
    def version(self) -> int:
        """The version that the open step trains."""
        return self._open.step

    async def caught_up(self) -> None:
        await self._watchers.until(lambda: self._version == self._open.step >= 0)

    async def finish(self, export_to: Path) -> None:
        """Checkpoint the last version, and export it."""
        self._export_to = export_to
        self._watchers.wake()
        await asyncio.shield(self._task)

    async def swap_out(self) -> None:
        ranks = self._ranks
        try:
            await all_of(self._ask(rank, "swap_out") for rank in ranks if self._loaded)
        except Lost:
            for rank in ranks:  # its own task notices, and rebuilds the group
                self._supervisor.kill(rank)

    async def swap_in(self) -> None:
        await all_of(self._ask(rank, "swap_in") for rank in self._ranks if self._loaded)

    async def _keep(self) -> None:
        supervisor, proven = self._supervisor, False
        for self._incarnation in itertools.count():
            try:
                await self._start()
                proven = True
                return await first(*map(supervisor.watch, self._ranks), self._work())
            except Lost as loss:
                cause = await self._root_cause(loss)
            self._version, self._loaded = -1, False
            for rank in self._ranks:
                supervisor.kill(rank)
            self._room.turns.give_up(self, gone=True)
            await self._tell_store("fence", -1)
            if isinstance(cause.error, OffbeatError) or (cause.error is not None and not proven):
                raise fatal(supervisor, cause)
            await supervisor.spend(cause)

    async def _root_cause(self, loss: Lost) -> Lost:
        """A rank's error may be the echo of another rank's death."""
        if loss.error is not None:
            try:
                await all_of(self._supervisor.feel(rank) for rank in self._ranks if rank is not loss.member)
            except Lost as death:
                return death
        return loss

    async def _start(self) -> None:
        supervisor, demand, world, room = self._supervisor, self._demand, self._demand.fewest, self._room
        prefix = "learner" if self.policy == POLICY else f"learner-{self.policy}"
        suffix = f".{self._incarnation}" if self._incarnation else ""
        self._ranks = [
            supervisor.create(LearnerActor, room.role, f"{prefix}-{rank}{suffix}", room.reservation, rank, room.groups)
            for rank in range(world)
        ]
        await all_of(supervisor.arrival(rank, room.reservation) for rank in self._ranks)
        arguments = self._spec, await self._store.actor(), self._incarnation
        addresses = await all_of(supervisor.starting(rank, "prepare", *arguments) for rank in self._ranks)
        await room.turns.take(self)
        await all_of(
            supervisor.starting(rank, "start", index, world, addresses[0], demand.threads, demand.gpus)
            for index, rank in enumerate(self._ranks)
        )
        self._loaded = True

    async def _work(self) -> None:
        if self._open.step < 0:
            self._open = _OpenStep(await self._store.first_step(self.lane))
        head = await self._tell_store("fence", self._incarnation)
        await self._restore(head)
        saving: asyncio.Future[None] = asyncio.ensure_future(asyncio.sleep(0))
        try:
            while await self._unless_failed(saving, self._train(head)):
                every = self._spec.checkpoint_every
                if every and self._version % every == 0:
                    saving = await self._checkpoint(saving)
                self._room.turns.give_up(self)
            if self._version != self._checkpointed and self._version:
                saving = await self._checkpoint(saving)
            if self._room.groups > 1:  # the others go on without it
                await self._each("swap_out")
                self._room.turns.give_up(self, gone=True)
            await saving
        finally:
            if not saving.cancel() and not saving.cancelled():
                saving.exception()
        await self._ask(self._ranks[0], "export", self._version, self._export_to)

    @staticmethod
    async def _unless_failed(saving: asyncio.Future[None], job: Any) -> bool:
        async def failure() -> bool:
            await asyncio.shield(saving)
            return await asyncio.Future()

        return await first(failure(), job)

    async def _restore(self, head: int) -> None:
        event = self._event
        checkpoint, passed_over = await self._ask(self._ranks[0], "newest_checkpoint", head)
        for reason in passed_over:
            event("damaged", f"{reason}.")
        self._checkpointed, self._version = checkpoint, (await self._each("restore", checkpoint))[0]
        start = "the source model" if checkpoint is None else f"the checkpoint of version {checkpoint}"
        if checkpoint is None and self._version:
            start = f"version {self._version}"
            message = (
                f"No checkpoint is whole, and the early versions are pruned. The learner goes on from {start} as it "
                "was published, and the optimizer starts afresh."
            )
            event("optimizer_reset", message, version=self._version)
        if (steps := self._open.step - self._version) > 0:
            message = f"The learner replays {steps} logged step{'s' * (steps > 1)} from {start}."
            event("replay", message, checkpoint=checkpoint, steps=steps)
        self._watchers.wake()

    async def _train(self, head: int) -> bool:
        """One step, or False when the run is to finish."""
        step = self._version
        if step < self._open.step:
            await self._replay(await self._tell_store("committed", step))
        elif not await self._stream(self._open):
            return False
        metrics = (await self._each("update"))[0]
        if step < head:
            same = all(await self._each("adopt", step + 1))
            self._event("replayed", step=step, same=same, lr=metrics.get("learning_rate"))
        else:
            await self._publish(step + 1, anchor=False)
        self._version = step + 1
        if step >= self._open.step - 1:
            self.metrics = {step: metrics}
        if step == self._open.step:
            self._open = _OpenStep(step + 1)
        self._watchers.wake()
        return True

    async def _replay(self, commit: Commit) -> None:
        await self._each("begin", commit.step, StepSettings.from_json(commit.settings))
        for batch in commit.batches:
            await self._accumulate(commit.step, batch)

    async def _stream(self, live: _OpenStep) -> bool:
        def has_news() -> object:
            return (live.pending and self._spec.stream) or live.closed or self._export_to

        await self._wait(lambda: live.batches or has_news())
        if self._export_to:
            return False
        await self._each("begin", live.step, self._spec.settings)
        for index in itertools.count():
            if index == len(live.batches):
                await self._wait(has_news)
                if self._export_to:
                    return False  # the loop left in mid-step, and its groups stay in the journal
                if not live.pending:
                    break
                live.batches, live.pending = [*live.batches, live.pending], []
            await self._accumulate(live.step, live.batches[index])
        await self._tell_store("commit", Commit(live.step, live.batches, self._spec.settings.to_json()))
        return True

    async def _wait(self, holds: Callable[[], object]) -> None:
        if not holds():
            self._room.turns.give_up(self)
            await self._watchers.until(holds)

    async def _accumulate(self, step: int, batch: list[int]) -> None:
        # The ranks are given a reference, so the tokens never pass through the controller.
        await self._each("accumulate", (await self._store.actor()).groups.remote(step, batch, self.lane))

    async def _publish(self, version: int, anchor: bool) -> None:
        dense_bytes = (await self._each("publish", version, anchor))[0]
        await self._tell_store("publish", self._incarnation, version, dense_bytes, anchor)

    async def _checkpoint(self, previous: asyncio.Future[None]) -> asyncio.Future[None]:
        """Capture the state now, and write it while training goes on."""
        version, limit = self._version, self._spec.sync.keep_gb * 1e9
        await previous
        await self._each("save", await self._ask(self._ranks[0], "stage", version))
        if await self._tell_store("wants_anchor", version, limit):
            await self._publish(version, anchor=True)

        async def seal() -> None:
            await all_of(self._ask(rank, "saved") for rank in self._ranks)
            await self._store.call("check_lease")
            oldest = await self._ask(self._ranks[0], "seal", version)
            self._event("checkpoint", version=version)
            await self._tell_store("prune", oldest, limit)

        self._checkpointed = version
        return asyncio.ensure_future(seal())

    def _event(self, kind: str, message: str | None = None, **fields: Any) -> None:
        self._supervisor.observer.event(kind, message, self.policy, **fields)

    async def _tell_store(self, method: str, *args: Any) -> Any:
        return await self._store.call(method, *args, self.lane)

    async def _each(self, method: str, *args: Any) -> list[Any]:
        """Work on the devices."""
        await self._room.turns.take(self)
        return await all_of(self._ask(rank, method, *args) for rank in self._ranks)

    async def _ask(self, rank: Member, method: str, *args: Any) -> Any:
        """The pulse does not vouch for the thread that does the work, so the work has a deadline of its own."""
        timeout = self._spec.settings.settings.learner.timeout
        try:
            return await within(timeout, rank.call(method, *args))
        except TimeoutError:
            raise Lost(rank, f"hung: `{method}` took over learner.timeout ({timeout:g} s)") from None
