"""Finds the members of a command and, as a program of its own, kills them if the proxy dies.

The program reads one line of JSON when a command starts and one when it has ended. When its input
closes, the proxy is gone. It imports little, since it stays in memory for as long as the proxy.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from typing import NamedTuple

from proxy.process import procfs

MARK_VARIABLE = "LLAMA_DEALER_LAUNCH"
_STOP_COMMAND_TIMEOUT = 60


class Family(NamedTuple):
    """Identifies a command's members."""

    leader: int  # the id of its first process, which is also that of its session
    started: int  # a procfs.Stat.started that no member is older than
    mark: str

    def members(self) -> list[int]:
        """Return the members that are alive. Blocks for a few milliseconds."""
        return [pid for pid in procfs.pids() if self._includes(pid)]

    def _includes(self, pid: int) -> bool:
        stat = procfs.stat(pid)
        if stat is None or stat.has_exited or stat.started < self.started:
            return False
        return (
            stat.session == self.leader or procfs.environment(pid).get(MARK_VARIABLE) == self.mark
        )


def signal_all(pids: list[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def _guard(socket_folder: str, working_folder: str) -> None:
    # A signal for the whole service must not end the guardian before the proxy.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    running = {}
    for line in sys.stdin:
        with contextlib.suppress(ValueError):  # the proxy may have died in mid-line
            mark, command = json.loads(line)
            running[mark] = command
            if command is None:
                del running[mark]

    for command in running.values():
        for _ in range(3):  # a wrapper may start another child meanwhile
            signal_all(Family(*command["family"]).members(), signal.SIGKILL)
    shutil.rmtree(socket_folder, ignore_errors=True)
    for command in running.values():
        if command["stop_argv"]:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                subprocess.run(
                    command["stop_argv"],
                    env=command["env"],
                    cwd=working_folder,
                    timeout=_STOP_COMMAND_TIMEOUT,
                    check=False,
                )


if __name__ == "__main__":
    _guard(*sys.argv[1:])
