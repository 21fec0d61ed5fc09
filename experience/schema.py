"""Groups as Arrow tables, a row for each segment: the form in which they travel and in which the log keeps them."""

from __future__ import annotations

import itertools
import json
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from offbeat.experience.records import FOREIGN, DropReason, Episode, Group, Outcome, Prompt, Segment, Turn
from offbeat.storage.paths import POLICY

_PER_TOKEN = {
    "tokens": pa.int32(),
    "loss_mask": pa.bool_(),
    "logprobs": pa.float32(),
    "versions": pa.int32(),
    "advantages": pa.float32(),
}
SCHEMA = pa.schema(
    {
        "step": pa.int32(),
        "status": pa.string(),
        "reason": pa.string(),
        "source": pa.string(),
        "epoch": pa.int32(),
        "prompt_id": pa.int64(),
        "group_id": pa.int64(),
        "member": pa.int32(),
        "segment": pa.int32(),
        "policy": pa.string(),
        "floor": pa.int32(),
        "temperature": pa.float64(),
        "reward": pa.float64(),
        "rewards": pa.map_(pa.string(), pa.float64()),
        "finish_reason": pa.string(),
        "turns": pa.list_(pa.struct({"tokens": pa.int32(), "reward": pa.float64()})),
        "info": pa.string(),
        **{name: pa.list_(kind) for name, kind in _PER_TOKEN.items()},
        # Always null so far. They are here so that files with and without them will read as one table.
        "top_tokens": pa.list_(pa.list_(pa.int32())),
        "top_logprobs": pa.list_(pa.list_(pa.float32())),
        "media": pa.list_(pa.struct({"position": pa.int32(), "type": pa.string(), "uri": pa.string()})),
    }
)
_RESERVED = ("top_tokens", "top_logprobs", "media")


def to_table(
    groups: Sequence[Group], step: int | None, status: str = "trained", policies: Mapping[str, str] | None = None
) -> pa.Table:
    """`policies` names the policy behind each role."""
    rows, segments = [], []
    for group in groups:
        for episode in group.episodes:
            outcome = episode.outcome
            shared = {
                "step": None if group.dropped else step,
                "status": "dropped" if group.dropped else "unscored" if outcome.reward is None else status,
                "reason": group.dropped and group.dropped.value,
                **vars(group.prompt),
                "group_id": group.group_id,
                "member": episode.member,
                "floor": group.floor,
                "temperature": group.temperature,
                "reward": outcome.reward,
                "rewards": [(name.encode(errors="replace").decode(), value) for name, value in outcome.rewards.items()],
                "finish_reason": outcome.finish_reason,
                "turns": [vars(turn) for turn in outcome.turns],
                "info": json.dumps(outcome.info),
            }
            for index, segment in enumerate(episode.segments):
                policy = FOREIGN if group.foreign else (policies or {}).get(segment.role, POLICY)
                rows.append({**shared, "segment": index, "policy": policy})
            segments += episode.segments
    columns = [
        list_column([getattr(segment, field.name) for segment in segments], _PER_TOKEN[field.name])
        if field.name in _PER_TOKEN
        else pa.array([row.get(field.name) for row in rows], field.type)
        for field in SCHEMA
    ]
    return pa.Table.from_arrays(columns, schema=SCHEMA)


def from_table(table: pa.Table) -> list[Group]:
    """Groups in the table's order. Their arrays may be read-only views of it."""
    arrays = {name: list_values(table[name]) for name in _PER_TOKEN}
    rows = table.drop_columns([*_PER_TOKEN, *_RESERVED]).to_pylist()
    groups: dict[int, Group] = {}
    for index, row in enumerate(rows):
        if row["group_id"] not in groups:
            prompt = Prompt(row["source"], row["epoch"], row["prompt_id"])
            reason = DropReason(row["reason"]) if row["reason"] else None
            groups[row["group_id"]] = Group(
                row["group_id"], prompt, row["floor"], row["temperature"], [], reason, row["policy"] == FOREIGN
            )
        episodes = groups[row["group_id"]].episodes
        if row["segment"] == 0:
            turns = [Turn(**turn) for turn in row["turns"]]
            outcome = Outcome(row["finish_reason"], row["reward"], dict(row["rewards"]), turns, json.loads(row["info"]))
            episodes.append(Episode(row["member"], [], outcome))
        episodes[-1].segments.append(Segment(**{name: values[index] for name, values in arrays.items()}))
    return list(groups.values())


class SerializedTable:
    """A table on its way to another process, where it arrives as the table. Ray's own way goes column by column."""

    def __init__(self, table: pa.Table) -> None:
        self._batch = table.combine_chunks().to_batches()[0].serialize()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unwrap, (pickle.PickleBuffer(self._batch),)


def _unwrap(batch: Any) -> pa.Table:
    return pa.Table.from_batches([pa.ipc.read_record_batch(pa.py_buffer(batch), SCHEMA)])


def list_column(arrays: Sequence[np.ndarray], kind: pa.DataType) -> pa.ListArray:
    offsets = np.cumsum([0, *map(len, arrays)])
    values = pa.array(np.concatenate(arrays) if arrays else [], kind)
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values)


def list_values(column: pa.ChunkedArray) -> list[Any]:
    """A numpy array for each row of a list column."""
    arrays = []
    for chunk in column.chunks:
        values = chunk.values.to_numpy(zero_copy_only=False)
        arrays += [values[start:end] for start, end in itertools.pairwise(chunk.offsets.to_numpy())]
    return arrays
