"""What each mechanism buys: the same run with it and without it, where it can matter and where it cannot."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from benchmarks.harness import Options, Sample, Spread, Table, alternate, spread
from benchmarks.schedules import GROUP_SIZE, GROUPS, Workload, require_same_work, workload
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
_WIDE = 16384  # the width of the MLP, for 51 million parameters


@dataclass(frozen=True)
class Case:
    mechanisms: list[str]
    overrides: list[str]
    repeats: int = 1


def _cases(work: Workload) -> dict[str, Case]:
    def shape(staleness: int, groups: int = GROUPS, size: int = GROUP_SIZE) -> list[str]:
        keys = {"max_staleness": staleness, "groups_per_step": groups, "group_size": size}
        return [f"algorithm.{key}={value}" for key, value in keys.items()]

    def one_turn(tokens: int) -> list[str]:
        return ["env.options.turns=1", f"env.options.length={tokens}"]

    long_prompt = [*one_turn(_SHORT_REPLY), f"data.train={work.prompts(_LONG_PROMPT)}"]
    slow_tools = f"env.options.step_seconds={4 * work.step_seconds}"
    wide = f"model.name={work.wider(_WIDE)}"
    return {
        "four waves, staleness 0": Case(["streaming"], [*long_prompt, *shape(0, 8, 4), "rollout.concurrency=8"], 3),
        "slow tools, staleness 8": Case(["partial_rollouts"], [*shape(8), slow_tools], 3),
        "wide model, staleness 0": Case(["sparse_sync"], [*one_turn(4), *shape(0, 1, 2), wide], 3),
        "long tail, staleness 2": Case(["streaming", "partial_rollouts", "sparse_sync"], shape(2)),
        "long tail, staleness 0": Case(["streaming"], shape(0)),
        "long prompt, staleness 4": Case(["shared_prefixes", "pacing"], long_prompt),
    }


def run(options: Options) -> Table:
    work, steps = workload(options), 8 if options.quick else 16
    cases = _cases(work)

    def take(case: str, side: str, repeat: int) -> Sample:
        folder = options.out / f"{case.replace(',', '').replace(' ', '_')}-{side}-{repeat}"
        return work.run(folder, steps, repeat, [*cases[case].overrides, *OFF.get(side, [])])

    rows: list[list[str | float | Spread | None]] = []
    for case, each in cases.items():
        if not (chosen := list(filter(options.wants, each.mechanisms))):
            continue
        sides = {side: functools.partial(take, case, side) for side in ["on", *chosen]}
        taken = alternate(options, case, sides, options.times(each.repeats))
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
        "with no delay. Four waves is that, in 8 groups of 4, of which the engine holds 2 at a time. Slow tools are "
        "the long tail with delays four times as long. The wide model has 51 million parameters, and its step is one "
        "group of 2 replies of 4 tokens. "
        f"Otherwise: {work} The switches are {switches}. All is on one machine, so a delta's bytes cost no time "
        "on a link."
    )
    return Table("What each mechanism buys", columns, rows, note)
