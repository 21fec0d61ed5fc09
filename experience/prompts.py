"""The order of prompts: a pure function of the seed and the sources, so that a group's id names its prompt.

A resumed run therefore needs no reader position. It walks the order again and skips the ids that it has.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from offbeat.experience.records import Prompt


@dataclass(frozen=True)
class Source:
    name: str
    prompt_ids: NDArray[np.int64]  # the rows that can be used; at least one
    weight: float = 1.0


@dataclass(frozen=True)
class PromptOrder:
    sources: list[Source]
    seed: int = 0
    epochs: int | None = None  # of each source
    shuffle: bool = True

    def __iter__(self) -> Iterator[Prompt]:
        """Interleave the sources in proportion to their weights. One that has had its epochs drops out."""
        streams = {index: self._stream(source) for index, source in enumerate(self.sources)}
        drawn = [0] * len(self.sources)
        while streams:
            index = min(streams, key=lambda index: (drawn[index] + 0.5) / self.sources[index].weight)
            drawn[index] += 1
            if (prompt := next(streams[index], None)) is None:
                del streams[index]
            else:
                yield prompt

    def _stream(self, source: Source) -> Iterator[Prompt]:
        for epoch in itertools.count() if self.epochs is None else range(self.epochs):
            ids = source.prompt_ids
            if self.shuffle:
                # numpy keeps this generator's stream the same in every release, which a resume relies on.
                ids = np.random.RandomState([self.seed, epoch, zlib.crc32(source.name.encode())]).permutation(ids)
            for prompt_id in ids:
                yield Prompt(source.name, epoch, int(prompt_id))
