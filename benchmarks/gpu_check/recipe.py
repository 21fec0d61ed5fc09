"""A few steps of `gsm8k_1gpu` through the command line, on Ray and vLLM, and an audit of that run."""

from __future__ import annotations

import json
import re
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu_check.part import NotRun, Part

RECIPE = "gsm8k_1gpu"
_STEPS = 3
# How `offbeat check` says that the model or the data cannot be had here. Any other complaint is a failure.
_UNREACHABLE = re.compile(r"could not be downloaded|hub:\S+: does not load|offbeat\[datasets\]")


def run(part: Part) -> None:
    if missing := [package for package in ("ray", "vllm") if find_spec(package) is None]:
        raise NotRun(f"{RECIPE} needs {' and '.join(missing)}, not installed here")
    if not (part.gpu or part.overrides):
        raise NotRun(f"{RECIPE} needs a GPU, or overrides by --set that fit it to a CPU")
    folder = Path(part.scratch) / "run"
    recipe = [RECIPE, f"run.steps={_STEPS}", "eval.sets={}", *part.overrides, f"run.dir={folder}"]
    if fault := _offbeat("check", *recipe):
        raise (NotRun if _UNREACHABLE.search(fault) else RuntimeError)(fault)
    start = time.monotonic()
    if fault := _offbeat("train", *recipe):
        raise RuntimeError(fault)
    taken = time.monotonic() - start
    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    rewards = ", ".join(f"{step['reward']:.2f}" for step in steps)
    updates = sum(step.get("grad_norm", 0) > 0 for step in steps)
    result = f"{len(steps)} steps in {taken:.0f} s with start-up, {updates} with a gradient; rewards {rewards}"
    part.check(" ".join(["offbeat train", RECIPE, *part.overrides]), updates > 0, result)
    fault = _offbeat("audit", str(folder), "--samples", "8")
    part.check("offbeat audit", not fault, fault or "no promise is broken")


def _offbeat(*arguments: str) -> str | None:
    """Run a command, with its output in the log. If it fails, return the lines that say why."""
    command = [sys.executable, "-c", "import offbeat; offbeat._main()", *arguments]
    lines = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as child:
        for line in child.stdout or ():
            print(line, end="")
            lines.append(line.strip())
    if not child.returncode:
        return None
    causes = [line for line in lines if line.startswith(("Error:", "BROKEN"))] or lines[-1:]
    return f"offbeat {arguments[0]} exited with {child.returncode}: {' '.join(causes)}"
