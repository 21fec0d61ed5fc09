"""Matrix products of a few rows on CPU, each by the routine that proves fastest on this machine.

Decoding multiplies a handful of rows by every weight, and there the libraries inside torch differ by up to a factor of
two, differently on each processor. So the first calls of each size take turns and are timed. All read the weight where
it lies: none packs a second copy, which an update would have to refresh.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable

import torch
from torch import Tensor

MOST_ROWS = 64  # beyond this the default is as good as any
TRIALS = 3
READ_COST = 12  # reading a weight takes about as long as multiplying this many rows by it

Product = Callable[[Tensor, Tensor], Tensor]  # [rows, inputs], [outputs, inputs] -> [rows, outputs]


def _swapped(rows: Tensor, weight: Tensor) -> Tensor:
    return (weight @ rows.T).T.contiguous()


def _onednn_swapped(rows: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(weight, rows.T.contiguous().T, None, "none", [], "").T.contiguous()


@functools.cache
def products() -> list[Product]:
    found: list[Product] = [torch.nn.functional.linear, _swapped]
    if torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        found.append(_onednn_swapped)
    return found


class Race:
    """The products of one weight shape and about one number of rows."""

    def __init__(self, entrants: list[Product]) -> None:
        self._turns = entrants * TRIALS
        self._costs = dict.fromkeys(entrants, float("inf"))
        self.multiply: Product = self._timed

    def _timed(self, rows: Tensor, weight: Tensor) -> Tensor:
        product, start = self._turns.pop(), time.thread_time()
        result = product(rows, weight)
        self._costs[product] = min(self._costs[product], (time.thread_time() - start) / (len(rows) + READ_COST))
        if not self._turns:
            self.multiply = min(self._costs, key=self._costs.__getitem__)
        return result


def race_linear_layers(module: torch.nn.Module) -> None:
    races: dict[tuple[torch.Size, int], Race] = {}

    def forward(layer: torch.nn.Linear, inputs: Tensor) -> Tensor:
        weight = layer.weight
        count = inputs.numel() // weight.shape[1]
        if not 1 < count <= MOST_ROWS:
            return torch.nn.functional.linear(inputs, weight, layer.bias)
        if (key := (weight.shape, (count - 1).bit_length())) not in races:
            # Above 4 rows the swapped product is good at some counts and very bad at their neighbours.
            races[key] = Race([product for product in products() if count <= 4 or product is not _swapped])
        result = races[key].multiply(inputs.reshape(count, -1), weight).view(*inputs.shape[:-1], -1)
        return result if layer.bias is None else result.add_(layer.bias)

    for layer in module.modules():
        if type(layer) is torch.nn.Linear and layer.weight.numel() >= 1 << 16:  # smaller ones gain nothing
            layer.forward = functools.partial(forward, layer)
