"""Flags that the user is trying out on a model for a while, without editing the configuration.

`llama-dealer try` writes them to a file in the state folder, one for each configuration file. They
do not go through the API, because no key may make the proxy run a command.
"""

import logging
import os
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from proxy.errors import DealerError
from proxy.paths import file_for_config, write_json

log = logging.getLogger("dealer")


class Trial(BaseModel):
    """Flags that are added to a model's commands until a set time."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    flags: tuple[str, ...]
    ends_at: float  # Unix time


class _Contents(BaseModel):
    """The layout of a trials file."""

    format: Literal[1] = 1
    models: dict[str, Trial] = {}


class TrialsFile:
    """The trials that belong to one configuration file. Its methods block."""

    def __init__(self, config: Path, env: Mapping[str, str]) -> None:
        self.path = file_for_config("trials", config, env)

    def read(self, now: float) -> dict[str, Trial]:
        """Return the trials that have not ended, by model. A file that is in doubt holds none."""
        try:
            with self.path.open("rb") as file:
                status = os.fstat(file.fileno())
                if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                    log.warning("ignoring %s: another user could have written it", self.path)
                    return {}
                trials = _Contents.model_validate_json(file.read()).models
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (OSError, ValidationError):
            log.warning("ignoring %s: it is damaged or cannot be read", self.path)
            return {}
        return {name: trial for name, trial in trials.items() if trial.ends_at > now}

    def write(self, trials: Mapping[str, Trial]) -> None:
        """Replace the trials. Raises DealerError."""
        try:
            write_json(self.path, _Contents(models=dict(trials)))
        except OSError as error:
            raise DealerError(f"cannot write {self.path}: {error.strerror}") from None
