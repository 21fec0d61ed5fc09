"""What the benchmarks share. Both sides of a ratio are sampled in turn, and a figure is a median with its range.

def run(options: Options) -> Table:
    taken = alternate(options, "step", {"ours": ours, "peer": peer}, options.times(3))
    ours, peer = spread(taken["ours"], "seconds"), spread(taken["peer"], "seconds")
    return Table("Time per step", ["Ours, s", "Peer, s", "Times faster"], [[ours, peer, peer / ours]])
"""

from __future__ import annotations

import dataclasses
import json
import os
import platform
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parent.parent
OFFBEAT = (sys.executable, "-c", "import offbeat; offbeat._main()")  # the `offbeat` command of this checkout

Sample = dict[str, Any]  # anything that JSON can hold


class BenchmarkError(Exception):
    """Ends one benchmark, with a message and no traceback."""


@dataclass(frozen=True)
class Options:
    out: Path  # this benchmark's own folder
    quick: bool = False
    repeats: int | None = None
    parts: tuple[str, ...] = ()

    def times(self, default: int) -> int:
        """How many samples to take of each side."""
        return self.repeats or (1 if self.quick else default)

    def wants(self, part: str) -> bool:
        return not self.parts or part in self.parts


@dataclass(frozen=True)
class Spread:
    """Samples of one quantity. `a / b` pairs the samples that were taken side by side."""

    values: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def __truediv__(self, other: Spread) -> Spread:
        return Spread(tuple(a / b for a, b in zip(self.values, other.values, strict=True)))

    def __str__(self) -> str:
        extremes = f" ({_cell(min(self.values))} to {_cell(max(self.values))})" if len(self.values) > 1 else ""
        return _cell(self.median) + extremes


def spread(samples: Iterable[Sample], key: str, scale: float = 1.0) -> Spread:
    return Spread(tuple(sample[key] * scale for sample in samples))


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str | float | Spread | None]]
    note: str = ""  # the method, and whatever was simulated

    def markdown(self) -> str:
        rows = [self.columns, ["---"] * len(self.columns), *self.rows]
        lines = "\n".join(f"| {' | '.join(map(_cell, row))} |" for row in rows)
        return f"### {self.title}\n\n{lines}\n\n{self.note}".rstrip() + "\n"


def _cell(value: str | float | Spread | None) -> str:
    if isinstance(value, int | float):
        return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)


def sample(options: Options, label: str, take: Callable[[], Sample]) -> Sample:
    """The sample that the output folder holds under this label. If there is none, it is taken and saved."""
    path = options.out / "samples.jsonl"
    for line in map(json.loads, path.read_text().splitlines() if path.exists() else []):
        if line["label"] == label:
            return line["sample"]
    began = time.monotonic()
    text = json.dumps({"label": label, "sample": take()})
    with path.open("a") as file:
        file.write(text + "\n")
    print(f"{options.out.name}: {label}, in {time.monotonic() - began:.1f} s", file=sys.stderr, flush=True)
    return json.loads(text)["sample"]


def alternate(
    options: Options, label: str, sides: Mapping[str, Callable[[int], Sample]], repeats: int
) -> dict[str, list[Sample]]:
    """Samples of each side, taken in turn (A B, B A, ...) so that drift hits all alike. A side is given the repeat."""
    taken: dict[str, list[Sample]] = {side: [] for side in sides}
    for repeat in range(repeats):
        for side in list(sides)[:: -1 if repeat % 2 else 1]:
            taken[side].append(sample(options, f"{label}/{side}/{repeat}", lambda: sides[side](repeat)))  # noqa: B023
    return taken


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    cpu = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    gpus = ""
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        found = subprocess.run(query, capture_output=True, text=True)
        gpus = ", ".join(found.stdout.splitlines()) if found.returncode == 0 else ""
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "transformers", "ray"))
    machine = f"{cpu}, cores: {cores}, {psutil.virtual_memory().total / 2**30:.0f} GiB, {gpus or 'no GPU'}"
    return f"{machine}; {platform.system()}, Python {platform.python_version()}, {versions}"


