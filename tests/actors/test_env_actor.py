import asyncio
from types import SimpleNamespace

import pytest

from offbeat.actors.env_actor import EnvActor
from offbeat.actors.env_client import EnvClient
from offbeat.envs.protocol import SessionLost


class Worker:
    async def step(self, session, turn, seconds):
        await asyncio.sleep(seconds)
        if turn < 0:
            raise SessionLost("gone")
        return turn


def test_calls_share_ray_calls_and_a_slow_or_failed_one_holds_no_other_up(monkeypatch):
    monkeypatch.setattr("ray._private.worker._changeproctitle", None)  # an actor replaces it

    async def scene():
        actor, client, sent, release = EnvActor("env"), EnvClient(), [], asyncio.Event()
        actor._worker, actor._asked = Worker(), {}
        actor._worker.end = lambda session: release.wait()
        client.update({"w": SimpleNamespace(exchange=lambda *args: sent.append(args) or actor.exchange(*args))})
        slow = asyncio.ensure_future(client.end("w/0"))
        assert await asyncio.gather(*(client.step("w/1", k, k / 500) for k in range(50))) == list(range(50))
        assert len(sent) < 10
        with pytest.raises(SessionLost):
            await client.step("w/2", -1, 0)
        assert not slow.done()
        release.set()
        await slow
        assert not any(actor._asked.values())

    asyncio.run(scene())
