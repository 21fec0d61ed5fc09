"""What each role is given when it starts. This module does not import Ray."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from actors.config import ClusterError
from envs.config import EnvConfig
from envs.data import Dataset
from envs.usercode import UserCode
from experience.config import GroupConfig, StoreConfig
from experience.messages import Sampling
from experience.prompts import PromptOrder
from experience.records import POLICY
from learner.config import LearnerConfig, LossConfig, Settings
from rollout.config import RolloutConfig
from weight_sync.config import ModelConfig, WeightSyncConfig


class RunPaths:
    """Where things lie in a run folder, or in the folder of one of its policies, which shares some with the `run`."""

    def __init__(self, root: Path, run: Path | None = None) -> None:
        self.root, run = root, run or root
        self.identity = root / "run.json"
        self.recipe = root / "recipe.yaml"
        self.metrics = root / "metrics.jsonl"
        self.events = run / "events.jsonl"
        self.timeline = run / "timeline.jsonl"
        self.experience = root / "experience"
        self.journal = run / "journal"
        self.leases = run / "leases"
        self.weights = root / "weights"
        self.checkpoints = root / "checkpoints"
        self.eval = run / "eval"
        self.model = root / "model"
        self.policies = root / "policies"

    def of(self, policy: str) -> Self:
        return self if policy == POLICY else type(self)(self.policies / policy, self.root)

    def evaluation(self, name: str, version: int) -> Path:
        """Its episodes. Its scores lie beside them, in a `.json` file of the same name."""
        return self.eval / name / f"version-{version:06d}.parquet"

    def has_master_offsets(self) -> bool:
        """Whether the run's fp32 masters start at random offsets. A run keeps the way it began, so replays agree."""
        return bool(json.loads(self.identity.read_text()).get("master_offsets"))

    def require_visible(self, run_id: str, role: str, node: str) -> None:
        try:
            visible = json.loads(self.identity.read_text())["id"] == run_id
        except (OSError, ValueError, KeyError):
            visible = False
        if not visible:
            raise ClusterError(
                f"run.dir: the {role} was placed on node {node}, which does not see {self.root}. Put run.dir on "
                f"storage that this node shares, or use {role}.resources to place it on a node that has the folder."
            )


@dataclass(frozen=True)
class ModelSource:
    """The source model, and how a node can tell that it has the same one."""

    config: ModelConfig
    folder: Path  # on the controller's node
    fingerprint: str
    files: dict[str, int]  # name -> bytes


@dataclass(frozen=True, eq=False)
class EvalSet:
    name: str
    dataset: Dataset
    prompt_ids: NDArray[np.int64]
    samples: int
    sampling: Sampling


@dataclass(frozen=True)
class LaneSpec:
    """A trained policy, as the store sees it."""

    name: str
    groups: GroupConfig
    steps: int
    advantage: UserCode | None


@dataclass(frozen=True)
class StoreSpec:
    paths: RunPaths | None  # an evaluation alone keeps nothing
    run_id: str
    config: StoreConfig
    lanes: list[LaneSpec]
    policies: dict[str, str]  # by role, frozen ones too
    order: PromptOrder
    datasets: dict[str, Dataset]
    eval_sets: list[EvalSet]
    sampling: Sampling
    models: dict[str, Path]  # by fingerprint


@dataclass(frozen=True)
class EngineSpec:
    """A policy, as a rollout worker sees it."""

    model: ModelSource
    sync: WeightSyncConfig
    config: RolloutConfig
    roles: tuple[str, ...]
    lane: int | None  # None if it is frozen
    foreign: ModelSource | None = None  # samples in its place, from the policy's own prompts


@dataclass(frozen=True)
class RolloutSpec:
    engines: list[EngineSpec]
    config: RolloutConfig
    env: EnvConfig
    seed: int
    unrewarded: frozenset[str]  # sources that only their environment scores


@dataclass(frozen=True)
class StepSettings:
    """All that a step's update depends on besides its groups. The step's commit holds it."""

    settings: Settings
    objective: UserCode | None = None
    recipe: dict[str, Any] = field(default_factory=dict)  # for the record; a replay does not read it

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> StepSettings:
        inner = fields["settings"]
        nested = {"learner": LearnerConfig(**inner["learner"]), "loss": LossConfig(**inner["loss"])}
        objective = UserCode(**fields["objective"]) if fields["objective"] else None
        return cls(Settings(**inner | nested), objective, fields["recipe"])


@dataclass(frozen=True)
class LearnerSpec:
    paths: RunPaths
    run_id: str
    model: ModelSource
    sync: WeightSyncConfig
    settings: StepSettings
    seed: int
    checkpoint_every: int
    keep_checkpoints: int
    stream: bool
    teacher: ModelSource | None
    policy: str
    lane: int


@dataclass(frozen=True)
class SeatedGroup:
    """What the controller knows of a group that a step will train. Its tokens go straight to the learner."""

    group_id: int
    source: str
    prompt_id: int
    rewards: tuple[float | None, ...]  # by member; None is unscored
