"""Settings of the prompts to train on, of environments, and of the processes that run rewards."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from offbeat.envs.protocol import TaskError


@dataclass
class DataConfig:
    train: Any = None  # one source or a list of them; a source is a string or a mapping
    prompt_key: str | None = None  # this and the next three hold for every source that does not set its own
    answer_key: str | None = None
    system_prompt: str | None = None
    prompt_template: str | None = None  # `{prompt}` and `{column}` are filled in; other braces stay
    max_prompt_tokens: int | None = None  # after the chat template; by default whatever leaves room for a reply
    on_long_prompt: Literal["skip", "error"] = "skip"
    epochs: int | None = None  # None repeats the data for as long as the run lasts
    shuffle: bool = True

    def validate(self) -> None:
        if self.train in (None, "", [], {}):
            raise TaskError("data.train: no data is named. Set it to a file, such as train.jsonl.")
        for key in ("max_prompt_tokens", "epochs"):
            value = getattr(self, key)
            if value is not None and not value >= 1:
                raise TaskError(f"data.{key}: {value} is out of range. Use 1 or more, or null for no limit.")
        if self.on_long_prompt not in ("skip", "error"):
            raise TaskError(f"data.on_long_prompt: {self.on_long_prompt!r} is unknown. Use skip or error.")


@dataclass
class EnvConfig:
    name: str | None = None  # file.py:Class, with `reset` and `step`
    gym: str | None = None  # file.py:factory, which makes a Gymnasium-style text environment
    options: dict[str, Any] = field(default_factory=dict)  # keyword arguments of that class, factory or agent
    tools: list[str] = field(default_factory=list)  # file.py:function, or the built-in `python`
    max_turns: int = 8
    timeout: float = 1800.0  # seconds that an episode waits for its environment and reward, in all
    step_timeout: float = 60.0  # seconds for one reset, step or tool call
    reward_timeout: float = 30.0  # seconds for one call of a reward, from when it starts
    processes: int = 4  # rewards, and sandboxed programs, that one worker computes at once
    sandbox: Literal["bubblewrap", "unsafe"] = "bubblewrap"  # `unsafe` runs model-written code with the user's rights
    command: Any = None  # a program that calls an OpenAI-compatible endpoint, as text or a list of words
    agent: str | None = None  # file.py:function, which does the same
    cwd: str | None = None  # the command's folder; by default that of the recipe which names it
    host: str = "127.0.0.1"  # where that endpoint listens
    limit_reward: float = 0.0  # for an agent that gives no reward after reaching the limit on turns or context

    @property
    def is_agent(self) -> bool:
        return bool(self.command or self.agent)

    @property
    def multi_turn(self) -> bool:
        return bool(self.name or self.gym or self.tools or self.is_agent)

    def validate(self) -> None:
        for key in ("max_turns", "processes"):
            if not getattr(self, key) >= 1:
                raise TaskError(f"env.{key} is {getattr(self, key)}. Set it to 1 or more.")
        for key in ("timeout", "step_timeout", "reward_timeout"):
            if not 0 < getattr(self, key) < math.inf:
                raise TaskError(f"env.{key} is {getattr(self, key)}. Set it to a finite number of seconds above 0.")
        if not math.isfinite(self.limit_reward):
            raise TaskError(f"env.limit_reward is {self.limit_reward}. Set it to a finite number.")
        kinds = [f"env.{key}" for key in ("name", "gym", "command", "agent") if getattr(self, key)]
        if len(kinds) > 1:
            raise TaskError(f"{kinds[0]} and {kinds[1]} are both set, and an episode has one environment. Remove one.")
        if self.tools and self.is_agent:
            raise TaskError(f"env.tools is set, but the program of {kinds[0]} brings its own tools. Remove env.tools.")
        if self.options and self.command:
            raise TaskError("env.options is set, but a command takes none. Add them to env.command as arguments.")
        if self.options and not kinds:
            raise TaskError("env.options is set, but there is no environment to take it. Set env.name or env.gym.")
