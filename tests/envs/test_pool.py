import asyncio
import os
import signal
import subprocess
import sys
import time

import pytest

from offbeat.envs.protocol import TaskError
from tests.envs.scoring import attempt, build, gone, rewards, row, scores, with_worker, write

OBEDIENT = """
import asyncio, os, re, signal, sys, threading, time

def score(completion):
    exec(completion)
    return os.getpid()

async def overlapping(completion):
    await asyncio.sleep(0.2)
    await eval(completion)
    return os.getpid()
"""
HOLD_THE_GIL = "re.match('(a+)+$', 'a' * 99 + 'b')"


@pytest.fixture
def path(tmp_path):
    return write(tmp_path, OBEDIENT)


def test_a_reward_has_the_main_thread_with_no_event_loop(path):
    code = "signal.signal(signal.SIGALRM, signal.SIG_IGN); asyncio.run(asyncio.sleep(0))"
    [score] = scores(path, [(row(), code)])
    assert score.error is None and score.reward != os.getpid()


def test_endless_calls_lose_their_processes_and_the_pool_recovers(path, tmp_path):
    endless = f"open({str(tmp_path)!r} + f'/{{os.getpid()}}.pid', 'w')\nwhile True: time.sleep(0.01)"

    async def scenario(worker):
        got = await asyncio.gather(*(worker.score(attempt(code)) for code in [endless] * 3 + ["pass"] * 10))
        again = await asyncio.gather(*(worker.score(attempt("time.sleep(0.05)")) for _ in range(6)))
        assert {score.reward for score in again} == set(worker.pool.pids) and len(worker.pool.pids) == 2
        assert [await asyncio.to_thread(gone, int(file.stem)) for file in tmp_path.glob("*.pid")] == [True] * 3
        return got

    got = with_worker(build(path, processes=2, reward_timeout=1), scenario)
    assert all(score.reward is None and "env.reward_timeout" in score.error for score in got[:3])
    assert all(score.reward for score in got[3:])


def test_time_spent_queued_or_importing_is_not_counted(tmp_path):
    path = write(tmp_path, OBEDIENT + "time.sleep(0.6 * ('pytest' not in sys.modules))")
    got = rewards(path, [(row(), "os._exit(1)")] + [(row(), "time.sleep(0.1)")] * 30, processes=1, reward_timeout=0.5)
    assert got[0] is None and len(set(got[1:])) == 1 and got[1]


def test_a_crash_names_its_cause_and_costs_one_call(path):
    codes = ["os._exit(3)", "os.kill(os.getpid(), signal.SIGKILL)", "pass"]
    first, second, third = scores(path, [(row(), code) for code in codes], processes=1)
    assert "exit status 3" in first.error and "Killed" in second.error and third.reward


def test_prints_reach_neither_the_channel_nor_standard_output(path, capfd):
    code = "print('x' * 100_000); os.write(1, b'raw'); assert sys.stdin.read() == ''"
    assert all(rewards(path, [(row(), code)] * 2, processes=1))
    out, err = capfd.readouterr()
    assert out == "" and "raw" in err


def test_async_rewards_overlap_in_one_process(path):
    start = time.monotonic()
    got = rewards(f"{path}:overlapping", [(row(), "asyncio.sleep(0.3)")] * 100)
    assert len(set(got)) == 1 and got[0] and time.monotonic() - start < 10  # 50 s one after another


@pytest.mark.parametrize("fault", ["asyncio.sleep(99)", "os._exit(1)", "time.sleep(99)"])
def test_an_async_reward_that_hangs_or_crashes_costs_its_neighbours_nothing(path, fault):
    codes = ["asyncio.sleep(0.1)", fault, "asyncio.sleep(0.1)"]
    got = rewards(f"{path}:overlapping", [(row(), code) for code in codes], reward_timeout=0.8)
    assert [value is not None for value in got] == [True, False, True]


def test_a_call_that_is_given_up_frees_its_process(path):
    async def scenario(worker):
        [pid] = worker.pool.pids
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(worker.score(attempt("time.sleep(99)")), 0.1)
        return (await worker.score(attempt("pass"))).reward, await asyncio.to_thread(gone, pid)

    assert all(with_worker(build(path, processes=1), scenario))


def test_a_file_that_does_not_import_on_the_worker_fails_its_start(tmp_path):
    path = write(tmp_path, f"import os\nassert os.getpid() == {os.getpid()}\ndef score(): return 1")
    with pytest.raises(TaskError, match="line 2: AssertionError"):
        rewards(path, [(row(), "")])


def test_processes_die_with_a_killed_parent_even_while_holding_the_gil(path):
    code = f"print(os.getpid()); {HOLD_THE_GIL}"
    program = f"""
from offbeat.envs.config import EnvConfig
from offbeat.envs.protocol import Row
from offbeat.envs.task import Task
from offbeat.envs.worker import score_rows
task = Task.build(EnvConfig(), dict(t={path!r}), dict(t=[]), answered=[])
score_rows(task, "t", [(Row("", "", {{}}), {code!r})])
"""
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE) as parent:
        child = int(parent.stderr.readline())
        parent.kill()
    if not gone(child):
        os.kill(child, signal.SIGKILL)
        pytest.fail("the reward's process outlived its parent")
