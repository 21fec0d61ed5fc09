"""`offbeat plan` against reality: fitted on one short run, it predicts layouts that are then run."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence

from benchmarks.harness import Options, Sample, Spread, Table, alternate, sample, spread
from benchmarks.schedules import workload
from offbeat.analysis.plan import WARM_UP, plan

FITTED = ["algorithm.max_staleness=1"]  # its engine runs both full and emptying batches
HELD_OUT = {
    "staleness 0": ["algorithm.max_staleness=0"],
    "staleness 2": ["algorithm.max_staleness=2"],
    "groups of 4": ["algorithm.group_size=4"],
    "staleness 3, 2 groups a step": ["algorithm.max_staleness=3", "algorithm.groups_per_step=2"],
    "staleness 4, concurrency 4": ["algorithm.max_staleness=4", "rollout.concurrency=4"],
    "2 rollout workers, 2 groups a step": ["rollout.workers=2", "algorithm.groups_per_step=2"],
}
_MANY = ["rollout.workers=1000", "learner.workers=250", "algorithm.groups_per_step=1000"]


def run(options: Options) -> Table:
    work, steps = workload(options), 11 if options.quick else 16

    def take(index: int, overrides: Sequence[str], repeat: int) -> Sample:
        return work.run(options.out / f"layout-{index}-{repeat}", steps, repeat + 100 * (not index), overrides)

    def predict(overrides: Sequence[str], repeat: int) -> Sample:
        began = time.perf_counter()
        asked = plan(options.out / f"layout-0-{repeat}", overrides).asked
        return {"seconds": asked.step_seconds, "lag": asked.mean_lag, "took": time.perf_counter() - began}

    layouts = {name: [*FITTED, *overrides] for name, overrides in {"fitted": [], **HELD_OUT}.items()}
    sides = {name: functools.partial(take, index, layouts[name]) for index, name in enumerate(layouts)}
    taken = alternate(options, "run", sides, options.times(3))
    rows: list[list[str | float | Spread | None]] = []
    for name, runs in taken.items():
        guesses = [predict([*layouts[name], f"run.steps={steps}"], repeat) for repeat in range(len(runs))]
        simulated, measured = spread(guesses, "seconds"), spread(runs, "seconds")
        error = f"{simulated.median / measured.median - 1:+.1%}"
        rows.append([name, simulated, measured, error, spread(guesses, "lag").median, spread(runs, "lag").median])
    many = sample(options, "many", lambda: predict(_MANY, 0))
    columns = ["Layout", "Simulated step, s", "Measured step, s", "Error of the medians", "Simulated lag", "Measured"]
    note = (
        "Each plan is fitted on one run of the long-tail workload at staleness 1, with 4 groups of 8, concurrency 64 "
        f"and one rollout worker. The other layouts run in turn with it, on other seeds. A run has {steps} steps, the "
        f"first {WARM_UP} not counted. {work} The planner does not model processes that share a core. A whole plan "
        f"with `{' '.join(_MANY)}`, which is simulated only, took {many['took']:.1f} s."
    )
    return Table("Predicted against measured step time", columns, rows, note)
