"""The GPU check keeps its table whatever a part does, starts on a bare machine, and can fail."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.gpu_check import gpu_tests, gradients, models
from benchmarks.gpu_check.__main__ import BUDGET, STAGES
from benchmarks.gpu_check.part import ROOT, NotRun, Part
from benchmarks.gpu_check.process import run_parts
from benchmarks.gpu_check.table import Row, Status
from benchmarks.gpu_check.workload import Workload
from offbeat.learner.packing import Tree
from offbeat.learner.trained_model import COMPUTE

ABSENT = ["ray", "vllm", "omegaconf", "pydantic", "pydantic_core", "zstandard", "math_verify"]
FAULTY = """
import os, subprocess, sys, time

def hangs(part):
    stray = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)"], start_new_session=True)
    part.check("first", True, str(stray.pid))
    time.sleep(99)

def crashes(part):
    part.check("first", True, "")
    os.kill(os.getpid(), 9)

def raises(part):
    part.check("first", True, "")
    import no_such_package

def passes(part):
    part.check("first", True, "")

def says_nothing(part):
    pass
"""
MARK = "pytest.mark." + "gpu"  # in one piece, it would make the check collect this file
MARKED = f"""
import pytest
pytestmark = {MARK}

def test_passes(): pass
def test_fails(): assert 1 == 2
def test_lacks_an_import(): pytest.importorskip("no_such_package")
def test_skips(): pytest.skip("not today")
def test_one(): pytest.skip("needs a CUDA device")
def test_two(): pytest.skip("needs two CUDA devices")
"""


@pytest.fixture
def part(tmp_path):
    return Part("part", "cpu", str(tmp_path), [])


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    (tmp_path / "faulty.py").write_text(FAULTY)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))


def start_check(tmp_path, *arguments, first_in_every_process=""):
    (tmp_path / "sitecustomize.py").write_text(first_in_every_process)
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--out", tmp_path, *arguments]
    environment = {**os.environ, "PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize(
    ("function", "kept", "cause"),
    [("crashes", 1, "Killed"), ("raises", 1, "no_such_package"), ("says_nothing", 0, "reported nothing")],
)
def test_a_part_that_breaks_fails_and_keeps_its_rows(part, faulty, tmp_path, function, kept, cause):
    run_parts([(part, f"faulty:{function}")], 60, tmp_path)
    assert [row.status for row in part.rows()] == [Status.PASSED] * kept + [Status.FAILED]
    assert cause in part.rows()[-1].result


def test_a_part_that_overruns_is_ended_with_all_that_it_started(part, faulty, tmp_path):
    beside = replace(part, name="beside")
    run_parts([(part, "faulty:hangs"), (beside, "faulty:passes")], 4, tmp_path)
    assert [row.status for row in beside.rows()] == [Status.PASSED]
    first, last = part.rows()
    assert last.status == Status.FAILED and "limit of 4 s" in last.result
    stray, deadline = int(first.result), time.monotonic() + 30
    while any(each.pid == stray and each.info["status"] != "zombie" for each in psutil.process_iter(["status"])):
        assert time.monotonic() < deadline


def test_a_part_that_the_shared_budget_stops_is_not_run_but_a_crash_still_fails(part, faulty, tmp_path):
    beside = replace(part, name="beside")
    run_parts([(part, "faulty:hangs"), (beside, "faulty:crashes")], 60, tmp_path, budget=4)
    assert [row.status for row in part.rows()] == [Status.PASSED, Status.NOT_RUN]
    assert "--slower" in part.rows()[-1].result and beside.rows()[-1].status == Status.FAILED


def test_the_large_model_gets_its_whole_limit_however_slow_the_parts_before_it():
    place = next(index for index, (_, functions) in enumerate(STAGES) if "speed-large" in functions)
    assert sum(limit for limit, _ in STAGES[: place + 1]) <= BUDGET


def test_without_pytest_the_tests_are_not_run_and_the_row_names_the_install_command(tmp_path):
    block = "import sys; sys.modules.update(pytest=None, hypothesis=None, peft=None)"
    check = start_check(tmp_path, "--device", "cpu", "tests", first_in_every_process=block)
    [row] = [line for line in check.communicate()[0].splitlines() if line.startswith("| tests")]
    assert check.returncode == 0 and "not run" in row and f"{sys.executable} -m pip install pytest" in row


def test_a_case_that_cannot_run_says_why_in_one_cell(part):
    with part.attempt("case"):
        raise NotRun("needs a | b,\nand c")
    assert list(map(str, part.rows())) == [r"| part | case | not run | needs a \| b, and c |"]
    assert len(str(Row("", "", Status.FAILED, "x" * 9999))) < 400


@pytest.mark.parametrize(("gpus", "not_run"), [(0, {"one", "two"}), (1, {"two"}), (2, set())])
def test_only_a_missing_gpu_excuses_a_skip(part, tmp_path, gpus, not_run):
    (tmp_path / "test_marked.py").write_text(MARKED)
    (tmp_path / "test_broken.py").write_text(f"import no_such_package  # {MARK}")
    (tmp_path / "test_skipped.py").write_text(f"import pytest; pytest.importorskip('no_such_package')  # {MARK}")
    (tmp_path / "test_unmarked.py").write_text("import no_such_package")
    call = f"{gpu_tests.__name__}.run(Part(**{vars(part)}), Path.cwd(), 'gpu', {gpus})"
    script = f"import {gpu_tests.__name__}; from {Part.__module__} import Part, Path; {call}"
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    failed = {"fails", "lacks_an_import", "skips", "one", "two", "test_broken.py", "test_skipped.py"}
    expected = dict.fromkeys(failed, Status.FAILED) | dict.fromkeys(not_run, Status.NOT_RUN)
    assert {row.case.split()[-1]: row.status for row in part.rows()} == expected | {"passes": Status.PASSED}


@pytest.mark.parametrize(("size", "published"), [("small", 596_049_920), ("large", 4_022_468_096)])
def test_the_shapes_have_qwen3s_numbers_of_parameters(size, published):
    assert models.SHAPES["cuda"][size].parameters == pytest.approx(published, rel=2e-4)


@pytest.mark.parametrize("size", ["small", "experts"])
def test_the_flops_are_those_that_torch_counts(part, size):
    shape, tokens = models.SHAPES["cpu"][size], 24
    model = models.plain_model(part, shape, torch.float32, attn_implementation="eager", experts_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        model.eval()(torch.arange(tokens)[None], logits_to_keep=5).logits.sum().backward()
    # Eager attention computes the masked pairs too.
    assert shape.flops(tokens, tokens**2, 5) == pytest.approx(counter.get_total_flops(), rel=1e-3)


def test_the_flops_of_a_group_count_a_shared_prompt_once():
    workload = Workload(models.TINY, [0] * 2, [[0], [0] * 3])
    assert workload.flops(shared=True) == models.TINY.flops(6, 1 + 2 + 3 + 3 + 4 + 5, 4)
    assert workload.flops(shared=False) == models.TINY.flops(8, 6 + 15, 4)


@pytest.mark.parametrize("leaks", [False, True])
def test_the_gradient_check_fails_when_replies_see_each_other(part, monkeypatch, leaks):
    def leaky(*arguments, **named):
        tree = whole(*arguments, **named)
        if leaks and torch.is_grad_enabled() and len(tree.tokens) > 200:  # where the start-up probe does not look
            tree.ends[:] = len(tree.tokens)
        return tree

    whole = Tree.of
    monkeypatch.setattr(Tree, "of", leaky)
    monkeypatch.setitem(COMPUTE, "cpu", torch.bfloat16)
    gradients.compare(part, models.TINY)
    row = next(row for row in part.rows() if row.case == "tiny, dense")
    assert row.status == (Status.FAILED if leaks else Status.PASSED) and "from fp32" in row.result


def test_with_no_gpu_the_check_fails_and_names_the_remedy(tmp_path):
    check = start_check(tmp_path, "loop")
    table = check.communicate()[0]
    assert check.returncode == 1 and "DEVICE=cpu" in table and "| loop | the part | not run |" in table


def test_a_signal_leaves_the_table(tmp_path):
    check = start_check(tmp_path, "--device", "cpu", "loop")
    while not psutil.Process(check.pid).children():
        assert check.poll() is None
        time.sleep(0.3)
    time.sleep(0.2)
    check.send_signal(signal.SIGTERM)
    table = check.communicate()[0]
    assert check.returncode == 1 and "interrupted" in table
    assert table.strip() == (tmp_path / "table.md").read_text().strip()


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_every_part_runs_on_a_bare_machine(tmp_path):
    block = f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))"
    block += "; sys.meta_path[:] = [each for each in sys.meta_path if '__editable___offbeat' not in repr(each)]"
    check = start_check(tmp_path, "--device", "cpu", "--slower", "2", first_in_every_process=block)
    table = check.communicate()[0]
    assert check.returncode == 0 and "no ray, no vllm" in table, table
    rows = [line.split(" | ") for line in table.splitlines() if " | " in line]
    passed = {part.removeprefix("| ") for part, _, status, _ in rows if status == "passed"}
    assert passed >= {"gradients", "fsdp", "sync", "memory", "loop", "speed", "speed-large", "speed-moe"}
    listed = {case.partition(":")[0] for part, case, _, _ in rows if part == "| tests"}
    assert listed >= {"test_flex.py", "test_ranks.py", "test_swap.py", "test_engine_gpu.py"}


@pytest.mark.slow
def test_with_ray_a_whole_run_is_checked(tmp_path):
    check = start_check(tmp_path, "--device", "cpu", "train")
    table = check.communicate()[0]
    assert check.returncode == 0 and "| train | offbeat audit | passed |" in table, table
