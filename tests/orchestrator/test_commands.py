"""What the commands do before, or without, Ray."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import offbeat
from offbeat.cli import app
from offbeat.orchestrator.commands import check
from offbeat.orchestrator.terminal import Terminal
from tests.runs import command, write_lines, write_recipe


@pytest.fixture
def recipe(tmp_path, model_folder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("offbeat.orchestrator.controller.connect", lambda *_: pytest.fail("Ray was about to start"))
    return write_recipe(tmp_path, model_folder())


def printed(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.name=./nowhere", "model.name: there is no folder"),
        ("data.train=nowhere.jsonl", "nowhere.jsonl: no such file"),
        ("data.prompt_key=question", r"train.jsonl, line 1: no column `question` \(found: prompt, answer\)"),
        ("reward=broken.py:score", "broken.py, line 2: ModuleNotFoundError"),
        ("reward=reward.py:scor", "reward.py:score"),
        ("reward=maths", "math"),
        ("eval.sets.test={path: train.jsonl, samples: 0}", "eval.sets.test.samples is 0"),
        ("algorithm.advantage=reward.py:score", "algorithm.advantage"),
        ("algorithm.objective=reward.py:score", "asks for `completion`"),
        ("run.loop=reward.py:score", "async def"),
        ("algorithm.filter_by=scor", "labels no reward. Give one of score"),
        ("run.dir=.", "holds files, but no run"),
        ("run.dir=reward.py/run", "not a folder"),
        ("run.dir=ray/runtime_resources/working_dir_files/_ray_pkg_1/runs/a", "Ray's temporary copy"),
        ("run.from=nowhere", "is no run or checkpoint"),
        ("data.max_prompt_tokens=5", "40 of 40 rows are too long"),
    ],
)
def test_bad_input_is_refused_before_ray_starts_and_nothing_is_written(recipe, tmp_path, override, message):
    (tmp_path / "broken.py").write_text("import math\nimport nothing_by_this_name\n")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(offbeat.OffbeatError, match=message):
        offbeat.train(recipe, [override])
    assert sorted(tmp_path.rglob("*")) == before


def test_an_error_is_one_line_and_a_failing_exit(recipe):
    result = command("train", recipe, "learner.lr=fast")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert result.stderr.startswith("Error: the command line: learner.lr")


def test_prompts_are_measured_with_their_template(recipe, tmp_path):
    write_lines(tmp_path / "train.jsonl", [{"prompt": "a" * 17}, {"prompt": "b" * 18}])  # the template adds 3
    rows = printed("check", recipe, "data.max_prompt_tokens=20", "--rows", 5)
    assert [row["prompt"] for row in rows] == ["a" * 17]
    with pytest.raises(offbeat.OffbeatError, match=r"train.jsonl, line 2: 21 tokens"):
        offbeat.train(recipe, ["data.max_prompt_tokens=20", "data.on_long_prompt=error"])


def test_check_prints_rows_as_the_reward_will_get_them(recipe, tmp_path):
    (tmp_path / "rows.csv").write_bytes(b"\xef\xbb\xbfQuestion;Answer\r\nbond?;007\r\n")
    (row,) = printed("check", recipe, "data.train=rows.csv", "--rows", 3)
    assert (row["prompt"], row["answer"]) == ("bond?", "007")
    assert not (tmp_path / "run").exists()


def test_score_runs_the_reward_on_written_completions(recipe, tmp_path):
    rows = [
        {"completion": "So \\boxed{12}.", "answer": "12"},
        {"completion": "13", "answer": 12},
        {"completion": "", "answer": 1},
    ]
    lines = printed("score", recipe, write_lines(tmp_path / "tries.jsonl", rows), "reward=math")
    assert [line["reward"] for line in lines] == [1, 0, 0]
    with pytest.raises(offbeat.OffbeatError, match=r"train.jsonl, line 1: no text in a `completion` column"):
        printed("score", recipe, "train.jsonl")


def test_score_refuses_a_recipe_with_no_reward(recipe, tmp_path, model_folder):
    tries = write_lines(tmp_path / "tries.jsonl", [{"completion": "12"}])
    with pytest.raises(offbeat.OffbeatError, match="the recipe has none"):
        printed("score", recipe, tries, "reward=null", f"teacher={model_folder()}")


def test_score_refuses_a_source_that_the_mixture_does_not_have(recipe, tmp_path):
    write_lines(tmp_path / "other.jsonl", [{"prompt": "p", "answer": "1"}])
    mixture = "data.train=[train.jsonl, {path: other.jsonl, name: sums, reward: math}]"
    rows = [{"completion": "12", "answer": "7", "source": source} for source in (None, "sums", "sum")]
    lines = printed("score", recipe, write_lines(tmp_path / "tries.jsonl", rows[:2]), mixture)
    assert [line["reward"] for line in lines] == [1, 0]
    with pytest.raises(offbeat.OffbeatError, match=r"line 3: `source` is 'sum'.*sums"):
        printed("score", recipe, write_lines(tmp_path / "tries.jsonl", rows), mixture)


def test_an_advantage_function_is_tried_on_a_whole_group(recipe, tmp_path):
    (tmp_path / "third.py").write_text("def advantage(rewards):\n    return rewards - sorted(rewards)[2]\n")
    assert printed("check", recipe, "algorithm.advantage=third.py:advantage") == []


def test_groups_of_one_are_said_to_teach_nothing(recipe, capsys):
    check(recipe, ["algorithm.group_size=1"])
    assert "its advantage is 0" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["export", "audit", "report"])
def test_a_folder_that_is_no_run_is_refused(name, tmp_path):
    with pytest.raises(offbeat.OffbeatError, match="is not a run folder"):
        printed(name, tmp_path, *(["out"] if name == "export" else []))


def test_help_the_api_the_store_and_the_environment_worker_load_no_torch():
    code = """
import sys, offbeat
assert not {"torch", "ray"} & set(sys.modules)
sys.argv = ["offbeat", "--help"]
try:
    offbeat._main()
except SystemExit as done:
    assert done.code == 0
import offbeat.actors.store_actor, offbeat.actors.env_actor
assert "torch" not in sys.modules
"""
    assert "train" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def test_a_models_text_cannot_drive_the_terminal(capsys):
    Terminal().say("[bold]\x1b[2J:smile:\ud800")
    assert capsys.readouterr().out == "[bold]\\x1b[2J:smile:\\ud800\n"
