"""A conversation as text: the messages that a model reads, and its replies."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]  # role and content, and whatever else the chat template reads


@dataclass(frozen=True)
class Reply:
    """One turn of the policy, decoded."""

    text: str  # without the stop token; thinking and tool-call markers are kept
    reasoning: str
    final: str  # the text after the thinking; empty if that never closed
    finish_reason: str
    role: str = ""  # who spoke
    prompt_tokens: int = 0
    tokens: int = 0


def as_messages(prompt: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
