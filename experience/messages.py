"""What the store and a rollout worker say to each other.

A worker sends one report at a time, and each holds only what is new. Adding up an episode's reports gives all that
another worker needs to carry on with it.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offbeat.experience.records import Outcome, Prompt

_ARRAYS = ("tokens", "logprobs", "versions")


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn. Training sets the first two alone."""

    temperature: float = 1.0  # 0 is greedy, for evaluation
    max_new_tokens: int = 512  # for one turn
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps all
    repetition_penalty: float = 1.0


@dataclass
class Span:
    """Tokens appended to one segment of an episode."""

    segment: int
    tokens: NDArray[np.int32]
    logprobs: NDArray[np.float32]
    versions: NDArray[np.int32]
    role: str = ""  # whose conversation the segment is


@dataclass
class Progress:
    """What one episode has gained since its last report or, in an assignment, since it began."""

    group_id: int
    member: int
    spans: list[Span] = field(default_factory=list)
    state: str | None = None  # JSON that only the episode loop reads; None leaves it as it was
    outcome: Outcome | None = None
    restarted: bool = False  # its environment was lost: everything before this report is void

    def absorb(self, later: Progress) -> None:
        if later.restarted:
            self.spans, self.state, self.restarted = [], None, True
        self.spans += later.spans
        self.state = self.state if later.state is None else later.state
        self.outcome = later.outcome

    def merged(self) -> list[Span]:
        """One span for each segment, in order."""
        by_segment: dict[int, list[Span]] = {}
        for span in self.spans:
            by_segment.setdefault(span.segment, []).append(span)
        return [
            Span(
                segment,
                np.concatenate([span.tokens for span in spans]),
                np.concatenate([span.logprobs for span in spans]),
                np.concatenate([span.versions for span in spans]),
                spans[0].role,
            )
            if len(spans) > 1
            else spans[0]
            for segment, spans in by_segment.items()
        ]


@dataclass
class Assignment:
    """The unfinished episodes of one group, for one worker."""

    group_id: int  # negative for evaluation
    prompt: Prompt
    sampling: Sampling
    deadline: int  # the last step that may train it; the nearest is sampled first
    episodes: list[Progress]
    row: str = ""  # the prompt's row, as `envs.protocol.Row.to_json` gives it


@dataclass
class PollResponse:
    """The store's answer to a worker's poll. It assigns only what the worker's reported versions may sample."""

    heads: tuple[int, ...]  # the newest announced version of each trained policy
    assignments: list[Assignment] = field(default_factory=list)
    cancelled: list[int] = field(default_factory=list)  # group ids
    recalled: list[int] = field(default_factory=list)  # groups to stop and return, for an idle worker to go on with


@dataclass
class Report:
    versions: tuple[int, ...]  # that its engines serve, of each trained policy
    progress: list[Progress] = field(default_factory=list)
    waiting: int = 0  # episodes that wait for an environment or a reward, and so leave the engine room
    returned: list[int] = field(default_factory=list)  # recalled groups, of which this report has the last tokens

    def __reduce__(self) -> tuple[Any, ...]:
        """It travels as three arrays. Ray charges for each array, and a report may have hundreds of small ones."""
        spans = [span for each in self.progress for span in each.spans]
        arrays = [np.concatenate([getattr(span, name) for span in spans]) for name in _ARRAYS] if spans else []
        shapes: list[Any] = [
            ([(span.segment, len(span.tokens), span.role) for span in each.spans], vars(each) | {"spans": []})
            for each in self.progress
        ]
        return _unpacked, (self.versions, self.waiting, self.returned, shapes, arrays)


def _unpacked(versions: tuple[int, ...], waiting: int, returned: list[int], shapes: Any, arrays: Any) -> Report:
    report, end = Report(versions, [], waiting, returned), 0
    for spans, fields in shapes:
        report.progress.append(progress := Progress(**fields))
        for segment, length, role in spans:
            own, end = slice(end, end + length), end + length
            progress.spans.append(Span(segment, arrays[0][own], arrays[1][own], arrays[2][own], role))
    return report
