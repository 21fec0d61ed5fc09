"""Finding the source model on this node, which may share no disk with the controller and may not reach the hub."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from actors.specs import ModelSource
from weight_sync.config import ModelConfig, WeightsError
from weight_sync.source import fingerprint, resolve

_PIECE = 64 << 20  # bytes


async def local_model(source: ModelSource, store: Any) -> ModelConfig:
    """The same path, else the hub or its cache, else a copy from the store: the first whose content is the run's."""
    copy = Path(tempfile.gettempdir(), f"offbeat-models-{os.getuid()}", source.fingerprint)
    candidates = [replace(source.config, name=str(folder)) for folder in (source.folder, copy)]
    for config in [*candidates, source.config]:
        if folder := await asyncio.to_thread(_matching, config, source.fingerprint):
            return replace(source.config, name=str(folder))
    await _fetch(source, store, copy)
    if not await asyncio.to_thread(_matching, candidates[1], source.fingerprint):
        shutil.rmtree(copy)
        raise WeightsError(f"model.name: {source.folder} has changed since the run began. Put the model back.")
    return candidates[1]


def _matching(config: ModelConfig, wanted: str) -> Path | None:
    with contextlib.suppress(WeightsError):
        if fingerprint(folder := resolve(config)) == wanted:
            return folder
    return None


async def _fetch(source: ModelSource, store: Any, copy: Path) -> None:
    copy.parent.mkdir(mode=0o700, exist_ok=True)
    aside = Path(tempfile.mkdtemp(dir=copy.parent))
    try:
        for name, size in source.files.items():
            (aside / name).parent.mkdir(exist_ok=True)
            with (aside / name).open("wb") as file:
                for offset in range(0, size, _PIECE):
                    file.write(await store.model_bytes.remote(name, offset, _PIECE))
        with contextlib.suppress(OSError):  # another worker on this node was quicker
            aside.rename(copy)
    except OSError as error:
        raise WeightsError(
            f"model.name: {source.folder} cannot be copied to this node ({error}). Put the model where the store's "
            "node sees it, or name it by its hub name."
        ) from None
    finally:
        shutil.rmtree(aside, ignore_errors=True)
