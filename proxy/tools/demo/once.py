"""Makes a file or folder once, however many processes ask for it together."""

import fcntl
import shutil
from collections.abc import Callable
from pathlib import Path


def made_once(path: Path, make: Callable[[Path], None]) -> Path:
    """`make` writes to the path it is given, which becomes `path` only when it is complete."""
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f".{path.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            workshop = path.with_name(f".{path.name}.partial")
            shutil.rmtree(workshop, ignore_errors=True)  # left by a run that was killed
            workshop.mkdir()
            try:
                make(workshop / path.name)
                (workshop / path.name).rename(path)
            finally:
                shutil.rmtree(workshop, ignore_errors=True)
    return path
