"""Tensors that leave their device for host memory, and come back, while the device serves another learner.

What moves is the memory under a tensor. The tensor stays the object it was, so all that refers to it (tied weights, the
optimizer's views, FSDP's shards) is still right afterwards. Meanwhile nothing may read it.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage

from offbeat.learner.ranks import local

SWAPPED = {"cuda"}  # kinds of device whose memory is not the host's already


class Swap:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.moves = device.type in SWAPPED
        self.out = False
        self._moved: list[tuple[UntypedStorage, UntypedStorage]] = []  # emptied memory, and the copy on the host

    def swap_out(self, tensors: Iterable[Tensor]) -> None:
        self.out = True
        if not self.moves:
            return
        self._finish_work()
        for tensor in tensors:
            memory = local(tensor).untyped_storage()
            if memory.device == self.device and memory.nbytes():  # memory that two tensors share is empty by now
                self._moved.append((memory, UntypedStorage(memory.nbytes(), device="cpu").copy_(memory)))
                memory.resize_(0)
        torch.cuda.empty_cache()

    def swap_in(self) -> None:
        """If the device is full, what has not come back is still on the host, and the call can be made again."""
        while self._moved:
            memory, copy = self._moved[-1]
            memory.resize_(copy.nbytes())
            memory.copy_(copy)
            self._moved.pop()
        self._finish_work()
        self.out = False

    def _finish_work(self) -> None:
        """FSDP works on streams of its own."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
