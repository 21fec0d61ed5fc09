"""What asynchrony costs in learning: the quickstart's held-out reward against steps, at three bounds on staleness."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

from benchmarks.harness import Options, Sample, Spread, Table, alternate, spread, train
from benchmarks.versus_trl_runs import scoring

STEPS, EVERY = 20, 4
SIDES = {
    "Staleness 0": ["algorithm.max_staleness=0", "learner.threads=2", "rollout.threads=2"],
    "Staleness 2": [],
    "Staleness 2, cache kept": ["rollout.keep_cache=true"],
    # With the quickstart's other settings the lag stays near 2, whatever the bound. These make the run use all of it.
    "Staleness 8": [
        *("algorithm.max_staleness=8", "store.pacing=false", "rollout.partial=false", "rollout.concurrency=288"),
    ],
}


def run(options: Options) -> Table:
    versions = [0, 1] if options.quick else range(0, STEPS + 1, EVERY)
    sides = {side: partial(_take, options, side, versions) for side in SIDES}
    taken = alternate(options, "learning", sides, options.times(3))
    _plot(taken, versions, options.out / "staleness.svg")
    rows = [
        [side, spread(runs, "lag"), *_by_version(runs)[1:], Spread(tuple(fmean(run["held_out"][1:]) for run in runs))]
        for side, runs in taken.items()
    ]
    note = (
        "The quickstart at a constant learning rate, a run for each seed. Held-out reward is one reply to each of 128 "
        "questions, at temperature 1, so its standard error is up to 0.044. The plot is staleness.svg."
    )
    columns = ["", "Mean lag", *(f"Step {version}" for version in versions[1:]), "Mean of these"]
    return Table("Held-out reward against steps", columns, rows, note)


def _take(options: Options, side: str, versions: Sequence[int], seed: int) -> Sample:
    folder = options.out / f"{side.lower().replace(',', '').replace(' ', '-')}-{seed}"
    common = [f"run.seed={seed}", f"run.steps={versions[-1]}", "learner.schedule=constant", "eval.sets={}"]
    metrics = train("quickstart", folder, [*common, "run.checkpoint_every=0", *SIDES[side]]).metrics
    with scoring(seed, screen=False) as score:
        held_out = [score(folder / "weights", version) for version in versions]
    for large in ("checkpoints", "model", "weights"):
        shutil.rmtree(folder / large)
    return {
        "held_out": held_out,
        "reward": [line["reward"] for line in metrics],
        "lag": fmean(line["lag/mean"] for line in metrics),
    }


def _by_version(runs: Sequence[Sample]) -> list[Spread]:
    return [Spread(rewards) for rewards in zip(*(run["held_out"] for run in runs), strict=True)]


def _plot(taken: dict[str, list[Sample]], versions: Sequence[int], path: Path) -> None:
    from matplotlib.figure import Figure

    axes = (figure := Figure(figsize=(7, 4), layout="constrained")).subplots()
    for side, runs in taken.items():
        rewards = [each.values for each in _by_version(runs)]
        label = f"{side} (mean lag {fmean(run['lag'] for run in runs):.1f})"
        (line,) = axes.plot(versions, list(map(fmean, rewards)), marker="o", label=label)
        axes.fill_between(
            versions, list(map(min, rewards)), list(map(max, rewards)), color=line.get_color(), alpha=0.12
        )
    axes.set(xlabel="Step", ylabel="Held-out reward: mean and range of the seeds", xticks=versions, ylim=(0, None))
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
