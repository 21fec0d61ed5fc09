"""Where a master weight starts: at a random place among the numbers that round to its published value.

From the middle, every weight needs half a unit in the last place before it moves, so the first updates all round away.
From a uniformly random place, an update of a tenth of a unit moves one weight in ten by a whole one: on average, the
published weights follow the masters from the first step.
"""

from __future__ import annotations

import numpy as np
import torch
import xxhash
from torch import Tensor

_PER_DRAW = 4  # offsets of 16 bits in a draw of 64
_CHUNK = {"cpu": 1 << 18, "cuda": 1 << 24}  # elements at a time


@torch.no_grad()
def add_offsets(master: Tensor, published: torch.dtype, key: str, start: int) -> None:
    """Move fp32 values that a 16-bit type holds exactly, so that they still round to the same. Zeros stay.

    `master` begins at flat position `start` of its tensor, and an offset depends on `key` and that position alone.
    """
    for piece in master.view(-1).split(_CHUNK[master.device.type]):
        draws = torch.from_numpy(_draws(key, start, len(piece))).to(piece.device)
        values = piece.to(published)
        # Either neighbour is as likely, which leaves no bias at a power of two, where one is twice as far.
        neighbours = (values.view(torch.int16) + draws.sign()).view(published).float()
        moved = piece + (neighbours - piece) * (draws.float().abs() / 2**16)
        piece.copy_(torch.where((moved.to(published) == values) & (values != 0), moved, piece))
        start += len(piece)


def _draws(key: str, start: int, count: int) -> np.ndarray:
    """Part of a stream of int16 that numpy promises never to change: the replay of a stored run depends on it."""
    skipped, first = divmod(start, _PER_DRAW)
    stream = np.random.PCG64(xxhash.xxh3_64_intdigest(key.encode())).advance(skipped)
    return stream.random_raw((first + count) // _PER_DRAW + 1).view(np.int16)[first : first + count]
