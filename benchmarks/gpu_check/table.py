"""The rows that the parts give, and the Markdown table that they make."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

_WIDEST = 300  # characters of a cell; the part's log has the rest


class Status(StrEnum):
    PASSED = "passed"
    MEASURED = "measured"  # a figure that is held to no bar
    NOT_RUN = "not run"
    FAILED = "FAILED"


@dataclass(frozen=True)
class Row:
    part: str
    case: str
    status: Status
    result: str

    def __str__(self) -> str:
        return f"| {' | '.join(map(_cell, (self.part, self.case, self.status, self.result)))} |"


def render(rows: Sequence[Row], seconds: float) -> str:
    counts = ", ".join(f"{sum(row.status == status for row in rows)} {status.lower()}" for status in Status)
    lines = ["| Part | Case | Status | Result |", "|---|---|---|---|", *map(str, rows)]
    return "\n".join([*lines, "", f"{counts}, in {seconds:.0f} s.", ""])


def _cell(text: str) -> str:
    text = " ".join(text.split())
    return (text if len(text) <= _WIDEST else text[: _WIDEST - 3] + "...").replace("|", "\\|")
