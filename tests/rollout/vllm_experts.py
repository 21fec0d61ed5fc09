"""Plain torch in place of the kernel for experts, which the CPU build of vLLM lacks. Only vLLM's workers import this.

It reads the weights as the loader leaves them, like vLLM's Triton kernels.
"""

import torch
from vllm.model_executor.layers.fused_moe.experts import cpu_moe


def plain_experts(output, hidden, gate_up, down, gate_up_bias, down_bias, shares, chosen, activation, *_):
    assert activation == "silu" and gate_up_bias is None and down_bias is None
    gate, up = torch.einsum("th,eih->tei", hidden, gate_up).chunk(2, -1)
    each = torch.einsum("tei,ehi->teh", torch.nn.functional.silu(gate) * up, down)
    output.copy_((torch.take_along_dim(each, chosen.long()[..., None], 1) * shares[..., None]).sum(1))


def install():
    cpu_moe.cpu_prepack_moe_weight = lambda weight, isa: weight
    cpu_moe.cpu_fused_moe = plain_experts
