"""What each mechanism buys: the same run with it and without it, where it can matter and where it cannot."""

from __future__ import annotations

import functools

from benchmarks.harness import Options, Sample, Spread, Table, alternate, spread
from benchmarks.schedules import require_same_work, workload
from offbeat.analysis.plan import WARM_UP

_LONG_PROMPT, _SHORT_REPLY = 160, 24  # tokens
OFF = {
    "streaming": ["learner.stream=false"],
    "partial_rollouts": ["rollout.partial=false"],
    "shared_prefixes": ["learner.share_prefixes=false", "rollout.engine_options.enable_prefix_caching=false"],
    "sparse_sync": ["weight_sync.sparse=false"],
    "pacing": ["store.pacing=false"],
}
PARTS = tuple(OFF)
CASES = {
    "long tail, staleness 2": ["streaming", "partial_rollouts", "sparse_sync"],
    "long tail, staleness 0": ["streaming"],
    "long prompt, staleness 4": ["shared_prefixes", "pacing"],
}


def run(options: Options) -> Table:
    work, steps = workload(options), 8 if options.quick else 16
    one_turn = ["env.options.turns=1", f"env.options.length={_SHORT_REPLY}"]
    settings = {
        "long tail, staleness 2": ["algorithm.max_staleness=2"],
        "long tail, staleness 0": ["algorithm.max_staleness=0"],
        "long prompt, staleness 4": [*one_turn, f"data.train={work.prompts(_LONG_PROMPT)}"],
    }

    def take(case: str, side: str, repeat: int) -> Sample:
        folder = options.out / f"{case.replace(',', '').replace(' ', '_')}-{side}-{repeat}"
        return work.run(folder, steps, repeat, [*settings[case], *OFF.get(side, [])])

    rows: list[list[str | float | Spread | None]] = []
    for case, mechanisms in CASES.items():
        if not (chosen := list(filter(options.wants, mechanisms))):
            continue
        sides = {side: functools.partial(take, case, side) for side in ["on", *chosen]}
        taken = alternate(options, case, sides, options.times(1))
        require_same_work(*taken.values())
        for mechanism in chosen:
            both = taken["on"], taken[mechanism]
            on, off = (spread(side, "seconds") for side in both)
            lags, sizes = (spread(side, "lag") for side in both), (spread(side, "sync_bytes", 1e-3) for side in both)
            rows.append([mechanism.replace("_", " ").capitalize(), case, on, off, off / on, *lags, *sizes])
    rows.sort(key=lambda row: PARTS.index(str(row[0]).lower().replace(" ", "_")))
    columns = ["Mechanism", "Workload", "Step, s", "Without", "Times faster", "Lag", "Without", "Sync, kB", "Without"]
    switches = ", ".join(f"`{each}`" for keys in OFF.values() for each in keys)
    note = (
        f"{steps} steps of 4 groups of 8, the first {WARM_UP} not counted. The long tail "
        f"is the workload of `long_tail`. The long prompt has {_LONG_PROMPT} tokens and one reply of {_SHORT_REPLY}, "
        f"with no delay. {work} The switches are {switches}. All is on one machine, so a delta's bytes cost no time "
        "on a link."
    )
    return Table("What each mechanism buys", columns, rows, note)
