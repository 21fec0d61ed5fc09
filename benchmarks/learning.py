"""What the quickstart learns on three seeds: steps to a held-out reward, final reward and size of a delta."""

from __future__ import annotations

import json
import shutil
from functools import partial
from statistics import fmean

from benchmarks.harness import Options, Sample, Table, sample, train
from benchmarks.versus_trl_runs import QUICKSTART, TARGET, held_out_rewards
from offbeat.orchestrator.run_folder import RunFolder
from offbeat.weight_sync.chain import Chain


def run(options: Options) -> Table:
    seeds = range(options.times(3))
    runs = [sample(options, f"seed/{seed}", partial(_take, options, seed)) for seed in seeds]
    figures = {
        f"Steps to held-out reward {TARGET}": lambda run: next(
            (version for version, reward in run["held_out"] if reward >= TARGET), "not reached"
        ),
        "Held-out reward, before": lambda run: run["before"],
        "Held-out reward, after": lambda run: run["after"],
        "Mean delta, MB": lambda run: fmean(run["deltas"]) / 1e6,
        "Times smaller than dense": lambda run: run["dense"] / fmean(run["deltas"]),
    }
    rows = [[name, *map(figure, runs)] for name, figure in figures.items()]
    note = "Before and after are the run's own evaluations. For the steps, every second version from 4 on is scored."
    return Table("The quickstart", ["Seed", *map(str, seeds)], rows, note)


def _take(options: Options, seed: int) -> Sample:
    steps, shorter = (1, ["run.steps=1", "eval.limit=8"]) if options.quick else (QUICKSTART.run.steps, [])
    folder = RunFolder(train("quickstart", options.out / f"seed-{seed}", [f"run.seed={seed}", *shorter]).folder)
    shutil.rmtree(folder.checkpoints)
    before, after = (
        json.loads(folder.evaluation("held_out", version).with_suffix(".json").read_text())["reward"]
        for version in (0, steps)
    )
    deltas = [link for link in Chain(folder.weights).links() if not link.anchor]
    return {
        "held_out": held_out_rewards(folder.weights, range(4, steps + 1, 2), seed),
        "before": before,
        "after": after,
        "deltas": [link.bytes for link in deltas],
        "dense": deltas[0].dense_bytes,
    }
