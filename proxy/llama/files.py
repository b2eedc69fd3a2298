"""Finds a program and its libraries, and tells when a file has changed. Everything here blocks."""

import contextlib
import os
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

_LIBRARY_PREFIXES = ("libllama", "libggml", "libmtmd")


class Stamp(NamedTuple):
    """Differs once a file has been written to or replaced. Hashing weights would take minutes."""

    size: int
    modified_ns: int
    changed_ns: int  # moves even when a copy keeps the modification time
    inode: int


def file_stamp(path: Path) -> Stamp | None:
    """Return the file's stamp, or None if it is not there."""
    try:
        status = path.stat()
    except (OSError, ValueError):  # ValueError: a NUL in the path
        return None
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


def find_program(name: str, env: Mapping[str, str]) -> Path | None:
    """Return the executable that a command's word names, on the PATH of `env`."""
    found = shutil.which(name, path=env.get("PATH", os.defpath))
    return Path(found) if found else None


def is_compiled(program: Path) -> bool:
    """Return whether a program is a binary, as opposed to a script."""
    with contextlib.suppress(OSError), program.open("rb") as file:
        return file.read(4) == b"\x7fELF"
    return False


def built_at(name: str, env: Mapping[str, str]) -> str:
    """Return when a program or its libraries last changed, or "" if it is missing."""
    times = [stamp.modified_ns for stamp in map(file_stamp, program_files(name, env)) if stamp]
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(max(times) / 1e9)) if times else ""


def program_files(name: str, env: Mapping[str, str]) -> list[Path]:
    """Return a program and the llama.cpp libraries near it, or nothing if it is missing.

    Nearly all of llama-server is in its libraries, so a rebuild may leave the program unchanged.
    """
    if (program := find_program(name, env)) is None:
        return []
    home = program.resolve().parent
    searched = map(Path, filter(None, env.get("LD_LIBRARY_PATH", "").split(":")))
    libraries: set[Path] = set()
    for folder in {home, home.parent / "lib", home.parent / "lib64", *searched}:
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            libraries.update(Path(e.path) for e in entries if e.name.startswith(_LIBRARY_PREFIXES))
    return [program, *sorted(libraries)]
