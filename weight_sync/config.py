"""Settings of the model and of how its versions travel."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Literal

PATTERN_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}  # the dtypes that can be published


class WeightsError(Exception):
    """A model or a version cannot be loaded or does not verify. The message names cause, place and remedy."""


def _require(holds: bool, key: str, value: object, wanted: str) -> None:
    if not holds:
        raise WeightsError(f"{key} is {value!r}. Set it to {wanted}.")


@dataclass
class LoraConfig:
    rank: int = 0  # 0 trains every weight
    alpha: float = 32.0
    target_modules: list[str] = field(default_factory=list)  # empty: every linear layer but the output head

    def validate(self) -> None:
        _require(self.rank >= 0, "model.lora.rank", self.rank, "1 or more, or to 0 to train every weight")
        _require(0 < self.alpha < math.inf, "model.lora.alpha", self.alpha, "a finite number above 0")
        targets = list(self.target_modules)
        named = all(isinstance(target, str) and target for target in targets)
        _require(named, "model.lora.target_modules", targets, "names of linear layers, such as [q_proj, v_proj]")
        _require(self.rank > 0 or not targets, "model.lora.rank", self.rank, "1 or more, or unset target_modules")


@dataclass
class ModelConfig:
    name: str  # a hub name or a folder
    revision: str | None = None
    trust_remote_code: bool = False
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    lora: LoraConfig = field(default_factory=LoraConfig)

    def validate(self) -> None:
        _require(bool(self.name.strip()), "model.name", self.name, "a hub name or a folder")
        _require(self.revision != "", "model.revision", self.revision, "a branch, a tag, a commit or null")
        self.lora.validate()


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
