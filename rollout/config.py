"""Settings of sampling."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal


class RolloutError(Exception):
    """An engine or a chat template cannot do what the recipe asks. The message names cause, place and remedy."""


@dataclass
class RolloutConfig:
    engine: Literal["auto", "vllm", "embedded"] = "auto"
    max_new_tokens: int = 512  # for one turn
    max_total_tokens: int | None = None  # prompt, replies and observations together; by default the model's context
    temperature: float = 1.0
    stop: list[str] = field(default_factory=list)  # strings that end a turn, besides the model's stop ids
    concurrency: int = 64  # sequences that one worker samples at once
    keep_cache: bool = False  # on a weight update, keep the cache of running sequences
    tensor_parallel: int = 1
    engine_options: dict[str, Any] = field(default_factory=dict)  # passed to vLLM
    report_interval: float = 0.5  # seconds between reports of unfinished sequences
    stall_timeout: float = 300.0  # seconds that a busy engine may go without giving a token
