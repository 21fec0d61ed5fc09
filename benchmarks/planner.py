"""`offbeat plan` against reality: fitted on one short run, it predicts layouts that are then run."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence

from benchmarks.harness import Options, Sample, Spread, Table, sample, spread
from benchmarks.schedules import workload
from orchestrator.plan import WARM_UP, plan

HELD_OUT = {
    "staleness 0": ["algorithm.max_staleness=0"],
    "staleness 1, groups of 4": ["algorithm.max_staleness=1", "algorithm.group_size=4"],
    "staleness 3, 2 groups a step": ["algorithm.max_staleness=3", "algorithm.groups_per_step=2"],
    "staleness 4, concurrency 4": ["algorithm.max_staleness=4", "rollout.concurrency=4"],
    "staleness 1, 2 rollout workers, 2 groups a step": [
        "algorithm.max_staleness=1",
        "rollout.workers=2",
        "algorithm.groups_per_step=2",
    ],
}
_MANY = ["rollout.workers=1000", "learner.workers=250", "algorithm.groups_per_step=1000"]


def run(options: Options) -> Table:
    work, steps = workload(options), 11 if options.quick else 16
    fitted = options.out / "fitted"
    sample(options, "fitted", lambda: work.run(fitted, 14 if options.quick else 20, 100))

    def predict(overrides: Sequence[str]) -> Sample:
        began = time.perf_counter()
        asked = plan(fitted, overrides).asked
        return {"seconds": asked.step_seconds, "lag": asked.mean_lag, "took": time.perf_counter() - began}

    rows: list[list[str | float | Spread | None]] = []
    for index, (name, overrides) in enumerate(HELD_OUT.items()):
        guess, taken = predict([*overrides, f"run.steps={steps}"]), []
        for repeat in range(options.times(1)):
            take = functools.partial(work.run, options.out / f"layout-{index}-{repeat}", steps, repeat, overrides)
            taken.append(sample(options, f"{name}/{repeat}", take))
        measured = spread(taken, "seconds")
        error = f"{guess['seconds'] / measured.median - 1:+.1%}"
        rows.append([name, guess["seconds"], measured, error, guess["lag"], spread(taken, "lag")])
    many = sample(options, "many", lambda: predict(_MANY))
    columns = ["Layout", "Simulated step, s", "Measured step, s", "Error", "Simulated lag", "Measured lag"]
    note = (
        "Fitted on one short run of the long-tail workload at staleness 4, with 4 groups of 8, concurrency 64 and one "
        f"rollout worker. Each layout then ran {steps} steps on other seeds, the first {WARM_UP} not counted. {work} "
        "The planner does not model processes that share a core, so these are layouts that two cores can host. A whole "
        f"plan with `{' '.join(_MANY)}`, which is simulated only, took {many['took']:.1f} s."
    )
    return Table("Predicted against measured step time", columns, rows, note)
