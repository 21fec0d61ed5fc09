"""What episodes cost, whatever the layout: their lengths, their waits for the environment and their rewards."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from offbeat.experience.records import Outcome


@dataclass(frozen=True)
class Leg:
    """A wait for the environment, and the reply that follows it."""

    wait: float  # seconds
    context: int  # tokens before the reply, without the prompt
    fresh: int  # of those, the ones that the engine has never seen
    tokens: int


@dataclass(frozen=True)
class Script:
    """One episode, to be played again."""

    prompt: int  # tokens that its group shares
    legs: tuple[Leg, ...]
    last_wait: float  # seconds, for the last step and the reward
    learned: int  # tokens that the learner computes, without the prompt; 0 if it skips the episode
    outcome: Outcome

    @property
    def tokens(self) -> int:
        return sum(leg.tokens for leg in self.legs)


Cast = Sequence[Script]  # a group


class Workload:
    def __init__(self, groups: Sequence[Cast], skips: bool = True) -> None:
        self._skips = skips  # whether the learner passes over episodes with no advantage
        self.groups = sorted(groups, key=lambda group: sum(script.tokens for script in group) / len(group))

    def draw(self, chance: random.Random, size: int) -> Cast:
        """A logged group, cut to size or filled up from the groups that are nearest to it in length."""
        index = chance.randrange(len(self.groups))
        own = self.groups[index]
        if size == len(own):
            return own
        if size < len(own):
            cast = chance.sample(own, size)
            # Members with equal rewards have no advantage, though in the whole group they had.
            skipped = self._skips and _equal(cast) and not _equal(own)
            return [replace(each, learned=0) for each in cast] if skipped else cast
        reach = size // len(own)
        near = [script for group in self.groups[max(index - reach, 0) : index + reach + 1] for script in group]
        return [*own, *(_like(chance.choice(own), chance.choice(near)) for _ in range(size - len(own)))]


def learner_tokens(groups: Sequence[Cast], ranks: int, share_prefixes: bool) -> float:
    """What the busiest rank computes for one batch. An episode is never split over ranks."""
    total = longest = 0
    for group in groups:
        if rows := [script.learned for script in group if script.learned]:
            total += sum(rows) + group[0].prompt * (1 if share_prefixes else len(rows))
            longest = max(longest, group[0].prompt + max(rows))
    return max(total / ranks, longest)


def _equal(group: Cast) -> bool:
    return len({script.outcome.reward for script in group}) == 1


def _like(member: Script, other: Script) -> Script:
    """Another member of `member`'s group, with the lengths and waits of `other`."""
    learned = other.learned or sum(leg.fresh + leg.tokens for leg in other.legs)
    return replace(other, prompt=member.prompt, outcome=member.outcome, learned=learned if member.learned else 0)
