"""Where the proxy keeps its files, and how it writes the small ones."""

import hashlib
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # importing pydantic would slow down the commands that only need a path
    from pydantic import BaseModel


def cache_folder(env: Mapping[str, str]) -> Path:
    return _folder(env, "XDG_CACHE_HOME", ".cache")


def state_folder(env: Mapping[str, str]) -> Path:
    return _folder(env, "XDG_STATE_HOME", ".local/state")


def file_for_config(kind: str, config: Path, env: Mapping[str, str]) -> Path:
    """Return a state file that belongs to one configuration, since a user may run two proxies."""
    digest = hashlib.sha256(os.fsencode(config.resolve())).hexdigest()[:16]
    return state_folder(env) / kind / f"{digest}.json"


def write_json(path: Path, contents: "BaseModel") -> None:
    """Write a file that only this user can read, so that nobody sees half of it. Blocks.

    A file that is damaged or of a later format is not overwritten, but renamed to *.unreadable.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        contents.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        pass
    except (OSError, ValueError):
        path.replace(f"{path}.unreadable")
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        draft.touch(0o600)
        with draft.open("w", encoding="utf-8") as file:
            print(contents.model_dump_json(), file=file, flush=True)
            os.fsync(file.fileno())
        draft.replace(path)


def _folder(env: Mapping[str, str], variable: str, default: str) -> Path:
    return Path(env.get(variable) or Path.home() / default) / "llama-dealer"
