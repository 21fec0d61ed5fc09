"""Prompts too long to be repeated in every pass."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offbeat.learner.packing import Limits, Row, Tree
from offbeat.learner.prefixes import stages
from tests.learner.naive import distance, group, last_gradient, learner_of, model_of, naive_step, run_step, segment
from tests.tiny import tiny_model


def long_group(model, prompt, replies, length):
    random = np.random.default_rng(0)
    tokens, mask = random.integers(7, 60, prompt).tolist(), [0] * prompt + [1] * length
    rows = [[*tokens, 7 + member, *random.integers(7, 60, length - 1)] for member in range(replies)]
    return group(0, [[segment(model, row, mask, member - 2.5)] for member, row in enumerate(rows)])


def test_a_prompt_of_twice_the_budget_is_computed_once_with_the_plain_gradient(tmp_path):
    model, learner = model_of(tiny_model(tmp_path, "qwen3", max_position_embeddings=4096)), learner_of(tmp_path)
    groups, passes = [long_group(model, 2048, 8, 128)], []
    expected = naive_step(model, groups)[0]
    learner.policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: passes.append(ids[0].numel()))
    for recompute in (False, True):
        passes.clear()
        metrics, _ = run_step(learner, groups, lr=0.0, micro_batch_tokens=1024, activation_checkpointing=recompute)
        assert passes == [2047, 1 + 4 * 127, 1 + 4 * 127]
        assert metrics["learner/tokens"] == sum(passes) <= 1.2 * (2048 + 8 * 128)
        assert metrics.get("learner/recomputed_tokens", 0) == recompute * sum(passes)
        assert distance(last_gradient(learner), expected) < 1e-5


@pytest.mark.parametrize(
    ("lora", "keys"),
    [(0, {"kl": 0.3, "updates_per_step": 2}), (2, {"kl": 0.3, "activation_checkpointing": True})],
    ids=["full", "lora"],
)
def test_scoring_and_adapters_read_the_prompt_too(model_folder, lora, keys):
    model, learner = model_of(model_folder(), lora=lora), learner_of(model_folder(), lora=lora)
    groups = [long_group(model, 60, 6, 10), long_group(model, 50, 5, 12)]
    groups[1].group_id = 1
    metrics, _ = run_step(learner, groups, micro_batch_tokens=40, **keys)
    assert metrics["learner/tokens"] < 3 * 1.1 * (60 + 6 * 10 + 50 + 5 * 12)  # by π, π_old and the starting policy
    assert distance(last_gradient(learner), naive_step(model, groups, reference=model, **keys)[0]) < 1e-4


def row(prompt, reply):
    return Row(np.array([*prompt, *reply], np.int32), np.arange(len(prompt), len(prompt) + len(reply)), 1.0)


def lengths_of_prefixes(planned):
    return sorted(len(prefix.inputs) for stage in planned for prefix in stage.prefixes if prefix)


def test_a_common_system_prompt_does_not_hide_each_groups_own():
    rows = [row([0] * 60 + [own] * 200, [reply] * 30) for own in range(1, 4) for reply in range(8)]
    assert lengths_of_prefixes(stages(rows, Limits(100), 1, True)) == [259] * 3


def test_ranks_that_would_idle_repeat_the_prompt():
    rows = [row([0] * 200, [reply] * 30) for reply in range(8)]
    assert lengths_of_prefixes(stages(rows, Limits(100), 4, True)) == [199] * 4


@pytest.mark.parametrize(
    ("prompt", "replies", "flex", "cached"),
    [
        (300, [8000] * 4, False, []),
        (300, [8000] * 4, True, [8000] * 4),
        (300, [8000, 400, 8000, 500], False, [400, 500]),
        (6000, [3000, 3000], False, [3000, 3000]),
    ],
)
def test_a_long_reply_reads_a_short_prompt_only_where_that_takes_no_mask(prompt, replies, flex, cached):
    rows = [row([0] * prompt, [member] * length) for member, length in enumerate(replies)]
    _, *reading = stages(rows, Limits(512), 1, True, flex)
    assert sorted(len(each.trained) for stage in reading for (own,) in stage.rounds for each in own) == cached


def test_blocked_attention_computes_long_replies_with_no_mask(tmp_path, monkeypatch):
    model, learner = model_of(tiny_model(tmp_path, "qwen3", max_position_embeddings=4096)), learner_of(tmp_path)
    monkeypatch.delattr("offbeat.learner.attention.Blocked")
    metrics, _ = run_step(learner, [long_group(model, 300, 2, 2100)], micro_batch_tokens=512)
    assert learner.policy.attention == "blocked" and metrics["learner/tokens"] == 2 * (300 + 2100 - 1)


TOKENS = st.lists(st.sampled_from([0, 0, 0, 1, 256]), min_size=1, max_size=10)


@given(
    st.lists(st.builds(row, TOKENS, TOKENS), max_size=20),
    st.builds(Limits, st.integers(1, 16), st.integers(0, 20), st.booleans()),
    st.integers(1, 4),
    st.booleans(),
)
def test_each_row_is_planned_once_behind_a_prefix_that_is_its_own_and_untrained(rows, limits, world, cache):
    found = []
    for stage in stages(rows, limits, world, cache):
        for passes in stage.rounds:
            for prefix, own in zip(stage.prefixes, passes, strict=True):
                found += own
                if prefix and own:
                    length, tree = len(prefix.inputs), Tree.of(own)
                    assert cache and limits.share and tree.depth <= limits.reach
                    assert all(np.array_equal(each.inputs[:length], prefix.inputs) for each in own)
                    assert tree.sources.min() >= length
                    assert len(own) == 1 or len(tree.tokens) - length <= (limits.tokens + 1) // 2
    assert sorted(map(id, found)) == sorted(map(id, rows))
