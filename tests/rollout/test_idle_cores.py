"""An engine takes the cores that are idle, and gives them back."""

from types import SimpleNamespace

import pytest

from offbeat.rollout.embedded import idle_cores


@pytest.fixture
def machine(monkeypatch):
    """Eight cores, of which the process may use the last four. The others are always idle."""
    state = SimpleNamespace(now=0.0, idle=0.0, ours=0.0)

    def cpu_times(percpu):
        return [SimpleNamespace(idle=state.now if core < 4 else state.idle / 4) for core in range(8)]

    def run(seconds, ours, others):
        state.now += seconds
        state.ours += ours * seconds
        state.idle += (4 - ours - others) * seconds

    monkeypatch.setattr(idle_cores.os, "sched_getaffinity", lambda _: {4, 5, 6, 7}, raising=False)
    monkeypatch.setattr(idle_cores, "psutil", SimpleNamespace(cpu_times=cpu_times))
    monkeypatch.setattr(
        idle_cores, "time", SimpleNamespace(monotonic=lambda: state.now, process_time=lambda: state.ours)
    )
    monkeypatch.setattr(idle_cores, "_QUOTAS", [])
    return run


def test_threads_follow_what_other_processes_leave(machine):
    cores, found = idle_cores.IdleCores(own=2), []
    for ours, others in (2, 2), (2, 0.2), (3.8, 0.2), (3, 1), (2.5, 1.5), (0.5, 3.5), (0, 0):
        machine(0.2, ours, others)
        found.append(cores.threads())
    assert found == [2, 4, 4, 3, 2, 2, 4]


def test_a_moment_too_short_to_measure_changes_nothing(machine):
    cores = idle_cores.IdleCores(own=1)
    machine(0.01, 1, 0)
    assert cores.threads() == 1


@pytest.mark.parametrize(
    ("quota", "threads"), [("max 100000\n", 4), ("-1\n", 4), ("200000 100000\n", 1), ("50000\n", 1)]
)
def test_under_a_quota_no_core_counts_as_idle(machine, monkeypatch, tmp_path, quota, threads):
    (tmp_path / "quota").write_text(quota)
    monkeypatch.setattr(idle_cores, "_QUOTAS", [tmp_path / "absent", tmp_path / "quota"])
    cores = idle_cores.IdleCores(own=1)
    machine(0.2, 1, 0)
    assert cores.threads() == threads
