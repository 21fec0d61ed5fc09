"""A prefix tree's attention by FlexAttention, which skips the blocks of keys that no query of a block sees.

No mask is held: three numbers for each key say which queries see it.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask
from transformers.integrations.flex_attention import flex_attention_forward

from offbeat.learner.packing import Indices, depths
from offbeat.models.layers import Window

BLOCK = 128
# Whole blocks, and at least two, so that all passes share a few compiled kernels.
_LEAST = 2 * BLOCK
_COMPILATIONS = 64  # past its limit, torch computes the whole score matrix instead


class Flex:
    def __init__(
        self,
        ends: Indices,
        cached: int,
        device: torch.device,
        window: Window | None = None,
        starts: Indices | None = None,
    ) -> None:
        queries = _padded(len(ends) - cached)
        first = np.arange(_padded(cached + queries)) - cached  # the first query that sees each key
        if starts is not None:
            first[: len(starts)] = starts - cached
        stop = np.append(ends - cached, first[len(ends) :] + 1)  # padding sees only itself
        positions = np.pad(depths(ends), (0, len(first) - len(ends)))
        until = (window or Window(len(ends))).until(positions)  # the first position that is too far to see each key
        places = positions[cached : cached + queries]  # of the queries

        low = np.arange(0, queries, BLOCK)[:, None]
        high, firsts, stops = low + BLOCK - 1, first.reshape(-1, BLOCK), stop.reshape(-1, BLOCK)
        untils, near = until.reshape(-1, BLOCK), places.reshape(-1, BLOCK, 1)
        some = (firsts[:, 0] <= high) & (low < stops.max(1)) & (near.min(1) < untils.max(1))
        whole = (firsts[:, -1] <= low) & (high < stops.min(1)) & (near.max(1) < untils.min(1))

        def tensor(array: np.ndarray) -> Tensor:
            return torch.as_tensor(array.astype(np.int32), device=device)

        def listed(blocks: np.ndarray) -> tuple[Tensor, Tensor]:
            return tensor(blocks.sum(1)[None, None]), tensor(np.argsort(~blocks, axis=1, kind="stable")[None, None])

        seen_from, seen_until, too_far, position = map(tensor, (first, stop, until, places))

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (seen_from[key] <= query) & (query < seen_until[key]) & (position[query] < too_far[key])

        self.mask = BlockMask.from_kv_blocks(*listed(some & ~whole), *listed(whole), BLOCK_SIZE=BLOCK, mask_mod=sees)

    def __call__(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, **rest: Any) -> Tensor:
        def pad(states: Tensor, length: int) -> Tensor:
            return nn.functional.pad(states, (0, 0, 0, length - states.shape[2])).contiguous()

        queries, keys = self.mask.seq_lengths
        with torch._dynamo.config.patch(recompile_limit=_COMPILATIONS):
            states = pad(query, queries), pad(key, keys), pad(value, keys)
            output, _ = flex_attention_forward(layer, *states, self.mask, **rest)
        return output[:, : query.shape[2]]


def _padded(size: int) -> int:
    return max(_LEAST, size + -size % BLOCK)
