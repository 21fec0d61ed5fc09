"""Find the source model's files. A model is known by their content, wherever they lie.

A whole copy in the hub's cache is used without asking the hub, so every process of a run gets the same files, and
none needs the network after the first download.
"""

from __future__ import annotations

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xxhash

from offbeat.models.config import ModelConfig, ModelError

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # best first; either may be sharded, with an index
_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "tekken.json", "*.model", "*.tiktoken")
_SETTINGS = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "*processor_config.json",
)
_CODE = "*.py"


@dataclass(frozen=True)
class ModelSource:
    """The source model, and how a node can tell that it has the same one."""

    config: ModelConfig
    folder: Path  # on the controller's node
    fingerprint: str
    files: dict[str, int]  # name -> bytes

    @property
    def local(self) -> ModelConfig:
        """The config that loads it from `folder`."""
        return replace(self.config, name=str(self.folder))


def model_source(config: ModelConfig, known: dict[str, Any] | None = None) -> ModelSource:
    """`known` is what run.json says of this model."""
    if known and config.revision is None and config.name == known["name"]:
        config = replace(config, revision=known["revision"])  # the hub's newest may no longer be this run's
    folder = resolve(config)
    if not Path(config.name).expanduser().is_dir():
        config = replace(config, revision=folder.name)  # the hub's cache names a snapshot by its commit
    files = {str(path.relative_to(folder)): path.stat().st_size for path in model_files(folder)}
    return ModelSource(config, folder, fingerprint(folder), files)


def resolve(model: ModelConfig) -> Path:
    """A local folder with the model's config, tokenizer and weights. A hub model is downloaded if need be."""
    folder = Path(model.name).expanduser()
    if folder.is_file():
        raise ModelError(f"model.name: {folder} is a file. Name the folder that holds config.json.")
    if not folder.is_dir():
        if model.name.startswith(("/", ".", "~")) or model.name.count("/") > 1:
            raise ModelError(f"model.name: there is no folder {folder}. Name a model's folder or a hub model.")
        folder = _cached(model) or _download(model)
    model_files(folder)
    return folder.absolute()


def model_files(folder: Path | str) -> list[Path]:
    """The files that make the model, its weights in one format only. Raises if one that is needed is not there."""
    return sorted([*companion_files(folder), *weight_files(folder)])


def companion_files(folder: Path | str) -> list[Path]:
    """All but the weights: config, tokenizer, chat template, generation settings and the model's own code."""
    folder = Path(folder)
    if not (folder / "config.json").is_file():
        adapter = (folder / "adapter_config.json").is_file()
        remedy = "It is a LoRA adapter: merge it first." if adapter else "Name a folder that save_pretrained wrote."
        raise ModelError(f"model.name: {folder} has no config.json. {remedy}")
    settings = [read_settings(folder / name) for name in ("config.json", "tokenizer_config.json")]
    if not _matching(folder, *_VOCABULARIES):
        raise ModelError(f"model.name: {folder} has no tokenizer. Save one there with tokenizer.save_pretrained.")
    code = [_CODE] if any("auto_map" in fields for fields in settings) else []
    return _matching(folder, *_SETTINGS, *_VOCABULARIES, *code)


def weight_files(folder: Path | str) -> list[Path]:
    """The weights that transformers would load, with their index if they are sharded."""
    folder = Path(folder)
    for name in _WEIGHTS:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            names = read_settings(index).get("weight_map")
            if not names or not isinstance(names, dict):
                raise ModelError(f"model.name: {index} has no weight_map. Copy or download the model again.")
            shards = sorted({folder / str(shard) for shard in names.values()})
            if missing := [shard.name for shard in shards if not shard.is_file()]:
                raise ModelError(f"model.name: {folder} lacks {missing[0]}. Copy or download the model again.")
            return [index, *shards]
    raise ModelError(f"model.name: {folder} has no weights ({' or '.join(_WEIGHTS)}). Save the model there.")


def fingerprint(folder: Path | str) -> str:
    """A digest of the names and every byte of the model's files."""
    files = model_files(folder)
    with ThreadPoolExecutor(8) as pool:
        digests = list(pool.map(_digest, files))
    listing = "".join(f"{digest} {path.relative_to(folder)}\n" for digest, path in zip(digests, files, strict=True))
    return xxhash.xxh3_128_hexdigest(listing.encode())


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


def _matching(folder: Path, *patterns: str) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def read_settings(path: Path) -> dict[str, Any]:
    """One of a model's JSON files, empty if there is none. Reading it needs no model code."""
    try:
        fields = json.loads(path.read_bytes()) if path.is_file() else {}
    except (OSError, ValueError) as error:
        raise ModelError(f"model.name: cannot read {path} ({error}). Copy or download the model again.") from error
    if not isinstance(fields, dict):
        raise ModelError(f"model.name: {path} is not a JSON object. Copy or download the model again.")
    return fields


def _cached(model: ModelConfig) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(model.name, "config.json", revision=model.revision)
        if isinstance(config, str) and model_files(Path(config).parent):
            return Path(config).parent
    except (ModelError, ValueError):
        pass  # part of a copy, or no hub name at all: the download completes it or says what is wrong
    return None


def _download(model: ModelConfig) -> Path:
    from huggingface_hub import HfApi, errors, snapshot_download

    try:
        info = HfApi().model_info(model.name, revision=model.revision, timeout=30)
        names = [file.rfilename for file in info.siblings or []]
        small = [name for name in names if _is_any(name, *_SETTINGS, *_VOCABULARIES, _CODE)]
        formats = [[name for name in names if _is_any(name, kind.replace(".", "*.") + "*")] for kind in _WEIGHTS]
        weights = next(filter(None, formats), None)
        if not weights or "config.json" not in small:
            raise ModelError(f"model.name: {model.name} has no config.json with transformers weights on the hub.")
        # Weights come last, so that a copy that has them has everything.
        snapshot_download(model.name, revision=model.revision, allow_patterns=small)
        return Path(snapshot_download(model.name, revision=model.revision, allow_patterns=weights))
    except ModelError:
        raise
    except errors.GatedRepoError as error:
        raise ModelError(f"model.name: {model.name} is gated. Accept its terms, then run `hf auth login`.") from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"model.revision: {model.name} has no revision {model.revision!r} on the hub.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ModelError(
            f"model.name: {model.name!r} is neither a folder nor a model on the hub. Check the spelling; for a private"
            " model, run `hf auth login`."
        ) from error
    except Exception as error:  # the hub's client lets its HTTP library's own errors through
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ModelError(
            f"model.name: {model.name!r} is not a folder, is not in the hub's cache, and could not be downloaded"
            f" ({cause}). Check the name, the network and the free disk space, or name a local folder."
        ) from error


def _is_any(name: str, *patterns: str) -> bool:
    return any(Path("/", name).match(f"/{pattern}") for pattern in patterns)
