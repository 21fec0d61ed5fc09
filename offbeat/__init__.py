"""Offbeat: asynchronous RL post-training for language models, on Ray.

This is the whole public API. Names are imported when first used, so `import offbeat` loads neither torch nor Ray.
"""

from __future__ import annotations

import importlib
import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from envs.environment import Step
    from orchestrator.audit import audit
    from orchestrator.commands import Result, evaluate, export, train
    from orchestrator.errors import OffbeatError
    from orchestrator.run import Run

__all__ = ["OffbeatError", "Result", "Run", "Step", "audit", "evaluate", "export", "train"]

_HOMES = {
    "OffbeatError": "orchestrator.errors",
    "Result": "orchestrator.commands",
    "Run": "orchestrator.run",
    "Step": "envs.environment",
    "audit": "orchestrator.audit",
    "evaluate": "orchestrator.commands",
    "export": "orchestrator.commands",
    "train": "orchestrator.commands",
}
# `recipes` is not among them: it is read by path, so the user's own package of that name hides nothing.
_PACKAGES = ("orchestrator", "actors", "rollout", "learner", "envs", "weight_sync", "experience")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'offbeat' has no attribute {name!r}")
    if hidden := _hidden():
        raise ImportError(hidden)
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)


def _hidden() -> str | None:
    """Our packages have everyday names, and a folder that comes first on the import path may have the same."""
    for package in _PACKAGES:
        spec = importlib.util.find_spec(package)
        if spec is None:
            continue
        found = Path(next(iter(spec.submodule_search_locations or []), None) or spec.origin or package)
        if found.resolve() != Path(__file__).resolve().parents[1] / package:
            return f"{found} hides Offbeat's own `{package}` package. Rename it, for example to my_{package}."
    return None


def _main() -> None:
    if hidden := _hidden():
        raise SystemExit(f"Error: {hidden}")
    from orchestrator.cli import main

    main()
