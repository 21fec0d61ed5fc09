"""Settings of environments and of the processes that run rewards."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from envs.data_config import DataConfig
from envs.protocol import TaskError

__all__ = ["DataConfig", "EnvConfig"]


@dataclass
class EnvConfig:
    name: str | None = None  # file.py:Class, with `reset` and `step`
    gym: str | None = None  # file.py:factory, which makes a Gymnasium-style text environment
    options: dict[str, Any] = field(default_factory=dict)  # keyword arguments of that class or factory
    tools: list[str] = field(default_factory=list)  # file.py:function, or the built-in `python`
    max_turns: int = 8
    timeout: float = 1800.0  # seconds for a whole episode
    step_timeout: float = 60.0  # seconds for one reset, step or tool call
    reward_timeout: float = 30.0  # seconds for one call of a reward, from when it starts
    processes: int = 4  # rewards, and sandboxed programs, that one worker computes at once
    sandbox: Literal["bubblewrap", "unsafe"] = "bubblewrap"  # `unsafe` runs model-written code with the user's rights

    @property
    def multi_turn(self) -> bool:
        return bool(self.name or self.gym or self.tools)

    def validate(self) -> None:
        for key in ("max_turns", "processes"):
            if not getattr(self, key) >= 1:
                raise TaskError(f"env.{key} is {getattr(self, key)}. Set it to 1 or more.")
        for key in ("timeout", "step_timeout", "reward_timeout"):
            if not 0 < getattr(self, key) < math.inf:
                raise TaskError(f"env.{key} is {getattr(self, key)}. Set it to a finite number of seconds above 0.")
        if self.name and self.gym:
            raise TaskError("env.name and env.gym are both set, and an episode has one environment. Remove one.")
        if self.options and not (self.name or self.gym):
            raise TaskError("env.options is set, but there is no environment to take it. Set env.name or env.gym.")
