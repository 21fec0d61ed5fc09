"""The loop and the reward of the link's two runs. A turn is: learn, publish, and sample under the new version."""

from __future__ import annotations

import asyncio
import json
import os
import time
import zlib
from pathlib import Path

import psutil

import offbeat

SIDES = ("sparse", "dense")


def arbitrary(completion: str) -> float:
    """Differs between any two replies, so that every step has a gradient."""
    return zlib.crc32(completion.encode()) / 2**32


async def train(run: offbeat.Run) -> None:
    folder, side = Path(os.environ["LINK_FOLDER"]), os.environ["LINK_SIDE"]
    second = SIDES.index(side)
    own, other = folder / f"{side}.turns", folder / f"{SIDES[1 - second]}.turns"
    last = int(os.environ["LINK_SYNCS"])
    start, sent = time.time(), _sent()
    for step in run.steps():
        groups = [group async for group in run.store.take(step)]
        with own.open("a") as file:
            file.write(json.dumps({"start": start, "end": time.time(), "sent": _sent() - sent}) + "\n")
        if step == last:
            await asyncio.sleep(1)  # for the actors' last heartbeats, which carry the timeline
            (folder / f"{side}.done").touch()
            await asyncio.Future()  # the benchmark ends the run, which spares a checkpoint and an export
        while not other.exists() or other.read_text().count("\n") <= step + second:
            await asyncio.sleep(0.1)
        start, sent = time.time(), _sent()
        for group in groups:
            run.learner.accumulate(group)
        run.rollout.adopt(await run.learner.step())
        await run.record(step)


def _sent() -> int:
    return psutil.net_io_counters(pernic=True)["wire"].bytes_sent
