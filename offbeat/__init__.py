"""Offbeat: asynchronous RL post-training for language models, on Ray.

This is the whole public API. Names are imported when first used, so `import offbeat` loads neither torch nor Ray.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from offbeat.analysis.audit import audit
    from offbeat.envs.environment import Step
    from offbeat.errors import OffbeatError
    from offbeat.orchestrator.commands import Result, evaluate, export, train
    from offbeat.orchestrator.run import Run

__all__ = ["OffbeatError", "Result", "Run", "Step", "audit", "evaluate", "export", "train"]

_HOMES = {
    "OffbeatError": "offbeat.errors",
    "Result": "offbeat.orchestrator.commands",
    "Run": "offbeat.orchestrator.run",
    "Step": "offbeat.envs.environment",
    "audit": "offbeat.analysis.audit",
    "evaluate": "offbeat.orchestrator.commands",
    "export": "offbeat.orchestrator.commands",
    "train": "offbeat.orchestrator.commands",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'offbeat' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)


def _main() -> None:
    from offbeat.cli import main

    main()
