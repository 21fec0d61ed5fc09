"""The quickstart's workload in TRL's GRPOTrainer. It runs in TRL's own environment: `python trl_grpo.py FOLDER`.

FOLDER holds `job.json`, and gains `steps.jsonl`. At each version in the job's `scored`, the trainer writes its weights
to `weights.safetensors` and waits until that file is gone. The wait is taken off its clock.
"""

from __future__ import annotations

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from safetensors.torch import save_file
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.versus_trl_reward import noise
from recipes.arithmetic import correct


class Clock(TrainerCallback):
    def __init__(self, folder: Path, job: dict[str, Any]) -> None:
        self.folder, self.job = folder, job
        self.zero = job["began"]
        self.line: dict[str, float] = {}

    def now(self) -> float:
        return time.time() - self.zero

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.line = {"start": self.now()}

    def on_step_end(self, args: Any, state: Any, control: Any, *, model: torch.nn.Module, **_: Any) -> None:
        end = self.now()
        with (self.folder / "steps.jsonl").open("a") as file:
            file.write(json.dumps({**self.line, "end": end}) + "\n")
        if state.global_step in self.job["scored"]:
            aside, weights = self.folder / ".weights", self.folder / "weights.safetensors"
            save_file({name: parameter.detach() for name, parameter in model.named_parameters()}, aside)
            aside.rename(weights)
            while weights.exists():
                time.sleep(0.05)
            self.zero += self.now() - end


def main(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    torch.set_num_threads(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count())
    clock, settings = Clock(folder, job), job["settings"]
    size = settings["num_generations"]

    def reward(completions: list[Any], completion_ids: list[list[int]], answer: list[str], **_: Any) -> list[float]:
        texts = [messages[0]["content"] for messages in completions]
        ends = ["stop" if ids[-1] == trainer.processing_class.eos_token_id else "length" for ids in completion_ids]
        scores = list(map(correct, texts, answer, ends) if job["reward"] == "correct" else map(noise, texts))
        clock.line.update(
            generated=clock.now(),
            reward=sum(scores) / len(scores),
            tokens=sum(map(len, completion_ids)),
            equal=sum(len(set(scores[start : start + size])) == 1 for start in range(0, len(scores), size)),
        )
        return scores

    rows = [json.loads(line) for line in Path(job["prompts"]).read_text().splitlines()]
    trainer = GRPOTrainer(
        model=job["model"],
        reward_funcs=reward,
        train_dataset=Dataset.from_list(
            [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]
        ),
        args=GRPOConfig(str(folder / "trainer"), **settings),
        callbacks=[clock],
    )
    trainer.train()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
