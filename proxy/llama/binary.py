"""Asks a llama-server binary about itself, without loading a model. Everything here blocks.

Starting a GPU runtime takes seconds, so an answer is kept until the binary is rebuilt.
"""

import contextlib
import os
import re
import signal
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from proxy.llama import flags
from proxy.llama.devices import MASK_VARIABLES, canonical, family_and_number
from proxy.llama.files import Stamp, file_stamp, find_program, is_compiled, program_files
from proxy.llama.flags import CommandLine
from proxy.llama.help import Help, Mistake, parse_help

ANSWER_TIMEOUT = 30
# "  ROCm0: AMD Radeon PRO V620 (32752 MiB, 32000 MiB free)"
_DEVICE_LINE = re.compile(r"^\s*(\w+\d): (.*) \((\d+) MiB, \d+ MiB free\)", re.MULTILINE)


@dataclass(frozen=True)
class Device:
    """A card as --list-devices prints it."""

    name: str
    description: str
    total_bytes: int  # 0 if its driver did not say


@dataclass(frozen=True)
class _Build:
    """One build of a program in one environment: the key under which its answers are kept."""

    launcher: tuple[str, ...]
    env: frozenset[tuple[str, str]]
    stamps: tuple[Stamp | None, ...]

    @classmethod
    def of(cls, line: CommandLine, without: Sequence[str] = ()) -> "_Build":
        env = helper_environment(line.env)
        kept = frozenset(item for item in env.items() if item[0] not in without)
        return cls(line.launcher, kept, tuple(map(file_stamp, program_files(line.program, env))))

    def run(self, *words: str) -> tuple[int | None, str]:
        return run_briefly([*self.launcher, *words], dict(self.env))


class _NotForKeeping(Exception):
    """Carries an answer past lru_cache, because the next try may give a better one."""

    def __init__(self, devices: tuple[Device, ...] | None = None) -> None:
        self.devices = devices


def may_ask(line: CommandLine) -> bool:
    """Return whether it is safe to run the command's program with --help.

    A wrapper script that ignores its arguments would load its model on cards that nobody has
    claimed. So a command is asked only if it has llama.cpp's name, or starts a compiled program.
    """
    if line.barrier:
        return False
    if line.names_llama_server:
        return True
    program = find_program(line.program, line.env)
    return program is not None and is_compiled(program) and not line.has_wrapper


def read_help(line: CommandLine) -> Help | None:
    """Return the program's flags. None if it may not be asked, fails, or is no llama-server."""
    if not may_ask(line):
        return None
    try:
        return _help(_Build.of(line, without=MASK_VARIABLES))
    except _NotForKeeping:
        return None


def refuses(line: CommandLine, mistake: Mistake) -> bool:
    """Return whether the binary really stops at these words. Forks take flags that they hide."""
    try:
        return _refuses(_Build.of(line, without=MASK_VARIABLES), mistake.words)
    except _NotForKeeping:
        return False


def list_devices(launcher: Sequence[str], env: Mapping[str, str]) -> tuple[Device, ...] | None:
    """Return the local cards that --list-devices prints, or None if the binary does not say."""
    try:
        return _devices(_Build.of(CommandLine(launcher, env)))
    except _NotForKeeping as answer:
        return answer.devices


@lru_cache(maxsize=64)
def _help(build: _Build) -> Help | None:
    status, output = build.run("--help")
    found = parse_help(output)  # whatever the status: some forks end their help with 1
    if found is None and status != 0:
        raise _NotForKeeping
    return found


@lru_cache(maxsize=256)
def _refuses(build: _Build, words: tuple[str, ...]) -> bool:
    # llama.cpp reads every argument before it prints the help, and --help keeps it from loading.
    status, output = build.run("--help", *words)
    if status is None:
        raise _NotForKeeping
    return status != 0 and parse_help(output) is None


@lru_cache(maxsize=64)
def _devices(build: _Build) -> tuple[Device, ...]:
    status, output = build.run("--list-devices")
    if status != 0:
        raise _NotForKeeping
    devices = tuple(
        Device(canonical(name), description, int(total) << 20)
        for name, description, total in _DEVICE_LINE.findall(output)
        if family_and_number(name)[0] != "RPC"  # /etc/llama.cpp/config.ini can add these
    )
    if not all(device.total_bytes for device in devices):  # a full card's memory query fails
        raise _NotForKeeping(devices)
    return devices


def helper_environment(env: Mapping[str, str]) -> dict[str, str]:
    """Return the environment for a run that loads none of the user's models.

    It leaves out a model's settings, which could start a download, overwrite a log, wait for a
    busy RPC server, or name a card that this run does not see.
    """
    kept = {
        name: value
        for name, value in env.items()
        if not name.startswith(("LLAMA_ARG_", "LLAMA_LOG_")) and name != flags.PROJECTOR_VARIABLE
    }
    if file_stamp(flags.ini_files(env)[-1]):
        kept["XDG_CONFIG_HOME"] = "/nonexistent"
    return kept


def ask(launcher: Sequence[str], option: str, env: Mapping[str, str]) -> str | None:
    """Return the output of an option that prints and exits, or None if that failed."""
    status, output = run_briefly([*launcher, option], env)
    return output if status == 0 else None


def run_briefly(argv: Sequence[str], env: Mapping[str, str]) -> tuple[int | None, str]:
    """Return the exit status and the output. There is no status if it did not start or end."""
    try:
        process = subprocess.Popen(
            argv,
            env=helper_environment(env),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
    except OSError:
        return None, ""
    with process:
        try:
            output, _ = process.communicate(timeout=ANSWER_TIMEOUT)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            return None, ""
    return process.returncode, output
