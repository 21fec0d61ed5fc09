"""How the user's code is named and imported. Each scenario has a process of its own, as a run's workers do."""

import dataclasses
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import textwrap

import pytest

from offbeat.envs.config import DataConfig
from offbeat.envs.data import absolute, load_sources
from offbeat.envs.protocol import TaskError
from offbeat.envs.usercode import UserCode, absolute_code, names_code
from offbeat.orchestrator.recipe import load_recipe, to_yaml
from tests.envs.scoring import rewards, row
from tests.runs import command, write_lines, write_recipe

REWARD = """
from envs.shared import TENS
from learner.weights import THOUSANDS
from ..shared import ONES
from .grading import HUNDREDS

def score():
    return THOUSANDS + HUNDREDS + TENS + ONES
"""
PROJECT = {
    "envs/shared.py": "ONES, TENS = 1, 20",
    "envs/sums/grading.py": "HUNDREDS = 300",
    "envs/sums/reward.py": REWARD,
    "learner/weights.py": "THOUSANDS = 4000",
}
PACKAGES = {"envs/__init__.py": "", "envs/sums/__init__.py": "", "learner/__init__.py": ""}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    return folder


def printed(program, cwd="/", path=""):
    """What `program` prints, with neither the checkout nor the current folder on its import path."""
    start = "from offbeat.envs.usercode import UserCode\nload = lambda spec: UserCode.read(spec).load()\n"
    environment = {**os.environ, "PYTHONPATH": str(path)}
    line = [sys.executable, "-P", "-c", start + textwrap.dedent(program)]
    done = subprocess.run(line, cwd=cwd, env=environment, capture_output=True, text=True)
    return done.stdout.strip() + done.stderr.strip().rpartition("\n")[2]


@pytest.mark.parametrize("spec", ["envs/sums/reward.py:score", "envs.sums.reward:score"])
@pytest.mark.parametrize("packages", [PACKAGES, {}], ids=["regular", "namespace"])
def test_a_reward_imports_its_own_and_neighbouring_packages_in_the_pool(tmp_path, spec, packages):
    recipe = write_recipe(write(tmp_path, PROJECT | packages), "some/model")
    recipe.write_text(recipe.read_text().replace("reward.py:score", spec))
    saved = write(tmp_path / "elsewhere", {"saved.yaml": to_yaml(load_recipe(recipe))}) / "saved.yaml"
    rows = write_lines(tmp_path / "rows.jsonl", [{"prompt": "a", "completion": "b"}])
    done = command("score", saved, rows, cwd=saved.parent)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["rewards"] == {"score": 4321}


def test_every_key_that_names_code_takes_a_module_and_keeps_its_folder(tmp_path, monkeypatch):
    write(tmp_path, {"project/own/code.py": "", "project/single.py": "", "current/near.py": ""})
    (tmp_path / "project/recipe.yaml").write_text("""
        model: some/model
        data: {train: [own.code:rows, {path: "single:rows", reward: "own.code:a"}, "hub:single", "reasoning-gym:x"]}
        reward: [own.code:b, {name: "near:c"}, "installed.module:d"]
        env: {name: "own.code:Game", tools: [own.code:tool, python]}
        algorithm: {advantage: "own.code:advantage", objective: "single:objective"}
        eval: {sets: {test: "own.code:held_out"}}
        run: {loop: "own.code:train"}
    """)
    monkeypatch.chdir(tmp_path / "current")
    recipe, own, single = (
        load_recipe("../project/recipe.yaml"),
        tmp_path / "project/own.code",
        tmp_path / "project/single",
    )
    mixed = {"path": f"{single}:rows", "reward": f"{own}:a"}
    assert recipe.data.train == [f"{own}:rows", mixed, "hub:single", "reasoning-gym:x"]
    assert recipe.reward == [f"{own}:b", {"name": f"{tmp_path}/current/near:c"}, "installed.module:d"]
    assert (recipe.env.name, recipe.env.tools) == (f"{own}:Game", [f"{own}:tool", "python"])
    assert (recipe.algorithm.advantage, recipe.algorithm.objective) == (f"{own}:advantage", f"{single}:objective")
    assert (recipe.eval.sets, recipe.run.loop) == ({"test": f"{own}:held_out"}, f"{own}:train")


@pytest.mark.parametrize("spec", ["math", "train.jsonl", "reasoning-gym:chain_sum", "log:2.csv", "at:12", "http://a.b"])
def test_other_names_are_not_code(spec, tmp_path):
    assert not names_code(spec) and absolute_code(spec, tmp_path) == spec


