"""A process's own copy of the published weights, which deltas are made from and checked against.

The copy is exactly one version. An `apply` that fails leaves it as it was. A `diff` that is not run to its end leaves
it between two versions, and it then refuses everything but an anchor.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from offbeat.weight_sync import codec
from offbeat.weight_sync.codec import Bucket, Part
from offbeat.weight_sync.config import WeightsError, WeightSyncConfig


@dataclass(frozen=True)
class Patch:
    """Replacement values for one tensor. Those from `apply` are copies, which later versions leave alone."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    start: int
    indices: Tensor | None  # int64, rising, flat in the whole tensor; None: a dense run from `start`
    values: Tensor  # flat, in the published dtype


class HostCopy:
    """Whole tensors or, with `starts` and the whole `shapes`, one flat range of each (which may be empty)."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        sync: WeightSyncConfig,
        version: int = 0,
        starts: Mapping[str, int] | None = None,
        shapes: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        self.version = version
        self._sync = sync
        self._dtype = getattr(torch, sync.dtype)
        self._pattern = codec.pattern_type(sync.dtype)
        self._bucket = max(1, int(sync.bucket_mb * 2**20) // self._pattern.itemsize)  # elements
        self._torn = False
        self.tensors = {
            name: torch.empty(tensor.shape, dtype=self._dtype, device="cpu").copy_(tensor.detach())
            for name, tensor in tensors.items()
        }
        self.starts = {name: int(starts[name]) if starts else 0 for name in tensors}
        self.shapes = {name: tuple(map(int, shapes[name] if shapes else tensors[name].shape)) for name in tensors}

    @property
    def dense_bytes(self) -> int:
        """The size of the whole tensors, whatever share of them this copy holds."""
        return sum(map(math.prod, self.shapes.values())) * self._pattern.itemsize

    def checksums(self) -> dict[str, str]:
        return {name: codec.checksum(self._held(name)) for name in self.tensors}

    def diff(self, new: Iterable[tuple[str, Tensor]]) -> Iterator[bytes]:
        """Round `new`, yield the parts of the delta to the next version, and become that version."""
        self._require_whole()
        yield from self._parts(self.version + 1, self.version, self._advance(new))

    def dense(self) -> Iterator[bytes]:
        """The parts of an anchor, which gives this version from any state."""
        self._require_whole()
        buckets = (
            codec.dense_bucket(name, self.shapes[name], self.starts[name] + run.start, self._held(name)[run])
            for name in self.tensors
            for run in self._runs(name)
        )
        yield from self._parts(self.version, None, buckets)

    def as_patches(self) -> list[Patch]:
        """A dense patch for each tensor. Unlike those of `apply`, they are views that the next version changes."""
        return [
            Patch(name, self.shapes[name], self.starts[name], None, tensor.view(-1))
            for name, tensor in self.tensors.items()
        ]

    def apply(self, version: int, parts: Iterable[bytes]) -> list[Patch]:
        """Become `version` through all the parts of one delta or anchor, in any order, and return what changed."""
        patches: list[Patch] = []
        undo: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []  # held patterns, positions, what was there
        covered: dict[str, list[tuple[int, int]]] = {name: [] for name in self.tensors}
        try:
            for data in parts:
                part = codec.unpack(data)
                self._check_part(part, version)
                for bucket in part.buckets:
                    self._check_tensor(bucket.name, bucket.shape)
                    covered[bucket.name].append((bucket.start, bucket.stop))
                    patches += self._take(bucket, undo)
            for name, ranges in covered.items():
                _check_cover(name, ranges, math.prod(self.shapes[name]))
        except BaseException as error:
            for held, positions, old in reversed(undo):
                held[positions] = old
            if isinstance(error, WeightsError):
                raise WeightsError(f"Cannot apply version {version} of the weights: {error}.") from error
            raise
        # Dense runs go in last, because undoing them would take another whole copy.
        for patch in patches:
            if patch.indices is None:
                offset = patch.start - self.starts[patch.name]
                self.tensors[patch.name].view(-1)[offset : offset + len(patch.values)] = patch.values
        self.version, self._torn = version, False
        return patches

    def _advance(self, new: Iterable[tuple[str, Tensor]]) -> Iterator[Bucket]:
        waiting = set(self.tensors)
        largest = max((tensor.numel() for tensor in self.tensors.values()), default=0)
        scratch = torch.empty(min(self._bucket, largest), dtype=self._dtype, device="cpu")
        for name, tensor in new:
            if name not in waiting:
                raise WeightsError(f"Cannot diff the weights: {name} is unknown, or was given twice.")
            waiting.remove(name)
            held, flat, shape = self._held(name), tensor.detach().reshape(-1), self.shapes[name]
            if len(flat) != len(held):
                raise WeightsError(f"Cannot diff the weights: {name} has {len(flat)} elements, not {len(held)}.")
            self._torn = True
            for run in self._runs(name):
                piece, start = flat[run], self.starts[name] + run.start
                if piece.dtype != self._dtype or not piece.is_cpu or not piece.is_contiguous():
                    # A device rounds for itself, so that only the published bytes cross to the host.
                    piece = scratch[: len(piece)].copy_(piece if piece.is_cpu else piece.to(self._dtype))
                if self._sync.sparse:
                    yield codec.advance(name, shape, start, held[run], self._patterns(piece))
                else:
                    held[run] = self._patterns(piece)
                    yield codec.dense_bucket(name, shape, start, held[run])
        if waiting:
            raise WeightsError(f"Cannot diff the weights: {min(waiting)} was not given.")
        self.version, self._torn = self.version + 1, False

    def _parts(self, version: int, base: int | None, buckets: Iterable[Bucket]) -> Iterator[bytes]:
        """At least one part, each with at most one dense bucket's worth of payload."""
        batch: list[Bucket] = []
        size = 0
        for bucket in buckets:
            if size + len(bucket.payload) > self._bucket * self._pattern.itemsize:
                yield codec.pack(Part(version, base, self._sync.dtype, batch))
                batch, size = [], 0
            batch.append(bucket)
            size += len(bucket.payload)
        yield codec.pack(Part(version, base, self._sync.dtype, batch))

    def _take(self, bucket: Bucket, undo: list[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> list[Patch]:
        """The patch, if any, for this copy's share of `bucket`. Sparse changes are made too, and noted in `undo`."""
        held, first = self._held(bucket.name), self.starts[bucket.name]
        start, stop = max(bucket.start, first), min(bucket.stop, first + len(held))
        if start >= stop:
            return []
        if bucket.coding == "dense":
            values = codec.read_dense(bucket, self._pattern)[start - bucket.start : stop - bucket.start].copy()
            return [Patch(bucket.name, bucket.shape, start, None, self._values(values))]
        indices, steps = codec.read_sparse(bucket, self._pattern)
        mine = slice(*np.searchsorted(indices, [start, stop]))
        positions = indices[mine] - first
        old = held[positions]
        undo.append((held, positions, old))
        held[positions] = values = old + steps[mine]
        # A checksum can be checked only by a copy that holds all of its range.
        whole = (start, stop) == (bucket.start, bucket.stop)
        if whole and codec.checksum(held[start - first : stop - first]) != bucket.checksum:
            raise WeightsError(
                f"{bucket} does not match its checksum, so this copy is not the version {self.version} that the delta"
                " was made from. Check that model and weight_sync.dtype are those of the run"
            )
        if not len(values):
            return []
        return [Patch(bucket.name, bucket.shape, start, torch.from_numpy(indices[mine]), self._values(values))]

    def _check_part(self, part: Part, version: int) -> None:
        if part.version != version:
            raise WeightsError(f"a part belongs to version {part.version}")
        if part.dtype != self._sync.dtype:
            raise WeightsError(f"it was published in {part.dtype}, and weight_sync.dtype is {self._sync.dtype}")
        if part.base is not None:
            self._require_whole()
            if part.base != self.version:
                raise WeightsError(f"its base is version {part.base}, and this copy holds version {self.version}")

    def _check_tensor(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self.shapes:
            raise WeightsError(f"it has a tensor {name}, which this model lacks")
        if shape != self.shapes[name]:
            raise WeightsError(f"its {name} has shape {shape}, and this model's has {self.shapes[name]}")

    def _require_whole(self) -> None:
        if self._torn:
            raise WeightsError(f"a diff from version {self.version} was left unfinished; load the weights again")

    def _runs(self, name: str) -> Iterator[slice]:
        return (slice(start, start + self._bucket) for start in range(0, self.tensors[name].numel(), self._bucket))

    def _held(self, name: str) -> np.ndarray:
        return self._patterns(self.tensors[name].view(-1))

    def _patterns(self, flat: Tensor) -> np.ndarray:
        return flat.view(torch.int16 if self._pattern.itemsize == 2 else torch.int32).numpy().view(self._pattern)

    def _values(self, patterns: np.ndarray) -> Tensor:
        return torch.from_numpy(patterns).view(self._dtype)


def _check_cover(name: str, ranges: list[tuple[int, int]], size: int) -> None:
    """Every element of a tensor is in exactly one bucket."""
    reached = 0
    for start, stop in [*sorted(ranges), (size, size)]:
        if start > reached:
            raise WeightsError(f"no part covers {name}[{reached}:{start}]")
        if start < reached:
            raise WeightsError(f"two parts cover {name}[{start}:{min(stop, reached)}]")
        reached = stop


@torch.inference_mode()
def write_patches(parameters: Mapping[str, Tensor], patches: Iterable[Patch]) -> None:
    """Write patches, in order, into whole tensors of any dtype and device. If one has no tensor, none is written."""
    patches = list(patches)
    for patch in patches:
        if patch.name not in parameters or tuple(parameters[patch.name].shape) != tuple(patch.shape):
            raise WeightsError(f"Cannot write the weights: the model has no {patch.name} of shape {patch.shape}.")
    for patch in patches:
        target = parameters[patch.name].detach()
        packed = target.contiguous()
        values = patch.values.to(target.device).to(target.dtype)
        if patch.indices is None:
            packed.view(-1)[patch.start : patch.start + len(values)] = values
        else:
            packed.view(-1).index_copy_(0, patch.indices.to(target.device), values)
        if packed is not target:
            target.copy_(packed)
