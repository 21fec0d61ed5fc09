"""Settings of sampling."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from offbeat.errors import OffbeatError


class RolloutError(OffbeatError):
    """An engine cannot do what the recipe asks."""


@dataclass
class RolloutConfig:
    engine: Literal["auto", "vllm", "embedded"] = "auto"
    max_new_tokens: int = 512  # for one turn
    max_total_tokens: int | None = None  # prompt, replies and observations together; by default the model's context
    temperature: float = 1.0
    stop: list[str] = field(default_factory=list)  # strings that end a turn, besides the model's stop ids
    concurrency: int = 64  # sequences that one worker samples at once
    keep_cache: bool = False  # on a weight update, keep the cache of running sequences
    partial: bool = True  # false: a worker finishes its episodes before it takes a new version
    tensor_parallel: int = 1
    engine_options: dict[str, Any] = field(default_factory=dict)  # passed to vLLM
    report_interval: float = 0.5  # seconds between reports of unfinished sequences
    stall_timeout: float = 300.0  # seconds that a busy engine may go without giving a token

    @property
    def token_limit(self) -> int | None:
        """The most tokens that the recipe allows in one conversation."""
        limits = self.max_total_tokens, self.engine_options.get("max_model_len")
        return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=None)

    def validate(self) -> None:
        for key in ("max_new_tokens", "concurrency", "tensor_parallel"):
            if not getattr(self, key) >= 1:
                raise RolloutError(f"rollout.{key}: {getattr(self, key)} is out of range. Use 1 or more.")
        for key in ("report_interval", "stall_timeout"):
            if not 0 < getattr(self, key) < math.inf:
                raise RolloutError(f"rollout.{key}: {getattr(self, key)} is out of range. Use seconds, above 0.")
        if self.max_total_tokens is not None and not self.max_total_tokens >= 2:
            raise RolloutError(
                f"rollout.max_total_tokens: {self.max_total_tokens} holds no prompt and reply. "
                "Raise it, or use null for the model's context."
            )
        if not 0 < self.temperature < math.inf:
            raise RolloutError(
                f"rollout.temperature: {self.temperature} is out of range. Training samples, so use a value above 0."
            )
        if not all(isinstance(stop, str) and stop for stop in self.stop):
            raise RolloutError(f"rollout.stop: {list(self.stop)} holds an empty string or no string. Remove it.")
        if self.engine not in ("auto", "vllm", "embedded"):
            raise RolloutError(f"rollout.engine: {self.engine!r} is unknown. Use auto, vllm or embedded.")
