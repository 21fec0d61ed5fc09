"""The recipe `two_policies`: both policies learn, through a lost learner, and freezing either holds the pair back."""

from __future__ import annotations

import json
import os
import signal
from functools import partial
from pathlib import Path
from typing import Any

import offbeat
from benchmarks.harness import BenchmarkError, Options, Sample, Table, sample, spread, train
from offbeat.orchestrator.run_folder import RunFolder

RUNS = {
    "both": ("Both learn", []),
    "reader_frozen": ("The reader is frozen", ["policies.reader.frozen=true"]),
    "writer_frozen": ("The writer is frozen", ["policies.writer.frozen=true"]),
}
PARTS = tuple(RUNS)
QUICK = ("run.steps=3", "algorithm.groups_per_step=2", "eval.limit=4")


def _lines(path: Path) -> list[dict[str, Any]]:
    """Whole lines only, since the run may be writing."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def _kill_once(folder: Path, killed: list[int], _: object) -> None:
    if not killed and _lines(folder / "policies" / "writer" / "metrics.jsonl"):
        events = _lines(folder / "events.jsonl")
        killed.append(next(each["pid"] for each in events if each.get("actor") == "learner-writer-0"))
        os.kill(killed[0], signal.SIGKILL)


def _changed(policy: RunFolder) -> float:
    """The share of the exported model's weights that differ from the source's, both in bf16."""
    from transformers import AutoModelForCausalLM

    names = policy.source_model().name, policy.model
    before, after = (AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16") for name in names)
    pairs = zip(before.parameters(), after.parameters(), strict=True)
    return sum(int((was != now).sum()) for was, now in pairs) / after.num_parameters()


def _take(options: Options, part: str, seed: int) -> Sample:
    folder = options.out / f"{part}-{seed}"
    overrides = [*RUNS[part][1], f"run.seed={seed}", "cluster.dashboard=false", *(QUICK if options.quick else ())]
    watch = partial(_kill_once, folder, []) if part == "both" else None
    trained = train("two_policies", folder, overrides, watch=watch)
    if watch and not any(each["event"] == "replayed" for each in _lines(folder / "events.jsonl")):
        raise BenchmarkError(f"{folder}: no learner replayed a step, so the kill came too late to show anything.")
    run = RunFolder.open(folder)
    scores = run.evaluations()["held_out"]
    taken: Sample = {"before": scores[0]["reward"], "after": scores[max(scores)]["reward"], "seconds": trained.seconds}
    taken |= {name: _changed(policy) for name, policy in run.trained().items()}
    if part == "both":
        taken["audit"] = offbeat.audit(folder).ok
    return taken


def run(options: Options) -> Table:
    rows: list[list[Any]] = []
    for part in filter(options.wants, RUNS):
        seeds = range(options.times(1))
        taken = [sample(options, f"{part}/{seed}", partial(_take, options, part, seed)) for seed in seeds]
        changed = [spread(taken, name, 100) if name in taken[0] else "frozen" for name in ("reader", "writer")]
        audit = None if "audit" not in taken[0] else "passes" if all(each["audit"] for each in taken) else "FAILS"
        rows.append([RUNS[part][0], spread(taken, "before"), spread(taken, "after"), *changed, audit])
    columns = ["Run", "Held-out reward, before", "After", "Reader's weights changed, %", "Writer's, %", "Audit"]
    note = (
        "The held-out reward is the share of episodes that end on the right plural, sampled at the training "
        "temperature, on things that no training row names. Each repeat has its own seed. Where both learn, the "
        "writer's learner is killed with SIGKILL after its first step."
    )
    return Table("Two policies in one run", columns, rows, note)
