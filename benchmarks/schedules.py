"""Timed runs of the long-tail workload, for the benchmarks that compare schedules and layouts.

The model is a real one with random weights, made as wide as gives a learner step of about half a second on one core.
"""

from __future__ import annotations

import contextlib
import functools
import json
import random
import shutil
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

import numpy as np
import psutil
import pyarrow.parquet as pq
import xxhash

from benchmarks import long_tail_env
from benchmarks.harness import BenchmarkError, Options, Sample, role_of, sample, train
from benchmarks.long_tail_env import MOST_TOKENS, Draw
from offbeat.analysis.plan import WARM_UP
from offbeat.orchestrator.recorder import read_lines

STEP_SECONDS = 0.5
GROUPS, GROUP_SIZE, PROMPT_TOKENS = 4, 8, 16
_LAYERS, _HIDDEN = 4, 256


@dataclass(frozen=True)
class Workload:
    folder: Path
    step_seconds: float  # T: one learner step with a core to itself
    parameters: int

    def __str__(self) -> str:
        return (
            f"The model is a Llama with {self.parameters / 1e6:.1f} million random parameters, whose learner step T "
            f"takes {self.step_seconds:.3f} s with one core to itself."
        )

    def prompts(self, tokens: int) -> Path:
        path, chance = self.folder / f"prompts-{tokens}.jsonl", random.Random(0)
        rows = ("".join(chance.choices("abcdefghijklmnopqrstuvwxyz", k=tokens - 3)) for _ in range(1000))
        path.write_text("".join(json.dumps({"prompt": row}) + "\n" for row in rows))  # the template adds three tokens
        return path

    def wider(self, width: int) -> Path:
        """The model with an MLP of this width."""
        if not (folder := self.folder / f"model-{width}").exists():
            _save_model(folder, width)
        return folder

    def run(self, folder: Path, steps: int, seed: int, overrides: Sequence[str] = ()) -> Sample:
        """Train, and measure all steps but the first five."""
        tickets, recipe = folder.with_name(f"{folder.name}.tickets"), folder.with_name(f"{folder.name}.yaml")
        shutil.rmtree(tickets, ignore_errors=True)
        tickets.mkdir(parents=True)
        options = {"tickets": str(tickets), "step_seconds": self.step_seconds}
        tree = {
            "model": str(self.folder / "model"),
            "data": str(self.prompts(PROMPT_TOKENS)),
            "env": {"name": f"{long_tail_env.__file__}:LongTail", "options": options},
            "algorithm": {"groups_per_step": GROUPS, "group_size": GROUP_SIZE, "max_staleness": 4},
            "rollout": {
                "engine": "embedded",
                "max_new_tokens": MOST_TOKENS,
                "concurrency": 64,
                "threads": 1,
                "gpus": 0,
            },
            "learner": {"threads": 1, "gpus": 0},
            "run": {"steps": steps, "seed": seed, "checkpoint_every": 0},
            "cluster": {"dashboard": False},
        }
        recipe.write_text(json.dumps(tree))
        meter = _Meter(folder, steps)
        metrics = train(recipe, folder, overrides, watch=meter).metrics[WARM_UP:]
        shutil.rmtree(tickets)
        for heavy in ("weights", "checkpoints", "model"):
            shutil.rmtree(folder / heavy)
        if any(line["episodes/unscored"] or line["frac_reward_zero_std"] for line in metrics):
            raise BenchmarkError(f"{folder}: an episode was unscored or a group skipped, so the work differs.")
        means = {"seconds": "time/step", "lag": "lag/mean", "sync_bytes": "sync/bytes", "computed": "learner/tokens"}
        return {
            **{name: fmean(line[key] for line in metrics) for name, key in means.items()},
            "busy": _learner_busy(folder),
            "cpu": meter.per_step,
            "lengths": _lengths_digest(folder),
        }


def workload(options: Options) -> Workload:
    """One model for all the benchmarks that share an output folder."""
    folder = options.out.parent / "long_tail_model"
    folder.mkdir(exist_ok=True)
    return Workload(folder, **sample(Options(folder), "model", functools.partial(_size_model, folder / "model")))


def require_same_work(*sides: Sequence[Sample]) -> None:
    if any(len({each["lengths"] for each in alike}) > 1 for alike in zip(*sides, strict=True)):
        raise BenchmarkError("The two sides sampled turns of different lengths, so their times cannot be compared.")


def _lengths_digest(run: Path) -> str:
    rows = pq.read_table(run / "experience", columns=["group_id", "turns"]).to_pylist()
    lengths = sorted((row["group_id"], [turn["tokens"] for turn in row["turns"]]) for row in rows)
    return xxhash.xxh64_hexdigest(json.dumps(lengths).encode())


