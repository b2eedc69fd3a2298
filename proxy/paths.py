"""Where the proxy keeps its files."""

import os
from collections.abc import Mapping
from pathlib import Path


def cache_folder(env: Mapping[str, str] = os.environ) -> Path:
    return _folder(env, "XDG_CACHE_HOME", ".cache")


def state_folder(env: Mapping[str, str] = os.environ) -> Path:
    return _folder(env, "XDG_STATE_HOME", ".local/state")


def _folder(env: Mapping[str, str], variable: str, default: str) -> Path:
    return Path(env.get(variable) or Path.home() / default) / "llama-dealer"
