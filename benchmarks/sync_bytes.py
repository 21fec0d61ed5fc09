"""Bytes per sync over the quickstart, against other ways to send the same versions.

Offbeat's figure is the size of the run's own chain. The others are computed from the versions that the chain rebuilds.
"""

from __future__ import annotations

from pathlib import Path
from statistics import fmean

import numpy as np
import pyarrow as pa

from benchmarks.harness import Options, Sample, Table, sample, train
from offbeat.orchestrator.run_folder import RunFolder
from offbeat.weight_sync.chain import Chain

PARTS = ("1e-5", "1e-6")  # learning rates

_CODINGS = {
    "dense": "Dense bf16",
    "index": "int32 index + bf16 value",
    "xor": "XOR + zstd",
    "offbeat": "Offbeat",
}


def run(options: Options) -> Table:
    rows: list[list[str | float]] = []
    for rate in filter(options.wants, PARTS):
        folder = options.out / f"lr-{rate}"
        taken = sample(options, rate, lambda: _sizes(_trained(folder, rate, options.quick)))  # noqa: B023
        dense, changed = fmean(taken["dense"]), f"{100 * fmean(taken['changed']):.2f}%"
        for key, name in _CODINGS.items():
            sizes = taken[key]
            rows.append([rate, changed, name, fmean(sizes) / 1e6, max(sizes) / 1e6, dense / fmean(sizes)])
    columns = ["Learning rate", "Elements changed", "Coding", "Mean, MB", "Largest, MB", "Times smaller than dense"]
    note = (
        f"Means over all {len(taken['dense'])} syncs of a quickstart run at each constant rate, with no evaluation. "
        "Offbeat's bytes include headers and checksums, and the others' do not. zstd is at level 3, tensor by tensor."
    )
    return Table("Bytes per sync", columns, rows, note)


def _trained(folder: Path, rate: str, quick: bool) -> Path:
    """A finished run that is already in the folder is used as it is."""
    if not (folder / "model").exists():
        shorter = ["run.steps=3"] if quick else []
        constant = [f"learner.lr={rate}", "learner.schedule=constant"]
        train("quickstart", folder, [*constant, "eval.sets={}", "run.checkpoint_every=0", *shorter])
    return folder


def _sizes(folder: Path) -> Sample:
    """For each coding, the bytes of each sync."""
    import torch

    from offbeat.models.loading import load_model, published_parameters
    from offbeat.weight_sync.host_copy import HostCopy

    run = RunFolder.open(folder)
    sync, chain = run.read_recipe().weight_sync, Chain(run.weights)
    weights = HostCopy(published_parameters(load_model(run.source_model(None), sync.dtype, torch.bfloat16)), sync)
    now = [tensor.view(-1).view(torch.int16).numpy() for tensor in weights.tensors.values()]
    before = [patterns.copy() for patterns in now]
    sizes: Sample = {key: [] for key in (*_CODINGS, "changed")}
    compressor = pa.Codec("zstd", 3)
    for link in (link for link in chain.links() if not link.anchor):
        weights.apply(link.version, chain.parts(link))
        changed = xor = 0
        for old, new in zip(before, now, strict=True):
            old ^= new
            changed += int(np.count_nonzero(old))
            xor += len(compressor.compress(old.data))
            old[:] = new
        found = {"dense": link.dense_bytes, "index": 6 * changed, "xor": xor, "offbeat": link.bytes}
        for key, value in {**found, "changed": 2 * changed / link.dense_bytes}.items():
            sizes[key].append(value)
    return sizes
