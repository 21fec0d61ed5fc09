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
        thought, _, final = text.partition(closing)
        thoughts = [thought.replace(opening, "", 1)]
        while final.lstrip().startswith(opening):
            thought, _, final = final.replace(opening, "", 1).partition(closing)
            thoughts.append(thought)
        return "\n".join(map(str.strip, thoughts)).strip(), final.lstrip("\r\n")
    for opening, _ in MARKERS:
        if text.lstrip().startswith(opening):
            return text.replace(opening, "", 1).strip(), ""
    return (text.strip(), "") if opened else ("", text)
