"""Reads /proc. Every call blocks.

A process that has gone, or that belongs to another user, reads as empty. Any other failure, such as
running out of file descriptors, raises OSError: it must not pass for a process that has gone.
"""

import os
import time
from pathlib import Path
from typing import NamedTuple

PROC = Path("/proc")


class Stat(NamedTuple):
    """The fields of /proc/PID/stat that the proxy uses."""

    parent: int
    session: int
    started: int  # in clock ticks since boot; tells a process from a later one with its id
    has_exited: bool


def pids(proc: Path = PROC) -> list[int]:
    return [int(name) for name in os.listdir(proc) if name.isdecimal()]  # noqa: PTH208


def read(pid: int, name: str, proc: Path = PROC) -> bytes:
    """Return one of a process's files, such as `maps`."""
    try:
        with open(f"{proc}/{pid}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
            return file.read()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""


def stat(pid: int, proc: Path = PROC) -> Stat | None:
    # The fields are counted from the end of the program's name, which may hold any character.
    fields = read(pid, "stat", proc).rpartition(b")")[2].split()
    if not fields:
        return None
    # A process shows as a zombie while its other threads still hold its memory and devices.
    has_exited = fields[0] in (b"Z", b"X") and int(fields[17]) <= 1
    return Stat(int(fields[1]), int(fields[3]), int(fields[19]), has_exited)


def ticks_since_boot() -> int:
    """Return the present time in the unit of `Stat.started`."""
    return int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK"))


def argv(pid: int, proc: Path = PROC) -> list[str]:
    return _words(read(pid, "cmdline", proc))


def environment(pid: int, proc: Path = PROC) -> dict[str, str]:
    return dict(word.partition("=")[::2] for word in _words(read(pid, "environ", proc)))


def process_memory(pid: int, proc: Path = PROC) -> dict[str, int]:
    """Return the sizes in /proc/PID/status, such as VmRSS and RssAnon, in bytes."""
    return _sizes(read(pid, "status", proc))


def system_memory(proc: Path = PROC) -> dict[str, int]:
    """Return the sizes in /proc/meminfo, such as MemAvailable, in bytes."""
    return _sizes((proc / "meminfo").read_bytes())


def _words(data: bytes) -> list[str]:
    return os.fsdecode(data).removesuffix("\0").split("\0") if data else []


def _sizes(table: bytes) -> dict[str, int]:
    rows = (line.split() for line in table.splitlines() if line.endswith(b" kB"))
    return {row[0].decode().rstrip(":"): int(row[1]) << 10 for row in rows if len(row) == 3}
