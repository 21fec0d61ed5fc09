"""The output head: log-probabilities and entropies from hidden states, holding one chunk of logits at a time.

Backward computes a chunk's logits again, except for the last, which is still there: a small pass repeats nothing.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from offbeat.learner.products import add_product, linear

CHUNK = {"cpu": 1 << 25, "cuda": 1 << 27}  # logits held at once, 4 bytes each
_CPU_CACHE = 1 << 18  # logits whose softmax temporaries stay in a core's cache
_FLOOR = -60.0  # smaller log-probabilities change no sum, and would turn into slow subnormal numbers


@dataclass(frozen=True)
class Squash:
    """What a model does to its logits after the head: cap · tanh(scale · x / cap), or scale · x with no cap."""

    scale: float = 1.0
    cap: float | None = None

    @staticmethod
    def ramp(size: int, device: torch.device) -> Tensor:
        """Logits that show a squash: one in its linear range, one far past any cap, and a sweep."""
        return torch.cat([torch.tensor([2.0**-10, 2.0**30]), torch.linspace(-200, 200, size - 2)]).to(device)

    @classmethod
    def fit(cls, ramp: Tensor, result: Tensor) -> Squash | None:
        """The squash that turns `ramp` into `result`, if there is one."""
        if result.shape != ramp.shape:
            return None
        scale, top = float(result[0] / ramp[0]), float(result[1])
        squash = cls(scale, top if top < scale * float(ramp[1]) / 2 else None)
        fits = torch.allclose(squash.apply_(ramp.clone(), 1.0), result.float(), rtol=1e-5, atol=1e-5)
        return squash if fits else None

    def apply_(self, logits: Tensor, temperature: Tensor | float) -> Tensor:
        if self.cap is None:
            return logits.mul_(self.scale / temperature)
        return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap / temperature)


class ChunkedHead(torch.autograd.Function):
    """Takes hidden [distributions, width], temperatures [distributions, 1], and drawn_from and targets [targets].

    Gives each target's log-probability, and each distribution's entropy.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        temperatures: Tensor,
        drawn_from: Tensor,
        targets: Tensor,
        squash: Squash,
    ) -> tuple[Tensor, Tensor]:
        vocabulary = len(weight)
        step = max(1, CHUNK[hidden.device.type] // vocabulary)
        block = max(1, _CPU_CACHE // vocabulary) if hidden.is_cpu else step
        chosen = temperatures.new_empty(len(targets))
        totals, entropies, ctx.chunks = [], [], []
        for start in range(0, len(hidden), step):
            span = slice(start, start + step)
            ctx.last = logits = None
            logits = squash.apply_(linear(hidden[span], weight, bias).float(), temperatures[span])
            inside = ((drawn_from >= start) & (drawn_from < span.stop)).nonzero()[:, 0]
            places = (drawn_from[inside] - start) * vocabulary + targets[inside]
            chosen[inside] = logits.view(-1)[places]
            for first in range(0, len(logits), block):
                total, entropy = _log_total_and_entropy(logits[first : first + block])
                totals.append(total)
                entropies.append(entropy)
            ctx.chunks.append((span, inside, places))
            ctx.last = logits
        total, entropy = torch.cat(totals), torch.cat(entropies)
        ctx.save_for_backward(hidden, temperatures, drawn_from, total, entropy)
        ctx.weight, ctx.bias, ctx.squash = weight, bias, squash
        ctx.set_materialize_grads(False)
        return chosen - total[drawn_from], entropy

    @staticmethod
    def backward(ctx: Any, by_logprob: Tensor, by_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, temperatures, drawn_from, total, entropy = ctx.saved_tensors
        weight, bias, squash = ctx.weight, ctx.bias, ctx.squash
        slope = squash.scale / temperatures
        by_logprob = by_logprob * slope[drawn_from, 0]
        by_total = -torch.zeros_like(total).index_add_(0, drawn_from, by_logprob)[:, None]
        by_hidden = torch.empty_like(hidden)
        by_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        # Where the weight already has a gradient, adding to it spares a temporary the size of the embedding.
        fresh = ctx.needs_input_grad[1] and weight.grad is None
        by_weight = torch.zeros_like(weight, dtype=torch.float32) if fresh else weight.grad
        for span, inside, places in reversed(ctx.chunks):
            logits, ctx.last = ctx.last, None
            if logits is None:
                logits = squash.apply_(linear(hidden[span], weight, bias).float(), temperatures[span])
            bend = None if squash.cap is None else (logits * (temperatures[span] / squash.cap)).square_().neg_().add_(1)
            logprobs = logits.sub_(total[span, None]).clamp_(min=_FLOOR)
            factor = by_total[span]
            if by_entropy is not None:
                factor = (logprobs + entropy[span, None]).mul_(-by_entropy[span, None] * slope[span]).add_(factor)
            by_logit = logprobs.exp_().mul_(factor)
            by_logit.view(-1).index_add_(0, places, by_logprob[inside])
            if bend is not None:
                by_logit.mul_(bend)
            if by_bias is not None:
                by_bias += by_logit.sum(0)
            by_logit = by_logit.to(weight.dtype)
            by_hidden[span] = linear(by_logit, weight.T)
            if ctx.needs_input_grad[1]:
                add_product(by_weight, by_logit, hidden[span])
            del logprobs, by_logit, factor, bend
        return by_hidden, by_weight if fresh else None, by_bias, None, None, None, None


def _log_total_and_entropy(logits: Tensor) -> tuple[Tensor, Tensor]:
    top = logits.amax(1)
    shifted = (logits - top[:, None]).clamp_(min=_FLOOR)
    odds = shifted.exp()
    total = odds.sum(1)
    return top + total.log(), total.log() - odds.mul_(shifted).sum(1) / total
