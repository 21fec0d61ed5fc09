"""Matrix products, by the library that is quicker on this processor. Both compute in plain fp32.

torch's own choice, MKL, leaves AVX-512 unused on AMD's processors, and oneDNN is twice as fast there. The choice goes
by the processor and not by a timing, so that a replay on the same machine repeats every bit.
"""

from __future__ import annotations

import functools
import os
from pathlib import Path

import torch
from torch import Tensor, nn

LEAST = 1 << 23  # multiplications; a smaller product gains less than oneDNN's call costs
PIECE = 1 << 20  # elements of a gradient made at a time, so that they are still in cache when they are added

# oneDNN would keep 1,024 kernels of half a megabyte, and every size of pass brings new ones. One pass uses about 20.
for _cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_cache, "64")


@functools.cache
def prefers_onednn() -> bool:
    processor = Path("/proc/cpuinfo")
    return (
        torch.backends.cpu.get_cpu_capability() == "AVX512"
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and processor.exists()
        and "AuthenticAMD" in processor.read_text()
    )


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`inputs @ weight.T + bias`, outside autograd. `weight` may be a transposed view."""
    if not _by_onednn(inputs, weight):
        return nn.functional.linear(inputs, weight, bias)
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left.T @ right`, with no temporary of that size in fp32."""
    if _by_onednn(left.T, right.T):
        rows = max(1, PIECE // total.shape[1])
        for part, columns in zip(total.split(rows), left.split(rows, 1), strict=True):
            part.add_(linear(columns.T, right.T))
    elif left.dtype == total.dtype:
        total.addmm_(left.T, right)
    else:
        total.add_(left.T @ right)


def _by_onednn(inputs: Tensor, weight: Tensor) -> bool:
    plain = inputs.is_cpu and inputs.ndim > 1 and inputs.dtype == weight.dtype == torch.float32
    return plain and inputs.numel() * len(weight) >= LEAST and prefers_onednn()
