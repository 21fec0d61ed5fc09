"""What every reward is to the worker.

`score` runs on the worker's event loop, so it does only work that takes linear time, and hands whatever may hang or
crash to the pool.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

from envs.config import EnvConfig
from envs.pool import Pool
from envs.protocol import Attempt, TaskError

Values = dict[str, float]  # the reward under "score", and extras to log. Without "score", the reward does not apply


class Reward:
    """The arguments of a built-in reward's constructor are its options. It is picklable until it is first used."""

    needs_answer = False

    def check(self, env: EnvConfig, source: str, columns: Collection[str]) -> None:
        """Refuse, before the run starts, what could never be scored."""

    async def start(self, pool: Pool) -> None:
        """Get ready for the first call."""

    async def score(self, attempt: Attempt, pool: Pool, env: EnvConfig) -> Values:
        raise NotImplementedError

    async def close(self) -> None:
        """Free what `score` opened."""


def accepted_answers(attempt: Attempt) -> list[str]:
    """The row's answer as text. A list gives alternatives."""
    answer = attempt.row.answer
    answers = [str(item).strip() for item in (answer if isinstance(answer, list) else [answer]) if item is not None]
    if not any(answers):
        raise TaskError(f"a row of {attempt.source} has no answer to compare with. Fill it in, or remove the row.")
    return [answer for answer in answers if answer]


def finite(value: Any) -> float | None:
    """`value` as a float, if it is a finite number of any numeric type. Text is not a number."""
    if isinstance(value, str | bytes | bytearray):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return number if math.isfinite(number) else None


def option(name: str, value: Any, kind: type, least: float | None = None) -> Any:
    """`value`, if it has the type and is in range."""
    fits = isinstance(value, (int, float) if kind is float else kind) and isinstance(value, bool) == (kind is bool)
    if not fits or (least is not None and not least <= value < math.inf):
        wanted = {bool: "true or false", int: "a whole number", float: "a number", str: "text", dict: "a mapping"}[kind]
        raise TaskError(f"options.{name} is {value!r}. Use {wanted}{'' if least is None else f', {least:g} or more'}.")
    return value
