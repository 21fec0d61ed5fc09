"""Settings of the loss and of the optimizer. What is in force for a step is logged with it, so a replay repeats it."""

from __future__ import annotations

import difflib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from offbeat.errors import OffbeatError

Correction = Literal["none", "tis", "tis_sequence", "icepop", "geometric", "cross_stage", "ftis"]
Normaliser = Literal["token", "sequence", "constant"]
Schedule = Literal["constant", "linear", "cosine"]
OBJECTIVES = ("ppo", "cispo", "gspo")

# The usual band for ρ = π_old/μ. The corrections that truncate raise nothing to a floor unless asked.
BANDS = {
    "tis": (0.0, 2.0),
    "tis_sequence": (0.0, 2.0),
    "ftis": (0.0, 2.0),
    "icepop": (0.5, 5.0),
    "geometric": (0.99, 1.01),
}


class LearnerError(OffbeatError):
    """The learner cannot go on."""


def _number(value: Any, low: float = 0.0, high: float = math.inf) -> bool:
    """A finite number with low <= value < high."""
    return isinstance(value, int | float) and not isinstance(value, bool) and low <= value < high


def _whole(value: Any, low: int) -> bool:
    return isinstance(value, int) and _number(value, low)


def _require(holds: bool, key: str, value: Any, wanted: str) -> None:
    if not holds:
        raise LearnerError(f"{key} is {value!r}. Set it to {wanted}.")


def _one_of(key: str, value: Any, options: tuple[str, ...]) -> None:
    _require(value in options, key, value, f"one of {', '.join(options)}")


def _betas(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and all(_number(beta, 0, 1) for beta in value)


_Check = tuple[Callable[[Any], bool], str]
ADAMW_OPTIONS: dict[str, _Check] = {
    "betas": (_betas, "two numbers from 0 up to, but not including, 1"),
    "eps": (lambda value: _number(value) and value > 0, "a number above 0"),
}
MUON_OPTIONS: dict[str, _Check] = {
    "momentum": (lambda value: _number(value, 0, 1), "a number from 0 up to, but not including, 1"),
    "nesterov": (lambda value: isinstance(value, bool), "true or false"),
    "ns_steps": (lambda value: _whole(value, 1) and value < 100, "a whole number from 1 to 99"),
    "adjust_lr_fn": (lambda value: value in ("original", "match_rms_adamw"), "original or match_rms_adamw"),
}


@dataclass
class LearnerConfig:
    lr: float = 1e-5  # 0 freezes the weights
    schedule: Schedule = "constant"
    warmup_steps: int = 0
    final_lr_fraction: float = 0.0  # where a linear or cosine schedule ends, as a share of `lr`
    optimizer: Literal["adamw", "muon"] = "adamw"
    optimizer_options: dict[str, Any] = field(default_factory=dict)
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0  # 0 does not clip
    micro_batch_tokens: int | None = None  # computed in one pass. None: 512 on a CPU, 8192 on a GPU
    share_prefixes: bool = True
    activation_checkpointing: bool | None = None  # None: on a GPU only
    timeout: float = 1800.0  # seconds that a rank waits for the others, and that one call to it may take

    def validate(self) -> None:
        for key in ("lr", "weight_decay", "max_grad_norm"):
            _require(_number(getattr(self, key)), f"learner.{key}", getattr(self, key), "a number, 0 or more")
        _require(_whole(self.warmup_steps, 0), "learner.warmup_steps", self.warmup_steps, "a whole number, 0 or more")
        budget = self.micro_batch_tokens
        _require(budget is None or _whole(budget, 1), "learner.micro_batch_tokens", budget, "a whole number above 0")
        fraction = self.final_lr_fraction
        _require(_number(fraction) and fraction <= 1, "learner.final_lr_fraction", fraction, "a number from 0 to 1")
        _require(_number(self.timeout, 1), "learner.timeout", self.timeout, "1 second or more")
        _one_of("learner.schedule", self.schedule, get_args(Schedule))
        _one_of("learner.optimizer", self.optimizer, ("adamw", "muon"))
        known = ADAMW_OPTIONS | (MUON_OPTIONS if self.optimizer == "muon" else {})
        for name, value in self.optimizer_options.items():
            key = f"learner.optimizer_options.{name}"
            if name in ("lr", "weight_decay"):
                raise LearnerError(f"{key} has a key of its own. Set learner.{name}.")
            if name not in known:
                near = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(str(name), known, 1))
                raise LearnerError(f"{key} is not an option of {self.optimizer}, which takes {', '.join(known)}.{near}")
            _require(known[name][0](value), key, value, known[name][1])


