"""The fast runner: one forward pass a step, over the new tokens of all sequences, each distinct prefix once."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from transformers import PreTrainedModel

from offbeat.rollout.embedded.attention import Layout, Pool, Run
from offbeat.rollout.embedded.prefixes import PrefixTree
from offbeat.rollout.embedded.stream import Stream


class FlatRunner:
    def __init__(self, module: PreTrainedModel, concurrency: int, prefill: int, share: bool = True) -> None:
        """`prefill` is the most tokens in a pass, besides one for each stream. Without `share`, no prefix is reused."""
        self.module, self.prefill = module, prefill
        self.pool = Pool()
        self._tree = PrefixTree(remembered=4 * concurrency, least=4 * prefill, share=share)
        self._paths: dict[Stream, list[int]] = {}
        self._outdated: set[Stream] = set()  # their cache began under older weights

    def advance(self, streams: Sequence[Stream]) -> tuple[list[Stream], list[int], torch.Tensor]:
        self._seat(streams)
        tokens: list[int] = []
        positions: list[int] = []
        runs: list[Run] = []
        row_of: dict[int, int] = {}  # slot -> row, for the slots that this pass computes
        ready: dict[Stream, int] = {}
        budget = self.prefill
        for stream, path in self._paths.items():
            self._tree.follow(path, stream.tokens)
            count = min(len(stream.tokens) - len(path), budget + 1)
            if count > 1 or len(path) + count == len(stream.tokens):
                budget -= max(count - 1, 0)
            else:
                continue
            for token in stream.tokens[len(path) : len(path) + count]:
                self._tree.add(path, token)
            if not count and path[-1] not in row_of:
                count = 1  # all is cached, but logits are not: compute the last token again
            if count:
                start = len(path) - count
                runs.append(Run(len(tokens), count, path))
                row_of.update(zip(path[start:], range(len(tokens), len(tokens) + count), strict=True))
                tokens += stream.tokens[start : len(path)]
                positions += range(start, len(path))
            if len(path) == len(stream.tokens):
                ready[stream] = row_of[path[-1]]

        wanted = {row: index for index, row in enumerate(dict.fromkeys(ready.values()))}
        device = self.module.device
        logits = self.module(
            input_ids=torch.tensor([tokens], device=device),
            position_ids=torch.tensor([positions], device=device),
            logits_to_keep=torch.tensor(list(wanted) or [0], device=device),
            use_cache=False,
            flat_layout=Layout(self.pool, runs, device),
        ).logits[0]
        if len(logits) != max(len(wanted), 1):
            raise NotImplementedError("it cannot give logits at chosen positions")
        return list(ready), [wanted[row] for row in ready.values()], logits

    def invalidate(self, keep_running: bool) -> None:
        self._tree.forget()
        self._paths = {stream: path for stream, path in self._paths.items() if keep_running and stream.sampled}
        self._outdated = set(self._paths)

    def _seat(self, streams: Sequence[Stream]) -> None:
        """Give each stream a path, in their order, and make room for all that one pass can add."""
        paths = {stream: self._paths.pop(stream, []) for stream in streams}
        for stream, path in self._paths.items():
            if stream not in self._outdated:
                self._tree.remember(path)
        self._paths = paths
        self._outdated.intersection_update(paths)
        for stream, path in paths.items():
            self._tree.follow(path, stream.tokens)  # first, so that a prefix about to be used is not reclaimed
        missing = sum(len(stream.tokens) - len(path) for stream, path in paths.items())
        self._tree.reserve(min(missing, self.prefill + len(paths)), paths.values())
        self.pool.capacity = self._tree.capacity
