"""The recipe: each section is a package's own settings, with placement added where the section is a role."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar

from offbeat.actors.config import ClusterConfig, Placement, Resources
from offbeat.envs.config import DataConfig, EnvConfig
from offbeat.errors import OffbeatError
from offbeat.experience.config import GroupConfig, StoreConfig
from offbeat.learner.config import LearnerConfig, LossConfig
from offbeat.models.config import ModelConfig
from offbeat.rollout.config import RolloutConfig
from offbeat.weight_sync.config import WeightSyncConfig

T = TypeVar("T")

# A preset only sets keys of `algorithm`. The recipe's own keys win.
PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "cispo": {"objective": "cispo"},
    "dr_grpo": {"advantage": "centred", "normaliser": "constant"},
    "rloo": {"advantage": "leave_one_out"},
    "gspo": {"objective": "gspo", "clip_low": 3e-4, "clip_high": 4e-4, "normaliser": "sequence"},
    "dapo": {"clip_high": 0.28, "filter_equal": True, "length_penalty": 1.0},
}


@dataclass
class AlgorithmSection(LossConfig, GroupConfig):
    name: Literal["grpo", "cispo", "dr_grpo", "rloo", "gspo", "dapo"] = "grpo"


@dataclass
class RolloutSection(Placement, RolloutConfig):
    cpus: float = 1.0


@dataclass
class LearnerSection(Placement, LearnerConfig):
    cpus: float = 1.0
    stream: bool = True  # false: start only when the step has all its groups
    take_turns: bool = False  # the learners of all policies share one set of devices


@dataclass
class ForeignSection(Placement):
    """Rollout workers that run another, frozen model."""

    model: ModelConfig | None = None
    cpus: float = 1.0


@dataclass
class EnvSection(Placement, EnvConfig):
    pass


@dataclass
class StoreSection(Resources, StoreConfig):
    pass


@dataclass
class EvalSampling:
    """Set for all sets under `eval`, or for one inside its entry in `eval.sets`."""

    samples: int = 1  # for each prompt
    limit: int | None = None  # only the first so many prompts
    temperature: float | None = None  # by default training's; 0 is greedy
    max_new_tokens: int | None = None  # by default training's
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0

    def validate_sampling(self, key: str) -> None:
        least = {"samples": 1, "limit": 1, "temperature": 0, "max_new_tokens": 1, "top_k": 0}
        for name, bound in least.items():
            _at_least(f"{key}.{name}", getattr(self, name), bound)
        if not 0 < self.top_p <= 1:
            raise OffbeatError(f"{key}.top_p is {self.top_p}. Give a number in (0, 1].")
        if not 0 < self.repetition_penalty < math.inf:
            raise OffbeatError(f"{key}.repetition_penalty is {self.repetition_penalty}. Give a number above 0.")


@dataclass
class EvalSection(EvalSampling):
    sets: dict[str, Any] = field(default_factory=dict)
    every: int = 20  # steps; the first and the last version are always evaluated, and with 0 only they are


@dataclass
class RunSection:
    dir: str | None = None  # by default runs/ and the recipe's name
    steps: int | None = None  # by default what `data.epochs` gives, or else 100
    seed: int = 0
    checkpoint_every: int = 10  # 0: only at the end
    keep_checkpoints: int = 2
    from_: str | None = None  # `run.from`: a checkpoint of another run to start from
    loop: str | None = None  # file.py:function, in place of the built-in loop


@dataclass
class MonitorSection:
    tensorboard: bool = False
    wandb: str | None = None  # the project's name


@dataclass
class Recipe:
    model: ModelConfig
    data: DataConfig
    reward: Any = None
    env: EnvSection = field(default_factory=EnvSection)
    algorithm: AlgorithmSection = field(default_factory=AlgorithmSection)
    rollout: RolloutSection = field(default_factory=RolloutSection)
    learner: LearnerSection = field(default_factory=LearnerSection)
    store: StoreSection = field(default_factory=StoreSection)
    weight_sync: WeightSyncConfig = field(default_factory=WeightSyncConfig)
    eval: EvalSection = field(default_factory=EvalSection)
    run: RunSection = field(default_factory=RunSection)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    monitor: MonitorSection = field(default_factory=MonitorSection)
    policies: dict[str, Any] = field(default_factory=dict)
    teacher: ModelConfig | None = None
    foreign: ForeignSection = field(default_factory=ForeignSection)

    def validate(self) -> None:
        own = (self.model, self.data, self.env, self.rollout, self.learner, self.store, self.weight_sync, self.cluster)
        for section in own:
            section.validate()
        GroupConfig.validate(self.algorithm)
        LossConfig.validate(self.algorithm)
        for role in ("env", "rollout", "learner", "store", "foreign"):
            getattr(self, role).validate_placement(role)
        self.eval.validate_sampling("eval")
        _at_least("eval.every", self.eval.every, 0)
        for key, bound in {"steps": 1, "seed": 0, "checkpoint_every": 0, "keep_checkpoints": 2}.items():
            _at_least(f"run.{key}", getattr(self.run, key), bound)
        if self.run.seed >= 2**32:
            raise OffbeatError(f"run.seed is {self.run.seed}. Give a number below {2**32}.")
        if self.algorithm.updates_per_step > self.algorithm.groups_per_step:
            raise OffbeatError(
                "algorithm.updates_per_step is above groups_per_step, and an update needs a group. Lower it."
            )
        self._validate_other_models()
        for name in self.eval.sets:
            if not re.fullmatch(r"\w[\w.-]{0,99}", name):
                raise OffbeatError(f"eval.sets: {name!r} will name a folder. Use letters, digits, `_`, `-` and `.`.")

    def _validate_other_models(self) -> None:
        for key, model in ("teacher", self.teacher), ("foreign.model", self.foreign.model):
            if model and (not model.name.strip() or model.lora.rank):
                raise OffbeatError(f"{key} is frozen. Give it a name and no lora; `offbeat export --merge` makes one.")
        if self.foreign.model and self.teacher:
            raise OffbeatError("teacher scores the student's own tokens, and foreign's are another's. Remove one.")
        if self.foreign.model and self.algorithm.correction != "ftis":
            raise OffbeatError(
                f"algorithm.correction is {self.algorithm.correction}, and foreign samplers need ftis. Remove the key."
            )
        if not self.foreign.model and self.foreign != ForeignSection():
            raise OffbeatError("foreign has settings, but no model to run. Set foreign.model.name.")


def part(kind: type[T], section: Any) -> T:
    """A package's own settings, out of a section that holds more."""
    return kind(**{each.name: getattr(section, each.name) for each in fields(kind)})  # type: ignore[arg-type]


def _at_least(key: str, value: float | None, bound: int) -> None:
    if value is not None and not bound <= value < math.inf:
        raise OffbeatError(f"{key} is {value}. Give at least {bound}.")
