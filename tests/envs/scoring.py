"""Short ways to build a task and score with it."""

import asyncio
import contextlib
import textwrap
import time

import psutil

from offbeat.envs.config import EnvConfig
from offbeat.envs.protocol import Row, TaskError
from offbeat.envs.task import Task
from offbeat.envs.worker import EnvWorker, attempt_of, score_rows
from offbeat.orchestrator.schema import EnvSection, extract_config
from offbeat.validation import validate


def write(folder, source, name="user.py"):
    path = folder / name
    path.write_text(textwrap.dedent(source).lstrip("\n"))
    return str(path)


def row(answer="12", prompt="Question?", **columns):
    return Row(prompt, answer, {"prompt": prompt, "answer": answer, **columns})


def build(reward, columns=("prompt", "answer"), **env):
    config = extract_config(EnvConfig, validate(EnvSection, env, "env.", error=TaskError))
    answered = ["train"] if {"answer", "reward_model"} & set(columns) else []
    return Task.build(config, {"train": reward}, {"train": list(columns)}, answered)


def scores(reward, pairs, **env):
    return score_rows(build(reward, pairs[0][0].columns, **env), "train", pairs)


def rewards(reward, pairs, **env):
    return [score.reward for score in scores(reward, pairs, **env)]


def attempt(completion, answer="12"):
    return attempt_of("train", row(answer), completion)


def with_worker(task, scenario):
    async def run():
        worker = EnvWorker(task)
        await worker.start()
        try:
            return await scenario(worker)
        finally:
            await worker.close()

    return asyncio.run(run())


def gone(pid, seconds=10):
    deadline = time.monotonic() + seconds
    with contextlib.suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
    return True
