"""What a training loop is given: one policy's handles on the three roles."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from typing import Protocol

from offbeat.actors.handles import RolloutPool, StoreHandle
from offbeat.actors.learner_group import LearnerGroup
from offbeat.actors.specs import SeatedGroup
from offbeat.errors import OffbeatError
from offbeat.orchestrator.books import Books, Evaluations


class StoreSide(Protocol):
    def take(self, step: int) -> AsyncIterator[SeatedGroup]: ...


class LearnerSide(Protocol):
    def accumulate(self, group: SeatedGroup) -> None: ...

    async def step(self) -> int: ...


class RolloutSide(Protocol):
    def adopt(self, version: int) -> None: ...


class _InTurn:
    """Only the open step can be filled, so a wait for any other would never end."""

    def __init__(self, store: StoreHandle, learner: LearnerGroup, steps: int) -> None:
        self._store, self._learner, self._steps = store, learner, steps

    def take(self, step: int) -> AsyncIterator[SeatedGroup]:
        if not step == self._learner.version < self._steps:
            raise OffbeatError(
                f"run.loop: take({step}) is out of turn: {self._learner.version} of {self._steps} steps are trained. "
                "Take the steps that run.steps() gives, each after the run.learner.step() of the one before."
            )
        return self._store.take(step, self._learner.lane)


class _Announcer:
    def __init__(self, rollout: RolloutPool, lane: int) -> None:
        self._rollout, self._lane = rollout, lane

    def adopt(self, version: int) -> None:
        self._rollout.adopt(version, self._lane)


class Run:
    """The handles of a live run, for a loop of your own. Failures, checkpoints and resuming happen behind them.

    With several policies the loop runs once for each trained one, side by side, and `policy` names it.
    """

    def __init__(
        self,
        store: StoreHandle,
        learner: LearnerGroup,
        rollout: RolloutPool,
        steps: int,
        books: Books,
        evaluations: Evaluations,
    ) -> None:
        self.policy = learner.policy
        self.store: StoreSide = _InTurn(store, learner, steps)
        self.learner: LearnerSide = learner
        self.rollout: RolloutSide = _Announcer(rollout, learner.lane)
        self._learner, self._steps, self._books, self._evaluations = learner, steps, books, evaluations

    def steps(self) -> Iterator[int]:
        """The steps that are left. After a resume they do not start at 0."""
        while (step := self._learner.version) < self._steps:
            yield step
            if self._learner.version == step:
                raise OffbeatError(f"run.loop: step {step} was not trained. Await run.learner.step() in every step.")

    async def record(self, step: int, extra: dict[str, float] | None = None) -> dict[str, float]:
        """Log the step that was just trained, with any figures of yours, and start an evaluation if one is due."""
        if step != self._learner.version - 1:
            raise OffbeatError(f"run.loop: record({step}) must follow that step's run.learner.step().")
        metrics = await self._books.record(step, {**self._learner.metrics.get(step, {}), **(extra or {})})
        await self._evaluations.start_if_due()
        return metrics
