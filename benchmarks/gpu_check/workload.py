"""A made-up group, as the learner takes it and as plain transformers does, and how far two results lie apart."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.gpu_check.models import Shape
from benchmarks.gpu_check.part import NotRun, Part
from offbeat.experience.records import Episode, Group, Outcome, Prompt, Segment
from offbeat.learner.learner import Learner
from offbeat.learner.probe import Probe

_ADVANTAGES = (1.0, -1.0, 0.5, -0.5, 1.5, -1.5, 0.75, -0.75)  # none is 0, or the learner would skip its row


@dataclass(frozen=True)
class Workload:
    """One prompt and eight replies."""

    shape: Shape
    prompt: np.ndarray
    replies: list[np.ndarray]

    @classmethod
    def draw(cls, shape: Shape, tokens: int, seed: int = 0) -> Workload:
        """Just under `tokens` distinct tokens, an eighth of them the prompt. Each seed gives other lengths."""
        random, longest = np.random.default_rng(seed), tokens * 7 // 64
        lengths = longest - random.integers(longest // 8 + 1, size=len(_ADVANTAGES))
        prompt, *replies = (random.integers(shape.vocabulary, size=size) for size in (tokens // 8, *lengths))
        return cls(shape, prompt, replies)

    @property
    def tokens(self) -> int:
        """Of all its rows, each with its prompt."""
        return sum(len(self.prompt) + len(reply) for reply in self.replies)

    def flops(self, shared: bool) -> int:
        """With the prompt computed once, or once for each reply. Padding does not count."""
        prompt, spared = len(self.prompt), len(self.replies) - 1 if shared else 0
        pairs = sum(math.comb(prompt + len(reply) + 1, 2) for reply in self.replies) - spared * math.comb(prompt + 1, 2)
        return self.shape.flops(self.tokens - spared * prompt, pairs, sum(map(len, self.replies)))

    def group(self) -> Group:
        episodes = []
        for member, (reply, advantage) in enumerate(zip(self.replies, _ADVANTAGES, strict=True)):
            tokens = np.concatenate([self.prompt, reply]).astype(np.int32)
            mask = np.arange(len(tokens)) >= len(self.prompt)
            logprobs, advantages = (mask * np.float32(each) for each in (-math.log(self.shape.vocabulary), advantage))
            segment = Segment(tokens, logprobs, mask.astype(np.int32) - 1, mask, advantages)
            episodes.append(Episode(member, [segment], Outcome("stop", advantage)))
        return Group(0, Prompt("train", 0, 0), 0, 1.0, episodes)

    def plain_backward(self, model: Any) -> None:
        """The summed policy gradient, from one batch. It is padded on the right, so it needs no attention mask."""
        longest = max(map(len, self.replies))
        rows = np.stack([np.pad(reply, (0, longest - len(reply)), constant_values=-1) for reply in self.replies])
        targets, prompt = (torch.as_tensor(array, device=model.device) for array in (rows, self.prompt))
        inputs = torch.cat([prompt.expand(len(rows), -1), targets[:, :-1].clamp(min=0)], 1)
        logits = model(input_ids=inputs, use_cache=False, logits_to_keep=longest).logits.flatten(0, 1).float()
        losses = nn.functional.cross_entropy(logits, targets.flatten(), ignore_index=-1, reduction="none")
        del logits
        (losses.view_as(targets).sum(1) @ losses.new_tensor(_ADVANTAGES)).backward()


def choose_attention(part: Part, learner: Learner, path: str) -> None:
    if path == "flex" and not part.gpu:
        raise NotRun("FlexAttention has no backward pass on a CPU")
    Probe(learner.policy).run(paths=(path,))
    if learner.policy.attention != path:
        raise RuntimeError(f"the start-up probe refused {path} attention. See {part.name}.log")


def distance(found: Mapping[Any, Tensor], expected: Mapping[Any, Tensor]) -> float:
    """The norm of the difference, as a share of the norm of `expected`."""
    if found.keys() != expected.keys():
        raise ValueError(f"only one side has {set(found) ^ set(expected)}")
    difference = sum(float((found[key].float() - tensor).square().sum()) for key, tensor in expected.items())
    return math.sqrt(difference / sum(float(tensor.float().square().sum()) for tensor in expected.values()))


def differing(found: Mapping[Any, Tensor], expected: Mapping[Any, Tensor]) -> int:
    """How many tensors are not exactly equal, or are on one side alone."""
    shared = found.keys() & expected.keys()
    unequal = sum(not torch.equal(found[key].float(), expected[key].float()) for key in shared)
    return unequal + len(found.keys() ^ expected.keys())
