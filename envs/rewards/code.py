"""The `code` reward: 1 if the reply's Python passes every test of its row, in the sandbox.

Whatever the program does (fail, exit, loop, print too much) scores 0. Only a failure of the sandbox is unscored.
"""

from __future__ import annotations

import ast
import asyncio
import contextlib
import json
import re
import textwrap
from collections.abc import Collection
from typing import Any

from envs.config import EnvConfig
from envs.pool import Pool
from envs.protocol import Attempt, TaskError
from envs.rewards.base import Reward, Values, option
from envs.sandbox import Result, Sandbox

TEST_COLUMNS = ("tests", "test", "test_list")
_FENCE = re.compile(r"^[ \t]*```[ \t]*([\w+#-]*)[ \t\r]*$|^[^`\n]*```(python3?|py)[ \t\r]*$", re.MULTILINE)


def extract_code(text: str, entry: str = "") -> str:
    """The last fenced Python block that defines `entry`, or else anything, or else the last; unfenced, the text."""
    blocks = []
    fences = _FENCE.finditer(text)
    for opening in fences:
        closing = next(fences, None)
        block = text[opening.end() + 1 : closing.start() if closing else len(text)].rstrip().removesuffix("```")
        if (opening[1] or opening[2] or "python").lower() in ("python", "python3", "py") and block.strip():
            blocks.append(textwrap.dedent(block) if opening[0][0] in " \t" else block)
    for pattern in (rf"^def {re.escape(entry)}\(", r"^(?:def|class) |input\(|stdin", ""):
        if found := [block for block in blocks if re.search(pattern, block, re.MULTILINE)]:
            return found[-1]
    return text.partition("```")[0]


def _pieces(code: str, entry: str, stub: Any) -> list[str]:
    """With HumanEval's columns, the reply is either the body of the prompt's function or the whole function."""
    defines = re.compile(rf"^def {re.escape(entry)}\(", re.MULTILINE)
    if not (entry and isinstance(stub, str) and defines.search(stub)):
        return [code]
    body = code if code.lstrip("\r\n")[:1] in " \t" else textwrap.indent(code, "    ")
    if not defines.search(code):
        return [f"{stub}\n{body}"]
    try:
        ast.parse(stub)
    except (SyntaxError, ValueError):
        return [code]
    return [stub, code]  # the prompt has imports, and functions that the tests use


class Code(Reward):
    def __init__(self, timeout: float = 10.0, memory_mb: int = 1024, tests_key: str = "") -> None:
        self.timeout = option("timeout", timeout, float, 0.001)
        self.memory_mb = option("memory_mb", memory_mb, int, 64)
        self.columns = (tests_key,) if option("tests_key", tests_key, str) else TEST_COLUMNS
        self._slots: asyncio.Semaphore | None = None

    def _sandbox(self, env: EnvConfig) -> Sandbox:
        return Sandbox(env.sandbox != "unsafe", self.timeout, self.memory_mb)

    def check(self, env: EnvConfig, source: str, columns: Collection[str]) -> None:
        if not set(self.columns) & set(columns):
            raise TaskError(
                f"reward code: {source} has no column {' or '.join(self.columns)} (found: {', '.join(columns)}). "
                "Set the reward's options.tests_key."
            )
        self._sandbox(env).check("reward code")

    async def score(self, attempt: Attempt, pool: Pool, env: EnvConfig) -> Values:
        columns = attempt.row.columns
        entry = str(columns.get("entry_point") or "")
        tests = self._tests(attempt, entry)
        code = extract_code(attempt.reply.final, entry)
        if not code.strip():
            return {"score": 0.0, "timeout": 0.0}
        self._slots = self._slots or asyncio.Semaphore(env.processes)
        sandbox = self._sandbox(env)
        async with self._slots:
            if isinstance(tests, str):
                result = await sandbox.run(_pieces(code, entry, columns.get("prompt")), tests, entry)
            else:
                result = await _run_cases(sandbox, code, tests)
        return {"score": float(result.ending == "passed"), "timeout": float(result.ending == "timeout")}

    def _tests(self, attempt: Attempt, entry: str) -> str | list[dict[str, Any]]:
        """Python source, or cases of input and output. Tests that could not fail are an error, not a pass."""
        columns = attempt.row.columns
        tests = next((columns[key] for key in self.columns if columns.get(key)), None)
        if isinstance(tests, str) and tests.lstrip().startswith("["):  # a list, from a table of text
            with contextlib.suppress(ValueError):
                tests = json.loads(tests)
        if tests and isinstance(tests, list):
            if all(isinstance(case, dict) and {"input", "output"} <= case.keys() for case in tests):
                return tests
            if all(isinstance(line, str) for line in tests):
                tests = "\n".join(tests)
        place = f"a row of {attempt.source}"
        if not isinstance(tests, str) or not tests.strip():
            raise TaskError(f"{place} has no usable tests. Give Python source, or a list of {{input, output}}.")
        try:
            tree = ast.parse(tests)
        except (SyntaxError, ValueError) as error:
            raise TaskError(f"the tests of {place} are not Python ({error}). Correct them.") from None
        for name in _uncalled(tree):
            if name == "check" and not entry:
                raise TaskError(f"the tests of {place} never call `check`. Add an `entry_point` column.")
            if name.startswith("test"):
                raise TaskError(f"the tests of {place} never call `{name}`, which needs arguments. Add the calls.")
        return tests


def _uncalled(tests: ast.Module) -> list[str]:
    """The functions that need arguments, and that the tests define but never use."""
    used = {node.id for node in ast.walk(tests) if isinstance(node, ast.Name)}
    return [
        node.name
        for node in tests.body
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        and node.name not in used
        and all("mark." in ast.unparse(each) for each in node.decorator_list)  # any other decorator may supply them
        and (node.name == "check" or len(node.args.args) > len(node.args.defaults))
    ]


async def _run_cases(sandbox: Sandbox, code: str, cases: list[dict[str, Any]]) -> Result:
    """The expected output never enters the sandbox."""
    for case in cases:
        result = await sandbox.run([code], stdin=str(case["input"]), errors=False)
        if result.ending != "passed":
            break
        if result.output.split() != str(case["output"]).split():
            return Result("failed", result.output)
    return result
