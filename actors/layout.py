"""What a run asks of a cluster, and whether it fits. Pure: the nodes are given, and Ray is not imported."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from dataclasses import dataclass, field

from offbeat.actors.config import ClusterError, Placement, Resources

Amounts = dict[str, float]

_ROUNDING = 1e-6


@dataclass(frozen=True)
class Demand:
    """How many actors a role has, and the resources of each."""

    role: str
    fewest: int
    most: int
    amounts: Amounts  # for each actor; none is 0
    threads: int = 1
    takes_idle_cores: bool = False

    @property
    def gpus(self) -> float:
        return self.amounts.get("GPU", 0.0)


@dataclass(frozen=True)
class Roles:
    """The placement settings of every role, as the recipe gives them."""

    store: Resources
    env: Placement
    rollout: Placement
    learner: Placement | None  # evaluation has none, and neither have policies that each have their own
    tensor_parallel: int = 1
    more: dict[str, Placement] = field(default_factory=dict)  # `foreign`, and `learner-` with each policy's name
    rewards: dict[str, Placement] = field(default_factory=dict)  # `reward`, `reward_2` and so on: one for each model

    @property
    def _models(self) -> dict[str, Placement]:
        return {
            **({"learner": self.learner} if self.learner else {}),
            **self.more,
            **self.rewards,
            "rollout": self.rollout,
        }

    @property
    def cpus(self) -> float:
        return self.store.cpus + sum(role.cpus * role.most for role in (self.env, *self._models.values()))

    def demands(self, cluster_gpus: float, local_cores: int | None) -> dict[str, Demand]:
        """Each role's demand. By default models get whole GPUs if there are any, and share a cluster's only one."""
        models = self._models
        learners = [name for name in models if name.startswith("learner")]
        count = sum(role.most for role in models.values())
        unset = [role for role in models.values() if role.gpus is None]
        whole = {name: 1.0 if name in (*learners, *self.rewards) else float(self.tensor_parallel) for name in models}
        defaults = whole if cluster_gpus else dict.fromkeys(whole, 0.0)
        if (
            unset
            and cluster_gpus == 1
            and self.tensor_parallel == 1
            and all(models[name].most == 1 for name in learners)
        ):
            left = 1 - sum(role.gpus * role.fewest for role in (*models.values(), self.env) if role.gpus)
            share = math.floor(100 * left / sum(role.fewest for role in unset) + _ROUNDING) / 100
            defaults = dict.fromkeys(whole, share) if share > 0 else whole
        demands = {}
        for name, role in {**models, "env": self.env}.items():
            gpus = defaults.get(name, 0.0) if role.gpus is None else role.gpus
            threads = role.threads or max(int(role.cpus), (local_cores or 0) // count, 1)
            # Two samplers would both take the same core, and a learner's bits depend on its threads.
            alone = name == "rollout" and role.most == 1 and "foreign" not in models
            takes = alone and bool(local_cores) and not (role.threads or gpus)
            demands[name] = Demand(name, role.fewest, role.most, _amounts(role, gpus), threads, takes)
        if any(demands[name].gpus > 1 for name in learners):
            raise ClusterError("learner.gpus is for one rank, which uses one GPU. Raise learner.workers instead.")
        if any(demands[name].fewest > 1 and 0 < demands[name].gpus < 1 for name in learners):
            raise ClusterError("learner.gpus: NCCL cannot run two ranks on one GPU. Give each rank a whole one.")
        if any(demands[name].gpus > 1 for name in self.rewards):
            raise ClusterError("reward: options.gpus is for one worker, which uses one GPU. Raise options.workers.")
        if 0 < demands["rollout"].gpus < self.tensor_parallel > 1:
            raise ClusterError(f"rollout.gpus is below rollout.tensor_parallel. Set it to {self.tensor_parallel}.")
        return {**demands, "store": Demand("store", 1, 1, _amounts(self.store, 0.0))}


def _amounts(role: Resources, gpus: float) -> Amounts:
    return {name: amount for name, amount in {"CPU": role.cpus, "GPU": gpus, **role.resources}.items() if amount}


def why_no_fit(demands: list[Demand], nodes: list[Amounts]) -> str | None:
    """Why the least that each role needs cannot fit these nodes even when they are idle, if that is certain."""
    demands = [demand for demand in demands if demand.amounts]
    for demand in demands:
        if (room := sum(_times(demand.amounts, node) for node in nodes)) < demand.fewest:
            what = "no node has" if not room else f"the nodes have room for only {room} with"
            return f"{demand.role}: {what} {_describe(demand.amounts)}"
    for size in (2, 3, len(demands)):  # many policies have too many subsets to try them all
        for rivals in itertools.combinations(demands, size):
            theirs = [node for node in nodes if any(_times(each.amounts, node) for each in rivals)]
            for name in dict.fromkeys(name for each in rivals for name in each.amounts):
                needed, total = _together(rivals, name), sum(node.get(name, 0) for node in theirs)
                if needed > total + _ROUNDING:
                    roles = " and ".join(each.role for each in rivals)
                    return f"{roles} need {needed:g} {name} together, and the nodes that can hold them have {total:g}"
    return None


def _together(demands: tuple[Demand, ...], name: str) -> float:
    """Two shares above a half cannot lie on one GPU, so each of them takes a device."""
    needed = sum(each.amounts.get(name, 0) * each.fewest for each in demands)
    devices = sum(math.ceil(each.gpus) * each.fewest for each in demands if each.gpus > 0.5 + _ROUNDING)
    return max(needed, devices) if name == "GPU" else needed


def describe(demands: list[Demand], nodes: list[Amounts]) -> str:
    """What is needed, and what there is."""
    names = {"CPU", "GPU", *(name for demand in demands for name in demand.amounts)}
    kinds = Counter(_describe({name: node.get(name, 0) for name in sorted(names)}) for node in nodes)
    needed = [f"{each.fewest} × {each.role} ({_describe(each.amounts)})" for each in demands if each.amounts]
    return f"Needed: {', '.join(needed)}. Nodes: {', '.join(f'{count} × ({kind})' for kind, count in kinds.items())}."


def _times(amounts: Amounts, node: Amounts) -> int:
    """How many such actors a node holds. A fraction of a GPU lies on one device."""
    counts = [
        int(node.get(name, 0)) * int(1 / amount + _ROUNDING)
        if name == "GPU" and amount < 1
        else int(node.get(name, 0) / amount + _ROUNDING)
        for name, amount in amounts.items()
    ]
    return min(counts)


def _describe(amounts: Amounts) -> str:
    return ", ".join(f"{amount:g} {name}" for name, amount in amounts.items())
