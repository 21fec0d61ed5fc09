from hypothesis import given, settings
from hypothesis import strategies as st

from offbeat.experience.ledger import Ledger


def schedulable(deadlines, step, free, per_step):
    """The slow, obvious test: fill the slots in order of deadline, and see whether anyone is late."""
    slots = [step] * free + [later for later in range(step + 1, step + 40) for _ in range(per_step)]
    return all(slot <= deadline for slot, deadline in zip(slots, sorted(deadlines), strict=False))


@settings(max_examples=300)
@given(st.integers(1, 4), st.integers(0, 4), st.integers(1, 8), st.randoms(use_true_random=True))
def test_any_order_of_events_keeps_the_bound_loses_no_slot_and_never_deadlocks(per_step, bound, steps, random):
    ledger = Ledger(per_step, bound, steps)
    floors, unfinished, finished, trained, dropped = {}, set(), set(), {}, 0

    def due(group):
        return min(floors[group] + bound, steps - 1)

    while ledger.step < steps:
        waiting = [due(group) for group in unfinished | finished]
        floor = random.randint(max(ledger.step - bound - 1, 0), ledger.step)
        fits = schedulable([*waiting, min(floor + bound, steps - 1)], ledger.step, ledger.free_slots, per_step)
        assert (ledger.room(floor) > 0) == fits, "it admits all that is safe, and nothing else"
        assert unfinished or ledger.can_place or ledger.room(ledger.step), "deadlock"

        action = random.choice(["admit", "admit", "finish", "finish", "place", "place", "drop"])
        if action == "admit" and fits:
            floors[group := len(floors)] = floor
            assert ledger.admit(group, floor) == due(group)
            unfinished.add(group)
        elif action in ("finish", "drop") and unfinished:
            unfinished.remove(group := random.choice(sorted(unfinished)))
            if action == "finish":
                ledger.finish(group)
                finished.add(group)
            else:
                ledger.drop(group)
                dropped += 1
        elif action == "place":
            step, free = ledger.step, ledger.free_slots
            safe = [
                group
                for group in finished
                if schedulable([due(other) for other in (unfinished | finished) - {group}], step, free - 1, per_step)
            ]
            group = ledger.place()
            assert (group in safe) if safe else (group is None), "it holds a slot only when it must"
            if group is not None:
                finished.remove(group)
                trained[group] = step
        assert ledger.admitted == len(floors) == len(trained) + dropped + ledger.outstanding

    assert all(floors[group] <= step <= floors[group] + bound for group, step in trained.items())
    assert sorted(trained.values()) == [step for step in range(steps) for _ in range(per_step)]
    assert ledger.outstanding == 0


def test_a_step_holds_its_last_slot_for_the_group_that_is_due():
    ledger = Ledger(groups_per_step=1, max_staleness=1, steps=10)
    ledger.admit(0, floor=0)
    ledger.admit(1, floor=0)
    ledger.finish(0)
    assert ledger.place() == 0
    ledger.admit(2, floor=1)
    ledger.finish(2)
    assert ledger.place() is None
    assert ledger.blocker() == 1
    ledger.finish(1)
    assert (ledger.place(), ledger.place()) == (1, 2)
