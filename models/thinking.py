"""A reply's thinking, and what follows it. Thinking that never closed leaves no final text."""

from __future__ import annotations

MARKERS = (
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
)


def split_thinking(text: str, opened: bool = False) -> tuple[str, str]:
    """(reasoning, final). `opened` says that the prompt itself ended inside the thinking.

    A reply with no thinking is its own final text, unchanged. The final text keeps its indentation, as it may be code.
    """
    closings = [(text.find(closing), opening, closing) for opening, closing in MARKERS if closing in text]
    if closings:
        _, opening, closing = min(closings)
        reasoning, _, final = text.partition(closing)
        reasoning = reasoning.replace(opening, "", 1).strip()
        if final.lstrip().startswith(opening):
            more, final = _reopened(final, opening, closing)
            reasoning = f"{reasoning}\n{more}".strip()
        return reasoning, final.lstrip("\r\n")
    for opening, _ in MARKERS:
        if text.lstrip().startswith(opening):
            return text.replace(opening, "", 1).strip(), ""
    return (text.strip(), "") if opened else ("", text)


def _reopened(text: str, opening: str, closing: str) -> tuple[str, str]:
    thoughts = []
    while text.lstrip().startswith(opening):
        thought, _, text = text.replace(opening, "", 1).partition(closing)
        thoughts.append(thought.strip())
    return "\n".join(thoughts), text
