"""Workers and learner ranks are replaced inside the job."""

import signal
import time

import pytest

from tests.faults.jobs import PACED, Job, assert_sound, running
from tests.runs import command, episodes, read_lines, write_recipe

pytestmark = pytest.mark.slow

# Its observations count its own steps, so a session that skipped or repeated one would show.
COUNTER = """
class Counter:
    def reset(self, prompt):
        self.turns = 0
        return prompt

    def step(self, completion):
        self.turns += 1
        return f"turn {self.turns}", float(self.turns), self.turns == 2
"""
BREAKABLE = """
import os, time

def objective(logprobs, advantages):
    if os.path.exists(os.path.join(os.path.dirname(__file__), "hang")):
        time.sleep(1000)
    return -advantages * logprobs
"""


def test_a_run_outlives_killed_and_frozen_workers_and_a_killed_learner(tmp_path, model_folder):
    (tmp_path / "counter.py").write_text(COUNTER)
    recipe = write_recipe(
        tmp_path,
        model_folder(),
        env={"name": "counter.py:Counter"},
        rollout=PACED["rollout"] | {"workers": 2, "max_new_tokens": 8},
        store=PACED["store"],
        run={"steps": 24, "checkpoint_every": 4},
        cluster={"heartbeat_timeout": 10},
    )
    with Job(recipe).start() as job:
        moments = []
        for number in (signal.SIGKILL, signal.SIGSTOP):
            moments.append((job.hold_mid_step(job.steps + 1), time.time()))
            victim = job.last_sampler()
            victim.send_signal(number)
            job.until(lambda: len(job.events("lost")) == len(moments), "loss")
            job.until(lambda victim=victim: not running(victim), "end of the worker's process")
            job.until(lambda: len(job.actors("rollout")) == 2, "replacement")

        job.hold_mid_step(job.steps + 1)
        second = command("train", recipe)
        assert second.returncode == 1 and "another process is training" in second.stderr
        environment_killed = time.time()
        job.actors("env")["env-0"].kill()

        job.hold_between_checkpoints(max(job.steps + 1, 5), every=4)
        published = {path: path.read_bytes() for path in job.run.glob("weights/*/[!.]*")}
        job.actors("learner")["learner-0"].kill()
        job.pace(0)
        job.until(lambda: job.events("replay"), "replay")
        job.finish()

    causes = [event["cause"] for event in job.events("lost")]
    assert [cause.split()[1] for cause in causes] == ["died", "froze:", "died", "died"], causes
    assert [event["role"] for event in job.events("lost")] == ["rollout", "rollout", "env", "learner"]
    assert job.events("engine")[0]["gpus"] == 0

    (replay,) = job.events("replay")
    assert replay["checkpoint"] >= 4
    replayed = [(event["step"], event["same"]) for event in job.events("replayed")]
    assert replayed == [(replay["checkpoint"] + index, True) for index in range(replay["steps"])]
    assert all(path.read_bytes() == data for path, data in published.items())

    draws = job.draws()
    assert [draws.again(kept, since, environment_killed) for kept, since in moments] == [0, 0]
    assert len(draws.lost()) > 0  # the episodes that began again
    metrics = read_lines(job.run / "metrics.jsonl")
    restarted = [row for row in episodes(job.run) if '"restarts": 1' in row["info"]]
    assert sum(line["episodes/restarts"] for line in metrics) == len(restarted) > 0
    assert {dict(row["rewards"])["env"] for row in episodes(job.run)} == {1.0 + 2.0}
    assert metrics[-1]["restarts"] == 4
    assert_sound(job.run, 24)


def test_past_its_budget_a_run_stops_with_the_first_cause(tmp_path, model_folder):
    (tmp_path / "objective.py").write_text(BREAKABLE)
    recipe = write_recipe(
        tmp_path,
        model_folder(),
        **PACED,
        algorithm={"objective": "objective.py:objective"},
        learner={"timeout": 10},
        run={"steps": 1000},
        cluster={"max_restarts": 2},
    )
    with Job(recipe).start() as job:
        job.until(lambda: job.steps, "step")
        (job.tap / "fail").touch()  # raised in a background task, which no call of the controller awaits
        job.until(lambda: job.events("lost"), "loss")
        (job.tap / "fail").unlink()
        (tmp_path / "hang").touch()  # the learner's heartbeat goes on
        job.until(lambda: len(job.events("lost")) == 2, "second loss")
        began = time.monotonic()
        job.actors("env")["env-0"].kill()
        assert job.ended() == 1
        assert time.monotonic() - began < 30

    causes = [event["cause"] for event in job.events("lost")]
    assert "learner-0 hung" in causes[1] and "env-0 died" in causes[2]
    last = job.output.strip().splitlines()[-1]
    assert "The first cause: rollout-0 raised" in last and "the test broke the engine" in last
    assert "cluster.max_restarts" in last and "env-0" not in last
