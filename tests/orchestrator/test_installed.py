"""Offbeat as a newcomer has it: installed from a wheel, outside the checkout, with an empty home folder."""

import os
import re
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest

from tests.runs import read_lines

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[2]


def test_the_installed_quickstart_contacts_only_loopback_and_leaves_nothing_behind(model_folder, tmp_path):
    source, site, home = tmp_path / "source", tmp_path / "site", tmp_path / "home"
    shutil.copytree(CHECKOUT, source, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info"))
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source], check=True)
    home.mkdir()
    (tmp_path / "work/envs").mkdir(parents=True)
    (tmp_path / "work/envs/__init__.py").touch()  # the user's own, which must hide nothing

    mark = uuid.uuid4().hex
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "GLOO_", "XDG_"))}
    environment = {**inherited, "HOME": str(home), "PYTHONPATH": str(site), "MARK": mark}
    # In a network of its own, so that even a failure of this test reaches nobody.
    fence = ["bwrap", "--dev-bind", "/", "/", "--unshare-net"]
    trace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,bind", "-e", "signal=none", "-o", "calls"]
    train = [site / "bin/offbeat", "train", "quickstart", f"model.name={model_folder()}", "run.steps=2", "eval.limit=4"]
    result = subprocess.run(
        [*fence, *trace, *train], cwd=tmp_path / "work", env=environment, capture_output=True, text=True, timeout=200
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

    calls = [line for line in (tmp_path / "work/calls").read_text().splitlines() if "connect(" in line]
    addresses = {match for line in calls for match in re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', line)}
    assert addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert list(home.iterdir()) == []
    left = [each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get("MARK") == mark]
    assert left == []
