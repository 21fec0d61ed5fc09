"""Reading a row's tests for the `code` reward: Python source, cases of input and output, or calls of a function.

Tests in any other shape, and tests that could not fail, are an error and never a score.
"""

from __future__ import annotations

import ast
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from offbeat.envs.rewards.base import UnusableRow, decoded, shown

VERL_COLUMN = "reward_model.ground_truth"
TEST_COLUMNS = ("tests", "test", "test_list", "input_output", VERL_COLUMN)
SHAPES = "Give Python source, a list of {input, output}, or {inputs, outputs} with an optional fn_name."


@dataclass(frozen=True)
class StdinCase:
    input: str
    output: str


@dataclass(frozen=True)
class Calls:
    function: str
    arguments: list[list[Any]]  # for each call
    results: list[Any]


Tests = str | list[StdinCase] | Calls
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_Data = ast.Dict | ast.List | ast.Tuple


def read_tests(columns: dict[str, Any], keys: Sequence[str]) -> Tests:
    """The tests under the first of `keys` that has any."""
    for key in keys:
        if value := _column(columns, key):
            break
    else:
        raise UnusableRow(f"it has no usable tests. {SHAPES}")
    tests, entry = decoded(value), str(columns.get("entry_point") or "")
    if tests and isinstance(tests, list) and all(isinstance(line, str) for line in tests):
        tests = "\n".join(tests)
    # verl keeps every kind of answer in its column, and `sqrt(2)` is Python too.
    if isinstance(tests, str) and (key != VERL_COLUMN or "assert" in tests):
        return _source(tests, entry)
    if isinstance(tests, dict) and {"inputs", "outputs"} <= tests.keys():
        return _cases(_paired(tests), entry)
    if tests and isinstance(tests, list) and all(_is_case(case) for case in tests):
        return _cases(tests, entry)
    raise UnusableRow(f"`{key}` is {shown(tests)}, which is no known shape of tests. {SHAPES}")


def _column(columns: Any, key: str) -> Any:
    """By name, or else as a dotted path."""
    if not isinstance(columns, dict):
        return None
    outer, dot, inner = key.partition(".")
    return _column(decoded(columns.get(outer)), inner) if dot and key not in columns else columns.get(key)


def _source(tests: str, entry: str) -> str:
    try:
        tree = ast.parse(tests)
    except (SyntaxError, ValueError) as error:
        raise UnusableRow(f"its tests are not Python ({error}). {SHAPES}") from None
    for name in _uncalled(tree):
        if name == "check" and not entry:
            raise UnusableRow("its tests never call `check`. Add an `entry_point` column.")
        if name.startswith("test"):
            raise UnusableRow(f"its tests never call `{name}`, which needs arguments. Add the calls.")
    if not _can_fail(tree):
        raise UnusableRow(f"its tests, {shown(tests)}, assert nothing when run, so a wrong program passes. {SHAPES}")
    return tests


def _can_fail(tests: ast.Module) -> bool:
    """Whether code that runs asserts, raises or calls something that may. Data, comparing and printing do not count."""
    defined = [node for node in tests.body if isinstance(node, _Definition) and not node.decorator_list]
    own = {node.name: node for node in defined if not getattr(node, "bases", None)}  # a base may be `TestCase`
    idle = {name: node for name, node in own.items() if name != "check" and not name.startswith(("test", "Test"))}
    nodes = [node for statement in tests.body if statement not in idle.values() for node in ast.walk(statement)]
    for node in nodes:  # it grows by each definition that it names
        if isinstance(node, ast.Name) and node.id in idle:
            nodes += ast.walk(idle.pop(node.id))
    calls: dict[ast.AST, str] = {node: getattr(node.func, "id", "") for node in nodes if isinstance(node, ast.Call)}
    dropped = [node for node in nodes if isinstance(node, ast.Compare) or calls.get(node) == "print"]
    dropped += [node for node in tests.body if isinstance(node, ast.Expr) and isinstance(node.value, _Data)]
    checks = {call for call, name in calls.items() if name not in own and name not in ("range", "zip", "enumerate")}
    checks.difference_update(*map(ast.walk, dropped))
    return bool(checks) or any(isinstance(node, ast.Assert | ast.Raise) for node in nodes)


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


def _is_case(case: Any) -> bool:
    return isinstance(case, dict) and {"input", "output"} <= case.keys()


def _paired(tests: dict[str, Any]) -> list[dict[str, Any]]:
    """APPS's two lists as a list of cases."""
    for key, value in tests.items():
        if key not in ("inputs", "outputs", "fn_name") and value is not None:  # Arrow pads objects with nulls
            raise UnusableRow(f"its tests have the unknown key `{key}`. Keep only inputs, outputs and fn_name.")
    inputs, outputs = tests["inputs"], tests["outputs"]
    if not (inputs and isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)):
        raise UnusableRow(
            f"its tests have the inputs {shown(inputs)} and the outputs {shown(outputs)}. "
            "Give two lists of the same length, with at least one case."
        )
    name = tests.get("fn_name")
    return [{"input": given, "output": wanted, "fn_name": name} for given, wanted in zip(inputs, outputs, strict=True)]


def _cases(cases: list[dict[str, Any]], entry: str) -> list[StdinCase] | Calls:
    names = [case.get("fn_name") or None for case in cases]
    if not any(names):
        read = [_stdin_case(case, entry) for case in cases]
        if not any(case.output.strip() for case in read):
            raise UnusableRow("its tests expect no output, so an empty program would pass. Fill in the outputs.")
        return read
    for name in names:
        if name != names[0] or not (isinstance(name, str) and name.isidentifier()):
            raise UnusableRow(f"a test's fn_name is {shown(name)}. Give the same function's name for every case.")
    arguments, results = map(list, zip(*(_call(case["input"], case["output"]) for case in cases), strict=True))
    if results in ([None] * len(cases), [[None]] * len(cases)):  # a list of one may stand for its item
        raise UnusableRow("its tests expect only null, so an empty function would pass. Write them as Python source.")
    return Calls(str(names[0]), arguments, results)


def _stdin_case(case: dict[str, Any], entry: str) -> StdinCase:
    kind = case.get("testtype") or case.get("type")
    if kind in ("functional", "function_call") or (entry and isinstance(case["input"], list)):
        raise UnusableRow("its tests seem to call a function, but do not name it. Add fn_name to them.")
    return StdinCase(_text("input", "" if case["input"] is None else case["input"]), _text("output", case["output"]))


def _text(part: str, value: Any) -> str:
    if isinstance(value, str | int | float):
        return str(value)
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        return "".join(line.removesuffix("\n") + "\n" for line in value)
    raise UnusableRow(
        f"a test's {part} is {shown(value)}. Give text or a list of lines, or add fn_name to call a function."
    )


def _call(given: Any, wanted: Any) -> tuple[list[Any], Any]:
    """Arguments and result: as values or, as LiveCodeBench has them, as JSON text with one argument a line."""
    if isinstance(given, list):
        return given, wanted
    try:
        return [json.loads(line) for line in str.split(given, "\n") if line.strip()], json.loads(wanted)
    except (TypeError, ValueError, RecursionError):
        raise UnusableRow(
            f"a test with fn_name has the input {shown(given)} and the output {shown(wanted)}. "
            "Give a list of arguments and the result, or both as JSON text with one argument a line."
        ) from None
