"""Settings of placement and supervision. This module does not import Ray."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated, Literal

from offbeat.errors import OffbeatError
from offbeat.validation import Allowed, Config, NonNegativeFloat, NonNegativeInt, PositiveInt, RuleError

WorkerRange = Annotated[dict[Literal["min", "max"], PositiveInt], Allowed("min and max", min_length=2)]
_WORKERS = "a whole number, 1 or more; rollout also takes a range, such as {min: 1, max: 4}"


class ClusterError(OffbeatError):
    """The cluster cannot hold the run, or a role failed for good."""


@dataclass
class Resources(Config):
    """What each actor of a role reserves."""

    cpus: NonNegativeFloat = 0.0
    resources: dict[str, NonNegativeFloat] = field(default_factory=dict)  # custom ones, as the nodes declare them

    def check_rules(self) -> None:
        super().check_rules()
        for name in ("CPU", "GPU"):
            if name in self.resources:
                raise RuleError(f"resources.{name}", f"is not a custom resource. Set the role's {name.lower()}s.")


@dataclass
class Placement(Resources):
    """How many actors a role has, and what each gets."""

    workers: Annotated[PositiveInt | WorkerRange, Allowed(_WORKERS)] = 1
    gpus: NonNegativeFloat | None = None  # by default what the cluster allows
    threads: PositiveInt | None = None  # torch threads; by default its CPUs, or on a local Ray its share of the machine

    elastic = False  # whether `workers` may be a range

    @property
    def fewest(self) -> int:
        return int(self.workers["min"] if isinstance(self.workers, dict) else self.workers)

    @property
    def most(self) -> int:
        return int(self.workers["max"] if isinstance(self.workers, dict) else self.workers)

    def check_rules(self) -> None:
        super().check_rules()
        if self.fewest > self.most or (isinstance(self.workers, dict) and not self.elastic):
            raise RuleError("workers", f"is {self.workers}. Give {_WORKERS}.")
        if self.gpus and self.gpus > 1 and self.gpus % 1:
            raise RuleError("gpus", f"is {self.gpus}. Give a whole number, or a fraction below 1.")


@dataclass
class ClusterConfig(Config):
    address: str | None = None  # by default RAY_ADDRESS, and without that a new local Ray
    dashboard: bool = True  # of a local Ray
    autoscaling: bool | None = None  # whether nodes may be added; by default, whether an autoscaler launched these
    wait_timeout: NonNegativeFloat = 600.0  # seconds to wait for busy resources, or those an autoscaler may add
    start_timeout: NonNegativeFloat = 1800.0  # seconds that an actor may take to load its model
    # Seconds of silence after which an actor counts as frozen.
    heartbeat_timeout: Annotated[float, Allowed("2 seconds or more", ge=2, allow_inf_nan=True)] = 60.0
    max_restarts: NonNegativeInt = 10  # over all roles; a lost node spends none
