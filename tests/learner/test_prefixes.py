"""Prompts too long to be repeated in every pass."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offbeat.learner.packing import Limits, Row, Tree
from offbeat.learner.prefixes import in_step, pass_counts, stages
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
    return sorted(len(stage.prefix.inputs) for stage in planned if stage.prefix)


def test_a_common_system_prompt_does_not_hide_each_groups_own():
    rows = [row([0] * 60 + [own] * 200, [reply] * 30) for own in range(1, 4) for reply in range(8)]
    assert lengths_of_prefixes(stages(rows, Limits(100), True)) == [259] * 3


def test_a_rank_computes_its_plain_passes_while_another_reads_a_prefix():
    reading = stages([row([0] * 200, [reply] * 40) for reply in range(4)], Limits(100), True)
    plain = stages([row([own] * 40, [0] * 40) for own in range(5)], Limits(100), True)
    counts = [pass_counts(reading), pass_counts(plain)]
    assert counts == [[0, 4], [5]]
    assert [pass_counts(in_step(each, counts)) for each in (reading, plain)] == [[1, 4]] * 2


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
    _, *reading = stages(rows, Limits(512), True, flex)
    assert sorted(len(each.trained) for stage in reading for own in stage.reading for each in own) == cached


def test_blocked_attention_computes_long_replies_with_no_mask(tmp_path, monkeypatch):
    model, learner = model_of(tiny_model(tmp_path, "qwen3", max_position_embeddings=4096)), learner_of(tmp_path)
    monkeypatch.delattr("offbeat.learner.attention.Blocked")
    metrics, _ = run_step(learner, [long_group(model, 300, 2, 2100)], micro_batch_tokens=512)
    assert learner.policy.attention == "blocked" and metrics["learner/tokens"] == 2 * (300 + 2100 - 1)


TOKENS = st.lists(st.sampled_from([0, 0, 0, 1, 256]), min_size=1, max_size=10)


@given(
    st.lists(st.lists(st.builds(row, TOKENS, TOKENS), max_size=12), min_size=1, max_size=3),
    st.builds(Limits, st.integers(1, 16), st.integers(0, 20), st.booleans()),
    st.booleans(),
)
def test_ranks_keep_step_and_plan_each_row_once_behind_a_prefix_that_is_its_own_and_untrained(shares, limits, cache):
    apart = [stages(rows, limits, cache) for rows in shares]
    together = [in_step(planned, list(map(pass_counts, apart))) for planned in apart]
    for rows, planned in zip(shares, together, strict=True):
        assert pass_counts(planned) == pass_counts(together[0]) and planned[0].prefix is None
        found = [each for stage in planned for own in (*stage.reading, *stage.plain) for each in own]
        assert sorted(map(id, found)) == sorted(map(id, rows))
        for prefix, own in [(stage.prefix, own) for stage in planned for own in stage.reading]:
            length, tree = len(prefix.inputs), Tree.of(own)
            assert cache and limits.share and tree.depth <= limits.reach
            assert all(np.array_equal(each.inputs[:length], prefix.inputs) for each in own)
            assert tree.sources.min() >= length
            assert len(own) == 1 or len(tree.tokens) - length <= (limits.tokens + 1) // 2


@pytest.mark.parametrize(("flex", "passes"), [(False, 4), (True, 2)])
def test_long_replies_share_a_pass_only_where_that_takes_no_mask(flex, passes):
    rows = [row([0] * 300, [member] * 3000) for member in range(4)]
    assert pass_counts(stages(rows, Limits(8192), True, flex)) == [passes]
