import asyncio
import enum
import json
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from offbeat.envs.protocol import TaskError
from offbeat.envs.tools import schema_of
from offbeat.models.tool_calls import parse_calls
from tests.envs.scoring import attempt, build, row, with_worker, write

CALL = '{"name": "add", "arguments": {"a": 1, "b": 2}}'
XML = "<function=add>\n<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n</parameter>\n</function>"
FORMATS = [
    f"I will add.\n<tool_call>\n{CALL}\n</tool_call>",
    f"<tool_call>{CALL}",
    f"<tool_call>[{CALL}]</tool_call>",
    f"<tool_call>\n{XML}\n</tool_call>",
    '<|python_tag|>{"type": "function", "name": "add", "parameters": {"a": "1", "b": 2.0}}',
    '{"name": "add", "parameters": {"a": 1, "b": 2}}',
    '<function=add>{"a": 1, "b": 2}</function>',
    f"[TOOL_CALLS] [{CALL}]",
    '[TOOL_CALLS]add[ARGS]{"a": 1, "b": 2}',
    f"Let me see.\n```json\n{CALL}\n```",
    '{"type": "function", "function": {"name": "add", "arguments": "{\\"a\\": 1, \\"b\\": 2}"}}',
]
TOOLS = '''
import os, re, time

def add(a: int, b: int = 0) -> int:
    """Add."""
    return a + b

async def echo(text: str):
    return {"text": text}

def obey(code: str):
    return eval(code)
'''
RICH_TOOLS = """
import dataclasses, enum
from typing import Annotated
from pydantic import BaseModel, Field

class Unit(enum.StrEnum):
    METRE = "m"

class Point(BaseModel):
    x: int
    unit: Unit = Unit.METRE

@dataclasses.dataclass
class Box:
    corners: list[Point]

def show(box: Box | None = None, unit: Unit | None = None, n: Annotated[float, Field(gt=0)] = 1, pair: tuple = ()):
    return f"{box!r} {unit!r} {n!r} {pair!r}"
"""


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def toolbox(folder, **env):
    return build("math", tools=[f"{write(folder, TOOLS)}:{name}" for name in ("add", "echo", "obey")], **env)


async def results(worker, text):
    opening = await worker.reset("train", row(), 0)
    feedback = await worker.step(opening.session, 0, attempt(text).reply)
    assert feedback.error is None and feedback.done == (not feedback.messages)
    assert all(message["role"] == "tool" for message in feedback.messages)
    return [message["content"] for message in feedback.messages]


def answers(task, texts):
    return with_worker(task, lambda worker: asyncio.gather(*(results(worker, text) for text in texts)))


def test_calls_are_read_in_every_common_format(tmp_path):
    assert answers(toolbox(tmp_path), FORMATS) == [["3"]] * len(FORMATS)


def test_several_calls_are_answered_in_order_and_text_stays_text(tmp_path):
    xml = "<function=echo><parameter=text>\n007\n</parameter></function>"
    got = answers(toolbox(tmp_path), [call("add", a=5) + call("echo", text="é"), xml, call("add", a=1) * 20])
    assert got[:2] == [["5", '{"text": "é"}'], ['{"text": "007"}']]
    assert got[2] == ["1"] * 16 + ["Error: only the first 16 calls of a turn are run."]


def test_a_reply_with_no_call_outside_its_thinking_ends_the_episode(tmp_path):
    texts = ["It is 3.", f"<think>{FORMATS[0]}</think>3", f"<think>{FORMATS[0]}", '{"name": "Ada", "age": 36}', ""]
    assert answers(toolbox(tmp_path), texts) == [[]] * 5


