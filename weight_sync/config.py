"""Settings of how weight versions travel."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Literal

from offbeat.errors import OffbeatError
from offbeat.validation import Allowed, Config

PATTERN_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}  # the dtypes that can be published


class WeightsError(OffbeatError):
    """A version cannot be loaded or does not verify."""


@dataclass
class WeightSyncConfig(Config):
    dtype: Literal["bfloat16", "float16", "float32"] = "bfloat16"
    sparse: bool = True
    # The most dense bytes that one bucket covers, and about the most that one part holds. Positions in it take 32 bits.
    bucket_mb: Annotated[float, Allowed("a number above 0 and at most 1024", gt=0, le=1024)] = 32.0
    keep_gb: Annotated[float, Allowed("0 or more", ge=0, allow_inf_nan=True)] = 8.0  # of the chain, kept whole
