"""A transformers model as a scorer of prefix trees.

A shortcut is taken only where it was seen, at start, to give what the model's plain forward gives on one row. So a
model that we have never met is slow at worst, and not wrong.
"""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from learner import attention
from learner.head import ChunkedHead, Squash
from learner.packing import Row, Tree
from learner.ranks import Ranks

log = logging.getLogger(__name__)

# Mean differences in log-probability that rounding explains: between a tree and its rows alone, and between two trees
# of one shape, which run the same kernels.
_ROUNDING = {torch.float32: (1e-4, 1e-5), torch.bfloat16: (0.1, 0.02)}


class Policy(nn.Module):
    """Every call is collective. The model stays in eval mode, which is what turns dropout off."""

    def __init__(self, model: nn.Module, ranks: Ranks, compute: torch.dtype) -> None:
        super().__init__()
        self.model, self.ranks, self.compute = model.eval(), ranks, compute
        self.recompute = False  # activation checkpointing
        self.vocabulary = model.get_input_embeddings().weight.shape[0]
        self.squash: Squash | None = None  # None: the model computes its own logits, whole
        self.reach = 0.0  # the longest row that may share a pass
        self.largest_tree = math.inf
        self.blocked = False
        self._attention = model.config._attn_implementation
        blocks = list(_blocks(model, set(getattr(model, "_no_split_modules", None) or ())))
        for block in blocks:
            block.forward = functools.partial(self._run_block, block.forward)
        ranks.place(self, blocks, compute)

    def forward(self, tree: Tree) -> tuple[Tensor, Tensor]:
        """For each target, its log-probability and the entropy of the distribution it was drawn from."""
        tokens, sources, temperatures, drawn_from, targets = (
            torch.as_tensor(array, device=self.ranks.device)
            for array in (tree.tokens, tree.sources, tree.temperatures[:, None], tree.drawn_from, tree.targets)
        )
        inputs = attention.tree_inputs(tree, self.blocked, self.compute, self.ranks.device) if tree.branches else {}
        # It stays set after this call, for a backward that recomputes activations.
        self.model.config._attn_implementation = attention.BLOCKED if "tree_keys" in inputs else self._attention
        run = functools.partial(self.model, input_ids=tokens[None], use_cache=False, **inputs)
        if self.squash is None:
            logprobs = (run().logits[0].index_select(0, sources).float() / temperatures).log_softmax(1)
            chosen = logprobs.flatten().index_select(0, drawn_from * logprobs.shape[1] + targets)
            entropy = -(logprobs.exp() * logprobs.clamp(min=-100)).sum(1)
        else:
            head, states = self.model.get_output_embeddings(), []

            def intercept(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
                states.append(arguments[0].squeeze(0))
                return arguments[0].detach()[:, :0]

            with head.register_forward_pre_hook(intercept):
                run()
            hidden = states.pop().index_select(0, sources).to(head.weight.dtype)
            chosen, entropy = ChunkedHead.apply(
                hidden, head.weight, head.bias, temperatures, drawn_from, targets, self.squash
            )
        return chosen, entropy.index_select(0, drawn_from)

    @torch.no_grad()
    def score(self, tree: Tree) -> Tensor:
        logprobs, _ = self(tree)
        if self.ranks.world > 1:
            self.reshard()  # FSDP keeps the outermost weights whole for a backward, and they would go stale
        return logprobs

    @contextmanager
    def without_adapter(self) -> Iterator[None]:
        """The starting policy of a LoRA model. peft's own switch also changes `requires_grad`, under FSDP's feet."""
        from peft.tuners.lora import LoraLayer

        scalings = [(layer, layer.scaling) for layer in self.model.modules() if isinstance(layer, LoraLayer)]
        for layer, scaling in scalings:
            layer.scaling = dict.fromkeys(scaling, 0.0)
        try:
            yield
        finally:
            for layer, scaling in scalings:
                layer.scaling = scaling

    def imitate(self, probed: Policy) -> None:
        """Take the shortcuts of another instance of the same model."""
        self.squash, self.blocked = probed.squash, probed.blocked
        self.reach, self.largest_tree = probed.reach, probed.largest_tree

    def probe(self) -> None:
        """Find the shortcuts that this model allows."""
        random = np.random.default_rng(0)

        def siblings(prefix: np.ndarray) -> list[Row]:
            rows = [np.concatenate([prefix, random.integers(self.vocabulary, size=size)]) for size in (5, 1, 6, 6, 6)]
            rows = [np.append(tokens, 0).astype(np.int32) for tokens in rows]
            return [Row(tokens, np.arange(len(tokens) - 2, len(tokens)), 1.0) for tokens in rows]

        prefix = random.integers(self.vocabulary, size=2)
        last = Row(np.append(prefix, random.integers(self.vocabulary, size=7)).astype(np.int32), np.arange(2, 9), 1.0)
        trees = [Tree.of([*siblings(prefix), last]) for _ in range(2)]
        alone = self.score(Tree.of([last]))
        loose, tight = _ROUNDING[self.compute]

        def head_agrees() -> bool:
            self.squash = self._fit_squash(Tree.of([last]))
            return self.squash is not None and _distance(self.score(Tree.of([last])), alone) < loose

        def tree_agrees() -> bool:
            first, second = (self.score(tree)[-len(alone) :] for tree in trees)
            return _distance(first, alone) < loose and _distance(first, second) < tight

        if not self._holds(head_agrees):
            self.squash = None
            log.warning("This model's output head cannot be chunked, so each pass holds all its logits.")
        if (reach := attention.reach(self.model)) >= trees[0].depth:
            self.blocked = self._attention == "sdpa"
            self.blocked = self.blocked and self._holds(tree_agrees)
            if self.blocked or self._holds(tree_agrees):
                self.reach = reach
            if not self.blocked:  # attention of a model's own may index a table by a token's place in the pass
                self.largest_tree = getattr(self.model.config, "max_position_embeddings", None) or math.inf
        if not self.reach:
            log.warning("This model cannot share a pass between rows, so the learner computes one row at a time.")

    def _fit_squash(self, tree: Tree) -> Squash | None:
        """Put known logits in place of the head's, and see what the model makes of them."""
        head = self.model.get_output_embeddings()
        if type(head) is not nn.Linear:
            return None
        ramp, results = Squash.ramp(head.out_features, self.ranks.device), []
        with (
            head.register_forward_hook(lambda _, __, logits: ramp.repeat(*logits.shape[:-1], 1)),
            self.model.register_forward_hook(lambda _, __, output: results.append(output.logits[0, 0])),
        ):
            self.score(tree)
        return Squash.fit(ramp, results[0])

    def _holds(self, check: Callable[[], bool]) -> bool:
        try:
            holds = check()
        except Exception as error:  # a model refuses inputs that it does not know in any way it likes
            log.debug("A shortcut was refused: %r", error)
            holds = False
            if self.ranks.world > 1:
                self.reset_iter_state()
        return self.ranks.all(holds)

    def _run_block(self, forward: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        """transformers checkpoints only in training mode, which would bring dropout back."""
        if self.recompute and torch.is_grad_enabled():
            run = functools.partial(forward, **named)
            return checkpoint(run, *arguments, use_reentrant=False, preserve_rng_state=False)
        return forward(*arguments, **named)


def _blocks(module: nn.Module, names: set[str]) -> Iterator[nn.Module]:
    """The decoder's layers: the units of sharding and of recomputation."""
    for child in module.children():
        repeated = isinstance(module, nn.ModuleList)
        if repeated and (isinstance(child, GradientCheckpointingLayer) or type(child).__name__ in names):
            yield child
        else:
            yield from _blocks(child, names)


def _distance(first: Tensor, second: Tensor) -> float:
    return float((first - second).abs().mean())
