"""A signal stops the run wherever Python happens to handle it."""

import asyncio
import signal
import sys

import pytest

from offbeat.orchestrator.signals import Stopped, StopSignals


class Finalised:
    def __init__(self, action):
        self.action = action

    def __del__(self):
        self.action()


@pytest.fixture
def reported(monkeypatch):
    """The exceptions that Python would have printed as ignored."""
    errors = []
    monkeypatch.setattr(sys, "unraisablehook", lambda unraisable: errors.append(unraisable.exc_value))
    return errors


@pytest.mark.parametrize(
    "go_on", [StopSignals.listen, lambda signals: asyncio.run(asyncio.wait_for(signals.wait(), 30))]
)
@pytest.mark.parametrize(
    ("action", "number"),
    [
        (lambda: signal.raise_signal(signal.SIGINT), signal.SIGINT),
        (lambda: signal.raise_signal(signal.SIGTERM), signal.SIGTERM),
        (lambda: sys.exit(signal.SIGTERM), signal.SIGTERM),  # as Ray's handler does
    ],
)
def test_a_signal_inside_a_finaliser_still_stops_the_run(reported, action, number, go_on):
    with pytest.raises(Stopped) as stopped, StopSignals() as signals:
        Finalised(action)
        go_on(signals)
    assert stopped.value.number == number and not reported
    assert not isinstance(stopped.value.__context__, TimeoutError)


def test_other_errors_inside_a_finaliser_are_still_reported(reported):
    with StopSignals() as signals:
        Finalised(lambda: 1 / 0)
        signals.listen()
    assert [type(error) for error in reported] == [ZeroDivisionError]
