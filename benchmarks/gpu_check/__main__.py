"""Check Offbeat on this machine, and print and save one table. The exit status is 1 if any row failed."""

from __future__ import annotations

import argparse
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu_check.part import Part
from benchmarks.gpu_check.process import TIME_SPENT, run_parts
from benchmarks.gpu_check.table import Row, Status, render

_UNTIMED = {
    "tests": "gpu_tests:without_vllm",
    "gradients": "gradients:run",
    "loop": "loop:run",
    "fsdp": "fsdp:run",
    "train": "recipe:tiny",
}
# In order: a limit in seconds, and the parts that run side by side under it, each with its function in this package.
# A benchmark among them runs alone. The others spend much of their time compiling FlexAttention, on the host.
STAGES = [
    (60, {"machine": "machine:run"}),
    (200, _UNTIMED),
    (220, {"speed-large": "speed:large"}),  # the last that is sure of its whole limit within the budget
    (80, {"sync": "sync:run"}),
    (150, {"memory": "memory:run"}),
    (150, {"speed": "speed:small"}),
    (100, {"speed-moe": "speed:experts"}),
    (300, {"mesh": "mesh:run"}),
    (600, {"vllm-tests": "gpu_tests:with_vllm"}),
    (900, {"recipe": "recipe:gsm8k"}),
]
PARTS = [name for _, functions in STAGES for name in functions]
BUDGET = 570  # seconds for all the parts together, but for those that need a second GPU or vLLM
UNBUDGETED = ("mesh", "vllm-tests", "recipe")
_LEAST = 15  # seconds; with less, a part would end during its imports


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default all: {', '.join(PARTS)}")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu runs at tiny sizes")
    parser.add_argument("--out", type=Path, help="for the table and the logs; by default a new one in runs/gpu-check")
    parser.add_argument("--slower", type=float, default=1.0, metavar="FACTOR", help="multiply every time limit")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="an override of the recipe")
    given = parser.parse_intermixed_args()
    if unknown := [name for name in given.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}. Choose from {', '.join(PARTS)}.")
    if not 0 < given.slower < float("inf"):
        parser.error("--slower: give a number above 0")
    return given


def main() -> int:
    given, began = _arguments(), time.monotonic()
    out = (given.out or Path("runs/gpu-check") / time.strftime("%Y%m%d-%H%M%S")).absolute()
    out.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    rows: list[Row] = []
    obstacle = None  # to all the parts that are left
    with tempfile.TemporaryDirectory(prefix="offbeat-gpu-check-") as scratch:
        for limit, functions in STAGES:
            names = [name for name in functions if name in ("machine", *(given.parts or PARTS))]
            if not names:
                continue
            parts, start = [Part(name, given.device, scratch, given.set) for name in names], time.monotonic()
            left = float("inf") if names[0] in UNBUDGETED else began + BUDGET * given.slower - start
            if obstacle or left < _LEAST:
                for part in parts:
                    part.add("the part", Status.NOT_RUN, obstacle or TIME_SPENT)
            else:
                print(f"{', '.join(names)}: ", end="", file=sys.stderr, flush=True)
                jobs = [(part, f"{__package__}.{functions[part.name]}") for part in parts]
                try:
                    run_parts(jobs, limit * given.slower, out, left)
                except KeyboardInterrupt:
                    obstacle = "the check was interrupted"
                print(f"{time.monotonic() - start:.0f} s", file=sys.stderr)
            rows += [row for part in parts for row in part.rows()]
            if names == ["machine"] and _failed(rows):
                obstacle = obstacle or "the device cannot be used"
            table = render(rows, time.monotonic() - began)
            (out / "table.md").write_text(table, encoding="utf-8")
        print(table, flush=True)
    print(f"The table and each part's log are in {out}", file=sys.stderr)
    return int(_failed(rows))


def _failed(rows: list[Row]) -> bool:
    return any(row.status == Status.FAILED for row in rows)


if __name__ == "__main__":
    sys.exit(main())
