import asyncio

import pytest

from offbeat.envs.protocol import Feedback, Row, Score, SessionLost, TaskError
from tests.envs.scoring import attempt, build, row, with_worker, write

SOURCE = """
import asyncio, os, sqlite3, time
from offbeat.envs.environment import Step

class Counter:
    def __init__(self, start=0, log=None):
        self.count, self.log = start, log
        self.database = sqlite3.connect(":memory:")  # usable only from the thread that opened it

    def reset(self, seed, answer):
        return f"seed {seed}, answer {answer}"

    def step(self, reply):
        self.database.execute("select 1")
        self.count += 1
        return eval(reply) or (f"count {self.count}", 0.5, False)

    def close(self):
        if self.log:
            with open(self.log, "a") as file:
                file.write("closed ")

class Async:
    async def reset(self):
        pass

    async def step(self, completion, reasoning):
        await asyncio.sleep(0)
        return f"{completion}|{reasoning}"

class Broken(Async):
    def reset(self):
        raise KeyError("level")

class Needy(Async):
    def reset(self, level): ...

class Game:
    def reset(self, seed=None):
        return f"game {seed}", {"suffix": "Your move."}

    def step(self, action):
        return action.upper(), len(action), action == "win", action == "late", {}

def make(size):
    assert size == 3
    return Game()

def double(n: int):
    return 2 * n
"""


def user(text):
    return [{"role": "user", "content": text}]


def reply(text="None"):
    return attempt(text).reply


async def opened(worker):
    return (await worker.reset("train", row(), 0)).session


@pytest.fixture
def path(tmp_path):
    return write(tmp_path, SOURCE)


def test_each_episode_has_its_own_object_and_needs_no_reward(path):
    system = [{"role": "system", "content": "Be brief."}]

    async def scenario(worker):
        first, second = await worker.reset("train", Row(system + user("Q"), "007", {}), 5), await opened(worker)
        assert first.messages == system + user("seed 5, answer 007") and first.session.startswith(f"{worker.id}/")
        assert await worker.step(first.session, 0, reply()) == Feedback(user("count 11"), 0.5)
        assert await worker.step(first.session, 1, reply("<think>x</think>None")) == Feedback(user("count 12"), 0.5)
        assert await worker.step(second, 0, reply()) == Feedback(user("count 11"), 0.5)
        assert await worker.score(attempt("")) == Score(0.0)

    with_worker(build(None, name=f"{path}:Counter", options={"start": 10}), scenario)


def test_an_episode_that_changes_its_options_changes_no_other_episodes(path):
    async def scenario(worker):
        change = reply("self.log.append(1) or str(self.log)")
        return [(await worker.step(await opened(worker), 0, change)).messages for _ in range(2)]

    assert (
        with_worker(build(None, name=f"{path}:Counter", options={"log": []}, processes=1), scenario)
        == [user("[1]")] * 2
    )


def test_a_prompt_may_hold_a_tool_call_without_content(path):
    prompt = [*user("Q"), {"role": "assistant", "tool_calls": [{"name": "double"}]}, {"role": "tool", "content": "2"}]
    task = build("exact", tools=[f"{path}:double"])
    assert with_worker(task, lambda worker: worker.reset("train", row(prompt=prompt), 0)).messages == prompt


def test_async_methods_get_what_they_name_and_no_opening_means_the_prompt(path):
    async def scenario(worker):
        opening = await worker.reset("train", row(), 0)
        return opening.messages, await worker.step(opening.session, 0, reply("<think>a</think>b"))

    got = with_worker(build(None, name=f"{path}:Async"), scenario)
    assert got == (user("Question?"), Feedback(user("<think>a</think>b|a")))


def test_every_form_of_result_is_understood_and_others_are_errors(path):
    good = {
        "'hi'": Feedback(user("hi")),
        "(None, 1, True)": Feedback([], 1.0, True),
        "dict(context='fresh', reward=-1)": Feedback([], -1.0, context=user("fresh")),
        "Step([dict(role='tool', content='x')], done=True)": Feedback([{"role": "tool", "content": "x"}], done=True),
    }
    bad = {
        "('a', float('nan'))": "finite number",
        "('a', 0, False, False, {})": "use env.gym",
        "dict(obs='a')": "any of observation",
        "(3, 0)": "An observation is text",
        "1/0": f"{path}, line 15: ZeroDivisionError",
    }

    async def scenario(worker):
        return [await worker.step(await opened(worker), 0, reply(text)) for text in (*good, *bad)]

    got = with_worker(build(None, name=f"{path}:Counter"), scenario)
    assert got[:4] == list(good.values())
    assert all(cause in feedback.error for feedback, cause in zip(got[4:], bad.values(), strict=True))


def test_a_failing_reset_is_an_error_value(path):
    opening = with_worker(build(None, name=f"{path}:Broken"), lambda worker: worker.reset("train", row(), 0))
    assert "KeyError: 'level'" in opening.error


