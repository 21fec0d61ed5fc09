"""One part of the check, inside a process of its own. Each row goes to a file at once, so that a crash loses none."""

from __future__ import annotations

import importlib
import json
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.gpu_check.table import Row, Status

ROOT = Path(__file__).parents[2]


class NotRun(Exception):
    """This machine lacks something that the case needs. The message says what."""


@dataclass(frozen=True)
class Part:
    """What a part's function is given: its settings, and the way into the table."""

    name: str
    device: str
    scratch: str  # a folder that all parts share, and that is deleted at the end
    overrides: list[str]  # of the recipe

    @property
    def gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def rows_file(self) -> Path:
        return Path(self.scratch) / f"{self.name}.jsonl"

    def add(self, case: str, status: Status, result: str) -> None:
        with self.rows_file.open("a") as file:
            print(json.dumps([case, status, result]), file=file)

    def check(self, case: str, holds: bool, result: str) -> None:
        self.add(case, Status.PASSED if holds else Status.FAILED, result)

    @contextmanager
    def attempt(self, case: str) -> Iterator[None]:
        """Turn an exception into this case's row, and go on to the next case."""
        try:
            yield
        except NotRun as reason:
            self.add(case, Status.NOT_RUN, str(reason))
        except Exception as error:
            traceback.print_exc()
            self.add(case, Status.FAILED, f"{type(error).__name__}: {error}")

    def rows(self) -> list[Row]:
        lines = self.rows_file.read_text().split("\n")[:-1] if self.rows_file.exists() else []
        return [Row(self.name, case, Status(status), result) for case, status, result in map(json.loads, lines)]

    def command(self, function: str) -> list[str]:
        """What runs `function`, given as module:name, on this part."""
        start = f"from {__name__} import main; main()"
        return [sys.executable, "-u", "-X", "faulthandler", "-c", start, function, json.dumps(asdict(self))]


def main() -> None:
    module, _, function = sys.argv[1].partition(":")
    part = Part(**json.loads(sys.argv[2]))
    with part.attempt("the part"):
        getattr(importlib.import_module(module), function)(part)
