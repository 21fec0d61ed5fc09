"""An agent with one tool, written with the official `openai` client. It knows nothing of Offbeat.

As a command it reads its task from standard input, prints its reward, and works against any OpenAI-compatible server:

    echo '{"prompt": "What is 347 * 29?", "answer": "10063"}' | python calculator_agent.py
"""

from __future__ import annotations

import json
import re
import sys
from typing import Any

from openai import OpenAI

MULTIPLY: Any = {
    "type": "function",
    "function": {
        "name": "multiply",
        "description": "Multiply two whole numbers.",
        "parameters": {
            "type": "object",
            "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
            "required": ["a", "b"],
        },
    },
}


def multiply(arguments: str) -> str:
    try:
        numbers = json.loads(arguments)
        return str(int(numbers["a"]) * int(numbers["b"]))
    except (KeyError, TypeError, ValueError, OverflowError):
        return "Error: give the whole numbers a and b."


def solve(prompt: str, answer: str, base_url: str | None = None, api_key: str | None = None) -> float:
    messages: list[Any] = [{"role": "user", "content": prompt}]
    with OpenAI(base_url=base_url, api_key=api_key) as client:  # None reads OPENAI_BASE_URL and OPENAI_API_KEY
        while True:
            response = client.chat.completions.create(model="policy", messages=messages, tools=[MULTIPLY], top_p=0.9)
            messages.append(message := response.choices[0].message)
            if not message.tool_calls:
                return float(re.findall(r"\d+", (message.content or "").replace(",", ""))[-1:] == [str(answer)])
            for call in message.tool_calls:
                result = multiply(call.function.arguments) if call.type == "function" else "Error: no such tool."
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


if __name__ == "__main__":
    task = json.load(sys.stdin)
    print(solve(task["prompt"], task["answer"]))
