"""A step's main figures as Ray metrics, which Prometheus scrapes as `ray_offbeat_*`."""

from __future__ import annotations

from ray.util.metrics import Gauge

GAUGES = {  # key in metrics.jsonl -> name, description
    "step": ("step", "The last step that was trained"),
    "reward": ("reward", "Mean reward of the step's episodes"),
    "lag/mean": ("lag_mean", "Mean lag of the step's tokens, in versions"),
    "lag/max": ("lag_max", "Worst lag of the step's tokens, in versions"),
    "store/ready": ("groups_ready", "Finished groups that wait for a step"),
    "store/outstanding": ("groups_outstanding", "Groups that are admitted and not yet seated"),
    "tokens_per_second": ("tokens_per_second", "Tokens sampled in a second"),
    "time/step": ("step_seconds", "Wall time of the step"),
    "sync/bytes": ("sync_bytes", "Size of the step's delta"),
    "sync/dense_bytes": ("sync_dense_bytes", "Size of the same weights, dense"),
    "restarts": ("restarts", "Restarts spent from the budget"),
}


class Gauges:
    def __init__(self, run: str) -> None:
        self._tags = {"run": run}
        self._gauges = {key: Gauge(f"offbeat_{name}", text, ("run",)) for key, (name, text) in GAUGES.items()}
        self._idle = Gauge("offbeat_idle_share", "Share of the time in which a role did no work", ("run", "role"))

    def set(self, metrics: dict[str, float]) -> None:
        for key, value in metrics.items():
            if key in self._gauges:
                self._gauges[key].set(float(value), self._tags)
            elif key.startswith("idle/"):
                self._idle.set(value, {**self._tags, "role": key.removeprefix("idle/")})
