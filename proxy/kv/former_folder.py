"""Remembers which folder a configuration used, so that one it has left can be emptied."""

import contextlib
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from proxy.paths import write_json


class _Record(BaseModel):
    """The folder that a configuration last had."""

    format: Literal[1] = 1
    folder: Path


def record_folder(record: Path, folder: Path) -> Path | None:
    """Note the folder in use, and return the one before it if that was another. Blocks."""
    former = None
    with contextlib.suppress(FileNotFoundError, ValidationError):
        former = _Record.model_validate_json(record.read_bytes()).folder
    if former != folder:
        write_json(record, _Record(folder=folder))
    # If one path is a symlink to the other, the former folder is still in use.
    return former if former and former.resolve() != folder.resolve() else None
