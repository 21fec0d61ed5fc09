"""Weight gradients added straight into `.grad`, for a single process that computes in fp32.

Autograd makes each weight's gradient in fresh memory and then adds it. That costs the same however few tokens a pass
has, and a streaming learner's passes are small. Frozen layers come this way too, for its quicker products.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn

from offbeat.learner.products import add_product, linear


def accumulate_in_place(model: nn.Module) -> None:
    """Every trained weight must have a dense `.grad` from now on."""
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            module.sparse = True  # only the rows that were looked up are added
        elif type(module) is nn.Linear:
            module.forward = functools.partial(_Linear.apply, module.weight, module.bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None)
        ctx.weight = weight
        # Detached, because autograd forbids changing a view in place, which some models do to a layer's output.
        return linear(inputs, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, by_output: Tensor) -> tuple[None, Tensor | None, Tensor | None]:
        (inputs,), weight = ctx.saved_tensors, ctx.weight
        flat = by_output.reshape(-1, weight.shape[0])
        trained, has_bias, has_inputs = ctx.needs_input_grad
        if trained:
            add_product(weight.grad, flat, inputs.reshape(-1, weight.shape[1]))
        return None, flat.sum(0) if has_bias else None, linear(by_output, weight.T) if has_inputs else None
