"""The quickstart with one of its two rollout workers running another, frozen model."""

from __future__ import annotations

import json
from statistics import fmean

import pyarrow.parquet as pq

import offbeat
from benchmarks.harness import Options, Sample, Table, sample, train

FOREIGN = "HuggingFaceTB/SmolLM2-360M-Instruct"


def run(options: Options) -> Table:
    steps, questions = (2, 8) if options.quick else (20, 128)

    def take(seed: int) -> Sample:
        overrides = [f"foreign.model={FOREIGN}", f"run.steps={steps}", f"run.seed={seed}", f"eval.limit={questions}"]
        overrides += ["learner.schedule=constant", "run.checkpoint_every=0"]
        trained = train("quickstart", options.out / f"seed-{seed}", overrides)
        rows = pq.read_table(trained.folder / "experience", columns=["policy", "reward"]).to_pylist()
        foreign = [row["reward"] for row in rows if row["policy"] == "foreign"]
        before, after = (json.loads(path.read_text()) for path in sorted(trained.folder.glob("eval/*/version-*.json")))
        return {
            "Foreign share of episodes": len(foreign) / len(rows),
            "Their reward": fmean(foreign),
            "Tokens masked by ftis": fmean(line["masked_ratio"] for line in trained.metrics),
            "Held-out reward before": before["reward"],
            "After": after["reward"],
            "Audit": "ok" if offbeat.audit(trained.folder, samples=8).ok else "BROKEN",
        }

    taken = [sample(options, f"seed/{seed}", lambda: take(seed)) for seed in range(options.times(1))]  # noqa: B023
    return Table(
        "Half foreign samplers",
        ["Seed", *taken[0]],
        [[seed, *each.values()] for seed, each in enumerate(taken)],
        f"{steps} steps of the quickstart, with one worker on {FOREIGN}; {questions} held-out questions.",
    )
