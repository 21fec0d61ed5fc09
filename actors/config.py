"""Settings of placement and supervision. This module does not import Ray."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from offbeat.errors import OffbeatError


class ClusterError(OffbeatError):
    """The cluster cannot hold the run, or a role failed for good."""


@dataclass
class Resources:
    """What each actor of a role reserves."""

    cpus: float = 0.0
    resources: dict[str, float] = field(default_factory=dict)  # custom ones, as the nodes declare them

    def validate_placement(self, role: str) -> None:
        amounts = {"cpus": self.cpus, **{f"resources.{name}": amount for name, amount in self.resources.items()}}
        for key, amount in amounts.items():
            _check_amount(f"{role}.{key}", amount)
        for name in ("CPU", "GPU"):
            if name in self.resources:
                raise ClusterError(f"{role}.resources.{name} is not a custom resource. Set {role}.{name.lower()}s.")


@dataclass
class Placement(Resources):
    """How many actors a role has, and what each gets."""

    workers: Any = 1  # rollout also takes {min: 1, max: 4}
    gpus: float | None = None  # by default what the cluster allows
    threads: int | None = None  # torch threads; by default its CPUs, or on a local Ray its share of the machine

    @property
    def fewest(self) -> int:
        return int(self.workers["min"] if isinstance(self.workers, dict) else self.workers)

    @property
    def most(self) -> int:
        return int(self.workers["max"] if isinstance(self.workers, dict) else self.workers)

    def validate_placement(self, role: str) -> None:
        super().validate_placement(role)
        elastic = role == "rollout" and isinstance(self.workers, dict) and set(self.workers) == {"min", "max"}
        counts = list(self.workers.values()) if elastic else [self.workers]
        if any(type(count) is not int or count < 1 for count in counts) or self.fewest > self.most:
            forms = ", or a range such as {min: 1, max: 4}" if role == "rollout" else ""
            raise ClusterError(f"{role}.workers is {self.workers!r}. Give a whole number of at least 1{forms}.")
        _check_amount(f"{role}.gpus", self.gpus or 0)
        if self.gpus and self.gpus > 1 and self.gpus % 1:
            raise ClusterError(f"{role}.gpus is {self.gpus}. Give a whole number, or a fraction below 1.")
        if self.threads is not None and self.threads < 1:
            raise ClusterError(f"{role}.threads is {self.threads}. Give at least 1.")


@dataclass
class ClusterConfig:
    address: str | None = None  # by default RAY_ADDRESS, and without that a new local Ray
    dashboard: bool = True  # of a local Ray
    autoscaling: bool | None = None  # whether nodes may be added; by default, whether an autoscaler launched these
    wait_timeout: float = 600.0  # seconds to wait for resources that are busy, or that an autoscaler may add
    start_timeout: float = 1800.0  # seconds that an actor may take to load its model
    heartbeat_timeout: float = 60.0  # seconds of silence after which an actor counts as frozen
    max_restarts: int = 10  # over all roles; a lost node spends none

    def validate(self) -> None:
        for key in ("wait_timeout", "start_timeout", "max_restarts"):
            _check_amount(f"cluster.{key}", getattr(self, key))
        if not self.heartbeat_timeout >= 2:
            raise ClusterError(f"cluster.heartbeat_timeout is {self.heartbeat_timeout}. Give at least 2 seconds.")


def _check_amount(key: str, amount: float) -> None:
    if not 0 <= amount < math.inf:
        raise ClusterError(f"{key} is {amount}. Give a number of at least 0.")
