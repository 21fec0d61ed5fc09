"""The quickstart's task: small sums and differences, and a reward for a reply that ends on the right number."""

from __future__ import annotations

import random
import re
from typing import Any

HELD_OUT = 128


def _split() -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    problems = [(a, sign, b) for a in range(2, 40) for b in range(2, 20) for sign in "+-" if sign == "+" or a >= b]
    random.Random(0).shuffle(problems)
    held_out = problems[:HELD_OUT]
    mirrored = {(b, sign, a) for a, sign, b in held_out if sign == "+"}  # 3 + 5 would give 5 + 3 away
    training = [problem for problem in problems[HELD_OUT:] if problem not in mirrored]
    return [_row(*problem) for problem in training], [_row(*problem) for problem in held_out]


def _row(a: int, sign: str, b: int) -> dict[str, Any]:
    return {"prompt": f"What is {a} {sign} {b}?", "answer": str(a + b if sign == "+" else a - b)}


def train() -> list[dict[str, Any]]:
    return _split()[0]


def held_out() -> list[dict[str, Any]]:
    return _split()[1]


def correct(completion: str, answer: str, finish_reason: str) -> float:
    numbers = re.findall(r"(?:(?<!\d)-)?\d+(?:\.\d+)?", completion)
    return float(finish_reason == "stop" and bool(numbers) and float(numbers[-1]) == float(answer))
