"""Rows into passes. The rows of a pass form a prefix tree, so that what they share is computed once.

Sorting rows by their tokens lists that tree depth first: a row adds only what it does not share with the row before.
A plan depends on the rows alone, so every rank makes the same one without asking the others.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

# A row with this many tokens of its own fills a device by itself, and alone it needs no mask: the causal attention
# kernel does half the work of a masked one, in linear memory.
LONG_ROW = 2048


@dataclass(frozen=True, eq=False)
class Row:
    tokens: NDArray[np.int32]
    trained: Indices  # ascending positions whose log-probability is wanted; never 0
    temperature: float

    @property
    def inputs(self) -> NDArray[np.int32]:
        """Nothing from the last trained token on has any bearing on the loss."""
        return self.tokens[: self.trained[-1]]


# What a rank with no work computes, because the others wait for it in every layer.
FILLER = Row(np.zeros(2, np.int32), np.ones(1, np.int64), 1.0)


@dataclass(frozen=True)
class Limits:
    tokens: int  # in one pass; a longer row gets a pass to itself
    reach: float = math.inf  # the longest row that the model can score in company
    share: bool = True


@dataclass(frozen=True)
class Tree:
    """The tokens of one pass, depth first: node `i` attends to node `j` when `j <= i < ends[j]`."""

    tokens: Indices  # [nodes]
    positions: Indices  # [nodes]
    ends: Indices  # [nodes]
    sources: Indices  # [distributions] the node that gives each distinct next-token distribution
    temperatures: NDArray[np.float32]  # [distributions]
    drawn_from: Indices  # [targets] its distribution; targets are the rows' trained tokens, in order
    targets: Indices  # [targets]
    cached: int = 0  # the first nodes, common to all rows, which another pass has computed

    @classmethod
    def of(cls, rows: Sequence[Row], share: bool = True, cached: int = 0) -> Tree:
        shared = shared_with_previous(rows, share)
        size = sum(len(row.inputs) for row in rows) - sum(shared)
        tokens, positions, ends = (np.empty(size, np.int64) for _ in range(3))
        temperatures = sorted({row.temperature for row in rows})
        path, used, wanted = np.empty(0, np.int64), 0, []
        for row, common in zip(rows, shared, strict=True):
            own = np.arange(used, used + len(row.inputs) - common)
            used += len(own)
            path = np.concatenate([path[:common], own])
            tokens[own], positions[own], ends[path] = row.inputs[common:], np.arange(common, len(path)), used
            wanted.append(path[row.trained - 1] * len(temperatures) + temperatures.index(row.temperature))
        distinct, drawn_from = np.unique(np.concatenate(wanted), return_inverse=True)
        sources, which = np.divmod(distinct, len(temperatures))
        targets = np.concatenate([row.tokens[row.trained] for row in rows]).astype(np.int64)
        used_temperatures = np.array(temperatures, np.float32)[which]
        return cls(tokens, positions, ends, sources, used_temperatures, drawn_from, targets, cached)

    @property
    def depth(self) -> int:
        return int(self.positions.max()) + 1

    @property
    def branches(self) -> bool:
        return self.depth < len(self.tokens)


def plan(rows: Sequence[Row], limits: Limits, world: int) -> list[list[list[Row]]]:
    """The rows of each pass, by round and rank: as few rounds as the budget allows, with passes as even as can be."""
    rows = sorted(rows, key=lambda row: row.inputs.tobytes())
    shared = [*shared_with_previous(rows, limits.share), 0]
    passes: list[tuple[int, list[Row]]] = []
    together = []
    for row, neighbours in zip(rows, pairwise(shared), strict=True):
        length, common = len(row.inputs), max(neighbours)
        if length > min(limits.reach, limits.tokens) or length - common > max(LONG_ROW, common):
            passes.append((length, [row]))
        else:
            together.append(row)

    lengths, shared = [len(row.inputs) for row in together], shared_with_previous(together, limits.share)

    def cut(budget: int) -> list[tuple[int, list[Row]]]:
        sizes: list[int] = []
        runs: list[list[Row]] = []
        for row, length, common in zip(together, lengths, shared, strict=True):
            if runs and sizes[-1] + length - common <= budget:
                sizes[-1] += length - common
                runs[-1].append(row)
            else:
                sizes.append(length)
                runs.append([row])
        return list(zip(sizes, runs, strict=True))

    rounds = math.ceil((len(passes) + len(cut(limits.tokens))) / world)
    free = rounds * world - len(passes)
    passes += cut(bisect.bisect_left(range(limits.tokens), True, key=lambda budget: len(cut(budget)) <= free))
    # A round lasts as long as its largest pass, so passes of like size go together.
    ordered = [run for _, run in sorted(passes, key=lambda sized: -sized[0])]
    ordered += [[] for _ in range(rounds * world - len(ordered))]
    return [ordered[start : start + world] for start in range(0, len(ordered), world)]


def shared_with_previous(rows: Sequence[Row], share: bool) -> list[int]:
    shared = [0] * len(rows)
    for index in range(1, len(rows) if share else 0):
        before, after = rows[index - 1].inputs, rows[index].inputs
        length = min(len(before), len(after))
        differ = np.flatnonzero(before[:length] != after[:length])
        shared[index] = int(differ[0]) if len(differ) else length
    return shared
