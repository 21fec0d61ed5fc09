"""The tests marked `gpu`, a row each. A skip is a failure, unless it is for a GPU that this machine does not have."""

from __future__ import annotations

import re
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.gpu_check.part import ROOT, NotRun, Part
from benchmarks.gpu_check.table import Status

if TYPE_CHECKING:
    import pytest


def without_vllm(part: Part) -> None:
    run(part, ROOT / "tests", "gpu and not vllm", _gpus())


def with_vllm(part: Part) -> None:
    if find_spec("vllm") is None:
        raise NotRun("the tests marked both gpu and vllm need vLLM, which is not installed")
    run(part, ROOT / "tests", "gpu and vllm", _gpus())


def run(part: Part, folder: Path, marks: str, gpus: int) -> None:
    if missing := [name for name in ("pytest", "hypothesis", "peft") if find_spec(name) is None]:
        install = f"{sys.executable} -m pip install pytest pytest-timeout hypothesis peft"
        part.add("packages", Status.NOT_RUN, f"the tests need {', '.join(missing)}. Run: {install}")
        if "pytest" in missing:
            return
    import pytest

    # Only the files that have such a test: others import Ray.
    files = [str(path) for path in sorted(folder.rglob("test_*.py")) if re.search(r"mark\.gpu\b", path.read_text())]
    options = ["-m", marks, "-p", "no:cacheprovider", "--continue-on-collection-errors", "--durations=10"]
    code = pytest.main([*(files or [str(folder)]), *options], plugins=[Recorder(part, gpus)])
    if code not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        part.add("pytest", Status.FAILED, f"ended with {pytest.ExitCode(code).name}. See {part.name}.log")


class Recorder:
    """A pytest plugin."""

    def __init__(self, part: Part, gpus: int) -> None:
        self.part, self.gpus = part, gpus

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.part.add(report.nodeid, Status.FAILED, f"not collected: {_cause(report)}")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        case = report.nodeid.rpartition("/")[2].replace("::test_", ": ")
        if report.skipped and self._lacks_gpus(_cause(report)):
            self.part.add(case, Status.NOT_RUN, _cause(report))
        elif not report.passed:
            self.part.add(case, Status.FAILED, f"{report.outcome}: {_cause(report)}")
        elif report.when == "call":
            self.part.add(case, Status.PASSED, f"{report.duration:.1f} s")

    def _lacks_gpus(self, reason: str) -> bool:
        wanted = re.match(r"needs (a |two )?(CUDA|GPU)", reason)
        return wanted is not None and self.gpus < (2 if wanted[1] == "two " else 1)


def _gpus() -> int:
    import torch

    return torch.cuda.device_count()


def _cause(report: pytest.CollectReport | pytest.TestReport) -> str:
    if isinstance(report.longrepr, tuple):  # the file, line and reason of a skip
        return report.longrepr[2].removeprefix("Skipped: ")
    crash = getattr(report.longrepr, "reprcrash", None)
    return crash.message if crash else report.longreprtext.strip().rpartition("\n")[2]
