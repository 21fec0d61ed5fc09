"""Random models of real shapes. Each is made on the device once, and saved for the parts that follow."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu_check.device import release
from benchmarks.gpu_check.part import Part
from offbeat.learner.config import LearnerConfig, LossConfig, Settings
from offbeat.learner.learner import Learner
from offbeat.models.config import ModelConfig
from offbeat.weight_sync.config import WeightSyncConfig

SYNC = WeightSyncConfig()


@dataclass(frozen=True)
class Shape:
    """A Qwen3 with tied embeddings."""

    name: str
    layers: int
    hidden: int
    feed_forward: int  # of one expert, where there are experts
    heads: int
    kv_heads: int = 8
    head_size: int = 128
    vocabulary: int = 151936
    experts: int = 0
    chosen: int = 1  # experts for each token

    def config(self) -> Any:
        mixture = {"num_experts": self.experts, "num_experts_per_tok": self.chosen, "norm_topk_prob": True}
        return AutoConfig.for_model(
            "qwen3_moe" if self.experts else "qwen3",
            num_hidden_layers=self.layers,
            hidden_size=self.hidden,
            intermediate_size=self.feed_forward,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            head_dim=self.head_size,
            vocab_size=self.vocabulary,
            tie_word_embeddings=True,
            max_position_embeddings=40960,
            rope_parameters={"rope_type": "default", "rope_theta": 1e6},
            **(mixture | {"moe_intermediate_size": self.feed_forward} if self.experts else {}),
        )

    @property
    def parameters(self) -> int:
        """Without the norms."""
        return self._in_layers(self.experts or 1) + self.vocabulary * self.hidden

    def flops(self, tokens: int, pairs: int, scored: int) -> int:
        """Of a forward and a backward pass, with no recomputation. `pairs` are of a query and a key that it sees."""
        products = tokens * self._in_layers(self.chosen) + scored * self.vocabulary * self.hidden
        return 6 * (products + pairs * self.layers * 2 * self.heads * self.head_size)

    def _in_layers(self, experts: int) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        return self.layers * self.hidden * (attention + 3 * experts * self.feed_forward + self.experts)


TINY = Shape("tiny", 2, 128, 128, 4, 2, 32, 64)
# By device. `shallow` keeps a checkpoint small.
SHAPES = {
    "cuda": {
        "small": Shape("Qwen3 0.6B", 28, 1024, 3072, 16),
        "large": Shape("Qwen3 4B", 36, 2560, 9728, 32),
        "experts": Shape("MoE 0.8B (4 of 32 experts)", 12, 1024, 512, 16, experts=32, chosen=4),
        "shallow": Shape("Qwen3 0.6B cut to 4 layers", 4, 1024, 3072, 16),
    },
    "cpu": {
        "small": TINY,
        "large": Shape("tiny, wider", 2, 160, 256, 8, 2, 32, 64),
        "experts": Shape("tiny MoE", 2, 128, 32, 4, 2, 32, 64, experts=8, chosen=4),
        "shallow": TINY,
    },
}


def folder_of(part: Part, shape: Shape) -> Path:
    """Parts that run side by side must not ask for the same shape."""
    folder = Path(part.scratch) / shape.name
    if not (folder / "tokenizer.json").exists():  # written last
        torch.manual_seed(0)
        with torch.device(part.device):
            model = AutoModelForCausalLM.from_config(shape.config(), dtype=torch.bfloat16)
        model.save_pretrained(folder)
        del model
        release()
        Tokenizer(WordLevel({"<unk>": 0}, unk_token="<unk>")).save(str(folder / "tokenizer.json"))  # never read
    return folder


def settings(**keys: Any) -> Settings:
    """With no correction, the first update's loss is the plain policy gradient's, whatever the sampler's scores."""
    return Settings(LearnerConfig(**{"activation_checkpointing": True, **keys}), LossConfig(correction="none"), 100, 1)


def learner_of(part: Part, shape: Shape, **options: Any) -> Learner:
    return Learner(ModelConfig(str(folder_of(part, shape))), SYNC, settings(), device=part.device, **options)


def plain_model(part: Part, shape: Shape, dtype: torch.dtype, **options: Any) -> Any:
    """By transformers alone. It recomputes activations, as the learner does."""
    model = AutoModelForCausalLM.from_pretrained(folder_of(part, shape), dtype=dtype, **options)
    model.gradient_checkpointing_enable()
    return model.to(part.device).train()
