"""Long prompts, computed once for rows that do not fit in one pass.

Such a prompt gets a pass of its own, whose keys and values the passes of its replies read. Their gradients collect on
those keys and values, and go back through the prompt in one backward at the end.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, repeat, zip_longest

import numpy as np
import torch
from torch import Tensor, nn

from offbeat.learner.packing import Limits, Row, plan, shared_with_previous


@dataclass(frozen=True)
class Stage:
    """Passes that read one prefix, if there is one, and passes that read none. An empty pass only keeps step."""

    prefix: Row | None
    reading: list[list[Row]]
    plain: list[list[Row]]


class PrefixCache:
    """The keys and values of a prefix, by attention layer."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.layers: dict[nn.Module, list[Tensor]] = {}
        self.writes = 0

    def write(self, layer: nn.Module, *states: Tensor) -> None:
        self.writes += 1
        if layer not in self.layers:  # activation checkpointing comes by a second time
            self.layers[layer] = [_detached(each) for each in states]

    def before(self, layer: nn.Module, *states: Tensor) -> list[Tensor]:
        """The prefix's states, followed by those given."""
        return [torch.cat(pair, dim=2) for pair in zip(self.layers[layer], states, strict=True)]


def _detached(states: Tensor) -> Tensor:
    """A leaf whose gradient, summed in fp32, joins that of `states` when their own backward comes."""
    leaf = states.detach().requires_grad_(states.requires_grad)
    if states.requires_grad:
        leaf.grad_dtype = torch.float32
        states.register_hook(lambda own: own if leaf.grad is None else (own + leaf.grad).to(own.dtype))
    return leaf


def stages(rows: Sequence[Row], limits: Limits, cache: bool, flex: bool = False) -> list[Stage]:
    """All the passes for these rows. With `cache`, each prefix of half a pass or more has a stage, after the first."""
    if flex:  # which holds no mask, and skips what is hidden
        limits = replace(limits, long_row=math.inf)
    half = (limits.tokens + 1) // 2
    within = [row for row in rows if cache and limits.share and len(row.inputs) <= limits.reach]
    runs = [run for run in _runs(within, half) if len(run) > 1]
    for run in runs:  # reading a prefix takes a mask, which a long row alone does without
        length = min(_shareable(run)[1:])
        run[:] = [row for row in run if len(row.inputs) - length <= max(limits.long_row, length)]
    runs = sorted((run for run in runs if len(run) > 1 and _size(run) > limits.tokens), key=_size, reverse=True)

    taken = {row for run in runs for row in run}
    found = [Stage(None, [], plan([row for row in rows if row not in taken], limits))]
    for run in runs:
        length = min(_shareable(run)[1:])
        prefix = replace(run[0], trained=np.array([length]))
        found.append(Stage(prefix, plan(run, replace(limits, tokens=length + half)), []))
    return found


def pass_counts(planned: Sequence[Stage]) -> list[int]:
    return [len(stage.reading) + len(stage.plain) for stage in planned]


def in_step(planned: Sequence[Stage], everyones: Sequence[Sequence[int]]) -> list[Stage]:
    """A rank's stages, with as many passes in each as every other rank has. `everyones` are their `pass_counts`.

    While others read a prefix, a rank that has less to read computes its plain passes.
    """
    lengths = [max(each) for each in zip_longest(*everyones, fillvalue=0)][1:]
    first = max(0, max(map(sum, everyones)) - sum(lengths))
    plain = chain(planned[0].plain, repeat(list[Row]()))
    own = chain([Stage(None, [], [])], planned[1:], repeat(Stage(None, [], [])))
    return [
        replace(stage, plain=list(islice(plain, length - len(stage.reading))))
        for length, stage in zip([first, *lengths], own, strict=False)
    ]


def _runs(rows: Sequence[Row], shortest: int) -> Iterator[list[Row]]:
    """Cut the sorted rows so that computing each run's common prefix once saves most.

    So a long system prompt that all rows share does not hide the longer prompt of each group.
    """
    rows = sorted(rows, key=lambda row: row.keys.tobytes())
    shared = np.array(_shareable(rows))
    saved, starts, earliest = np.zeros(len(rows) + 1), [0], 0  # of the best cut of the first so many rows
    for last in range(len(rows)):
        if shared[last] < shortest:
            earliest = last
        common = np.minimum.accumulate(shared[last:earliest:-1])
        options = saved[earliest : last + 1][::-1] + np.append(0, common) * np.arange(len(common) + 1)
        saved[last + 1] = options.max()
        starts.append(last - int(options.argmax()))
    stop = len(rows)
    while stop:
        yield rows[starts[stop] : stop]
        stop = starts[stop]


def _shareable(rows: Sequence[Row]) -> list[int]:
    """What each row has in common with the one before, short of any token whose output either of them needs."""
    free = [int(row.trained[0]) - 1 for row in rows]
    return list(map(min, shared_with_previous(rows, True), free, [0, *free]))


def _size(rows: Sequence[Row]) -> int:
    return sum(len(row.inputs) for row in rows) - sum(shared_with_previous(rows, True))