def test_data_comes_from_a_module_unless_a_file_has_that_very_name(tmp_path):
    write(tmp_path, {"prompts_of_mine.py": "def rows(): return ['from code']", "old:rows": '{"prompt": "from a file"}'})
    specs = ["prompts_of_mine:rows", {"path": "old:rows", "options": {"format": "jsonl"}}]
    datasets = load_sources(DataConfig(train=absolute(specs, tmp_path)))
    assert [(each.name, each[0].prompt) for each in datasets] == [("rows", "from code"), ("old:rows", "from a file")]


def test_an_installed_module_is_found_and_a_package_gives_what_it_exports(tmp_path):
    write(tmp_path, PROJECT | PACKAGES | {"envs/sums/__init__.py": "from .reward import score"})
    program = "print(load('envs.sums:score') is load('envs.sums.reward:score'), load('envs.sums:score')())"
    assert printed(program, path=tmp_path) == "True 4321"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (
            "no_such_module:score",
            r"Cannot load the module no_such_module \(no Python file.*beside the recipe, or install",
        ),
        ("no_such_package.reward:score", "no_such_package.reward .*No module named 'no_such_package'"),
        ("json.rewrd:score", "Cannot load the module json.rewrd"),
        ("/nowhere/own.reward:score", "Cannot load the module /nowhere/own.reward"),
        ("sys:exit", "Cannot load the module sys"),
    ],
)
def test_a_module_that_is_not_found_is_named(spec, message):
    with pytest.raises(TaskError, match=message):
        UserCode.read(spec)


def test_a_run_knows_a_module_by_the_text_of_its_file_in_either_form(tmp_path):
    write(tmp_path, PROJECT)
    codes = [UserCode.read(f"{tmp_path}/{spec}:score") for spec in ("envs/sums/reward.py", "envs.sums.reward")]
    assert {code.digest for code in codes} == {hashlib.sha256(REWARD.encode()).hexdigest()}


@pytest.mark.parametrize("order", ["tools, game", "game, tools"])
@pytest.mark.parametrize("exports", ["", "from . import game"])
def test_a_file_that_is_both_named_and_imported_runs_once(tmp_path, order, exports):
    game = "import envs.tools\nfrom .tools import STATE\nassert envs.tools.STATE is STATE"
    write(tmp_path, {"envs/__init__.py": exports, "envs/tools.py": "print('ran')\nSTATE = []", "envs/game.py": game})
    program = f"""
        tools, game = "envs/tools.py:STATE", "envs.game:STATE"
        first, second = map(load, [{order}])
        print(first is second)
    """
    assert printed(program, cwd=tmp_path) == "ran\nTrue"


def test_a_module_that_the_users_script_imported_is_used_until_its_file_is_edited(tmp_path):
    write(tmp_path, {"settings.py": "VALUES = [1]"})
    program = """
        import os, time, settings
        settings.VALUES.append("set by the script")
        if {edit}:
            open("settings.py", "w").write("VALUES = [2]")
            os.utime("settings.py", (time.time() + 60,) * 2)
        print(load("settings:VALUES"))
    """
    assert printed(program.format(edit=False), tmp_path, tmp_path) == "[1, 'set by the script']"
    assert printed(program.format(edit=True), tmp_path, tmp_path) == "[2]"


def test_each_text_of_a_file_runs_as_it_was_read_whatever_the_disk_holds_now(tmp_path):
    write(tmp_path, {"own/__init__.py": "from . import loss", "own/loss.py": "VALUE = 'now'"})
    program = """
        now = UserCode.read("own.loss:VALUE")
        before = UserCode(now.path, now.name, "VALUE = 'before'", now.depth)
        print(before.load(), now.load(), before.load())
    """
    assert printed(program, tmp_path) == "before now before"


@pytest.mark.parametrize("name", ["time", "os", "json", "numpy"])
def test_a_file_with_a_librarys_name_loads_and_replaces_nothing(tmp_path, name):
    write(tmp_path, {f"{name}.py": "from .near import VALUE", "near.py": "VALUE = 7", f"alone/{name}.py": "VALUE = 8"})
    program = f"""
        import os
        first = load("{name}:VALUE")
        os.chdir("alone")
        print(first, load("{name}.py:VALUE"), hasattr(__import__("{name}"), "VALUE"))
    """
    assert printed(program, tmp_path) == "7 8 False"


def test_two_projects_with_the_same_package_keep_their_own_helpers(tmp_path):
    for value in 1, 2:
        files = {
            "__init__.py": "",
            "reward.py": "from .near import N\ndef score(): return N",
            "near.py": f"N = {value}",
        }
        write(tmp_path / f"project{value}" / "twice", files)
    specs = [f"{tmp_path}/project{value}/twice.reward:score" for value in (1, 2)]
    assert [UserCode.read(spec).load()() for spec in specs] == [1, 2]
    assert rewards([specs[0], {"name": specs[1], "weight": 10}], [(row(), "a")]) == [21]


