"""Distillation, and episodes from another model, against one plain forward a row."""

import numpy as np
import pytest
import torch

from offbeat.models.config import ModelConfig, ModelError
from tests.learner.naive import (
    distance,
    episode_scores,
    group,
    identical,
    last_gradient,
    learner_of,
    make_groups,
    masters,
    model_of,
    naive_step,
    run_step,
    segment,
    settings,
)
from tests.tiny import plain_logprobs


@pytest.fixture(scope="module")
def teacher(model_folder):
    """Another architecture, with a padded embedding and a window that keeps its long rows out of shared passes."""
    return model_folder("mistral", sliding_window=16, vocab_size=96, seed=1)


def taught(folder, teacher, **options):
    return learner_of(folder, teacher=ModelConfig(str(teacher)), **options)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"teacher_weight": 0.3, "correction": "icepop", "normaliser": "constant", "objective": "cispo"},
        {"correction": "ftis", "ftis_max_kl": 0.08, "micro_batch_tokens": 12},
        {"correction": "tis_sequence", "objective": "gspo", "normaliser": "sequence", "micro_batch_tokens": 12},
        {"correction": "cross_stage", "updates_per_step": 3, "kl": 0.2},
    ],
    ids=str,
)
def test_the_teachers_log_ratio_is_added_to_every_tokens_advantage(model_folder, teacher, keys):
    model, learner = model_of(model_folder()), taught(model_folder(), teacher)
    groups, plain = make_groups(model), model_of(teacher)
    expected, ends, loss = naive_step(model, groups, reference=model, teacher=plain, **keys)
    metrics, _ = run_step(learner, groups, stream=True, **keys)
    assert distance(last_gradient(learner), expected) < 1e-4 and distance(masters(learner), ends) < 1e-5
    assert metrics["loss"] == pytest.approx(loss, abs=1e-4)
    episodes = [(episode, one.temperature) for one in groups for episode in one.episodes]
    sampler = np.concatenate([row.logprobs[row.loss_mask] for episode, _ in episodes for row in episode.segments])
    scores = torch.cat([episode_scores(plain, *each)[0] for each in episodes])
    assert metrics["teacher/kl"] == pytest.approx(sampler.mean() - scores.mean().item(), abs=1e-5)


def test_a_student_like_its_teacher_learns_nothing_from_it_at_any_temperature(model_folder):
    model, learner = model_of(model_folder()), taught(model_folder(), model_folder())
    groups = make_groups(model, noise=0)
    metrics, _ = run_step(learner, groups)
    assert abs(metrics["teacher/kl"]) < 1e-5
    assert distance(last_gradient(learner), naive_step(model, groups)[0]) < 1e-4


def test_with_no_weight_the_teacher_is_not_asked(model_folder, teacher):
    groups = make_groups(model_of(model_folder()), 1)
    alone = run_step(learner_of(model_folder()), groups)
    assert run_step(taught(model_folder(), teacher), groups, teacher_weight=0.0) == alone
    assert "teacher/kl" not in alone[0]


def test_a_replay_asks_the_teacher_again_and_gives_the_same_bits(model_folder, teacher):
    groups, first, second = make_groups(model_of(model_folder()), 1), *(taught(model_folder(), teacher) for _ in "ab")
    parts = run_step(first, groups)[1]
    second.begin(0, settings())
    second.accumulate(groups)
    second.update()
    second.adopt(1, parts)
    assert identical(masters(second), masters(first))


def test_an_id_that_the_teacher_lacks_is_discouraged_and_ends_its_say(model_folder, teacher):
    model, learner = model_of(teacher), taught(teacher, model_folder())
    tokens, mask = [7, 8, 9, 95, 10], [0, 0, 1, 1, 1]
    run_step(learner, [group(0, [[segment(model, tokens, mask, 0.0)]])])
    known = (plain_logprobs(model_of(model_folder()), tokens[:3]) - plain_logprobs(model, tokens[:3]))[2].item()
    expected = [group(0, [[segment(model, tokens, mask, np.array([0, 0, known, -20, 0]))]])]
    assert distance(last_gradient(learner), naive_step(model, expected)[0]) < 1e-5


def test_a_teacher_that_cannot_be_loaded_is_called_the_teacher(model_folder, tmp_path):
    with pytest.raises(ModelError, match=r"^teacher\.name"):
        taught(model_folder(), tmp_path)


def test_ftis_learns_from_a_far_samplers_good_episodes_and_leaves_its_bad_ones(model_folder, teacher):
    model, foreign, learner = model_of(model_folder()), model_of(teacher), learner_of(model_folder())
    rows, mask = np.random.default_rng(0).integers(7, 60, (4, 20)).tolist(), [0] * 4 + [1] * 16
    samplers, advantages = (model, model, foreign, foreign), (1.0, -1.0, 1.0, -1.0)
    episodes = [[segment(by, row, mask, a)] for by, row, a in zip(samplers, rows, advantages, strict=True)]
    metrics, _ = run_step(learner, [group(0, episodes)], correction="ftis")
    own = [plain_logprobs(model, row)[4:] for row in rows]
    weight = (own[2].detach() - plain_logprobs(foreign, rows[2])[4:].detach()).exp().clamp(max=2)
    (-(own[0] - own[1] + weight * own[2]).sum() / (4 * 16)).backward()
    assert distance(last_gradient(learner), {name: each.grad for name, each in model.named_parameters()}) < 1e-5
    assert metrics["masked_ratio"] == 0.25 and weight.max() == 2 > weight.min()
