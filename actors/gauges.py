"""A step's main figures as Ray metrics, which Prometheus scrapes as `ray_offbeat_*`."""

from __future__ import annotations

import asyncio

from ray.util.metrics import Gauge

GAUGES = {  # key in metrics.jsonl -> name, description
    "step": ("step", "The last step that was trained"),
    "reward": ("reward", "Mean reward of the step's episodes"),
    "lag/mean": ("lag_mean", "Mean lag of the step's tokens, in versions"),
    "lag/max": ("lag_max", "Worst lag of the step's tokens, in versions"),
    "store/ready": ("groups_ready", "Finished groups that wait for a step"),
    "store/outstanding": ("groups_outstanding", "Groups that are admitted and not yet in a step"),
    "tokens_per_second": ("tokens_per_second", "Tokens sampled in a second"),
    "time/step": ("step_seconds", "Wall time of the step"),
    "sync/bytes": ("sync_bytes", "Size of the step's delta"),
    "sync/dense_bytes": ("sync_dense_bytes", "Size of the same weights, dense"),
    "rollout/workers": ("rollout_workers", "Rollout workers that are sampling"),
    "restarts": ("restarts", "Restarts spent from the budget"),
}
_REPEAT = 1.0  # seconds; Ray drops a gauge that is not set between two of its reports, and a step may take minutes


class Gauges:
    """Each figure stands until the next replaces it, or the event loop that made this ends."""

    def __init__(self, run: str) -> None:
        self._tags = {"run": run}
        self._gauges = {key: Gauge(f"offbeat_{name}", text, ("run",)) for key, (name, text) in GAUGES.items()}
        self._idle = Gauge("offbeat_idle_share", "Share of the time in which a role did no work", ("run", "role"))
        self._latest: dict[str, float] = {}
        self._repeat()

    def set(self, metrics: dict[str, float]) -> None:
        self._latest.update(metrics)

    def _repeat(self) -> None:
        for key, value in self._latest.items():
            if key in self._gauges:
                self._gauges[key].set(float(value), self._tags)
            elif key.startswith("idle/"):
                self._idle.set(float(value), {**self._tags, "role": key.removeprefix("idle/")})
        asyncio.get_running_loop().call_later(_REPEAT, self._repeat)
