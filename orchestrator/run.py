"""What a training loop is given: the three roles, and the bookkeeping that follows each step."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator
from typing import Protocol

from actors.gauges import Gauges
from actors.handles import StoreHandle
from actors.learner_group import LearnerGroup
from actors.specs import SeatedGroup
from actors.store_actor import Summary
from actors.supervisor import Supervisor
from orchestrator.errors import OffbeatError
from orchestrator.recorder import Recorder
from orchestrator.schema import EvalSection
from orchestrator.terminal import Terminal
from orchestrator.trackers import Trackers

_MISMATCH = 0.1  # nats a token between sampler and learner on the same weights; bf16 alone stays far below


class StoreSide(Protocol):
    def take(self, step: int) -> AsyncIterator[SeatedGroup]: ...


class LearnerSide(Protocol):
    def accumulate(self, group: SeatedGroup) -> None: ...

    async def step(self) -> int: ...


class RolloutSide(Protocol):
    def adopt(self, version: int) -> None: ...


class _InTurn:
    """Only the open step can be filled, so a wait for any other would never end."""

    def __init__(self, store: StoreSide, learner: LearnerGroup, steps: int) -> None:
        self._store, self._learner, self._steps = store, learner, steps

    def take(self, step: int) -> AsyncIterator[SeatedGroup]:
        if not step == self._learner.version < self._steps:
            raise OffbeatError(
                f"run.loop: take({step}) is out of turn: {self._learner.version} of {self._steps} steps are trained. "
                "Take the steps that run.steps() gives, each after the run.learner.step() of the one before."
            )
        return self._store.take(step)


class Run:
    """The handles of a live run, for a loop of your own. Failures, checkpoints and resuming happen behind them."""

    def __init__(self, store: StoreSide, learner: LearnerGroup, rollout: RolloutSide, steps: int, books: Books) -> None:
        self.store: StoreSide = _InTurn(store, learner, steps)
        self.learner: LearnerSide = learner
        self.rollout: RolloutSide = rollout
        self._learner, self._steps, self._books = learner, steps, books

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
        await self._books.evaluate_if_due(step + 1)
        return metrics


class Books:
    """Metrics go to the run folder, the terminal, Ray's gauges and the trackers."""

    def __init__(
        self,
        supervisor: Supervisor,
        store: StoreHandle,
        config: EvalSection,
        recorder: Recorder,
        terminal: Terminal,
        trackers: Trackers,
        name: str,
        recorded: int,
    ) -> None:
        self.recorded = recorded  # steps that have their line
        self._supervisor, self._store, self._config = supervisor, store, config
        self._recorder, self._terminal, self._trackers, self._gauges = recorder, terminal, trackers, Gauges(name)
        self._seconds, self._tokens = 0.0, 0
        self._evaluation: tuple[int, asyncio.Task[None]] | None = None
        self._warned: set[str] = set()

    async def record(self, step: int, known: dict[str, float]) -> dict[str, float]:
        await self.catch_up(step)
        seconds, tokens = await self._store.call("clock")
        elapsed = seconds - self._seconds
        known = {**known, "time/step": elapsed, **self._recorder.idle_shares(), "restarts": self._supervisor.restarts}
        if elapsed > 0:
            known["tokens_per_second"] = (tokens - self._tokens) / elapsed
        self._seconds, self._tokens = seconds, tokens
        metrics = await self._write(step, known)
        self._terminal.step(metrics)
        self._gauges.set(metrics)
        return metrics

    async def catch_up(self, steps: int, known: dict[int, dict[str, float]] | None = None) -> None:
        """Derive from the log the lines that a crash, or a loop that does not record, left out."""
        for step in range(self.recorded, steps):
            await self._write(step, (known or {}).get(step, {}))

    async def evaluate_if_due(self, version: int, last: bool = False) -> None:
        every = self._config.every
        due = last or not version or (every and version % every == 0)
        if due and self._config.sets and not (self._evaluation and self._evaluation[0] == version):
            await self.evaluated()
            await self._store.call("evaluate", version)
            self._evaluation = version, self._supervisor.spawn(self._report_evaluation(version))

    async def evaluated(self) -> None:
        if self._evaluation:
            await asyncio.shield(self._evaluation[1])

    async def _write(self, step: int, known: dict[str, float]) -> dict[str, float]:
        summary: Summary = await self._store.call("summary", step)
        metrics = {"step": step, **summary.metrics, **known}
        if step >= self.recorded:
            self._recorder.step(metrics)
            self._trackers.log(step, metrics)
            self.recorded = step + 1
        self._check(metrics, summary.error)
        return metrics

    async def _report_evaluation(self, version: int) -> None:
        for name, summary in (await self._store.call("evaluation", version)).items():
            self._trackers.log(version, {f"eval/{name}/{key}": value for key, value in summary.metrics.items()})
            self._terminal.say(describe_evaluation(name, version, summary))

    def _check(self, metrics: dict[str, float], error: str | None) -> None:
        """Each kind of warning is given once. The metrics go on counting."""
        warnings = {}
        if error:
            warnings["unscored"] = f"An episode got no reward and is left out (see episodes/unscored): {error}"
        if any(key.endswith("no_answer") and value == 1 for key, value in metrics.items()):
            warnings["no_answer"] = (
                "No reply had an answer that the reward could find. Ask for one in the prompt, or raise "
                "rollout.max_new_tokens."
            )
        if metrics.get("lag/max") == 0 and metrics.get("ratio/mean_abs_log", 0) > _MISMATCH:
            warnings["mismatch"] = (
                f"The engine and the learner disagree by {metrics['ratio/mean_abs_log']:.2f} nats a token on the same "
                "version. Run `offbeat audit`, and try rollout.engine=embedded."
            )
        if metrics.get("learner/skipped"):
            warnings["skipped"] = "The update was skipped: its gradient was not finite, or no token was in the loss."
        for kind in warnings.keys() - self._warned:
            self._warned.add(kind)
            self._recorder.event("warning", f"Warning, step {int(metrics['step'])}: {warnings[kind]}")


def describe_evaluation(name: str, version: int, summary: Summary) -> str:
    metrics = summary.metrics
    if "reward" not in metrics:
        return f"eval {name}, version {version}: nothing was scored. {summary.error}"
    passes = "".join(f"  {key} {value:.3f}" for key, value in metrics.items() if key.startswith("pass@"))
    unscored = f"  {metrics['unscored']} unscored" if metrics["unscored"] else ""
    figures = f"reward {metrics['reward']:.3f}{passes}  {metrics['prompts']} prompts{unscored}"
    return f"eval {name}, version {version}: {figures}"
