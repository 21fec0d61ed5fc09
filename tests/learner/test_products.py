"""oneDNN's products, on whatever processor has it, against float64 arithmetic and the naive trainer."""

import pytest
import torch

from offbeat.learner import products
from offbeat.models.config import ModelConfig
from tests.learner.naive import distance, last_gradient, learner_of, make_groups, model_of, naive_step, run_step

pytestmark = pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    seen = []
    monkeypatch.setattr(products, "prefers_onednn", lambda: seen.append(1) or True)
    monkeypatch.setattr(products, "LEAST", 1)
    monkeypatch.setattr(products, "PIECE", 1000)
    yield
    assert seen


@pytest.mark.parametrize(("rows", "inner", "outer"), [(1, 40, 70), (33, 1, 70), (33, 40, 1), (1, 1, 1), (33, 40, 76)])
def test_products_are_fp32_arithmetic_in_any_layout(rows, inner, outer):
    def layouts(height, width):
        return torch.randn(height, width), torch.randn(width, height).T, torch.randn(height, 2 * width)[:, ::2]

    for inputs in (*layouts(rows, inner), torch.randn(1, 1).expand(rows, inner)):
        for weight, by_output in zip(layouts(outer, inner), layouts(rows, outer), strict=True):
            bias, total = torch.randn(outer), torch.ones(outer, inner)
            expected = inputs.double() @ weight.double().T + bias
            assert (products.linear(inputs, weight, bias) - expected).abs().max() < 2e-5
            products.add_product(total, by_output, inputs)
            assert (total - 1 - by_output.double().T @ inputs.double()).abs().max() < 2e-5


@pytest.mark.parametrize(("kind", "lora"), [("phi", 0), ("llama", 1)])
def test_the_gradient_is_the_naive_one_with_trained_and_frozen_weights(model_folder, kind, lora):
    folder, teacher = model_folder(kind), model_folder("gpt2")
    model, learner = model_of(folder, lora=lora), learner_of(folder, lora=lora, teacher=ModelConfig(str(teacher)))
    groups = make_groups(model, 2)
    run_step(learner, groups, kl=0.1)
    expected = naive_step(model, groups, reference=model, teacher=model_of(teacher), kl=0.1)[0]
    assert distance(last_gradient(learner), expected) < 1e-5