def test_whatever_goes_wrong_with_a_call_is_an_observation(tmp_path):
    cases = {
        '<tool_call>{"name": "add", </tool_call>': "not valid JSON",
        '{"name": "add", "arguments": {a: 1}}': "not valid JSON",
        "<tool_call>[]</tool_call>": "a JSON object",
        "<tool_call><function=add><parameter=a>1": "</function> is missing",
        call("ad"): "no tool `ad` (did you mean `add`?)",
        call("add"): "`a` is missing",
        call("add", a=1, c=1): "no argument `c`",
        call("add", a="one"): "`a` must be of type integer",
        call("add", a=True): "`a` must be of type integer",
        call("obey", code="1/0"): "ZeroDivisionError: division by zero",
        call("obey", code="next(iter(()))"): "StopIteration",
        call("obey", code="__import__('sys').exit(2)"): "SystemExit",
    }
    for [result], cause in zip(answers(toolbox(tmp_path), cases), cases.values(), strict=True):
        assert result.startswith("Error: ") and cause in result


def test_slow_tools_overlap_and_a_hung_one_has_a_deadline(tmp_path):
    async def scenario(worker):
        hung = asyncio.create_task(results(worker, call("obey", code="time.sleep(99)")))
        slow = await asyncio.gather(*(results(worker, call("obey", code="time.sleep(0.2)")) for _ in range(40)))
        assert slow == [["null"]] * 40 and not hung.done()
        return await hung, worker.pool.pids

    assert with_worker(toolbox(tmp_path, step_timeout=4), scenario) == (
        ["Error: obey did not finish within 4 s."],
        [],
    )


def test_a_tool_that_crashes_costs_only_its_own_call(tmp_path):
    texts = [call("obey", code="time.sleep(0.2) or 1"), call("obey", code="os._exit(7)")]
    assert answers(toolbox(tmp_path), texts) == [["1"], ["Error: obey ended its process (exit status 7)."]]


def test_later_calls_go_round_a_tool_that_holds_the_gil(tmp_path):
    async def scenario(worker):
        frozen = asyncio.create_task(results(worker, call("obey", code="re.match('(a+)+$', 'a' * 99 + 'b')")))
        async with asyncio.timeout(30):
            while not (stalled := [process for process in worker.pool._shared if process.stalled]):
                await asyncio.sleep(0.02)
        result = await results(worker, call("add", a=1))
        assert stalled[0].alive and not frozen.done()
        frozen.cancel()
        return result

    assert with_worker(toolbox(tmp_path), scenario) == ["1"]


@pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
def test_the_python_tool_gives_output_and_errors():
    codes = ["print(2 ** 10)", "print(1)\nx", "import time; time.sleep(99)", 3]
    assert answers(build("math", tools=["python"], step_timeout=2), [call("python", code=code) for code in codes]) == [
        ["1024"],
        ["1\nNameError: name 'x' is not defined"],
        ["Error: stopped after 2 s."],
        ["Error: bad arguments for python: `code` must be of type string, not integer."],
    ]


def test_the_schema_comes_from_signature_and_docstring():
    def find(query: str, order: Literal["new", "old"] = "new", years: "list[int] | None" = None, extra=1):
        """Search the notes.

        Args:
            query (str): Words to
                look for.
            order: Which first.

        Returns:
            Titles.
        """

    assert schema_of(find, "find")["function"] == {
        "name": "find",
        "description": "Search the notes.",
        "parameters": {
            "type": "object",
            "properties": {
                "query": {"type": "string", "description": "Words to look for."},
                "order": {"type": "string", "enum": ["new", "old"], "description": "Which first."},
                "years": {"type": "array", "items": {"type": "integer"}, "nullable": True},
                "extra": {},
            },
            "required": ["query"],
        },
    }


class Colour(enum.Enum):
    """Not for the prompt."""

    RED = "red"


class Node(BaseModel):
    title: str = Field("", description="Its name.")
    children: list["Node"]


