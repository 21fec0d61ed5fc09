"""Copies of the metrics for TensorBoard and Weights & Biases. If one fails, training goes on without it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from offbeat.orchestrator.schema import MonitorSection


class _Tracker(Protocol):
    def log(self, step: int, metrics: dict[str, float]) -> None: ...

    def close(self) -> None: ...


class _TensorBoard:
    def __init__(self, folder: Path) -> None:
        from tensorboard.summary import Writer

        self._writer = Writer(str(folder / "tensorboard"))

    def log(self, step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, float(value), step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class _Wandb:
    def __init__(self, project: str, folder: Path, run_id: str, recipe: dict[str, Any]) -> None:
        import wandb

        self._run = wandb.init(
            project=project,
            name=folder.name,
            id=run_id,
            dir=folder,
            config=recipe,
            resume="allow",
            reinit="create_new",  # a run that the user's own script has open is not ours to write or finish
        )
        self._run.define_metric("*", step_metric="step")  # an evaluation may arrive after later steps

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log({**metrics, "step": step})

    def close(self) -> None:
        self._run.finish(exit_code=int(sys.exception() is not None))


class Trackers:
    def __init__(
        self, config: MonitorSection, folder: Path, run_id: str, recipe: dict[str, Any], say: Callable[[str], None]
    ) -> None:
        self._say = say
        self._trackers: dict[str, _Tracker] = {}
        if config.tensorboard:
            self._try("tensorboard", lambda: self._trackers.update(tensorboard=_TensorBoard(folder)))
        if project := config.wandb:
            self._try("wandb", lambda: self._trackers.update(wandb=_Wandb(project, folder, run_id, recipe)))

    def log(self, step: int, metrics: dict[str, float]) -> None:
        for name, tracker in list(self._trackers.items()):
            self._try(name, tracker.log, step, metrics)

    def close(self) -> None:
        for name, tracker in list(self._trackers.items()):
            self._try(name, tracker.close)

    def _try(self, name: str, job: Callable[..., None], *args: Any) -> None:
        try:
            job(*args)
        except Exception as error:
            self._trackers.pop(name, None)
            cause = str(error).rstrip(".") or type(error).__name__
            self._say(f"monitor.{name} failed and is off from here: {cause}. metrics.jsonl still has every figure.")
