"""The quickstart against TRL's GRPOTrainer on the same CPU cores: time per step, time to a held-out reward, and memory.

Both sides get the same model, prompts in the same order, reward, group size, batch, learning rate and token limit, and
compute in fp32. TRL is installed from PyPI, into an environment of its own, at first use.
"""

from __future__ import annotations

import dataclasses
import math
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.harness import BenchmarkError, Options, Sample, Spread, Table, alternate, spread
from benchmarks.versus_trl_runs import MICRO_BATCH, QUICKSTART, TARGET, Job, offbeat, trl

Side = Callable[[Job], Sample]

TIMED = 10  # steps
OTHER_LR, _OTHER_STEPS = 2.5e-5, 16


def _at_other_lr(side: Side) -> Side:
    """A run only for its time to the target. Offbeat runs to its end, so the run is short."""

    def take(job: Job) -> Sample:
        scored = [version for version in job.scored if version <= _OTHER_STEPS]
        return side(dataclasses.replace(job, steps=min(job.steps, _OTHER_STEPS), least=1, scored=scored, lr=OTHER_LR))

    return take


# The runs of each part that learns. Parts asked for together share one table.
LEARNING: dict[str, dict[str, Side]] = {
    "quickstart": {"Offbeat": offbeat, "TRL": trl},
    "other_lr": {f"Offbeat, lr {OTHER_LR:g}": _at_other_lr(offbeat), f"TRL, lr {OTHER_LR:g}": _at_other_lr(trl)},
}
TRL_SETTINGS: dict[str, Side] = {
    "As compared": trl,
    **{f"Micro-batch {size}": partial(trl, micro_batch=size) for size in (2, 4, 8, 16) if size != MICRO_BATCH},
    "Static cache": partial(trl, cache_implementation="static"),
    "Continuous batching": partial(
        trl,
        use_transformers_continuous_batching=True,
        transformers_continuous_batching_config={"num_blocks": 256, "block_size": 16, "max_batch_tokens": 512},
    ),
}
PARTS = (*LEARNING, "unskippable", "trl_settings")


def run(options: Options) -> list[Table]:
    if sys.platform != "linux":
        raise BenchmarkError("Only Linux reports PSS. Run this benchmark there.")
    timed, tables = 1 if options.quick else TIMED, []
    if sides := {name: side for part in filter(options.wants, LEARNING) for name, side in LEARNING[part].items()}:
        steps, scored = (1, [1]) if options.quick else (QUICKSTART.run.steps, range(4, QUICKSTART.run.steps + 1, 2))
        taken = _take(options, "learning", sides, 3, reward="correct", steps=steps, least=timed, scored=scored)
        if options.wants("quickstart"):
            tables += [_steps("Time per step of the quickstart", taken, timed), _memory(taken)]
        tables.append(_target(taken))
    if options.wants("unskippable"):
        taken = _take(options, "unskippable", LEARNING["quickstart"], 3, reward="noise", steps=timed, least=timed)
        tables.append(_steps("Time per step when no group can be skipped", taken, timed))
    if options.wants("trl_settings"):
        tables.append(_settings(_take(options, "settings", TRL_SETTINGS, 1, reward="correct", steps=1, least=1)))
    return tables


def _take(options: Options, label: str, sides: dict[str, Side], seeds: int, **job: Any) -> dict[str, list[Sample]]:
    def take(name: str, seed: int) -> Sample:
        folder = "-".join([label, *name.lower().replace(",", "").split(), str(seed)])
        return sides[name](Job(options.out / folder, seed, **job))

    return alternate(options, label, {name: partial(take, name) for name in sides}, options.times(seeds))


def _each(runs: list[Sample], figure: Callable[[Sample], float]) -> Spread:
    return Spread(tuple(map(figure, runs)))


def _steps(title: str, taken: dict[str, list[Sample]], count: int) -> Table:
    def seconds(run: Sample) -> float:
        return (run["ends"][count - 1] - run["start"]) / count

    def mean(key: str, run: Sample) -> float:
        return statistics.fmean(run[key][:count])

    rows = [
        [
            name,
            _each(taken[name], seconds),
            _each(taken["TRL"], seconds) / _each(taken[name], seconds),
            spread(taken[name], "start"),
            spread(taken[name], "start") / spread(taken["TRL"], "start"),
            *(_each(taken[name], partial(mean, key)) for key in ("tokens", "equal")),
        ]
        for name in ("Offbeat", "TRL")
    ]
    columns = ["", "Step, s", "Times faster", "Start-up, s", "Over TRL's", "Tokens a step", "Equal groups a step"]
    note = (
        f"The mean of the first {count} steps, from the first generation to that step's new weights. "
        "Offbeat skips the pass of a group whose rewards are all equal, since its gradient is zero."
    )
    return Table(title, columns, rows, note)


def _memory(taken: dict[str, list[Sample]]) -> Table:
    ours, peer = (spread(taken[name], "peak", 1e-9) for name in ("Offbeat", "TRL"))
    note = (
        "PSS of all processes. Offbeat's covers Ray and its dashboard, every step, the checkpoints and the export, and "
        "no evaluation. TRL's covers its steps up to the target, and no checkpoint."
    )
    shares = [run["by_role"] for run in taken["Offbeat"] if "by_role" in run]
    roles = {role: statistics.median(each.get(role, 0) for each in shares) / 1e9 for own in shares for role in own}
    columns = ["Offbeat, GB", "TRL, GB", "Offbeat / TRL", *(f"Of which {role}" for role in roles)]
    return Table("Peak memory", columns, [[ours, peer, ours / peer, *roles.values()]], note)


def _target(taken: dict[str, list[Sample]]) -> Table:
    def version(run: Sample) -> int | None:
        return next((version for version, reward in run["held_out"] if reward >= TARGET), None)

    def seconds(run: Sample) -> float:
        return run["ends"][reached - 1] if (reached := version(run)) else math.inf

    times = {name: _each(runs, seconds) for name, runs in taken.items()}
    best = min(each.median for name, each in times.items() if name.startswith("TRL"))
    rows = [
        [
            name,
            times[name],
            best / times[name].median if best < math.inf else None,
            ", ".join(str(version(run) or f"over {len(run['ends'])}") for run in runs),
        ]
        for name, runs in taken.items()
    ]
    note = (
        "From the start of the command to the first version that scores the target. Every second version from 4 on is "
        "scored off the clock, by one evaluator for both sides: one reply to each of 128 held-out questions, at "
        "temperature 1, so with a standard error of 0.044. Offbeat's time includes its checkpoints; TRL writes none."
        " A run that ends short of the target counts as infinitely slow."
    )
    columns = ["", "Seconds", "Median, times faster than TRL's best", "Steps, by seed"]
    return Table(f"Time to held-out reward {TARGET}", columns, rows, note)


def _settings(taken: dict[str, list[Sample]]) -> Table:
    rows: list[list[str | Spread]] = [
        [
            name,
            _each(runs, lambda run: run["generation"][0]),
            _each(runs, lambda run: run["ends"][0] - run["start"] - run["generation"][0]),
            spread(runs, "peak", 1e-9),
        ]
        for name, runs in taken.items()
    ]
    note = f"The first step. As compared: micro-batches of {MICRO_BATCH}, plain `generate`, no gradient checkpointing."
    return Table("TRL's settings", ["", "Generation, s", "Learning, s", "Peak PSS, GB"], rows, note)