@pytest.mark.parametrize(
    ("hint", "schema"),
    [
        (list, {"type": "array"}),
        (tuple[int, int], {"type": "array"}),
        (set[str], {"type": "array", "items": {"type": "string"}}),
        (dict[str, int], {"type": "object"}),
        (int | str | None, {"type": ["integer", "string"], "nullable": True}),
        (Literal[1, "a"], {"type": ["integer", "string"], "enum": [1, "a"]}),
        (Colour | None, {"type": "string", "enum": ["red"], "nullable": True}),
        (Path, {}),
        (Sequence[int], {}),
        ("NotImported", {}),
        (Annotated[int, "How many."], {"type": "integer", "description": "How many."}),
        (Annotated[int, Field(ge=1, description="N.")], {"type": "integer", "minimum": 1, "description": "N."}),
        (
            Node,
            {
                "type": "object",
                "properties": {
                    "title": {"type": "string", "description": "Its name."},
                    "children": {"type": "array", "items": {"type": "object"}},
                },
                "required": ["children"],
            },
        ),
    ],
)
def test_an_annotation_is_written_as_chat_templates_read_it(hint, schema):
    def tool(x: hint): ...

    written = schema_of(tool, "tool")["function"]["parameters"]["properties"]["x"]
    assert json.dumps(written) == json.dumps(schema)  # the order of keys reaches the prompt too


def test_a_tool_gets_its_models_and_enums_and_plain_values_as_written(tmp_path):
    calls = [
        call("show", box={"corners": [{"x": "3"}]}, unit="m", n=2, pair=[1, 2]),
        call("show", box={"corners": [{"x": None}]}),
        call("show", unit="km"),
        call("show", n=0),
    ]
    got = [result for [result] in answers(build("math", tools=[f"{write(tmp_path, RICH_TOOLS)}:show"]), calls)]
    assert got == [
        "Box(corners=[Point(x=3, unit=<Unit.METRE: 'm'>)]) <Unit.METRE: 'm'> 2 [1, 2]",
        "Error: bad arguments for show: `box.corners.0.x`: Input should be a valid integer.",
        "Error: bad arguments for show: `unit`: Input should be 'm'.",
        "Error: bad arguments for show: `n`: Input should be greater than 0.",
    ]


def test_a_literal_of_members_takes_their_values_and_a_description_makes_no_enum(tmp_path):
    source = (
        "import enum, typing\nUnit = enum.Enum('Unit', {'METRE': 'm', 'FOOT': 'ft'})\n"
        "def show(unit: typing.Literal[Unit.METRE], n: typing.Annotated[float, 'how many to enumerate']):\n"
        "    return f'{unit!r} {n}'\n"
    )
    task = build("math", tools=[f"{write(tmp_path, source)}:show"])
    [[good], [bad]] = answers(task, [call("show", unit="m", n=3), call("show", unit="ft", n=3)])
    assert good == "<Unit.METRE: 'm'> 3" and "Input should be 'm'" in bad


@pytest.mark.parametrize("doc", ["Do.\n\n:param x: The x.", "Do.\n\nParameters\n----------\nx : int\n    The x.\n"])
def test_other_docstring_styles_describe_arguments_too(doc):
    def tool(x): ...

    tool.__doc__ = doc
    schema = schema_of(tool, "tool")["function"]
    assert (schema["description"], schema["parameters"]["properties"]) == ("Do.", {"x": {"description": "The x."}})


def test_bad_tools_are_refused(tmp_path):
    path = write(tmp_path, TOOLS)
    for tools, message in (
        ([f"{path}:add"] * 2, "two tools"),
        (["add"], "file.py:function"),
        ([f"{path}:os"], "module"),
    ):
        with pytest.raises(TaskError, match=message):
            build("math", tools=tools)


@given(st.sampled_from(FORMATS), st.integers(0, 99), st.integers(0, 99), st.text('{}[]":,<>=1 ', max_size=4))
def test_a_damaged_call_never_raises(text, start, end, noise):
    for found in parse_calls(text[:start] + noise + text[end:], ["add"]):
        assert isinstance(found.name, str) and isinstance(found.arguments, dict)


def test_degenerate_replies_take_little_time():
    start = time.process_time()
    for piece in ('{"name":', "<tool_call>", "<function=", "[", "[TOOL_CALLS]", "{}"):
        for lead in ("", "<tool_call>"):
            parse_calls(lead + piece * (50_000 // len(piece)), ["add"])
    assert time.process_time() - start < 3
