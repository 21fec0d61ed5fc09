import asyncio

from offbeat.actors.turns import Turns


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
        turns, a, b = Turns(), Learner(), Learner()
        for _ in range(2):
            await turns.take(a)
            turns.give_up(a)
        assert a.swaps == 1
        dying = asyncio.create_task(turns.take(b))
        await asyncio.sleep(0.001)
        dying.cancel()
        turns.give_up(b, gone=True)
        assert a.out
        await turns.take(a)
        assert not a.out and b.out

    asyncio.run(scene())
