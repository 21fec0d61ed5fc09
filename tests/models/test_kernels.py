"""A fused norm gives what the model's own gives, and one of an unknown form is left alone."""

import copy

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from offbeat.models.kernels import use_gpu_kernels
from tests.tiny import tiny_model


@pytest.fixture(autouse=True)
def cudnn_as_it_was():
    yield
    torch.backends.cuda.enable_cudnn_sdp(True)


class OwnRMSNorm(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.weight, self.eps, self.change = nn.Parameter(torch.ones(8)), 1e-6, change

    def forward(self, states, gate=None):
        normed = self.weight * states * (states.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return self.change(states, normed) if gate is None else normed * gate


@pytest.mark.parametrize("kind", ["qwen3", "gemma3_text", "olmo2"])
def test_fused_norms_give_the_same_logits_and_gradients(tmp_path, kind):
    plain = AutoModelForCausalLM.from_pretrained(tiny_model(tmp_path, kind))
    for name, weight in plain.named_parameters():
        weight.data += 0.3 * torch.randn_like(weight) * ("norm" in name)
    fused = copy.deepcopy(plain)
    use_gpu_kernels(fused)
    norms = [layer for layer in fused.modules() if type(layer).__name__.endswith("RMSNorm")]
    assert norms and all("forward" in vars(layer) for layer in norms)
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    results = []
    for model in plain, fused:
        logits = model(torch.arange(5, 25)[None]).logits
        results.append([logits, *torch.autograd.grad(logits.square().mean(), list(model.parameters()))])
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        lambda states, normed: normed * 2,
        lambda states, normed: normed - normed.mean(-1, keepdim=True),
        lambda states, normed: normed * (states.abs() < 1000),
        lambda states, normed: normed * ((states.square().mean(-1, keepdim=True) + 1e-6) / 1e-5).clamp(max=1),
        lambda states, normed: (normed, states),
    ],
)
def test_a_norm_that_does_more_is_left_alone(change):
    use_gpu_kernels(layer := OwnRMSNorm(change))
    assert "forward" not in vars(layer)


def test_a_call_with_a_gate_or_in_another_type_goes_to_the_norms_own_code():
    use_gpu_kernels(layer := OwnRMSNorm(lambda states, normed: normed))
    states = torch.randn(2, 8)
    assert "forward" in vars(layer) and layer(states).abs().min() > 0
    assert not layer(states, torch.zeros(8)).any() and not layer(states, gate=torch.zeros(8)).any()
    assert layer(states.bfloat16()).dtype == torch.float32
