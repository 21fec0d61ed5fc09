"""Attention over a prefix tree: a token sees its ancestors and nothing else.

`flex` and `blocked` take the place of a model's SDPA. `dense` hands one mask over the whole pass to whatever attention
the model has.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from offbeat.learner.flex import Flex
from offbeat.learner.packing import Indices, Tree
from offbeat.learner.prefixes import PrefixCache

PATHS = ("flex", "blocked", "dense")  # the fastest on a GPU first
TREE = "prefix_tree"  # the name under which transformers finds `_attend`
_FEWEST_BLOCKS = 3  # with fewer, gathering keys costs more than it saves

# From a layer and its query, key and value [1, heads, nodes, head size] to its output [1, nodes, heads, head size].
Kernel = Callable[..., Tensor]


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


def tree_inputs(
    tree: Tree, path: str | None, dtype: torch.dtype, device: torch.device, prefix: PrefixCache | None = None
) -> dict[str, Any]:
    """Keyword arguments for a model's forward. With `tree_attention` among them it must run `TREE` attention.

    A tree with a cached part reads it from `prefix`. One without, which must be a single row, is written there.
    """
    if prefix is None and not tree.branches:
        return {}
    inputs = {"position_ids": torch.as_tensor(tree.positions[tree.cached :], device=device)[None]}
    if path == "dense":
        return inputs | {"attention_mask": Blocked(tree.ends, 0, dtype, device, width=len(tree.ends)).mask}
    if prefix is not None and not tree.cached:
        return inputs | {"tree_attention": functools.partial(_writing, prefix)}
    kernel = Flex(tree.ends, tree.cached, device) if path == "flex" else _blocked(tree, dtype, device)
    return inputs | {"tree_attention": kernel if prefix is None else functools.partial(_reading, prefix, kernel)}


class Blocked:
    """SDPA over blocks of `width` queries, each with a mask over the only keys that it can see.

    One mask over a whole pass costs the square of the pass. But consecutive nodes, depth first, see only each other and
    the ancestors of the first of them. With blocks about a row long, a token costs at most twice the longest row.
    """

    def __init__(self, ends: Indices, cached: int, dtype: torch.dtype, device: torch.device, width: int) -> None:
        size = len(ends)
        seen = [
            np.concatenate([np.flatnonzero(ends[:start] > start), np.arange(start, min(start + width, size))])
            for start in range(cached, size, width)
        ]
        padded = np.zeros((2, len(seen), max(map(len, seen))), np.int64)  # a padding key ends at 0: nothing sees it
        for block, nodes in enumerate(seen):
            padded[:, block, : len(nodes)] = nodes, ends[nodes]
        self.keys, stops = torch.as_tensor(padded, device=device)  # [blocks, keys]
        queries = torch.arange(cached, cached + len(seen) * width, device=device).clamp_(max=size - 1)
        hidden = (queries.view(-1, width, 1) < self.keys[:, None]) | (queries.view(-1, width, 1) >= stops[:, None])
        mask = torch.zeros(hidden.shape, dtype=dtype, device=device).masked_fill_(hidden, torch.finfo(dtype).min)
        self.mask = mask[:, None]  # [blocks, 1, queries, keys]

    def __call__(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, **rest: Any) -> Tensor:
        blocks, _, width, _ = self.mask.shape
        size = query.shape[2]

        def by_node(states: Tensor) -> Tensor:
            return states.squeeze(0).transpose(0, 1)

        def by_block(states: Tensor) -> Tensor:
            return states.unflatten(0, (blocks, -1)).transpose(1, 2)

        if blocks > 1:
            query = by_block(nn.functional.pad(by_node(query), (0, 0, 0, 0, 0, blocks * width - size)))
            key, value = (by_block(by_node(states).index_select(0, self.keys.flatten())) for states in (key, value))
        output, _ = sdpa_attention_forward(layer, query, key, value, self.mask, **rest)
        return output.flatten(0, 1)[None, :size]


def flex_error(layer: nn.Module, *like: Tensor, **rest: Any) -> float:
    """How far FlexAttention's output and gradients are from SDPA's, as a share of their size.

    It takes random states `like` a layer's query, key and value, in two trees, with and without gradients, so that
    every kernel that training needs is compiled and tried here.
    """
    dtype, device, errors = like[0].dtype, like[0].device, []
    random = torch.Generator(device).manual_seed(0)
    for cached, lengths in (0, (40, 150)), (300, (10, 400, 170)):
        stops = cached + np.cumsum(lengths)
        ends = np.repeat([stops[-1], *stops], [cached, *lengths])
        sizes = sum(lengths), len(ends), len(ends)
        shapes = [(1, each.shape[1], size, each.shape[3]) for each, size in zip(like, sizes, strict=True)]
        states = [torch.randn(shape, generator=random, dtype=dtype, device=device) for shape in shapes]
        results = []
        for kernel in Flex(ends, cached, device), Blocked(ends, cached, dtype, device, sizes[0]):
            with torch.enable_grad():
                output = kernel(layer, *(each.requires_grad_() for each in states), **rest)
                results.append([output.detach(), *torch.autograd.grad(output, states, output.detach())])
            with torch.no_grad():
                results[-1].append(kernel(layer, *states, **rest))
        errors += [(found - plain).float().norm() / plain.float().norm() for found, plain in zip(*results, strict=True)]
    return float(torch.stack(errors).max())


def _blocked(tree: Tree, dtype: torch.dtype, device: torch.device) -> Blocked:
    size = len(tree.tokens) - tree.cached
    blocks = size // tree.depth if size // tree.depth >= _FEWEST_BLOCKS else 1
    return Blocked(tree.ends, tree.cached, dtype, device, math.ceil(size / blocks))


def _writing(prefix: PrefixCache, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, **rest: Any) -> Tensor:
    prefix.write(layer, key, value)
    return sdpa_attention_forward(layer, query, key, value, None, **rest)[0]


def _reading(
    prefix: PrefixCache, kernel: Kernel, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, **rest: Any
) -> Tensor:
    return kernel(layer, query, *prefix.before(layer, key, value), **rest)


def _attend(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    tree_attention: Kernel,
    **rest: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None:
        raise NotImplementedError("this model makes a mask of its own")
    return tree_attention(layer, query, key, value, **rest), None


AttentionInterface.register(TREE, _attend)
