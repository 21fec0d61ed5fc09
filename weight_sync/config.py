"""Settings of the model and of how its versions travel."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal


class WeightsError(Exception):
    """A model or a version cannot be loaded or does not verify. The message names cause, place and remedy."""


@dataclass
class LoraConfig:
    rank: int = 0  # 0 trains every weight
    alpha: float = 32.0
    target_modules: list[str] = field(default_factory=list)  # empty: every linear layer but the output head


@dataclass
class ModelConfig:
    name: str  # a hub name or a folder
    revision: str | None = None
    trust_remote_code: bool = False
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    lora: LoraConfig = field(default_factory=LoraConfig)


@dataclass
class WeightSyncConfig:
    dtype: Literal["bfloat16", "float16", "float32"] = "bfloat16"
    sparse: bool = True
    bucket_mb: float = 32.0  # the most dense bytes that one bucket covers, and about the most that one part holds
    keep_gb: float = 8.0  # the chain is kept whole up to this size
