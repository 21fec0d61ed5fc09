"""The long-tail workload: the asynchronous schedule against the synchronous one, with tool delays and without."""

from __future__ import annotations

import functools

from benchmarks.harness import Options, Sample, Spread, Table, alternate, spread
from benchmarks.schedules import require_same_work, workload
from offbeat.analysis.plan import WARM_UP

PARTS = ("delays", "no_delays")
SCHEDULES = {
    "asynchronous": [],
    "synchronous": ["algorithm.max_staleness=0", "learner.stream=false", "learner.threads=2", "rollout.threads=2"],
    "asynchronous, cache kept": ["rollout.keep_cache=true"],
}
_ROLES = ("learner", "rollout", "env", "store", "controller", "ray")


def run(options: Options) -> list[Table]:
    work = workload(options)
    steps = dict.fromkeys(PARTS, 14) if options.quick else {"delays": 40, "no_delays": 20}
    rows: list[list[str | float | Spread | None]] = []
    profile: list[list[str | float | Spread | None]] = []

    def take(part: str, schedule: str, repeat: int) -> Sample:
        overrides = [*SCHEDULES[schedule], *["env.options.step_seconds=0"] * (part == "no_delays")]
        return work.run(
            options.out / f"{part}-{list(SCHEDULES).index(schedule)}-{repeat}", steps[part], repeat, overrides
        )

    for part in filter(options.wants, PARTS):
        sides = {schedule: functools.partial(take, part, schedule) for schedule in SCHEDULES}
        taken = alternate(options, part, sides, options.times(3))
        require_same_work(*taken.values())
        for schedule, samples in taken.items():
            name, seconds = [part.replace("_", " ").capitalize(), schedule], spread(samples, "seconds")
            faster = spread(taken["synchronous"], "seconds") / seconds if schedule != "synchronous" else None
            over_t = spread(samples, "seconds", 1 / work.step_seconds)
            rows.append([*name, seconds, over_t, faster, spread(samples, "busy", 100), spread(samples, "lag")])
            used = [each["cpu"] for each in samples if each["cpu"]]
            profile.append([*name, *(spread(used, role, 1000).median if used else None for role in _ROLES)])
    note = (
        f"{steps['delays']} steps ({steps['no_delays']} without delays) of 4 groups of 8, the first {WARM_UP} not "
        "counted; staleness 4, concurrency 64, no group skipped. An episode is three turns of log-normal length "
        "(median 12 tokens, σ 0.7, at most 64) with two log-normal "
        "delays between them (median T/4, σ 1, at most 2T). Both sides have the same seeds, and their logs "
        f"are checked to hold the same lengths. {work} The asynchronous side gives learner and engine a thread each. "
        "The synchronous one samples the whole batch, trains and syncs, with two threads in each phase. The learner "
        "counts as busy in gradient, update and delta, also while it waits there for a core. A kept cache is less work "
        "than the other two do: it is not recomputed after an update."
    )
    columns = ["Workload", "Schedule", "Step, s", "Step over T", "Times faster", "Learner busy, %", "Mean lag"]
    return [
        Table("The long-tail workload", columns, rows, note),
        Table("CPU milliseconds a step, by process", ["Workload", "Schedule", *_ROLES], profile),
    ]