def test_a_broken_package_fails_only_the_files_that_use_it(tmp_path):
    start = "from .uses import VALUE\nimport absent_library"
    write(tmp_path, {"big/__init__.py": start, "big/alone.py": "VALUE = 1", "big/uses.py": "from .alone import VALUE"})
    assert printed("print(load('big/alone.py:VALUE'))", tmp_path) == "1"
    assert "No module named 'absent_library'" in printed("load('big/uses.py:VALUE')", tmp_path)


@pytest.mark.parametrize("spec", ["envs/sums/reward.py:score", "envs.sums.reward:score"])
def test_a_node_that_has_the_working_directory_at_another_path_imports_from_there(tmp_path, spec):
    head = write(tmp_path / "head/job", PROJECT | PACKAGES)
    code = UserCode.read(f"{head}/{spec}")
    node = shutil.move(head, tmp_path / "node")
    program = f"print(UserCode(**{dataclasses.asdict(code)}).load()())"
    assert printed(program, path=node) == "4321"
    assert re.search("No module named .* This node lacks the file's folder", printed(program))


def test_a_stored_file_that_imports_nothing_of_the_users_needs_no_disk():
    record = {"path": "/gone/own/loss.py", "name": "VALUE", "source": "VALUE = 5"}
    assert printed(f"print(UserCode(**{record}).load())") == "5"
    assert printed(f"print(UserCode(**{record}, depth=1).load())") == "5"


def test_a_built_in_recipes_code_leaves_the_users_package_names_free(tmp_path):
    write(tmp_path, PROJECT | PACKAGES)
    program = """
        from offbeat.orchestrator.recipe import load_recipe
        recipe = load_recipe("quickstart", ["reward=envs.sums.reward:score"])
        load(recipe.data.train)
        print(load(recipe.reward)())
    """
    assert printed(program, tmp_path) == "4321"


@pytest.mark.parametrize(
    ("spec", "helper", "expected"),
    [("rewards/r.py:W", "utils", "inner"), ("rewards/r.py:W", "rewards", "inner"), ("rewards.r:W", "utils", "outer")],
)
def test_a_file_imports_its_neighbour_first_and_a_module_that_of_its_root(tmp_path, spec, helper, expected):
    files = {"utils.py": "W = 'outer'", f"rewards/{helper}.py": "W = 'inner'", "rewards/__init__.py": ""}
    write(tmp_path, files | {"rewards/r.py": f"from {helper} import W"})
    assert printed(f"print(load({spec!r}))", tmp_path) == expected


def test_a_file_that_this_node_lacks_does_not_replace_a_library_of_its_name():
    program = """
        print(UserCode("/gone/statistics.py", "W", "import statistics; W = statistics.mean([1, 3])").load())
        import statistics
        print(statistics.median([5]))
    """
    assert printed(program).split() == ["2", "5"]


def test_a_module_that_the_session_imported_can_still_be_reloaded(tmp_path):
    file = write(tmp_path, {"reward.py": "W = 1"}) / "reward.py"
    os.utime(file, (2**31, 2**31))  # as if it was saved after the process began
    program = "import importlib, reward; print(load('reward.py:W'), importlib.reload(reward).W)"
    assert printed(program, tmp_path, tmp_path) == "1 1"


def test_an_optional_import_is_not_met_by_a_folder_of_that_name(tmp_path):
    reward = "try:\n    import somelib\nexcept ImportError:\n    somelib = None"
    write(tmp_path, {"somelib/setup.py": "", "project/r.py": reward})
    assert printed("print(load('project/r.py:somelib'))", tmp_path) == "None"


@pytest.mark.parametrize("package", ["raise SystemExit(2)", "import not_installed"])
def test_a_file_that_can_do_without_its_broken_package_loads(tmp_path, package):
    reward = "try:\n    from .h import W\nexcept BaseException:\n    from h import W"
    write(tmp_path, {"scripts/__init__.py": package, "scripts/h.py": "W = 7", "scripts/r.py": reward})
    assert printed("print(load('scripts/r.py:W'))", tmp_path) == "7"


def test_a_second_project_is_not_given_the_first_ones_package(tmp_path):
    for name in "ab":
        files = {"envs/__init__.py": "", "envs/h.py": f"W = {name!r}", "envs/r.py": "from envs.h import W"}
        write(tmp_path / name, files)
    output = printed("print(load('a/envs/r.py:W')); load('b/envs/r.py:W')", tmp_path)
    assert re.fullmatch(r"a.*TaskError: .*b/envs/r.py.*`envs` is already \S+/a/envs, so use relative imports.*", output)