@dataclass
class LossConfig:
    """The loss keys of the recipe's `algorithm` section. The defaults are GRPO with truncated importance sampling."""

    correction: Correction = "tis"
    correction_low: float | None = None  # None: the correction's usual band
    correction_high: float | None = None
    ftis_max_kl: float = 0.05  # nats a token
    objective: str = "ppo"  # ppo, cispo, gspo or "file.py:name"
    clip_low: float = 0.2
    clip_high: float = 0.2
    cispo_cap: float = 5.0
    normaliser: Normaliser = "token"
    kl: float = 0.0
    entropy: float = 0.0
    updates_per_step: int = 1
    teacher_weight: float = 1.0  # of log π_teacher − log μ in a token's advantage. It counts only with a teacher

    @property
    def band(self) -> tuple[float, float]:
        low, high = BANDS.get(self.correction, (0.0, math.inf))
        return (
            low if self.correction_low is None else self.correction_low,
            high if self.correction_high is None else self.correction_high,
        )

    @property
    def custom_objective(self) -> bool:
        return self.objective not in OBJECTIVES

    def validate(self) -> None:
        _one_of("algorithm.correction", self.correction, get_args(Correction))
        _one_of("algorithm.normaliser", self.normaliser, get_args(Normaliser))
        named = not self.custom_objective or all(str(self.objective).rpartition(":"))
        _require(named, "algorithm.objective", self.objective, f"{', '.join(OBJECTIVES)} or file.py:function")
        for key in ("ftis_max_kl", "clip_high", "kl", "entropy", "teacher_weight"):
            _require(_number(getattr(self, key)), f"algorithm.{key}", getattr(self, key), "a number, 0 or more")
        low, updates = self.clip_low, self.updates_per_step
        _require(_number(low) and low <= 1, "algorithm.clip_low", low, "a number from 0 to 1")
        _require(_number(self.cispo_cap, 1), "algorithm.cispo_cap", self.cispo_cap, "a number, 1 or more")
        _require(_whole(updates, 1), "algorithm.updates_per_step", updates, "a whole number, 1 or more")
        # A band without 1 in it would reweight or discard data that is exactly on-policy.
        floor, ceiling = self.correction_low, self.correction_high
        _require(floor is None or (_number(floor) and floor <= 1), "algorithm.correction_low", floor, "0 to 1")
        _require(ceiling is None or _number(ceiling, 1), "algorithm.correction_high", ceiling, "1 or more")


@dataclass
class Settings:
    """What is in force for one step."""

    learner: LearnerConfig
    loss: LossConfig
    steps: int  # of the whole run: where a schedule ends
    max_new_tokens: int  # the fixed length of the constant normaliser

    def learning_rate(self, step: int) -> float:
        """A linear rise that reaches `lr` on the last warm-up step, then the schedule, which ends at step `steps`."""
        config = self.learner
        if step < config.warmup_steps:
            return config.lr * (step + 1) / config.warmup_steps
        if config.schedule == "constant":
            return config.lr
        done = min(1.0, (step - config.warmup_steps) / max(1, self.steps - config.warmup_steps))
        left = 1 - done if config.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
        return config.lr * (config.final_lr_fraction + (1 - config.final_lr_fraction) * left)
