"""No time is checked here, only that a benchmark with actors of its own runs from a checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_a_benchmarks_own_actors_are_importable_in_rays_workers(tmp_path):
    command = [sys.executable, "-m", "benchmarks", "scaling:runs", "--quick", "--repeats", "1", "--out", tmp_path]
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "RAY_ADDRESS")}
    done = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "| 40 | 5 | 256 |" in done.stdout
