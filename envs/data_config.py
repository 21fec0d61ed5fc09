"""Settings of the prompts to train on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from envs.protocol import TaskError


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
