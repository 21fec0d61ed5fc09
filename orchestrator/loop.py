"""The training loop. Synchronous training is this loop with `max_staleness: 0`."""

from __future__ import annotations

from offbeat.orchestrator.run import Run


async def train(run: Run) -> None:
    for step in run.steps():
        async for group in run.store.take(step):  # as they finish, within the staleness bound
            run.learner.accumulate(group)
        version = await run.learner.step()
        run.rollout.adopt(version)  # episodes in flight carry on
        await run.record(step)
