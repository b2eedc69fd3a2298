"""Asks a llama-server binary about itself, without loading a model."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from proxy.llama.devices import canonical

_DEVICE_LINE = re.compile(r"^\s*(\w+\d): (.*) \((\d+) MiB, \d+ MiB free\)", re.MULTILINE)
_TIMEOUT = 30


@dataclass(frozen=True)
class Device:
    name: str
    description: str
    total_bytes: int


def find_program(name: str, env: Mapping[str, str]) -> Path | None:
    found = shutil.which(name, path=env.get("PATH"))
    return Path(found) if found else None


def list_devices(launcher: Sequence[str], env: Mapping[str, str]) -> tuple[Device, ...] | None:
    """What --list-devices prints, or None if the binary does not say."""
    program = find_program(launcher[-1], env)
    built = program.stat().st_mtime_ns if program else 0
    try:
        return _listed(tuple(launcher), tuple(env.items()), built)
    except LookupError:
        return None


@lru_cache(maxsize=32)
def _listed(
    launcher: tuple[str, ...], env: tuple[tuple[str, str], ...], built: int
) -> tuple[Device, ...]:
    # Starting a GPU runtime takes seconds, so answers are kept until the binary is rebuilt.
    output = ask(launcher, "--list-devices", dict(env))
    if output is None:
        raise LookupError  # not cached
    return tuple(
        Device(canonical(name), description, int(total) << 20)
        for name, description, total in _DEVICE_LINE.findall(output)
    )


def ask(launcher: Sequence[str], option: str, env: Mapping[str, str]) -> str | None:
    """The output of an option that prints and exits, or None if that failed."""
    status, output = run_briefly([*launcher, option], env)
    return output if status == 0 else None


def run_briefly(argv: Sequence[str], env: Mapping[str, str]) -> tuple[int | None, str]:
    """The exit status and the output. There is no status if it did not start, or did not end."""
    try:
        process = subprocess.Popen(
            argv,
            # These could start a download, or overwrite a log.
            env={k: v for k, v in env.items() if not k.startswith(("LLAMA_ARG_", "LLAMA_LOG_"))},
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
            output, _ = process.communicate(timeout=_TIMEOUT)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            return None, ""
    return process.returncode, output
