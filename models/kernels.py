"""The kernels that a model runs on a GPU, where they differ from transformers' and torch's own choice."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

Norm = Callable[[Tensor, Tensor, float], Tensor]  # from states, weight and epsilon


def use_gpu_kernels(module: nn.Module) -> None:
    """Fuse the model's RMS norms, and turn off cuDNN's attention in this process. The weights need not be loaded.

    cuDNN plans anew for each shape, and hardly two passes have the same. A norm as transformers writes it is eight
    kernels, and a decoder's norms are about half of all that it launches.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)
    for layer in module.modules():
        if found := _fused_form(layer):
            layer.forward = functools.partial(_forward, layer, layer.forward, *found)


def _scaled(states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return nn.functional.rms_norm(states, weight.shape, weight, epsilon)


def _scaled_by_one_more(states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """In fp32, since bf16 would round most of a small weight away."""
    return _scaled(states.float(), weight.float() + 1, epsilon).to(states.dtype)


def _fused_form(layer: nn.Module) -> tuple[Norm, float] | None:
    """The form that gives what this layer gives on random numbers, large and small, and its epsilon."""
    epsilon = getattr(layer, "variance_epsilon", getattr(layer, "eps", None))
    if not (type(layer).__name__.endswith("RMSNorm") and isinstance(epsilon, float)):
        return None
    if list(layer.state_dict()) != ["weight"] or layer.weight.ndim != 1:
        return None
    random = torch.Generator().manual_seed(0)
    weight, *rows = torch.randn(4, len(layer.weight), generator=random, dtype=torch.float32, device="cpu")
    states = torch.stack([row * size for row, size in zip(rows, (epsilon**0.5, 1, 1e4), strict=True)])[None]
    try:
        expected = functional_call(layer, {"weight": weight}, states)
    except Exception:  # such as a gated norm, which wants a second argument
        return None
    for form in _scaled, _scaled_by_one_more:
        found = form(states, weight, epsilon)
        if isinstance(expected, Tensor) and found.shape == expected.shape and found.allclose(expected, atol=1e-5):
            return form, epsilon
    return None


def _forward(
    layer: nn.Module, own: Callable[..., Any], form: Norm, epsilon: float, /, *arguments: Any, **named: Any
) -> Any:
    """A call of another kind than was tried is left to the layer's `own` code."""
    weight = layer.weight
    if named or len(arguments) != 1 or arguments[0].dtype != weight.dtype or arguments[0].shape[-1:] != weight.shape:
        return own(*arguments, **named)
    return form(arguments[0], weight, epsilon)
