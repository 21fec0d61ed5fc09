"""Run benchmarks, from a checkout. Each prints its tables and leaves them, with every sample, in the output folder.

Given the same --out again, a benchmark keeps the samples that it has and takes only those that are missing.
"""

from __future__ import annotations

import argparse
import importlib
import os
import sys
import time
from pathlib import Path

from benchmarks.harness import ROOT, BenchmarkError, Options, Table, report

# Each is a module of this package with `run(options)`, and with `PARTS` if its parts can be run alone.
NAMES = (
    "learning",
    "versus_trl",
    "staleness",
    "long_tail",
    "mechanisms",
    "hybrid",
    "planner",
    "sync_bytes",
    "sync_speed",
    "sync_store",
    "link",
    "store",
    "scaling",
    "stalls",
    "bucket",
    "peaks",
    "distillation",
    "foreign",
    "two_policies",
    "curriculum",
)


def _chosen(words: list[str]) -> dict[str, tuple[str, ...]]:
    """The parts asked for of each benchmark. No parts means all of them."""
    chosen: dict[str, tuple[str, ...]] = {}
    for word in words or NAMES:
        name, _, part = word.partition(":")
        if name not in NAMES:
            raise BenchmarkError(f"There is no benchmark {name!r}. Choose from {', '.join(NAMES)}.")
        if part:
            parts = getattr(importlib.import_module(f"benchmarks.{name}"), "PARTS", ())
            if part not in parts:
                raise BenchmarkError(f"{name} has no part {part!r}. Its parts: {', '.join(parts) or 'none'}.")
        chosen[name] = (*chosen.get(name, ()), part)
    return {name: parts if all(parts) else () for name, parts in chosen.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME[:PART]", help=f"by default all: {', '.join(NAMES)}")
    parser.add_argument("--quick", action="store_true", help="a short form, which only shows that the benchmark runs")
    parser.add_argument("--repeats", type=int, help="samples of each side; each benchmark has its own default")
    parser.add_argument("--out", type=Path, help="by default a new folder in runs/benchmarks")
    given = parser.parse_intermixed_args()
    if given.repeats is not None and given.repeats < 1:
        parser.error("--repeats: give at least 1")
    out = (given.out or Path("runs/benchmarks") / time.strftime("%Y%m%d-%H%M%S")).absolute()
    try:
        chosen = _chosen(given.names)
    except BenchmarkError as error:
        parser.error(str(error))
    # This package is not installed, and both commands and Ray's workers import from it.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    failed = []
    for name, parts in chosen.items():
        options = Options(out / (f"{name}-quick" if given.quick else name), given.quick, given.repeats, parts)
        options.out.mkdir(parents=True, exist_ok=True)
        try:
            tables = importlib.import_module(f"benchmarks.{name}").run(options)
        except BenchmarkError as error:
            print(f"Error: {name}: {error}", file=sys.stderr)
            failed.append(name)
        else:
            print(report(name, [tables] if isinstance(tables, Table) else tables, options), flush=True)
    print(f"Tables and samples are in {out}", file=sys.stderr)
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
