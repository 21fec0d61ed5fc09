"""The models that a recipe names: finding them, and checking that those which must share token ids do."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from actors.specs import ModelSource
from orchestrator.errors import OffbeatError
from rollout.chat import Chat
from rollout.config import RolloutConfig
from weight_sync.config import ModelConfig
from weight_sync.source import fingerprint, model_files, resolve


def model_source(config: ModelConfig, known: dict[str, Any] | None = None) -> ModelSource:
    """`known` is what run.json says of this model."""
    if known and config.revision is None and config.name == known["name"]:
        config = replace(config, revision=known["revision"])  # the hub's newest may no longer be this run's
    folder = resolve(config)
    if not Path(config.name).expanduser().is_dir():
        config = replace(config, revision=folder.name)  # the hub's cache names a snapshot by its commit
    files = {str(path.relative_to(folder)): path.stat().st_size for path in model_files(folder)}
    return ModelSource(config, folder, fingerprint(folder), files)


def open_chat(model: ModelSource, rollout: RolloutConfig) -> Chat:
    return Chat(replace(model.config, name=str(model.folder)), rollout)


def shared_context(key: str, other: ModelSource, policy: Chat, rollout: RolloutConfig) -> int:
    """The longest row that both can read. `other` is given the policy's token ids, so they must mean the same to it."""
    chat = open_chat(other, rollout)
    ours, theirs = policy.tokenizer.get_vocab(), chat.tokenizer.get_vocab()
    if ours != theirs:
        token = min(ours.items() ^ theirs.items(), key=lambda entry: (entry[1], entry[0]))[0]
        raise OffbeatError(
            f"{key}: {other.config.name} has another vocabulary than the policy ({len(theirs):,} tokens against "
            f"{len(ours):,}; {token!r} is {theirs.get(token, 'missing')} there and {ours.get(token, 'missing')} in the "
            "policy). Choose a model with the same tokenizer."
        )
    return min(chat.context_limit, policy.context_limit)
