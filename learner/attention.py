"""Attention over a prefix tree: a token sees its ancestors and nothing else.

One mask over a whole pass costs the square of the pass. But consecutive nodes, depth first, see only each other and the
ancestors of the first of them. So the pass is cut into blocks about one row long, and a token costs at most twice the
longest row however many rows there are.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from learner.packing import Tree

BLOCKED = "prefix_tree"  # the name under which transformers finds `_attend`
_FEWEST_BLOCKS = 3  # with fewer, gathering keys costs more than it saves


def reach(model: nn.Module) -> float:
    """The longest row that, by the model's config, gets the same result in a tree as alone. 0: none does."""
    config = model.config.get_text_config()
    layers = set(getattr(config, "layer_types", None) or ())
    # Each of these goes by a token's place in the pass, whatever the mask and position ids say.
    by_place = ("alibi", "window_size", "attn_temperature_tuning", "index_topk", "conv_kernel", "mamba_d_conv")
    if (
        layers - {"full_attention", "sliding_attention", "chunked_attention"}
        or getattr(model, "_is_stateful", False)
        or any(getattr(config, key, None) for key in by_place)
    ):
        return 0
    # A window changes nothing for rows that fit in it, nor does a rope that rescales by the longest row of a pass.
    limits = [getattr(config, key, None) for key in ("sliding_window", "attention_chunk_size")]
    rope = getattr(config, "rope_parameters", None) or {}
    for options in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if any(kind in str(options.get("rope_type")) for kind in ("dynamic", "longrope")):
            limits += [options.get("original_max_position_embeddings"), config.max_position_embeddings]
    return min((limit for limit in limits if limit), default=math.inf)


def tree_inputs(tree: Tree, blocked: bool, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
    """Keyword arguments for a model's forward. With `tree_keys` among them it must run `BLOCKED` attention."""
    size = len(tree.tokens)
    blocks = size // tree.depth if blocked and size // tree.depth >= _FEWEST_BLOCKS else 1
    width = math.ceil(size / blocks)
    seen = [
        np.concatenate([np.flatnonzero(tree.ends[:start] > start), np.arange(start, min(start + width, size))])
        for start in range(0, size, width)
    ]
    padded = np.zeros((2, len(seen), max(map(len, seen))), np.int64)  # a padding key ends at 0, so nothing sees it
    for block, nodes in enumerate(seen):
        padded[:, block, : len(nodes)] = nodes, tree.ends[nodes]
    keys, ends = torch.as_tensor(padded, device=device)
    queries = torch.arange(len(seen) * width, device=device).clamp_(max=size - 1).view(-1, width, 1)
    hidden = (queries < keys[:, None]) | (queries >= ends[:, None])
    mask = torch.zeros(hidden.shape, dtype=dtype, device=device).masked_fill_(hidden, torch.finfo(dtype).min)
    inputs = {"attention_mask": mask[:, None], "position_ids": torch.as_tensor(tree.positions, device=device)[None]}
    return inputs | {"tree_keys": keys} if blocks > 1 else inputs


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, tree_keys: Tensor, **rest: Any
) -> tuple[Tensor, None]:
    """States are [1, heads, nodes, head size], the mask [blocks, 1, queries, keys], `tree_keys` [blocks, keys]."""
    blocks, _, width, _ = attention_mask.shape
    size = query.shape[2]

    def by_node(states: Tensor) -> Tensor:
        return states.squeeze(0).transpose(0, 1)

    def by_block(states: Tensor) -> Tensor:
        return states.unflatten(0, (blocks, -1)).transpose(1, 2)

    query = by_block(nn.functional.pad(by_node(query), (0, 0, 0, 0, 0, blocks * width - size)))
    key, value = (by_block(by_node(states).index_select(0, tree_keys.flatten())) for states in (key, value))
    output, _ = sdpa_attention_forward(module, query, key, value, attention_mask, **rest)
    return output.flatten(0, 1)[None, :size], None


AttentionInterface.register(BLOCKED, _attend)
