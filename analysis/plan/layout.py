"""The recipe's keys that a plan can change. Any other would change the costs or the lengths, which are measured."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from offbeat.errors import OffbeatError
from offbeat.experience.log import Log
from offbeat.orchestrator.recipe import load_recipe, to_tree
from offbeat.orchestrator.run_folder import RunFolder

KEYS = (
    "algorithm.max_staleness",
    "algorithm.groups_per_step",
    "algorithm.group_size",
    "algorithm.on_deadline",
    "rollout.workers",
    "rollout.concurrency",
    "rollout.keep_cache",
    "rollout.partial",
    "learner.workers",
    "learner.stream",
    "learner.share_prefixes",
    "store.pacing",
    "run.steps",
)


@dataclass(frozen=True)
class Layout:
    max_staleness: int = 2
    groups_per_step: int = 4
    group_size: int = 8
    on_deadline: Literal["wait", "drop"] = "wait"
    rollout_workers: int = 1
    concurrency: int = 64
    keep_cache: bool = False
    partial: bool = True
    learner_workers: int = 1
    stream: bool = True
    share_prefixes: bool = True
    pacing: bool = True
    steps: int | None = None  # None: the steady state of a long run
    filter_equal: bool = False  # this and the next are always the run's own
    filter_by: str | None = None


def read_layout(folder: RunFolder, overrides: Sequence[str]) -> Layout:
    own, recipe = folder.read_recipe(), load_recipe(folder.recipe, overrides)
    if own.policies:
        raise OffbeatError(f"{folder.root} trains several policies, and a plan covers one. Plan a run of each alone.")
    was, now = dict(_leaves(to_tree(own))), dict(_leaves(to_tree(recipe)))
    for key in now:
        if now[key] != was.get(key) and key not in KEYS:
            raise OffbeatError(
                f"{key}: a plan cannot tell what changing this does. Make a short run with it, and plan from that. "
                f"A plan can change {', '.join(KEYS)}."
            )
    given = {each.partition("=")[0].strip() for each in overrides}
    algorithm, rollout, learner = recipe.algorithm, recipe.rollout, recipe.learner
    return Layout(
        algorithm.max_staleness,
        algorithm.groups_per_step,
        algorithm.group_size if "algorithm.group_size" in given else algorithm.size_at(Log(folder.experience).count()),
        algorithm.on_deadline,
        rollout.most,
        rollout.concurrency,
        rollout.keep_cache,
        rollout.partial,
        learner.fewest,
        learner.stream,
        learner.share_prefixes,
        recipe.store.pacing,
        recipe.run.steps if "run.steps" in given else None,
        algorithm.filter_equal,
        algorithm.filter_by,
    )


def _leaves(tree: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for section, keys in tree.items():
        plain = section == "reward" or not isinstance(keys, dict)
        yield from [(section, keys)] if plain else ((f"{section}.{key}", value) for key, value in keys.items())
