"""A group's forward and backward pass: plain transformers, and the learner on the attention path that it chooses.

Every repeat has rows of new lengths, as training does, so a kernel that plans for each shape pays for that here.
The optimizer's moments exist only for the last row, which lets the 4B model fit in 78 GiB.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median

import torch

from benchmarks.gpu_check.device import memory, peak_flops, release, reset_peak_memory, seconds
from benchmarks.gpu_check.models import SHAPES, Shape, folder_of, learner_of, plain_model, settings
from benchmarks.gpu_check.part import NotRun, Part
from benchmarks.gpu_check.table import Status
from benchmarks.gpu_check.workload import Workload, choose_attention
from offbeat.learner.attention import PATHS
from offbeat.learner.config import Settings
from offbeat.learner.learner import Learner
from offbeat.learner.trained_model import COMPUTE

_TOKENS = {"cuda": (1024, 4096, 16384), "cpu": (128, 256, 512)}  # distinct, in the group and in the one pass
_REPEATS = 3  # after one that warms up
_BYTES = 18  # a parameter: bf16 weight, and fp32 gradient, master and two moments
_SPARE = 6 * 2**30  # bytes for activations and temporaries


def small(part: Part) -> None:
    Timings(part, SHAPES[part.device]["small"], variants=True).run()


def large(part: Part) -> None:
    Timings(part, SHAPES[part.device]["large"]).run()


def experts(part: Part) -> None:
    Timings(part, SHAPES[part.device]["experts"]).run()


class Timings:
    def __init__(self, part: Part, shape: Shape, variants: bool = False) -> None:
        """With `variants`, also the paths that the probe did not choose, and other settings."""
        self.part, self.shape, self.variants = part, shape, variants
        self.sizes = _TOKENS[part.device]
        torch.backends.cuda.enable_cudnn_sdp(False)  # as the learner has it; plain transformers is faster so, too
        self.peak, self.peak_source = peak_flops(part)
        self.plain_rates: dict[int, float] = {}  # tokens a second by size

    def run(self) -> None:
        part, name = self.part, self.shape.name
        release()
        if part.gpu and (needed := _BYTES * self.shape.parameters + _SPARE) > (free := torch.cuda.mem_get_info()[0]):
            raise NotRun(f"{name} needs {needed / 2**30:.0f} GiB, and the device has {free / 2**30:.0f} free")
        timed = f"one group's forward and backward, activations recomputed, no optimizer; median of {_REPEATS}"
        part.add(name, Status.MEASURED, f"{timed}. Peak: {self.peak_source}")
        with part.attempt(f"{name}, plain transformers"):
            self._time_plain()
        release()
        folder_of(part, self.shape)
        began, learner = time.perf_counter(), learner_of(part, self.shape)
        chosen = learner.policy.attention
        result = f"{time.perf_counter() - began:.0f} s; the probe chose {chosen}"
        part.check(f"{name}, start", chosen == ("flex" if part.gpu else "blocked"), result)
        self._time_learner(learner, f"{chosen}", self.sizes)
        if self.variants:
            self._time_variants(learner)
        with part.attempt(case := f"{name}, first AdamW update"):
            self._time_update(case, learner)

    def _time_variants(self, learner: Learner) -> None:
        part, chosen = self.part, learner.policy.attention
        self._time_learner(learner, f"{chosen}, no recomputation", self.sizes[1:], activation_checkpointing=False)
        self._time_learner(learner, f"{chosen}, no sharing", self.sizes[2:], share_prefixes=False)
        for path in (path for path in PATHS if path != chosen):
            with part.attempt(f"{self.shape.name}, {path}"):
                choose_attention(part, learner, path)
                self._time_learner(learner, path, self.sizes[1:])
        if part.gpu:
            torch.backends.cuda.enable_cudnn_sdp(True)
            self._time_learner(learner, f"{learner.policy.attention}, cuDNN allowed", self.sizes[1:2])
            torch.backends.cuda.enable_cudnn_sdp(False)

    def _time_learner(self, learner: Learner, label: str, sizes: Sequence[int], **keys: bool) -> None:
        for tokens in sizes:
            with self.part.attempt(case := self._case(label, tokens)):
                step = partial(_step, learner, settings(micro_batch_tokens=tokens, **keys))
                self._measure(case, tokens, step, shared=keys.get("share_prefixes", True))

    def _time_plain(self) -> None:
        model = plain_model(self.part, self.shape, COMPUTE[self.part.device])

        def step(workload: Workload) -> float:
            model.zero_grad()
            return seconds(lambda: workload.plain_backward(model))

        for tokens in self.sizes:
            case = self._case("plain transformers", tokens)
            try:
                self.plain_rates[tokens] = self._measure(case, tokens, step, shared=False)
            except torch.OutOfMemoryError:  # no fault of Offbeat's
                self.part.add(case, Status.NOT_RUN, "out of memory")

    def _time_update(self, case: str, learner: Learner) -> None:
        learner.begin(0, settings(share_prefixes=False))
        learner.accumulate([Workload.draw(self.shape, self.sizes[0]).group()])
        release()
        reset_peak_memory()
        metrics: dict[str, float] = {}
        taken = seconds(lambda: metrics.update(learner.update()))
        norm = metrics.get("grad_norm", float("nan"))
        self.part.check(case, norm > 0, f"{taken:.3g} s, {memory()}, gradient norm {norm:.3g}")

    def _case(self, label: str, tokens: int) -> str:
        return f"{self.shape.name}, {label}, {tokens:,} tokens"

    def _measure(self, case: str, tokens: int, step: Callable[[Workload], float], shared: bool) -> float:
        """Add the case's row, and return its tokens a second. `step` gives the seconds that a workload took."""
        warm_up, *workloads = (Workload.draw(self.shape, tokens, seed) for seed in range(1 + _REPEATS))
        step(warm_up)
        reset_peak_memory()
        taken = [(workload, step(workload)) for workload in workloads]
        rate = median(workload.tokens / lasted for workload, lasted in taken)
        share = median(workload.flops(shared) / lasted for workload, lasted in taken) / self.peak
        versus = f", {rate / plain:.2f}x plain" if (plain := self.plain_rates.get(tokens)) else ""
        self.part.add(case, Status.MEASURED, f"{rate:,.0f} tokens/s{versus}, {share:.1%} of peak FLOP/s, {memory()}")
        return rate


def _step(learner: Learner, in_force: Settings, workload: Workload) -> float:
    group = workload.group()
    learner.begin(0, in_force)  # forgets the last one
    return seconds(lambda: learner.accumulate([group]))
