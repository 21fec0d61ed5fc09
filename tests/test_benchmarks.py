"""No time is checked here, only that the benchmarks find what they import and run from a checkout."""

import ast
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest


def test_what_the_benchmarks_import_from_this_checkout_exists():
    """No test runs the peers' scripts or the link's tap."""
    files = (Path(__file__).parents[1] / "benchmarks").rglob("*.py")
    imports = [node for file in files for node in ast.walk(ast.parse(file.read_text())) if type(node) is ast.ImportFrom]
    ours = [node for node in imports if node.module.partition(".")[0] in ("offbeat", "benchmarks", "recipes")]
    assert ours
    for node in ours:
        for name in node.names:
            pkgutil.resolve_name(f"{node.module}.{name.name}")


@pytest.mark.slow
def test_a_benchmarks_own_actors_are_importable_in_rays_workers(tmp_path):
    command = [sys.executable, "-m", "benchmarks", "scaling:runs", "--quick", "--repeats", "1", "--out", tmp_path]
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "RAY_ADDRESS")}
    done = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "| 40 | 5 | 256 |" in done.stdout
