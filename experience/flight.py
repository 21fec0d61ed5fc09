"""A group between its admission and its commit, built up from reports."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from experience.journal import Admitted, Dropped, Event
from experience.messages import Assignment, Progress, Span
from experience.records import DropReason, Episode, Group, Outcome, Segment

_BYTES_PER_TOKEN = 12  # id, log-probability and version
_MOST_SPANS = 32  # an episode's spans are joined beyond this, since each small array costs more than its tokens


class Flight:
    def __init__(self, admission: Admitted, deadline: int = 0) -> None:
        self.admission = admission
        self.deadline = deadline
        self.episodes = [Progress(admission.group_id, member) for member in range(admission.size)]
        self.unfinished = admission.size
        self.worker: str | None = None
        self.bytes = 0
        self.dropped: DropReason | None = None
        self.group: Group | None = None  # once it is settled

    @property
    def least_version(self) -> int:
        """No worker below this may go on with it."""
        unfinished = (episode.newest_version for episode in self.episodes if episode.outcome is None)
        return max([self.admission.floor, *unfinished])

    def absorb(self, progress: Progress) -> None:
        episode = self.episodes[progress.member]
        episode.absorb(progress)
        if len(episode.spans) > _MOST_SPANS:
            episode.spans = episode.merged()
        self.bytes += _BYTES_PER_TOKEN * sum(len(span.tokens) for span in progress.spans)
        self.unfinished -= progress.outcome is not None

    def assignment(self) -> Assignment:
        admission = self.admission
        unfinished = [self._copy(episode) for episode in self.episodes if episode.outcome is None]
        return Assignment(admission.group_id, admission.prompt, admission.sampling, self.deadline, unfinished)

    def events(self) -> list[Event]:
        """What would rebuild it."""
        ending = [Dropped(self.admission.group_id, self.dropped)] if self.dropped else []
        return [self.admission, *map(self._copy, self.episodes), *ending]

    def assemble(self) -> Group:
        """The group as it stands, with nothing yet in the loss."""
        admission = self.admission
        episodes = [
            Episode(
                episode.member,
                [_segment(span) for span in episode.merged() or [_EMPTY]],
                episode.outcome or Outcome("unfinished", None),
            )
            for episode in self.episodes
        ]
        temperature = admission.sampling.temperature
        return Group(admission.group_id, admission.prompt, admission.floor, temperature, episodes, self.dropped)

    @staticmethod
    def _copy(episode: Progress) -> Progress:
        return replace(episode, spans=episode.merged(), restarted=False)


_EMPTY = Span(0, np.empty(0, np.int32), np.empty(0, np.float32), np.empty(0, np.int32))


def _segment(span: Span) -> Segment:
    length = len(span.tokens)
    return Segment(span.tokens, span.logprobs, span.versions, np.zeros(length, bool), np.zeros(length, np.float32))
