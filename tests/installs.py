"""Offbeat installed outside the checkout, and a user's project whose packages have the names of Offbeat's folders."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runs import episodes

CHECKOUT = Path(__file__).parents[1]
WAYS = ("wheel", "sdist", "git")
PROJECT = {
    "envs/__init__.py": "",
    "envs/grading.py": "def share(count, text):\n    return count / max(len(text), 1)\n",
    "envs/digits/__init__.py": "",
    "envs/digits/reward.py": """
import os, sys
import offbeat
from learner.counting import digits
from ..grading import share

def score(completion):
    ours = [module.__file__ for name, module in sys.modules.items() if name.split(".")[0] == "offbeat"]
    installed = all(path.startswith(os.environ["SITE"]) for path in ours)
    return {"score": share(digits(completion), completion), "installed": installed}
""",
    "learner/__init__.py": "",
    "learner/counting.py": "def digits(text):\n    return sum(map(str.isdigit, text))\n",
    "learner/checks.py": "import os, offbeat\nassert offbeat.__file__.startswith(os.environ['SITE'])\n",
    "learner/objective.py": "from . import checks\n\ndef plain(ratio, advantages):\n    return ratio * advantages\n",
    "actors/__init__.py": "",
    "actors/advantage.py": "import learner.checks\n\ndef doubled(rewards):\n    return 2 * rewards\n",
}
# The controller loads all three, and then they run in the process pool, the learner and the store.
OWN_CODE = (
    "reward=envs.digits.reward:score",
    "algorithm.objective=learner/objective.py:plain",
    "algorithm.advantage=actors.advantage:doubled",
)


def install(folder, way) -> Path:
    """Install the working tree alone into `folder/way`. On PYTHONPATH, that comes before the checkout."""

    def run(*words):
        subprocess.run(words, cwd=source, check=True, stdout=subprocess.DEVNULL)

    source, built = folder / f"{way}-source", folder / f"{way}-built"
    shutil.copytree(CHECKOUT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info"))
    if way == "git":
        run("git", "init", "-q")
        run("git", "add", ".")
        run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-qm", "test", "--no-gpg-sign")
        package = f"git+{source.as_uri()}"
    else:  # with no flag, `build` makes the sdist, and the wheel from that
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", built, *["--wheel"] * (way == "wheel"))
        (package,) = built.glob("*.whl")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", folder / way, package)
    shutil.rmtree(source)
    return folder / way


def write_project(folder):
    for name, text in PROJECT.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def assert_trained_by_own_code(run, steps):
    rows = [row for row in episodes(run) if row["step"] is not None]
    assert {row["step"] for row in rows} == set(range(steps)) and any(row["reward"] for row in rows)
    for row in rows:
        reply = json.loads(row["info"])["completion"]
        share = sum(map(str.isdigit, reply)) / max(len(reply), 1)
        assert dict(row["rewards"]) == pytest.approx({"score": share, "score/installed": 1})
        assert max(row["advantages"]) == pytest.approx(2 * share)
    assert (run / "model/model.safetensors").exists()
