"""On-policy distillation with no reward: held-out KL to the teacher, before and after.

The KL is measured with plain transformers, on the source model and on the folder that the run exports.
"""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from benchmarks.harness import ROOT, Options, Sample, Table, sample, spread, train
from recipes.arithmetic import held_out

STUDENT, TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
STEPS, PROMPTS, NEW_TOKENS = 20, 48, 16
RECIPE = {
    "model": {"name": STUDENT},
    "teacher": {"name": TEACHER},
    "data": {"train": f"{ROOT}/recipes/arithmetic.py:train"},
    "algorithm": {"group_size": 4, "groups_per_step": 4},
    "rollout": {"max_new_tokens": NEW_TOKENS},
    "learner": {"lr": 3e-5},
    "run": {"checkpoint_every": 0},
}


def run(options: Options) -> Table:
    steps, prompts = (1, 2) if options.quick else (STEPS, PROMPTS)
    recipe = options.out / "recipe.yaml"
    recipe.write_text(json.dumps(RECIPE))

    def take(seed: int) -> Sample:
        trained = train(recipe, options.out / f"run-{seed}", [f"run.steps={steps}", f"run.seed={seed}"])
        logged = {"logged": [line["teacher/kl"] for line in trained.metrics]}
        return measure(trained.folder / "model", prompts, seed) | logged

    taken = [sample(options, f"seed/{seed}", partial(take, seed)) for seed in range(options.times(1))]
    rows = {
        "KL a token, along each model's own replies": "own",
        "Its standard error over prompts": "error",
        "KL a token, along the untrained student's replies": "fixed",
        "Tokens in a reply": "length",
    }
    return Table(
        "Held-out KL(student ‖ teacher), in nats",
        ["", "Before", f"After {steps} steps"],
        [[label, spread(taken, f"{key}/before"), spread(taken, f"{key}/after")] for label, key in rows.items()],
        f"{TEACHER} teaches {STUDENT} on the quickstart's prompts. One reply of up to {NEW_TOKENS} tokens is sampled "
        f"at temperature 1 for each of {prompts} held-out prompts. At each of its tokens, the KL is summed over the "
        "whole vocabulary.",
    )


@torch.no_grad()
def measure(exported: Path, prompts: int, seed: int) -> Sample:
    tokenizer = AutoTokenizer.from_pretrained(STUDENT, padding_side="left")
    chats = [[{"role": "user", "content": row["prompt"]}] for row in held_out()[:prompts]]
    asked = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    teacher, before, after = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in (TEACHER, STUDENT, exported)
    )
    stop, found = tokenizer.eos_token_id, {}
    for when, student in ("before", before), ("after", after):
        torch.manual_seed(seed)
        student.generation_config = GenerationConfig(do_sample=True, top_k=0, eos_token_id=stop, pad_token_id=stop)
        tokens = student.generate(**asked, max_new_tokens=NEW_TOKENS)
        stops = (tokens[:, asked["input_ids"].shape[1] :] == stop).long()
        sampled = stops.cumsum(1) - stops == 0  # up to and with the first stop
        along = partial(_distributions, tokens=tokens, prompt_mask=asked["attention_mask"])
        wanted, lengths = along(teacher), sampled.sum(1)
        sums = _kl(along(student), wanted, sampled)
        mean = sums.sum() / lengths.sum()
        found[f"own/{when}"], found[f"length/{when}"] = mean, lengths.float().mean()
        found[f"error/{when}"] = (sums - mean * lengths).std() * prompts**0.5 / lengths.sum()
        if student is before:
            found["fixed/before"], found["fixed/after"] = mean, _kl(along(after), wanted, sampled).sum() / lengths.sum()
    return {key: float(value) for key, value in found.items()}


def _distributions(model: Any, tokens: Tensor, prompt_mask: Tensor) -> Tensor:
    """[prompts, reply tokens, vocabulary]: log-probabilities at each place of the replies."""
    new = tokens.shape[1] - prompt_mask.shape[1]
    mask = torch.nn.functional.pad(prompt_mask, (0, new - 1), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    output = model(tokens[:, :-1], attention_mask=mask, position_ids=positions, logits_to_keep=new, use_cache=False)
    return output.logits.log_softmax(-1)


def _kl(student: Tensor, teacher: Tensor, sampled: Tensor) -> Tensor:
    """Summed over each reply."""
    return ((student.exp() * (student - teacher)).sum(-1) * sampled).sum(1)
