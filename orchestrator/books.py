"""The bookkeeping that follows each step: metrics, warnings and evaluations."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from offbeat.actors.gauges import Gauges
from offbeat.actors.handles import StoreHandle
from offbeat.actors.store_actor import Summary
from offbeat.actors.supervisor import Supervisor
from offbeat.orchestrator.recorder import Recorder
from offbeat.orchestrator.schema import EvalSection
from offbeat.orchestrator.terminal import Terminal
from offbeat.orchestrator.trackers import Trackers
from offbeat.storage.paths import POLICY

_MISMATCH = 0.1  # nats a token between sampler and learner on the same weights; bf16 alone stays far below


@dataclass(frozen=True)
class Outlets:
    """Where figures and news go."""

    recorder: Recorder
    terminal: Terminal
    trackers: Trackers


class Books:
    """One policy's metrics go to the run folder, the terminal, Ray's gauges and the trackers."""

    def __init__(
        self, supervisor: Supervisor, store: StoreHandle, out: Outlets, run: str, policy: str, lane: int, recorded: int
    ) -> None:
        self.recorded = recorded  # steps that have their line
        self._supervisor, self._store, self._policy, self._lane = supervisor, store, policy, lane
        self._recorder, self._terminal, self._trackers = out.recorder, out.terminal, out.trackers
        self._prefix = "" if policy == POLICY else f"{policy}/"
        self._gauges = Gauges(run if policy == POLICY else f"{run}/{policy}")
        self._seconds, self._tokens = 0.0, 0
        self._warned: set[str] = set()

    async def record(self, step: int, known: dict[str, float]) -> dict[str, float]:
        await self.catch_up(step)
        seconds, tokens = await self._store.call("clock")
        elapsed = seconds - self._seconds
        known = {
            **known,
            "time/step": elapsed,
            **self._recorder.idle_shares(self._policy),
            "restarts": self._supervisor.restarts,
        }
        if elapsed > 0:
            known["tokens_per_second"] = (tokens - self._tokens) / elapsed
        self._seconds, self._tokens = seconds, tokens
        metrics = await self._write(step, known)
        self._terminal.step(metrics, self._policy)
        self._gauges.set(metrics)
        return metrics

    async def catch_up(self, steps: int, known: dict[int, dict[str, float]] | None = None) -> None:
        """Derive from the log the lines that a crash, or a loop that does not record, left out."""
        for step in range(self.recorded, steps):
            await self._write(step, (known or {}).get(step, {}))

    async def _write(self, step: int, known: dict[str, float]) -> dict[str, float]:
        summary: Summary = await self._store.call("summary", step, self._lane)
        metrics = {"step": step, **summary.metrics, **known}
        if step >= self.recorded:
            self._recorder.step(metrics, self._policy)
            self._trackers.log(step, {self._prefix + key: value for key, value in metrics.items()})
            self.recorded = step + 1
        self._check(metrics, summary.error)
        return metrics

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
        if (
            metrics.get("lag/max") == 0
            and "foreign/episodes" not in metrics
            and metrics.get("ratio/mean_abs_log", 0) > _MISMATCH
        ):
            warnings["mismatch"] = (
                f"The engine and the learner disagree by {metrics['ratio/mean_abs_log']:.2f} nats a token on the same "
                "version. Run `offbeat audit`, and try rollout.engine=embedded."
            )
        if metrics.get("learner/skipped"):
            warnings["skipped"] = "The update was skipped: its gradient was not finite, or no token was in the loss."
        for kind in warnings.keys() - self._warned:
            self._warned.add(kind)
            self._recorder.event("warning", f"Warning, step {int(metrics['step'])}: {warnings[kind]}", self._policy)


class Evaluations:
    """One at a time, beside training. With several policies, the run's version is the sum of theirs."""

    def __init__(
        self,
        supervisor: Supervisor,
        store: StoreHandle,
        out: Outlets,
        config: EvalSection,
        versions: Callable[[], tuple[int, ...]],
    ) -> None:
        self._supervisor, self._store, self._out, self._config = supervisor, store, out, config
        self._versions = versions
        self._seen = sum(versions()) - 1
        self._latest: tuple[int, asyncio.Task[None]] | None = None
        self._starting = asyncio.Lock()

    async def start_if_due(self, last: bool = False) -> None:
        every, seen, self._seen = self._config.every, self._seen, sum(self._versions())
        if not self._config.sets or not (last or seen < 0 or (every and self._seen // every > seen // every)):
            return
        async with self._starting:
            if self._latest and self._latest[0] == sum(self._versions()):
                return
            await self.finished()
            versions = self._versions()
            await self._store.call("evaluate", versions)
            self._latest = sum(versions), self._supervisor.spawn(self._report(sum(versions)))

    async def finished(self) -> None:
        if self._latest:
            await asyncio.shield(self._latest[1])

    async def _report(self, version: int) -> None:
        for name, summary in (await self._store.call("evaluation", version)).items():
            self._out.trackers.log(version, {f"eval/{name}/{key}": value for key, value in summary.metrics.items()})
            self._out.terminal.say(describe_evaluation(name, version, summary))


def describe_evaluation(name: str, version: int, summary: Summary) -> str:
    metrics = summary.metrics
    if "reward" not in metrics:
        return f"eval {name}, version {version}: nothing was scored. {summary.error}"
    passes = "".join(f"  {key} {value:.3f}" for key, value in metrics.items() if key.startswith("pass@"))
    unscored = f"  {metrics['unscored']} unscored" if metrics["unscored"] else ""
    figures = f"reward {metrics['reward']:.3f}{passes}  {metrics['prompts']} prompts{unscored}"
    return f"eval {name}, version {version}: {figures}"
