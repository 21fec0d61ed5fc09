"""LoRA through peft. The adapter is all that is trained and published, and its version 0 changes no output."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from safetensors.torch import save_file

from offbeat.models.config import LoraConfig, ModelConfig, ModelError

_A, _B = ".lora_A.default.weight", ".lora_B.default.weight"


def is_adapter(name: str) -> bool:
    return name.endswith((_A, _B))


def add_adapters(module: Any, lora: LoraConfig) -> None:
    """Inject adapters in place and freeze everything else."""
    try:
        import peft
    except ImportError as error:
        raise ModelError("model.lora.rank is set, and LoRA needs peft. Run: pip install 'offbeat[peft]'") from error

    layers = _targets(module, lora)
    transposed = not any(isinstance(layer, torch.nn.Linear) for layer in layers.values())  # GPT-2's Conv1D
    config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=list(layers), fan_in_fan_out=transposed)
    with torch.random.fork_rng(devices=[]):
        peft.inject_adapter_in_model(config, module)
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(is_adapter(name))
        if name.endswith(_A):
            parameter.data = _initial(name, parameter.shape)


def merge_adapters(module: Any) -> None:
    """Add each adapter to its layer's weight, and leave a plain transformers model."""
    from peft.tuners.lora import LoraLayer

    for name, layer in list(module.named_modules()):
        if isinstance(layer, LoraLayer):
            layer.merge()
            module.set_submodule(name, layer.get_base_layer())
    del module.peft_config


def adapter_files(model: ModelConfig, tensors: Mapping[str, torch.Tensor], folder: Path | str) -> None:
    """Write published tensors as an adapter folder that peft and vLLM load. This does not need peft."""
    state = {
        f"base_model.model.{name.removesuffix('.default.weight')}.weight": tensor.detach().cpu().contiguous()
        for name, tensor in tensors.items()
    }
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model.name,
        "revision": model.revision,
        "r": model.lora.rank,
        "lora_alpha": model.lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted(name.removesuffix(_A) for name in tensors if name.endswith(_A)),
        "inference_mode": True,
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    save_file(state, Path(folder, "adapter_model.safetensors"), metadata={"format": "pt"})
    Path(folder, "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")


def _targets(module: Any, lora: LoraConfig) -> dict[str, torch.nn.Module]:
    from transformers.pytorch_utils import Conv1D

    # The head is left out because it may be the embedding too, and could then not be merged.
    head = module.get_output_embeddings()
    linear = {
        name: layer
        for name, layer in module.named_modules()
        if isinstance(layer, torch.nn.Linear | Conv1D) and layer is not head
    }
    chosen = {}
    for target in lora.target_modules:
        matches = {name: layer for name, layer in linear.items() if f".{name}".endswith(f".{target}")}
        if not matches:
            offered = ", ".join(sorted({name.rpartition(".")[2] for name in linear}))
            raise ModelError(f"model.lora.target_modules: {target!r} matches no layer. Choose from: {offered}.")
        chosen.update(matches)
    return chosen or linear


def _initial(name: str, shape: torch.Size) -> torch.Tensor:
    """peft's distribution for A, from a bit stream that numpy promises never to change: stored runs depend on it."""
    bits = np.random.PCG64(xxhash.xxh3_64_intdigest(name.encode())).random_raw(math.prod(shape))
    uniform = (bits >> 11) * 2.0**-52 - 1  # in [-1, 1)
    return torch.from_numpy((uniform / math.sqrt(shape[1])).astype(np.float32)).view(shape)