def test_the_latest_turn_is_stepped_once_however_it_is_asked_for(path):
    async def scenario(worker):
        session, slow = await opened(worker), reply("time.sleep(0.2)")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(worker.step(session, 0, slow), 0.02)
        asked = await asyncio.gather(worker.step(session, 0, slow), worker.step(session, 0, slow))
        return [*asked, await worker.step(session, 0, slow), await worker.step(session, 1, reply())]

    got = with_worker(build(None, name=f"{path}:Counter"), scenario)
    assert [feedback.messages for feedback in got] == [user("count 1")] * 3 + [user("count 2")]


def test_a_session_that_is_unknown_or_out_of_step_is_lost(path):
    async def scenario(worker):
        await worker.end("other/0")
        for turn, text in ((0, "None"), (3, "None"), (1, "'another reply'"), (2, "ended")):
            session = await opened(worker)
            await worker.step(session, 0, reply())
            await worker.step(session, 1, reply())
            if text == "ended":
                await worker.end(session)
            with pytest.raises(SessionLost):
                await worker.step(session, turn, reply(text))

    with_worker(build(None, name=f"{path}:Counter"), scenario)


def test_a_hung_step_has_a_deadline_and_blocks_nobody(path):
    async def scenario(worker):
        hung = asyncio.create_task(worker.step(await opened(worker), 0, reply("time.sleep(99)")))
        other = await opened(worker)
        assert (await worker.step(other, 0, reply())).messages == user("count 1") and not hung.done()
        assert "env.step_timeout" in (await hung).error
        assert (await worker.step(other, 1, reply())).messages == user("count 2")

    with_worker(build(None, name=f"{path}:Counter", step_timeout=3), scenario)


def test_after_a_crash_the_neighbours_start_again_in_a_new_process(path):
    async def scenario(worker):
        culprit, other = await opened(worker), await opened(worker)
        assert "exit status 4" in (await worker.step(culprit, 0, reply("os._exit(4)"))).error
        with pytest.raises(SessionLost):
            await worker.step(other, 0, reply())
        assert (await worker.step(await opened(worker), 0, reply())).messages == user("count 1")

    with_worker(build(None, name=f"{path}:Counter"), scenario)


def test_a_turn_that_takes_longer_to_sample_than_the_timeout_keeps_its_session(path):
    async def scenario(worker):
        session = await opened(worker)
        await asyncio.sleep(0.1)
        assert (await worker.step(session, 0, reply())).messages == user("count 1")

    with_worker(build(None, name=f"{path}:Counter", timeout=0.01), scenario)


def test_ended_and_abandoned_sessions_are_closed(path, tmp_path, monkeypatch):
    monkeypatch.setattr("offbeat.envs.worker.ABANDONED", 0.0)
    log = tmp_path / "log"
    log.touch()

    async def scenario(worker):
        await worker.end(await opened(worker))
        abandoned = await opened(worker)
        async with asyncio.timeout(10):
            while log.read_text() != "closed closed ":
                await asyncio.sleep(0.02)
        with pytest.raises(SessionLost):
            await worker.step(abandoned, 0, reply())

    with_worker(build(None, name=f"{path}:Counter", options={"log": str(log)}, timeout=1), scenario)


def test_tools_answer_calls_and_the_environment_answers_the_rest(path):
    async def scenario(worker):
        opening = await worker.reset("train", row(), 0)
        assert [tool["function"]["name"] for tool in opening.tools] == ["double"]
        called = await worker.step(opening.session, 0, reply('{"name": "double", "arguments": {"n": 4}}'))
        return called.messages[0]["content"], (await worker.step(opening.session, 1, reply())).messages

    assert with_worker(build(None, name=f"{path}:Counter", tools=[f"{path}:double"]), scenario) == (
        "8",
        user("count 1"),
    )


def test_a_gymnasium_style_environment_runs_unchanged(path):
    async def scenario(worker):
        opening = await worker.reset("train", row(), 9)
        assert opening.messages == user("game 9\nYour move.")
        return [await worker.step(opening.session, n, reply(text)) for n, text in enumerate(["go", "win", "late"])]

    assert with_worker(build(None, gym=f"{path}:make", options={"size": 3}), scenario) == [
        Feedback(user("GO"), 2.0),
        Feedback(user("WIN"), 3.0, True),
        Feedback(user("LATE"), 4.0, True),
    ]


def test_an_unusable_environment_is_refused(path):
    for env, message in (
        ({"name": "Counter"}, "file.py:Class"),
        ({"name": f"{path}:Step"}, "no `reset` method"),
        ({"name": f"{path}:Needy"}, "`level`.*found: prompt, answer"),
        ({"name": f"{path}:Counter", "options": {"strat": 1}}, "did you mean `start`"),
        ({"gym": f"{path}:make"}, "`size`"),
        ({"gym": f"{path}:make", "name": f"{path}:Counter"}, "both set"),
        ({"tools": [f"{path}:double"]}, "nothing scores"),
    ):
        with pytest.raises(TaskError, match=message):
            build(None, **env)
