"""A recipe's `policies`: each becomes a recipe of its own, the outer one with the policy's sections laid over it."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, fields
from typing import Any

from offbeat.actors.config import Placement
from offbeat.errors import OffbeatError
from offbeat.experience.records import FOREIGN
from offbeat.orchestrator.recipe import check_keys, structure, to_tree
from offbeat.orchestrator.schema import PRESETS, AlgorithmSection, Recipe
from offbeat.storage.paths import POLICY

_SECTIONS = ("model", "teacher", "algorithm", "learner", "weight_sync", "rollout")
_OF_AN_ENGINE = (
    "engine",
    "engine_options",
    "keep_cache",
    "max_total_tokens",
    "stop",
)  # the rest of `rollout` is shared
_OF_AN_EPISODE = ("group_size", "group_size_schedule", "on_deadline")
_NAME = re.compile(r"[A-Za-z]\w{0,39}", re.ASCII)


@dataclass
class _Own:
    roles: list[str] = field(default_factory=list)  # by default the policy's name
    frozen: bool = False
    steps: int | None = None  # by default run.steps


@dataclass(frozen=True)
class Cast:
    """One policy: its name, the roles that it plays, and the recipe that holds for it."""

    name: str
    recipe: Recipe
    roles: tuple[str, ...] = ("",)
    frozen: bool = False


def cast(recipe: Recipe) -> list[Cast]:
    if not recipe.policies:
        return [Cast(POLICY, recipe)]
    policies = [_derive(recipe, name, entry or {}) for name, entry in recipe.policies.items()]
    roles = [role for policy in policies for role in policy.roles]
    if twice := [role for role in roles if roles.count(role) > 1]:
        raise OffbeatError(f"policies: the role {twice[0]} is given twice. One policy plays each role.")
    if len({policy.name.lower() for policy in policies}) < len(policies):
        raise OffbeatError("policies: two names differ only in letter case, and each will name a folder. Rename one.")
    if all(policy.frozen for policy in policies):
        raise OffbeatError("policies: all are frozen, so nothing would be trained. Set frozen: false on one.")
    for key, used in ("foreign", recipe.foreign.model), ("run.from", recipe.run.from_):
        if used:
            raise OffbeatError(f"{key} cannot be used with `policies`. Remove one of them.")
    return policies


def _derive(recipe: Recipe, name: str, entry: Any) -> Cast:
    place = f"policies.{name}"
    if not _NAME.fullmatch(name) or name in (POLICY, FOREIGN):
        raise OffbeatError(
            f"{place}: a name is a letter and then letters, digits or `_`, but not {POLICY} or {FOREIGN}. Rename it."
        )
    known = [each.name for each in fields(_Own)]
    if not isinstance(entry, dict) or (unknown := [key for key in entry if key not in (*known, *_SECTIONS)]):
        what = f"has the unknown key {unknown[0]}" if isinstance(entry, dict) else f"is {entry!r}"
        raise OffbeatError(f"{place} {what}. Give a mapping with any of {', '.join([*known, *_SECTIONS])}.")
    own = structure(_Own, {key: entry[key] for key in known if key in entry}, f"{place}.", "the recipe")
    if not all(isinstance(role, str) and role for role in own.roles):
        raise OffbeatError(f"{place}.roles holds an empty name, or no name. Write them as [writer, critic].")
    sections = {key: entry[key] for key in _SECTIONS if entry.get(key) is not None}
    check_keys(sections, Recipe, f"{place}.", "the recipe")
    _check_shared(sections, place, recipe.learner.take_turns)

    tree: dict[str, Any] = to_tree(recipe) | {"policies": {}}
    tree["run"] |= {"from_": tree["run"].pop("from"), "steps": recipe.run.steps if own.steps is None else own.steps}
    tree["learner"]["take_turns"] = False
    if preset := sections.get("algorithm", {}).get("name"):
        defaults = vars(AlgorithmSection())
        tree["algorithm"] |= {key: defaults[key] for key in PRESETS[recipe.algorithm.name]} | PRESETS.get(
            str(preset), {}
        )
    for key, section in sections.items():
        other_model = key in ("model", "teacher") and "name" in section
        reset = {"revision": None, "trust_remote_code": False} if other_model else {}  # these were for another model
        tree[key] = (tree[key] or {}) | reset | section
    derived = structure(Recipe, tree, f"{place}.", "the recipe")
    try:
        derived.validate()
    except OffbeatError as error:
        raise OffbeatError(f"{place}: {error}") from None
    return Cast(name, derived, tuple(own.roles or [name]), own.frozen)


def _check_shared(sections: dict[str, Any], place: str, take_turns: bool) -> None:
    placement = [each.name for each in fields(Placement)] if take_turns else []
    shared = {
        "algorithm": _OF_AN_EPISODE,
        "learner": ["take_turns", *placement],
        "rollout": [key for key in sections.get("rollout", {}) if key not in _OF_AN_ENGINE],
    }
    for section, keys in shared.items():
        for key in sections.get(section, {}).keys() & keys:
            raise OffbeatError(f"{place}.{section}.{key} is the same for all policies. Set {section}.{key}.")
