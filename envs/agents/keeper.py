"""Run a command, and leave none of its processes behind: `keeper.py LIFELINE COMMAND...`.

The command is killed when the pipe LIFELINE closes, as it does however the environment worker ends. Orphans come to
this process, so on Linux even those that left the command's session are found. It runs with no site-packages, once an
episode, so it imports little.
"""

import _thread
import contextlib
import os
import signal
import sys

PR_SET_CHILD_SUBREAPER = 36


def _kill(pid: int) -> None:
    for send in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            send(pid, signal.SIGKILL)


def _kill_when_closed(lifeline: int, program: int) -> None:
    os.read(lifeline, 1)
    _kill(program)


def _children() -> list[int]:
    found = []
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found


def _keep(lifeline: int, command: list[str]) -> int:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    os.set_inheritable(lifeline, False)
    try:
        ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
        program = os.posix_spawnp(command[0], command, os.environ, setpgroup=0, setsigdef=ignored_by_python)
    except OSError as error:
        print(f"{command[0]}: {error.strerror}", file=sys.stderr, flush=True)
        return 127
    _thread.start_new_thread(_kill_when_closed, (lifeline, program))
    while (ended := os.wait())[0] != program:
        pass
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(program, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):  # raised when none is left
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                for child in _children():
                    _kill(child)
                os.wait()
    return _status(ended[1])


def _status(waited: int) -> int:
    """As a shell gives it: 128 and the signal's number for a process that was killed."""
    code = os.waitstatus_to_exitcode(waited)
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    # Ray kills an actor's own children as it exits, so the work is done one level further down.
    os._exit(_status(os.wait()[1]) if os.fork() else _keep(int(sys.argv[1]), sys.argv[2:]))
