"""Store, embedded engine and learner in one process. They take turns, and a tiny model learns to say low token ids."""

from __future__ import annotations

import asyncio
from dataclasses import replace
from statistics import fmean

import numpy as np

from benchmarks.gpu_check.models import SYNC, TINY, folder_of, learner_of
from benchmarks.gpu_check.part import Part
from offbeat.experience.config import GroupConfig
from offbeat.experience.messages import Assignment, Progress, Report, Sampling, Span
from offbeat.experience.policy_queue import PolicyQueue
from offbeat.experience.prompts import PromptOrder, Source
from offbeat.experience.records import NOT_SAMPLED, Outcome, Turn
from offbeat.experience.store import Store
from offbeat.learner.config import LearnerConfig, LossConfig, Settings
from offbeat.models.config import ModelConfig
from offbeat.rollout.config import RolloutConfig
from offbeat.rollout.engine import Engine, Request
from offbeat.rollout.engines import open_engine

STEPS = 20
_SHAPE = replace(TINY, name="loop")  # a folder of its own
_SETTINGS = Settings(LearnerConfig(lr=1e-3), LossConfig(), STEPS, max_new_tokens=16)
_GROUPS = GroupConfig(group_size=8, groups_per_step=4, max_staleness=0)
_WORKER = "worker"
_RISE = 0.2  # of the reward, from the first three steps to the last three; noise gives about 0.02
_MISMATCH = 0.03  # a step's mean difference between the sampler's and the learner's log-probabilities


def run(part: Part) -> None:
    rewards, mismatches = asyncio.run(_train(part))
    first, last, worst = fmean(rewards[:3]), fmean(rewards[-3:]), max(mismatches)
    result = f"from {first:.2f} in the first three steps to {last:.2f} in the last three; bar +{_RISE}"
    part.check(f"reward rises in {STEPS} steps", last > first + _RISE, result)
    result = f"log-probabilities differ by {worst:.1e} on average in the worst step; bar {_MISMATCH}"
    part.check("engine and learner agree", worst < _MISMATCH, result)


async def _train(part: Part) -> tuple[list[float], list[float]]:
    learner, model = learner_of(part, _SHAPE), ModelConfig(str(folder_of(part, _SHAPE)))
    engine = await open_engine("embedded", model, SYNC, RolloutConfig(), threads=1, gpus=float(part.gpu))
    prompts = PromptOrder([Source("train", np.arange(_SHAPE.vocabulary))])
    store = Store([PolicyQueue(_GROUPS, STEPS)], prompts, Sampling(max_new_tokens=_SETTINGS.max_new_tokens))
    store.join(_WORKER, RolloutConfig().concurrency)
    store.admitting = True
    rewards, mismatches = [], []
    for step in range(STEPS):
        store.report(_WORKER, Report((engine.version,)))
        assignments = store.poll(_WORKER).assignments
        episodes = [_play(engine, each, episode.member) for each in assignments for episode in each.episodes]
        store.report(_WORKER, Report((engine.version,), await asyncio.gather(*episodes)))
        groups = store.take(step)
        store.committed(step, store.to_commit(step))

        learner.begin(step, _SETTINGS)
        learner.accumulate(groups)
        mismatches.append(learner.update().get("ratio/mean_abs_log"))  # None if no reply had an advantage
        rewards.append(fmean(episode.outcome.reward or 0 for group in groups for episode in group.episodes))
        await engine.update(step + 1, engine.weights.apply(step + 1, learner.publish()))
        store.announce(step + 1)
    await engine.close()
    return rewards, [mismatch for mismatch in mismatches if mismatch is not None]


async def _play(engine: Engine, assignment: Assignment, member: int) -> Progress:
    """The reward is the share of a reply's tokens that lie in the lowest quarter of the vocabulary."""
    prompt, seed = [1, 2, 3, assignment.prompt.prompt_id], assignment.group_id * _GROUPS.group_size + member
    tokens, logprobs, versions = list(prompt), [0.0] * len(prompt), [NOT_SAMPLED] * len(prompt)
    async for chunk in engine.generate(Request(prompt, assignment.sampling, frozenset(), seed)):
        tokens += chunk.tokens
        logprobs += chunk.logprobs
        versions += [chunk.version] * len(chunk.tokens)
    reply = tokens[len(prompt) :]
    reward = fmean(token < _SHAPE.vocabulary // 4 for token in reply)
    span = Span(0, np.array(tokens, np.int32), np.array(logprobs, np.float32), np.array(versions, np.int32))
    outcome = Outcome("length", reward, turns=[Turn(len(reply), reward)])
    return Progress(assignment.group_id, member, [span], outcome=outcome)
