"""Finds every process of a launch, and as a program of its own, ends them if the proxy dies.

The program reads one JSON line for each launch and one for each stop. When its input closes, the
proxy is gone. It imports only the standard library, to stay small.
"""

import contextlib
import json
import os
import signal
import sys

MARK_VARIABLE = "LLAMA_DEALER_LAUNCH"


def stat_fields(pid: int | str) -> list[bytes]:
    """/proc/PID/stat from the state on, since the name before it may hold anything."""
    return _read(pid, "stat").rpartition(b")")[2].split()


def start_tick(pid: int) -> int:
    return int(stat_fields(pid)[19])


def members(leader: int, started: int, mark: str) -> list[int]:
    """The live processes in the leader's session, and those that left it but carry its mark."""
    entry = f"{MARK_VARIABLE}={mark}\0".encode()
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
        fields = stat_fields(pid)
        if not fields or int(fields[19]) < started:
            continue
        # A process shows as a zombie while its other threads still hold its memory and devices.
        gone = fields[0] in (b"Z", b"X") and int(fields[17]) <= 1
        if not gone and (int(fields[3]) == leader or entry in _read(pid, "environ")):
            found.append(int(pid))
    return found


def signal_all(pids: list[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def _read(pid: int | str, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
            return file.read()
    except OSError:
        return b""


def _guard(folder: str) -> None:
    # A signal for the whole service must not end the guardian before the proxy.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    launches = {}
    for line in sys.stdin:
        with contextlib.suppress(ValueError):  # the proxy may have died in mid-line
            mark, launch = json.loads(line)
            launches[mark] = launch
            if launch is None:
                del launches[mark]

    import shutil
    import subprocess

    for mark, launch in launches.items():
        for _ in range(3):  # a wrapper may start another child meanwhile
            signal_all(members(launch["leader"], launch["started"], mark), signal.SIGKILL)
    shutil.rmtree(folder, ignore_errors=True)
    for launch in launches.values():
        if launch["stop_argv"]:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                subprocess.run(launch["stop_argv"], env=launch["env"], timeout=60, check=False)


if __name__ == "__main__":
    _guard(sys.argv[1])
