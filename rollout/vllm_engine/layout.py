"""Where vLLM keeps the elements of a transformers parameter, which it may rename, fuse, transpose and shard.

Nothing here knows a model. vLLM's own loader is given a blank tensor, and its copies are noted instead of made.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor
from torch.overrides import TorchFunctionMode


class View(NamedTuple):
    """Some elements of a contiguous tensor."""

    size: Sequence[int]
    stride: Sequence[int]
    offset: int

    def of(self, whole: Tensor) -> Tensor:
        return whole.as_strided(self.size, self.stride, whole.storage_offset() + self.offset)

    def locate(self, indices: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Which of these flat indices of the whole tensor are in the view, and the coordinates of those that are."""
        rest = indices - self.offset
        inside = rest >= 0
        coordinates = [torch.zeros_like(rest)] * len(self.size)
        for axis in sorted(range(len(self.size)), key=lambda axis: -self.stride[axis]):
            if self.size[axis] > 1:
                coordinates[axis], rest = rest // self.stride[axis], rest % self.stride[axis]
                inside &= coordinates[axis] < self.size[axis]
        inside &= rest == 0
        return inside, tuple(coordinate[inside] for coordinate in coordinates)

    def is_nested(self) -> bool:
        """Whether each axis steps past all the finer ones, as `locate` assumes."""
        reach = 0
        for stride, size in sorted(zip(self.stride, self.size, strict=True)):
            if size > 1 and stride <= reach:
                return False
            reach += stride * (size - 1)
        return True


class Shard(NamedTuple):
    """`live`, which is memory that vLLM computes with, holds this view of the parameter."""

    view: View
    live: Tensor


class _NoteCopies(TorchFunctionMode):
    def __init__(self, blank: Tensor) -> None:
        super().__init__()
        self.blank = blank
        self.shards: list[Shard] = []

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if function is not Tensor.copy_:
            return function(*args, **kwargs or {})
        live, source = args[:2]
        if storage(source) != storage(self.blank) or live.shape != source.shape:
            raise NotImplementedError("vLLM converts it while loading")
        self.shards.append(Shard(View(tuple(source.shape), source.stride(), source.storage_offset()), live.data))
        return live


def trace(model: Any, name: str, shape: Sequence[int], dtype: torch.dtype) -> list[Shard]:
    """This rank's shards of one parameter."""
    with torch.no_grad(), _NoteCopies(torch.empty(shape, dtype=dtype, device="cpu")) as noted:
        model.load_weights([(name, noted.blank)])
    shards = noted.shards
    while len(fewer := _stacked(shards)) < len(shards):
        shards = fewer
    return shards


def _stacked(shards: list[Shard]) -> list[Shard]:
    """Each run of evenly spaced shards as one, with a new first axis.

    vLLM loads experts one by one, and the read-back scans a tensor's changes once for each of its shards.
    """
    runs: list[list[Shard]] = []
    for shard in shards:
        step = _step(runs[-1][-1], shard) if runs else None
        if step and (len(runs[-1]) == 1 or step == _step(*runs[-1][:2])):
            runs[-1].append(shard)
        else:
            runs.append([shard])
    return [shard for run in runs for shard in _stack(run)]


def _stack(run: list[Shard]) -> list[Shard]:
    if len(run) == 1 or (step := _step(*run[:2])) is None:
        return run
    (view, live), size = run[0], (len(run), *run[0].view.size)
    whole = View(size, (step[0], *view.stride), view.offset)
    return [Shard(whole, live.as_strided(size, (step[1], *live.stride())))] if whole.is_nested() else run


def _step(first: Shard, second: Shard) -> tuple[int, int] | None:
    """How far the second lies after the first, in the parameter and in vLLM's memory, if they are otherwise alike."""
    forms = {(view.size, view.stride, storage(live), live.stride(), live.dtype) for view, live in (first, second)}
    step = second.view.offset - first.view.offset, second.live.storage_offset() - first.live.storage_offset()
    return step if len(forms) == 1 and min(step) > 0 else None


def storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def digest(tensor: Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy())


def vector_digests(matrices: list[Tensor]) -> Tensor:
    """The set of the rows' digests. Sharding, repeating or fusing rows, or padding with zeros, leaves it alone."""
    digests = []
    for matrix in matrices:
        factors = torch.arange(1, matrix.shape[1] + 1, device=matrix.device) ** 3 * 2 + 1
        digests.append((matrix.float().contiguous().view(torch.int32) * factors).sum(1))
    unique = torch.cat(digests).unique().cpu()
    return unique[unique != 0]
