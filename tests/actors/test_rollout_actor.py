import asyncio
from types import SimpleNamespace

import pytest

from offbeat.actors import rollout_actor
from offbeat.weight_sync.chain import Link
from offbeat.weight_sync.config import WeightsError


def test_a_part_that_never_arrives_fails_the_fetch(monkeypatch):
    async def fetch(*delays):
        async def parts(link, policy_index):
            return [asyncio.sleep(delay, bytes([index])) for index, delay in enumerate(delays)]

        store = rollout_actor._StoreClient(SimpleNamespace(parts=parts), "rollout-0")
        return await store.parts(Link(7, False, len(delays), 2, 2))

    monkeypatch.setattr(rollout_actor, "_PART_TIMEOUT", 0.5)
    assert asyncio.run(fetch(0.01, 0)) == [b"\x00", b"\x01"]
    with pytest.raises(WeightsError, match="version 7 did not arrive"):
        asyncio.run(fetch(0, 60))
