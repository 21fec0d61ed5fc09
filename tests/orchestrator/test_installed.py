"""Offbeat as a newcomer has it: installed outside the checkout, and run from a project with packages of its own."""

import os
import re
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest

from tests.installs import CHECKOUT, OWN_CODE, WAYS, assert_trained_by_own_code, write_project
from tests.runs import read_lines, write_recipe

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("way", WAYS)
def test_an_install_is_one_top_level_package_with_all_its_files(installed, way):
    def files(package):
        found = (Path(folder, name) for folder, _, names in os.walk(package, followlinks=True) for name in names)
        return {path.relative_to(package): path.read_bytes() for path in found if path.suffix != ".pyc"}

    site = installed(way)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"offbeat", "bin"}
    ours = files(site / "offbeat")
    assert {path.suffix for path in ours} == {".py", ".typed", ".yaml", ".html", ".js", ".css"}
    assert ours == files(CHECKOUT / "offbeat")


def test_a_script_trains_on_its_own_packages_with_offbeat_installed_from_git(installed, model_folder, tmp_path):
    write_recipe(tmp_path, model_folder(), run={"steps": 2})
    write_project(tmp_path)
    (tmp_path / "train.py").write_text(
        f"import offbeat\nimport envs.grading\n\noffbeat.train('recipe.yaml', {OWN_CODE})\n"
    )
    environment = {**os.environ, "PYTHONPATH": str(installed("git")), "SITE": str(installed("git"))}
    result = subprocess.run(
        [sys.executable, "train.py"], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=200
    )
    assert result.returncode == 0, result.stderr
    assert_trained_by_own_code(tmp_path / "run", 2)


def test_the_installed_quickstart_contacts_only_loopback_and_leaves_nothing_behind(installed, model_folder, tmp_path):
    site, home = installed("wheel"), tmp_path / "home"
    home.mkdir()
    write_project(tmp_path / "work")

    mark = uuid.uuid4().hex
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "GLOO_", "XDG_"))}
    environment = {**inherited, "HOME": str(home), "PYTHONPATH": str(site), "SITE": str(site), "MARK": mark}
    # In a network of its own, so that even a failure of this test reaches nobody.
    fence = ["bwrap", "--dev-bind", "/", "/", "--unshare-net"]
    trace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,bind", "-e", "signal=none", "-o", "calls"]
    train = [site / "bin/offbeat", "train", "quickstart", f"model.name={model_folder()}", "run.steps=2", "eval.limit=4"]
    result = subprocess.run(
        [*fence, *trace, *train, *OWN_CODE],
        cwd=tmp_path / "work",
        env=environment,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert result.returncode == 0, result.stderr
    for line in (
        "Ray dashboard: http://127.0.0.1",
        r"step 2/2  reward .* lag .* tokens/s  sync",
        "Held-out reward",
        "before",
    ):
        assert re.search(line, result.stdout)
    run = tmp_path / "work/runs/quickstart"
    assert (len(read_lines(run / "metrics.jsonl")), (run / "model/model.safetensors").exists()) == (2, True)
    assert str(site) in (run / "recipe.yaml").read_text()
    assert_trained_by_own_code(run, 2)

    calls = [line for line in (tmp_path / "work/calls").read_text().splitlines() if "connect(" in line]
    addresses = {match for line in calls for match in re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', line)}
    assert addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert list(home.iterdir()) == []
    left = [each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get("MARK") == mark]
    assert left == []
