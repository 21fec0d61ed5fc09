"""Rows into passes. The rows of a pass form a prefix tree, so that what they share is computed once.

Sorting rows by their tokens lists that tree depth first: a row adds only what it does not share with the row before.
Rows that a model cannot take as a tree go side by side, padded on the right, where no real token sees the padding.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import xxhash
from numpy.typing import NDArray

from offbeat.experience.records import Media
from offbeat.models.vision import marked

Indices = NDArray[np.int64]

# A row with this many tokens of its own is better alone than under a mask: the causal attention kernel does half the
# work of a masked one, in linear memory.
LONG_ROW = 2048
_PASS_COST = 0.25  # what a pass costs apart from its tokens, as a share of its budget


@dataclass(frozen=True, eq=False)
class Row:
    tokens: NDArray[np.int32]
    trained: Indices  # ascending positions whose log-probability is wanted; never 0
    temperature: float
    experts: NDArray[np.int16] | None = None  # [tokens - 1, routers, top_k] to replay; -1 leaves it to the router
    media: tuple[Media, ...] = ()

    @property
    def inputs(self) -> NDArray[np.int32]:
        """Nothing from the last trained token on has any bearing on the loss."""
        return self.tokens[: self.trained[-1]]

    @property
    def images(self) -> list[Media]:
        """Those among its inputs."""
        return [each for each in self.media if each.position < self.trained[-1]]

    @functools.cached_property
    def keys(self) -> NDArray[np.uint64]:
        """A hash of each input, its image and its experts. Rows have the same states as far as their keys agree."""
        keys = marked(self.inputs, self.media).view(np.uint64)
        if self.experts is not None:
            experts = (np.sort(self.experts[: len(keys)]) + 1).reshape(len(keys), -1).astype(np.uint64)
            keys += experts @ np.random.PCG64(0).random_raw(experts.shape[1])
            if self.images:  # an image's tokens may see its later ones, so rows share a run of them whole or not at all
                shown = self.inputs == self.inputs[self.images[0].position]
                for start, stop in np.flatnonzero(np.diff(shown, prepend=False, append=False)).reshape(-1, 2):
                    keys[start] = xxhash.xxh3_64_intdigest(keys[start:stop].tobytes())
        return keys


Pass = tuple[int, list[Row]]  # how many tokens it computes, and its rows

# What a rank with no work computes, because the others wait for it in every layer.
FILLER = Row(np.zeros(2, np.int32), np.ones(1, np.int64), 1.0)


@dataclass(frozen=True)
class Limits:
    tokens: int  # in one pass; a longer row gets a pass to itself
    reach: float = math.inf  # the longest row that the model can score in a tree
    share: bool = True
    padded_reach: float = 0  # and in a padded batch, which takes the rows that are too long for a tree
    long_row: float = LONG_ROW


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
    experts: NDArray[np.int16] | None = None  # [nodes, routers, top_k], if any row has some to replay
    batch: int = 1  # the nodes are this many sequences of one length; if several, each is one row and its padding
    with_images: tuple[tuple[Row, Indices], ...] = ()  # the rows that show any, and the nodes of each

    @classmethod
    def of(cls, rows: Sequence[Row], share: bool = True, cached: int = 0) -> Tree:
        paths, used = [np.empty(0, np.int64)], 0
        for row, common in zip(rows, shared_with_previous(rows, share), strict=True):
            own = np.arange(used, used := used + len(row.inputs) - common)
            paths.append(np.concatenate([paths[-1][:common], own]))
        return cls._along(rows, paths[1:], used, cached, 1)

    @classmethod
    def padded(cls, rows: Sequence[Row]) -> Tree:
        width = max(len(row.inputs) for row in rows)
        paths = [index * width + np.arange(len(row.inputs)) for index, row in enumerate(rows)]
        return cls._along(rows, paths, len(rows) * width, 0, len(rows))

    @classmethod
    def _along(cls, rows: Sequence[Row], paths: Sequence[Indices], size: int, cached: int, batch: int) -> Tree:
        """Put each row's inputs at the nodes of its path. The other nodes are padding."""
        tokens, positions, ends = (np.zeros(size, np.int64) for _ in range(3))
        temperatures = sorted({row.temperature for row in rows})
        experts, wanted = None, []
        for row, path in zip(rows, paths, strict=True):
            tokens[path], positions[path] = row.inputs, np.arange(len(path))
            ends[path] = np.maximum(ends[path], path[-1] + 1)
            wanted.append(path[row.trained - 1] * len(temperatures) + temperatures.index(row.temperature))
            if row.experts is not None:
                experts = np.full((size, *row.experts.shape[1:]), -1, np.int16) if experts is None else experts
                experts[path] = row.experts[: len(path)]
        distinct, drawn_from = np.unique(np.concatenate(wanted), return_inverse=True)
        sources, which = np.divmod(distinct, len(temperatures))
        targets = np.concatenate([row.tokens[row.trained] for row in rows]).astype(np.int64)
        used_temperatures = np.array(temperatures, np.float32)[which]
        shown = tuple((row, path) for row, path in zip(rows, paths, strict=True) if row.images)
        return cls(
            tokens, positions, ends, sources, used_temperatures, drawn_from, targets, cached, experts, batch, shown
        )

    @property
    def depth(self) -> int:
        return int(self.positions.max()) + 1

    @property
    def branches(self) -> bool:
        return self.batch == 1 and self.depth < len(self.tokens)