def _learner_busy(run: Path) -> float:
    """The share of the counted steps that the learner spent on gradients, updates and deltas."""
    lines = [line for line in read_lines(run / "timeline.jsonl") if line["actor"] == "learner-0"]
    work = [line for line in lines if line["activity"] in ("train", "update", "publish")]
    published = [line for line in work if line["activity"] == "publish"]
    ends = sorted({line["end"] for line in published} - {line["start"] for line in published})  # some are in pieces
    start, end = ends[WARM_UP - 1], ends[-1]
    return sum(line["end"] - line["start"] for line in work if start <= line["start"] < end) / (end - start)


class _Meter:
    """CPU seconds a step for each kind of process, between two looks during the counted steps."""

    def __init__(self, run: Path, steps: int) -> None:
        self._metrics, self._marks = run / "metrics.jsonl", [WARM_UP, steps - 4]
        self._looks: list[tuple[float, defaultdict[str, float]]] = []

    def __call__(self, controller: psutil.Process) -> None:
        steps = self._metrics.read_bytes().count(b"\n") if self._metrics.exists() else 0
        if len(self._looks) < 2 and steps >= self._marks[len(self._looks)]:
            used: defaultdict[str, float] = defaultdict(float)
            for process in [controller, *controller.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    role = "controller" if process == controller else role_of(process)
                    used[role] += sum(process.cpu_times()[:2])
            self._looks.append((time.monotonic(), used))

    @property
    def per_step(self) -> dict[str, float]:
        if len(self._looks) < 2:
            return {}
        (began, before), (ended, after) = self._looks
        step = fmean(line["time/step"] for line in list(read_lines(self._metrics))[WARM_UP:])
        return {role: (after[role] - before[role]) / (ended - began) * step for role in after}


def _size_model(folder: Path) -> Sample:
    width = 1024
    for _ in range(4):
        parameters = _save_model(folder, width)
        seconds = _time_learner(folder)
        if abs(seconds / STEP_SECONDS - 1) < 0.06:
            break
        fixed = 2 * _HIDDEN  # about what attention costs, as a width of the MLP
        width = max(round(((width + fixed) * STEP_SECONDS / seconds - fixed) / 64), 1) * 64
    return {"step_seconds": seconds, "parameters": parameters}


def _save_model(folder: Path, width: int) -> int:
    """It never samples a special token, so that the environment alone decides how long a turn is."""
    from safetensors.torch import load_file, save_file

    from tests.tiny import SPECIAL, tiny_model

    sizes = {"hidden_size": _HIDDEN, "intermediate_size": width, "num_hidden_layers": _LAYERS, "head_dim": 64}
    tiny_model(folder, **sizes, max_position_embeddings=1024, initializer_range=0.02, tie_word_embeddings=False)
    weights = load_file(folder / "model.safetensors")
    # The first feature is large and positive at every position, and counts only against the special tokens.
    weights["model.embed_tokens.weight"][:, 0] = 2.0
    weights["lm_head.weight"][:, 0] = 0.0
    weights["lm_head.weight"][: len(SPECIAL), 0] = -20.0
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return sum(weight.numel() for weight in weights.values())


def _time_learner(folder: Path) -> float:
    """The real learner on one thread, given a step's groups one by one: gradient, update and delta."""
    import torch

    from offbeat.experience.records import Episode, Group, Outcome, Prompt, Segment
    from offbeat.learner.config import LearnerConfig, LossConfig, Settings
    from offbeat.learner.learner import Learner
    from offbeat.models.config import ModelConfig
    from offbeat.weight_sync.config import WeightSyncConfig

    def group(seed: int) -> Group:
        chance, episodes = np.random.default_rng(seed), []
        prompt, between = chance.integers(10, 40, PROMPT_TOKENS), [False] * (len(long_tail_env.OBSERVATION) + 4)
        for member in range(GROUP_SIZE):
            replies = [flag for length in Draw.of(seed, member).lengths for flag in [*between, *[True] * length]]
            mask = np.array([False] * PROMPT_TOKENS + replies[len(between) :])
            tokens = np.concatenate([prompt, chance.integers(10, 40, len(mask) - PROMPT_TOKENS)]).astype(np.int32)
            ones = mask.astype(np.float32)
            segment = Segment(tokens, -4 * ones, mask.astype(np.int32) - 1, mask, (-1) ** member * ones)
            episodes.append(Episode(member, [segment], Outcome("length", 0.0)))
        return Group(seed, Prompt("train", 0, seed), 0, 1.0, episodes)

    torch.set_num_threads(1)
    settings, times = Settings(LearnerConfig(), LossConfig(), 100, MOST_TOKENS), []
    learner = Learner(ModelConfig(str(folder)), WeightSyncConfig(), settings)
    for step in range(7):
        groups, began = [group(step * GROUPS + index) for index in range(GROUPS)], time.perf_counter()
        learner.begin(step, settings)
        for each in groups:
            learner.accumulate([each])
        learner.update()
        list(learner.publish())
        times.append(time.perf_counter() - began)
    learner.close()
    return median(times[2:])
