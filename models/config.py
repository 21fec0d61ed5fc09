"""Settings that name a model and its adapter."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from offbeat.errors import OffbeatError


class ModelError(OffbeatError):
    """A model cannot be found or loaded, or does not fit the recipe."""


def _require(holds: bool, key: str, value: object, wanted: str) -> None:
    if not holds:
        raise ModelError(f"{key} is {value!r}. Set it to {wanted}.")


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
