"""Settings of how weight versions travel."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from offbeat.errors import OffbeatError

PATTERN_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}  # the dtypes that can be published


class WeightsError(OffbeatError):
    """A version cannot be loaded or does not verify."""


def _require(holds: bool, key: str, value: object, wanted: str) -> None:
    if not holds:
        raise WeightsError(f"{key} is {value!r}. Set it to {wanted}.")


@dataclass
class WeightSyncConfig:
    dtype: Literal["bfloat16", "float16", "float32"] = "bfloat16"
    sparse: bool = True
    bucket_mb: float = 32.0  # the most dense bytes that one bucket covers, and about the most that one part holds
    keep_gb: float = 8.0  # the chain is kept whole up to this size

    def validate(self) -> None:
        _require(self.dtype in PATTERN_BYTES, "weight_sync.dtype", self.dtype, f"one of {', '.join(PATTERN_BYTES)}")
        # The upper limit keeps a position within a bucket inside 32 bits.
        _require(0 < self.bucket_mb <= 1024, "weight_sync.bucket_mb", self.bucket_mb, "above 0 and at most 1024")
        _require(self.keep_gb >= 0, "weight_sync.keep_gb", self.keep_gb, "0 or more")
