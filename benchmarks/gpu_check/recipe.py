"""Whole runs through the command line, on Ray, and their audits: a tiny model, and a few steps of `gsm8k_1gpu`."""

from __future__ import annotations

import json
import re
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

from benchmarks.gpu_check.part import NotRun, Part

RECIPE = "gsm8k_1gpu"
_STEPS, _TINY_STEPS = 3, 30
_RISE = 0.2  # of the tiny model's reward, from the first three steps to the last three
# How `offbeat check` says that the model or the data cannot be had here. Any other complaint is a failure.
_UNREACHABLE = re.compile(r"could not be downloaded|hub:\S+: does not load|offbeat\[datasets\]")


def tiny(part: Part) -> None:
    """With the embedded engine and the default placement. The second half is a resume."""
    if find_spec("ray") is None:
        raise NotRun("it needs Ray, not installed here")
    from tests.runs import read_lines, write_recipe
    from tests.tiny import tiny_model

    folder = Path(part.scratch) / "train"
    sections = {"rollout": {"engine": "embedded"}, "algorithm": {"group_size": 8}}
    recipe = write_recipe(folder, tiny_model(folder / "model", "qwen3"), **sections)
    for steps in _TINY_STEPS // 2, _TINY_STEPS:
        if fault := _offbeat("train", str(recipe), f"run.steps={steps}"):
            raise RuntimeError(fault)
    shares = {event["gpus"] for event in read_lines(folder / "run" / "events.jsonl") if event["event"] == "engine"}
    part.check("placement", all(shares) == part.gpu, f"the rollout worker has {min(shares):g} of a GPU")
    metrics = read_lines(folder / "run" / "metrics.jsonl")
    first, last = (fmean(step["reward"] for step in some) for some in (metrics[:3], metrics[-3:]))
    result = f"from {first:.2f} to {last:.2f}, with a mean lag of {fmean(step['lag/mean'] for step in metrics):.1f}"
    part.check(f"reward rises in {len(metrics)} steps and a resume", last > first + _RISE, f"{result}; bar +{_RISE}")
    _audit(part, folder / "run")


def gsm8k(part: Part) -> None:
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
    _audit(part, folder)


def _audit(part: Part, folder: Path) -> None:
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
