import pytest
import torch

from offbeat.learner.offsets import add_offsets
from tests.learner.naive import identical, learner_of, make_groups, masters, model_of, run_step

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def offset(values, key="a", start=0):
    master = values.float()
    add_offsets(master, values.dtype, key, start)
    return master


@HALVES
def test_every_finite_value_rounds_back_to_its_own_bits_and_zeros_stay(dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    values = values[values.isfinite()].repeat(40)
    master = offset(values)
    assert torch.equal(master.to(dtype).view(torch.int16), values.view(torch.int16))
    assert not master[values == 0].any()
    assert (master != values.float()).float().mean() > 0.99


@HALVES
@pytest.mark.parametrize("value", [1.0, -1.0, 1.25])  # a power of two has one neighbour at half the distance
@pytest.mark.parametrize("share", [-0.05, 0.05])
def test_an_update_far_below_the_last_place_moves_the_mean_by_as_much(dtype, value, share):
    values, update = torch.full((400_000,), value, dtype=dtype), share * torch.finfo(dtype).eps
    assert torch.equal((values.float() + update).to(dtype), values)
    assert float((offset(values) + update).to(dtype).double().mean() - value) == pytest.approx(update, rel=0.03)


def test_an_offset_depends_on_the_key_and_the_position_alone():
    values = torch.ones(600_001, dtype=torch.bfloat16)
    whole = offset(values)
    for start in (1, 2, 7, 300_003):
        assert torch.equal(offset(values[start:], start=start), whole[start:])
    assert (offset(values, "b") != whole).float().mean() > 0.99


def test_the_offsets_of_stored_runs_stay_as_they_are():
    master = offset(torch.full((4,), 1.5, dtype=torch.bfloat16), "0/0/lm_head.weight")
    assert ((master - 1.5) * 2**23).tolist() == [-3282, -29356, -29510, 26242]


def test_the_first_small_update_is_published_and_version_0_is_the_source(model_folder):
    model = model_of(model_folder(), "bfloat16")
    source, groups = dict(model.named_parameters()), make_groups(model, 1)

    def share_published(**options):
        learner = learner_of(model_folder(), "bfloat16", **options)
        assert identical({name: each.float() for name, each in learner.weights.tensors.items()}, source)
        assert identical(learner.optimizer.weights, source)
        before = masters(learner)
        run_step(learner, groups, lr=3e-6, optimizer_options={})
        update = torch.cat([(after - before[name]).flatten() for name, after in masters(learner).items()])
        moved = torch.cat([(learner.weights.tensors[name] - source[name].detach()).flatten() for name in before])
        return float(moved @ update / (update @ update))

    assert share_published() == pytest.approx(1, abs=0.1)
    assert share_published(master_offsets=False) < 0.2


def test_a_restart_gives_the_same_masters_and_another_seed_others(model_folder):
    first, again, other = (masters(learner_of(model_folder(), "bfloat16", seed=seed)) for seed in (3, 3, 4))
    assert identical(first, again) and not identical(first, other)


def test_an_adapter_still_starts_at_zero_on_its_frozen_model(model_folder):
    learner = learner_of(model_folder(), "bfloat16", lora=2)
    assert {bool(each.any()) for name, each in masters(learner).items() if "lora_B" in name} == {False}
    source = dict(model_of(model_folder(), "bfloat16", lora=2).named_parameters())
    assert identical(dict(learner.policy.model.named_parameters()), source)


def test_fp32_weights_get_no_offsets(model_folder):
    assert identical(masters(learner_of(model_folder())), dict(model_of(model_folder()).named_parameters()))