def report(name: str, tables: Sequence[Table], options: Options) -> str:
    """Write the tables as Markdown and as JSON, and return the Markdown."""
    words = [f"{name}:{part}" for part in options.parts] or [name]
    words += ["--quick"] * options.quick + [f"--repeats {options.repeats}"] * bool(options.repeats)
    command, machine = f"python -m benchmarks {' '.join(words)}", hardware()
    footer = f"`{command}` on {machine}. Medians, with the least and the greatest sample in brackets.\n"
    text = "\n".join([*(table.markdown() for table in tables), footer])
    stem = "-".join(["tables", *options.parts])
    (options.out / f"{stem}.md").write_text(text)
    fields = {"command": command, "hardware": machine, "tables": [dataclasses.asdict(table) for table in tables]}
    (options.out / f"{stem}.json").write_text(json.dumps(fields, indent=1) + "\n")
    return text


def execute(
    command: Sequence[str | Path],
    log: Path,
    *,
    env: Mapping[str, str] | None = None,
    watch: Callable[[psutil.Process], object] | None = None,
) -> float:
    """Run a command to its end, with its output in `log`. Returns the seconds it took.

    `watch` is given the process twice a second. If it returns True, the command is interrupted, which is no failure.
    """
    log.parent.mkdir(parents=True, exist_ok=True)
    began = time.monotonic()
    with log.open("w") as file:
        environment = {**os.environ, **(env or {})}
        process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=subprocess.STDOUT, env=environment)
    try:
        while process.poll() is None:
            if watch and watch(psutil.Process(process.pid)) is True:
                return time.monotonic() - began
            try:
                process.wait(0.5)
            except subprocess.TimeoutExpired:
                continue
    finally:
        process.terminate()
        process.wait()
    if process.returncode:
        tail = "\n".join(log.read_text(errors="replace").splitlines()[-15:])
        raise BenchmarkError(f"A command exited with {process.returncode}. The end of {log}:\n{tail}")
    return time.monotonic() - began


@dataclass(frozen=True)
class Trained:
    folder: Path
    began: float  # when the command started, by `time.time()`
    seconds: float  # the whole command, start-up and export included

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """A record for each step."""
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]


def train(
    recipe: str | Path,
    folder: Path,
    overrides: Sequence[str] = (),
    *,
    env: Mapping[str, str] | None = None,
    watch: Callable[[psutil.Process], object] | None = None,
) -> Trained:
    """`offbeat train` in a process of its own, from the start: `folder` is emptied first."""
    shutil.rmtree(folder, ignore_errors=True)
    command = [*OFFBEAT, "train", recipe, f"run.dir={folder}", *overrides]
    return Trained(folder, time.time(), execute(command, folder.with_name(f"{folder.name}.log"), env=env, watch=watch))


def role_of(process: psutil.Process) -> str:
    """Of a process that the controller started."""
    command = " ".join(process.cmdline())
    if found := re.match(r"ray::offbeat (learner|rollout|store|env)", command):
        return found[1]
    return "env" if "envs.child" in command else "ray"


def peer_python(name: str, requirements: Sequence[str], *, torch: bool = True) -> Path:
    """The Python of a peer's own environment, which is made from PyPI at first use. Pin the requirements.

    With `torch`, the peer gets the release of torch that Offbeat runs on here.
    """
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "offbeat" / "peers" / name
    first = [f"torch=={metadata.version('torch').partition('+')[0]}"] if torch else []
    python, done, wanted = home / "bin" / "python", home / "installed.txt", "\n".join([*first, *requirements])
    if not done.exists() or done.read_text() != wanted:
        print(f"Installing {', '.join(requirements)} in {home}", file=sys.stderr, flush=True)
        log = home.with_name(f"{name}.log")
        execute([sys.executable, "-m", "venv", "--clear", home], log)
        for batch in filter(None, [first, [*first, *requirements]]):
            execute([python, "-m", "pip", "install", *batch], log)
        done.write_text(wanted)
    return python
