import asyncio

from offbeat.actors.device_lock import DeviceLock


class Learner:
    def __init__(self):
        self.out, self.swaps = True, 0

    async def swap_out(self):
        self.out = True
        await asyncio.sleep(0.01)

    async def swap_in(self):
        self.out, self.swaps = False, self.swaps + 1


def test_a_learner_is_swapped_only_for_another_and_comes_back_if_that_one_dies_meanwhile():
    async def scene():
        lock, a, b = DeviceLock(), Learner(), Learner()
        for _ in range(2):
            await lock.acquire(a)
            lock.release(a)
        assert a.swaps == 1
        dying = asyncio.create_task(lock.acquire(b))
        await asyncio.sleep(0.001)
        dying.cancel()
        lock.release(b, gone=True)
        assert a.out
        await lock.acquire(a)
        assert not a.out and b.out

    asyncio.run(scene())