def plan(rows: Sequence[Row], limits: Limits) -> list[list[Row]]:
    """The rows of each pass: as few passes as the budget allows, as even as can be, and the largest first.

    The rows of a pass are all within `limits.reach`, and form a tree, or all beyond it, and form a padded batch.
    """
    rows = sorted(rows, key=lambda row: row.keys.tobytes())
    shared = [*shared_with_previous(rows, limits.share), 0]
    passes: list[Pass] = []
    together, beside = [], []
    for row, neighbours in zip(rows, pairwise(shared), strict=True):
        length, common = len(row.inputs), max(neighbours)
        if length <= min(limits.reach, limits.tokens) and length - common <= max(limits.long_row, common):
            together.append(row)
        elif limits.reach < length <= min(limits.padded_reach, limits.tokens):
            beside.append(row)
        else:
            passes.append((length, [row]))

    shared = shared_with_previous(together, limits.share)
    beside.sort(key=lambda row: -len(row.inputs))

    def cut(budget: int) -> list[Pass]:
        return _trees(together, shared, budget) + _batches(beside, budget, _PASS_COST * limits.tokens)

    fewest = len(cut(limits.tokens))
    passes += cut(bisect.bisect_left(range(limits.tokens), True, key=lambda budget: len(cut(budget)) <= fewest))
    # Ranks wait for each other in every pass, so they take those of like size together.
    return [run for _, run in sorted(passes, key=lambda sized: -sized[0])]


def depths(ends: Indices) -> Indices:
    """Each node's position in its row, which is how many ancestors it has, from a tree's `ends`."""
    nodes = np.arange(len(ends))
    return nodes - np.searchsorted(np.sort(ends), nodes, side="right")


def _trees(rows: Sequence[Row], shared: Sequence[int], budget: int) -> list[Pass]:
    sizes: list[int] = []
    runs: list[list[Row]] = []
    for row, common in zip(rows, shared, strict=True):
        length = len(row.inputs)
        if runs and sizes[-1] + length - common <= budget:
            sizes[-1] += length - common
            runs[-1].append(row)
        else:
            sizes.append(length)
            runs.append([row])
    return list(zip(sizes, runs, strict=True))


def _batches(rows: Sequence[Row], budget: int, pass_cost: float) -> list[Pass]:
    """`rows` come longest first. A batch ends when it is full, or when a narrower one saves more than it costs."""
    runs: list[list[Row]] = []
    width = room = 0
    for index, row in enumerate(rows):
        saved = (width - len(row.inputs)) * min(room, len(rows) - index)
        if room <= 0 or saved > pass_cost:
            width = len(row.inputs)
            room = budget // width
            runs.append([])
        runs[-1].append(row)
        room -= 1
    return [(len(run) * len(run[0].inputs), run) for run in runs]


def shared_with_previous(rows: Sequence[Row], share: bool) -> list[int]:
    shared = [0] * len(rows)
    for index in range(1, len(rows) if share else 0):
        before, after = rows[index - 1].keys, rows[index].keys
        length = min(len(before), len(after))
        differ = np.flatnonzero(before[:length] != after[:length])
        shared[index] = int(differ[0]) if len(differ) else length
    return shared
