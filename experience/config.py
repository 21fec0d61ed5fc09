"""Settings of admission, and of how a finished group is settled."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal

from offbeat.errors import OffbeatError

ADVANTAGES = ("normalised", "centred", "leave_one_out", "per_turn")


class StoreError(OffbeatError):
    """The store cannot go on, or its files cannot be used."""


@dataclass
class GroupConfig:
    """The store's keys of the recipe's `algorithm` section."""

    group_size: int = 8
    group_size_schedule: dict[int, int] = field(default_factory=dict)  # from this step on, groups have this size
    groups_per_step: int = 4
    max_staleness: int = 2
    on_deadline: Literal["wait", "drop"] = "wait"
    advantage: str = "normalised"  # one of ADVANTAGES, or file.py:function
    discount: float = 1.0  # of later turns' rewards, for `per_turn`
    filter_equal: bool = False  # replace groups whose scores are all equal
    filter_by: str | None = None  # a named reward; by default the reward before the length penalty
    max_filtered: int | None = None  # in a row, before the run stops; by default 20 steps' worth
    length_penalty: float = 0.0  # at the length limit
    length_penalty_span: float = 0.2  # the last share of the limit, over which it grows from 0
    mask_truncated: bool = False  # keep episodes that hit the length limit out of the loss

    def size_at(self, step: int) -> int:
        begun = [start for start in self.group_size_schedule if start <= step]
        return self.group_size_schedule[max(begun)] if begun else self.group_size

    def validate(self) -> None:
        least = {"group_size": 1, "groups_per_step": 1, "max_staleness": 0, "max_filtered": 1, "length_penalty": 0}
        for key, bound in least.items():
            value = getattr(self, key)
            if value is not None and not bound <= value < math.inf:
                raise StoreError(f"algorithm.{key} is {value}. Give at least {bound}.")
        if any(step < 0 or size < 1 for step, size in self.group_size_schedule.items()):
            raise StoreError("algorithm.group_size_schedule maps steps to sizes of at least 1: {0: 4, 100: 16}.")
        if not 0 <= self.discount <= 1:
            raise StoreError(f"algorithm.discount is {self.discount}. Give a number from 0 to 1.")
        if not 0 < self.length_penalty_span <= 1:
            raise StoreError(f"algorithm.length_penalty_span is {self.length_penalty_span}. Give a share in (0, 1].")
        if self.advantage not in ADVANTAGES and ".py:" not in self.advantage:
            raise StoreError(
                f"algorithm.advantage is {self.advantage!r}. Give one of {', '.join(ADVANTAGES)}, or file.py:function."
            )


@dataclass
class StoreConfig:
    max_mb: float = 2048.0  # of tokens held; above it only what the open step needs is admitted
    flush_interval: float = 1.0  # seconds between writes of the journal
    pacing: bool = True  # run only as far ahead as keeps the learner fed; false admits all that the bound allows

    def validate(self) -> None:
        for key in ("max_mb", "flush_interval"):
            if not 0 < getattr(self, key) < math.inf:
                raise StoreError(f"store.{key} is {getattr(self, key)}. Give a number above 0.")
