"""One run of the quickstart's workload, in Offbeat or in TRL. Both give the same record.

`start` and each of `ends` are seconds since the command began: to the first generation, and to each step's new weights.
`held_out` holds pairs of a version and its reward, up to the first that reaches the target.
"""

from __future__ import annotations

import contextlib
import json
import multiprocessing
import random
import shutil
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from omegaconf import OmegaConf

from benchmarks.harness import ROOT, Sample, execute, peer_python, role_of, train
from recipes import arithmetic

QUICKSTART: Any = OmegaConf.load(ROOT / "recipes" / "quickstart.yaml")
TARGET = 0.5
TRL = ["trl==1.20.0", "transformers==5.27.1"]
MICRO_BATCH = 4  # `versus_trl:trl_settings` shows whether another size is faster on this machine
REWARDS = {"correct": "recipes/arithmetic.py:correct", "noise": "benchmarks/versus_trl_reward.py:noise"}


@dataclass(frozen=True)
class Job:
    folder: Path
    seed: int
    reward: str  # of REWARDS
    steps: int
    least: int  # steps that TRL takes even if it reaches the target sooner
    scored: Sequence[int] = ()  # versions
    lr: float = QUICKSTART.learner.lr

    def prompts(self) -> Path:
        """Both sides read the same prompts in the same order."""
        rows, path = arithmetic.train(), self.folder.parent / f"prompts-{self.seed}.jsonl"
        random.Random(self.seed).shuffle(rows)
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path


def offbeat(job: Job) -> Sample:
    """It runs to its end, with checkpoints and export. Its versions are scored afterwards."""
    overrides = [
        *(f"data.train={job.prompts()}", "data.shuffle=false", f"reward={ROOT / REWARDS[job.reward]}", "eval.sets={}"),
        *(f"run.seed={job.seed}", f"run.steps={job.steps}", f"learner.lr={job.lr}", "learner.schedule=constant"),
        *("rollout.gpus=0", "learner.gpus=0", f"model.name={QUICKSTART.model.name}"),
    ]
    with PeakMemory() as memory:
        run = train("quickstart", job.folder, overrides, watch=memory.follow)
    metrics, chain = run.metrics, job.folder / "weights"
    ends = [(chain / f"{step + 1:08}.delta" / "manifest.json").stat().st_mtime - run.began for step in range(job.steps)]
    held_out = held_out_rewards(chain, job.scored, job.seed)
    for large in ("checkpoints", "model", "weights"):
        shutil.rmtree(job.folder / large)
    size, groups = QUICKSTART.algorithm.group_size, QUICKSTART.algorithm.groups_per_step
    return {
        "start": ends[0] - metrics[0]["time/step"],
        "ends": ends,
        "reward": [line["reward"] for line in metrics],
        "tokens": [line["completions/mean_length"] * size * groups for line in metrics],
        "equal": [line["frac_reward_zero_std"] * groups for line in metrics],
        "held_out": held_out,
        "peak": memory.peak,
        "by_role": memory.by_role,
    }


def trl(job: Job, micro_batch: int = MICRO_BATCH, **changes: Any) -> Sample:
    """It waits, off its clock, while a version is scored, and is stopped at the target. It writes no checkpoint."""
    python, algorithm = peer_python("trl", TRL), QUICKSTART.algorithm
    settings = {
        "use_cpu": True,
        "bf16": False,
        "model_init_kwargs": {"dtype": "float32"},
        "gradient_checkpointing": False,
        "pad_to_multiple_of": None,
        "beta": 0.0,
        "num_generations": algorithm.group_size,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": algorithm.group_size * algorithm.groups_per_step // micro_batch,
        "max_completion_length": QUICKSTART.rollout.max_new_tokens,
        "temperature": QUICKSTART.rollout.temperature,
        "learning_rate": job.lr,
        "lr_scheduler_type": "constant",
        "max_steps": job.steps,
        "seed": job.seed,
        "shuffle_dataset": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        **changes,
    }
    shutil.rmtree(job.folder, ignore_errors=True)
    job.folder.mkdir()
    weights = job.folder / "weights.safetensors"
    held_out: list[tuple[int, float]] = []

    def steps() -> list[dict[str, float]]:
        return [json.loads(line) for line in (job.folder / "steps.jsonl").read_text().splitlines()]

    with PeakMemory() as memory, scoring(job.seed) as score:

        def watch(process: psutil.Process) -> bool:
            memory.follow(process)
            if not weights.exists():
                return False
            version = len(steps())
            if not held_out or held_out[-1][1] < TARGET:
                held_out.append((version, score(weights, version)))
            weights.unlink()
            return held_out[-1][1] >= TARGET and version >= job.least

        given = {"model": QUICKSTART.model.name, "prompts": str(job.prompts()), "reward": job.reward}
        given |= {"scored": list(job.scored), "settings": settings, "began": time.time()}
        (job.folder / "job.json").write_text(json.dumps(given))
        command = [python, ROOT / "benchmarks" / "peers" / "trl_grpo.py", job.folder]
        execute(command, job.folder / "log", env={"HF_HUB_DISABLE_TELEMETRY": "1"}, watch=watch)
    lines = steps()
    return {
        "start": lines[0]["start"],
        "ends": [line["end"] for line in lines],
        **{key: [line[key] for line in lines] for key in ("reward", "tokens", "equal")},
        "generation": [line["generated"] - line["start"] for line in lines],
        "held_out": held_out,
        "peak": memory.peak,
    }


def held_out_rewards(chain: Path, versions: Sequence[int], seed: int) -> list[tuple[int, float]]:
    """Each version with its reward, up to the first that reaches the target."""
    rewards = []
    with scoring(seed) as score:
        for version in versions:
            rewards.append((version, score(chain, version)))
            if rewards[-1][1] >= TARGET:
                break
    return rewards


@contextlib.contextmanager
def scoring(seed: int, screen: bool = True) -> Iterator[Callable[[Path, int], float]]:
    """`Scorer.score`, in a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda weights, version: pool.submit(_score, seed, weights, version, screen).result()


def _score(seed: int, weights: Path, version: int, screen: bool) -> float:
    from benchmarks.versus_trl_scorer import scorer

    evaluator = scorer(QUICKSTART.model.name, QUICKSTART.rollout.max_new_tokens, seed)
    return evaluator.score(weights, version, screen)


class PeakMemory:
    """The greatest total PSS of a process and its descendants, in bytes.

    Reading PSS walks every page, which would slow the run. So RSS is read, ten times a second, and PSS only when RSS
    has passed its record.
    """

    def __init__(self) -> None:
        self.peak = 0
        self.by_role: dict[str, int] = {}  # at the peak
        self._processes: list[psutil.Process] = []
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self) -> PeakMemory:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def follow(self, process: psutil.Process) -> None:
        with contextlib.suppress(psutil.Error):
            self._processes = [process, *process.children(recursive=True)]

    def _watch(self) -> None:
        record = 0
        while not self._done.wait(0.1):
            if (resident := self._read(lambda process: process.memory_info().rss).total()) > 1.01 * record:
                record, shares = resident, self._read(lambda process: process.memory_full_info().pss, role_of)
                if shares.total() > self.peak:
                    self.peak, self.by_role = shares.total(), dict(shares)

    def _read(
        self, read: Callable[[psutil.Process], int], role: Callable[[psutil.Process], str] = lambda _: ""
    ) -> Counter[str]:
        sizes = Counter[str]()
        for index, process in enumerate(self._processes):
            with contextlib.suppress(psutil.Error):
                sizes[role(process) if index else "controller"] += read(process)
        return sizes
