from collections import Counter
from itertools import islice

import numpy as np

from offbeat.experience.prompts import PromptOrder, Source


def test_each_epoch_is_another_permutation_and_the_order_repeats():
    order = PromptOrder([Source("a", np.array([0, 2, 3, 5, 8, 9, 11, 12]))], seed=1, epochs=2)
    first, second = ([p.prompt_id for p in order if p.epoch == epoch] for epoch in (0, 1))
    assert sorted(first) == sorted(second) == [0, 2, 3, 5, 8, 9, 11, 12]
    assert first != second
    assert list(order) == list(order) != list(PromptOrder(order.sources, seed=2, epochs=2))


def test_a_mixture_follows_its_weights_until_a_source_runs_out():
    order = PromptOrder([Source("a", np.arange(30), 3.0), Source("b", np.arange(50), 1.0)], epochs=1)
    assert Counter(prompt.source for prompt in islice(order, 20)) == {"a": 15, "b": 5}
    assert Counter(prompt.source for prompt in order) == {"a": 30, "b": 50}
