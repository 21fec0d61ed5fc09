"""A controller loop of one's own: the built-in one, with an extra figure and an early stop."""

from __future__ import annotations

from statistics import fmean

import offbeat

TARGET = 0.5  # mean training reward
WINDOW = 5  # steps


async def train(run: offbeat.Run) -> None:
    recent: list[float] = []
    for step in run.steps():
        solved = []
        async for group in run.store.take(step):
            run.learner.accumulate(group)
            solved.append(any(group.rewards))
        version = await run.learner.step()
        run.rollout.adopt(version)
        metrics = await run.record(step, {"solved_at_least_once": fmean(solved)})
        recent = [*recent, metrics["reward"]][-WINDOW:]
        if len(recent) == WINDOW and fmean(recent) >= TARGET:
            return  # the run is evaluated and exported as it stands
