"""All that one episode has come to, and which part of it the store has yet to hear.

Tokens and state change together, with no wait in between, so every report ends at a point from which another worker
can go on.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from offbeat.experience.messages import Progress, Span
from offbeat.experience.records import NOT_SAMPLED, Outcome
from offbeat.models.messages import Message


@dataclass
class State:
    """What the tokens do not tell. A single-turn episode has none of it."""

    session: str | None = None
    messages: list[Message] | None = None  # the conversation before the open turn; None is the row's prompt
    tools: list[dict[str, Any]] | None = None
    turns: list[tuple[int, float]] = field(default_factory=list)  # tokens and reward of each closed turn
    waited: float = 0.0  # seconds spent on the environment
    restarts: int = 0
    role: str = ""  # whose turn is open; `messages` and `tools` are its own
    max_tokens: int | None = None  # of the open turn
    stop: list[str] = field(default_factory=list)
    speakers: list[str] = field(default_factory=list)  # the role of each closed turn
    resting: dict[str, dict[str, Any]] = field(default_factory=dict)  # other roles' messages, tools and finish reason
    owed: dict[str, float] = field(default_factory=dict)  # rewards of roles that have not yet spoken

    def close_turn(self, tokens: int, reward: float, rewards: dict[str, float]) -> None:
        self.turns.append((tokens, self.owed.pop(self.role, 0.0)))
        self.speakers.append(self.role)
        self.pay(reward, rewards)

    def pay(self, reward: float, rewards: dict[str, float]) -> None:
        """`reward` goes to the latest turn, and `rewards` to the latest turn of each role."""
        latest = {role: index for index, role in enumerate(self.speakers)}
        for role, extra in [(self.role, reward), *rewards.items()]:
            if (index := latest.get(role)) is None:
                self.owed[role] = self.owed.get(role, 0.0) + extra
            else:
                self.turns[index] = self.turns[index][0], self.turns[index][1] + extra

    def turns_of(self, role: str) -> list[tuple[int, float]]:
        return [turn for turn, speaker in zip(self.turns, self.speakers, strict=True) if speaker == role]


@dataclass
class _Segment:
    role: str
    tokens: list[int]
    logprobs: list[float]
    versions: list[int]
    reported: int = 0


class Transcript:
    def __init__(self, progress: Progress) -> None:
        self.group_id, self.member = progress.group_id, progress.member
        self.state = State(**json.loads(progress.state or "{}"))
        self.state.speakers = self.state.speakers or [""] * len(self.state.turns)  # a journal may lack them
        self.outcome: Outcome | None = None
        self._segments = [
            _Segment(span.role, span.tokens.tolist(), span.logprobs.tolist(), span.versions.tolist(), len(span.tokens))
            for span in progress.merged()
        ]
        self._new_state: str | None = None
        self._restarted = False

    @property
    def context(self) -> list[int]:
        """That of the role whose turn it is, the open turn included."""
        return self.context_of(self.state.role)

    def context_of(self, role: str) -> list[int]:
        return next((segment.tokens for segment in reversed(self._segments) if segment.role == role), [])

    @property
    def sampled(self) -> list[int]:
        """By the role whose turn it is."""
        return [
            token
            for segment in self._segments
            if segment.role == self.state.role
            for token, version in zip(segment.tokens, segment.versions, strict=True)
            if version != NOT_SAMPLED
        ]

    @property
    def open_turn(self) -> list[int]:
        return self.sampled[sum(tokens for tokens, _ in self.state.turns_of(self.state.role)) :]

    def begin_segment(self, tokens: list[int]) -> None:
        self._segments.append(_Segment(self.state.role, [], [], []))
        self.append_unsampled(tokens)

    def append_unsampled(self, tokens: list[int]) -> None:
        self.append(tokens, [0.0] * len(tokens), NOT_SAMPLED)

    def append(self, tokens: list[int], logprobs: list[float], version: int) -> None:
        segment = next(segment for segment in reversed(self._segments) if segment.role == self.state.role)
        segment.tokens += tokens
        segment.logprobs += logprobs
        segment.versions += [version] * len(tokens)

    def save_state(self) -> None:
        """Reports carry the state as it is now; later changes stay private until the next call."""
        self._new_state = json.dumps(vars(self.state))

    def restart(self) -> None:
        self._segments, self._restarted = [], True
        self.state = State(restarts=self.state.restarts + 1)
        self.save_state()

    def drain(self) -> Progress | None:
        """What is new since the last call, in one span a segment."""
        spans = [
            _unreported(index, segment)
            for index, segment in enumerate(self._segments)
            if segment.reported < len(segment.tokens)
        ]
        if self.outcome and not spans:  # the log needs a row even for an episode that never began
            last = self._segments[-1] if self._segments else _Segment("", [], [], [])
            spans = [_unreported(max(len(self._segments) - 1, 0), last)]
        if not spans and self._new_state is None:
            return None
        progress = Progress(self.group_id, self.member, spans, self._new_state, self.outcome, self._restarted)
        self._new_state, self._restarted = None, False
        for segment in self._segments:
            segment.reported = len(segment.tokens)
        return progress


def _unreported(index: int, segment: _Segment) -> Span:
    return Span(
        index,
        np.array(segment.tokens[segment.reported :], np.int32),
        np.array(segment.logprobs[segment.reported :], np.float32),
        np.array(segment.versions[segment.reported :], np.int32),
        segment.role,
    )
