import pytest

from offbeat.envs.config import EnvConfig
from offbeat.envs.protocol import Cue, TaskError
from offbeat.envs.task import Task
from offbeat.models.messages import Reply
from tests.envs.scoring import attempt, build, row, with_worker, write

SOURCE = """
from offbeat.envs.environment import Step

class Scripted:
    def reset(self, answer):
        return eval(answer)

    def step(self, reply, role):
        return eval(reply)
"""


def play(tmp_path, first, *texts):
    async def scenario(worker):
        opening = await worker.reset("train", row(first), 0)
        replies = enumerate(Reply(text, "", text, "stop", role="a") for text in texts)
        return opening, *[await worker.step(opening.session, turn, reply) for turn, reply in replies]

    return with_worker(build(None, name=f"{write(tmp_path, SOURCE)}:Scripted"), scenario)


def test_an_environment_passes_the_turn_limits_it_and_rewards_roles(tmp_path):
    steps = "Step(role, 1, role='b', stop='.')", "dict(done=True, rewards={'a': 2})"
    opening, second, last = play(tmp_path, "Step(role='a', max_tokens=3)", *steps)
    assert (opening.messages, opening.cue) == ([{"role": "user", "content": "Question?"}], Cue("a", 3))
    assert (second.messages[0]["content"], second.reward, second.cue) == ("a", 1, Cue("b", None, (".",)))
    assert (last.done, last.rewards, last.cue) == (True, {"a": 2}, Cue())


def test_an_unusable_step_says_what_is_wrong(tmp_path):
    steps = {"role=1": "A role", "max_tokens=0": "1 or more", "stop=['']": "not empty", "rewards=[1]": "a dict"}
    steps["rewards={'a': 'x'}"] = "finite"
    _, *answers = play(tmp_path, "None", *(f"Step({each})" for each in steps))
    assert [wanted in answer.error for wanted, answer in zip(steps.values(), answers, strict=True)] == [True] * 5
    assert "Before the first turn" in play(tmp_path, "Step(reward=1)")[0].error


def test_several_roles_need_an_environment():
    with pytest.raises(TaskError, match="which of a, b speaks"):
        Task.build(EnvConfig(), {"train": "math"}, {"train": ["answer"]}, ["train"], roles=["a", "b"])


def test_a_task_that_needs_no_reward_scores_zero():
    task = Task.build(EnvConfig(), {"train": None}, {"train": []}, [], needs_reward=False)
    assert with_worker(task, lambda worker: worker.score(attempt("x"))).reward == 0


def test_the_relay_holds_its_things_out_and_pays_only_when_both_roles_are_right():
    from recipes import relay

    seen = {word.strip(".") for each in relay.train() for word in each["prompt"].split()}
    assert not seen & {each["answer"][:-1] for each in relay.held_out()}
    for said, reward in (" cups", 1), (" keys", 0), (" cup", 0):
        game = relay.Relay()
        game.reset("cups")
        assert game.step(" cup", "reader").observation == "One cup, two"
        assert game.step(said, "writer").rewards == {"reader": reward, "writer": reward}
