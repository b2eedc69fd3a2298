"""Builds the catalog again when asked to, when one of its files changes, and when a trial ends."""

import asyncio
import contextlib
import inspect
import logging
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from proxy.catalog.build import load_catalog, with_trials
from proxy.catalog.models import Catalog
from proxy.catalog.trials import TrialsFile
from proxy.concurrency import in_thread
from proxy.errors import DealerError
from proxy.llama.files import Stamp, file_stamp
from proxy.llama.flags import ini_files

log = logging.getLogger("dealer")

_POLL_SECONDS = 0.5
_QUIET_POLLS = 2  # an editor may write a file in several steps


class ConfigWatcher:
    """Watches the configuration, its trials and llama.cpp's config.ini files.

    It polls, because inotify misses changes to a file that is bind-mounted into a container.
    """

    def __init__(self, path: Path, env: Mapping[str, str] = os.environ) -> None:
        self.path = path
        self.problem: str | None = None  # why the file as it stands is not in force
        self._env = env
        self._trials = TrialsFile(path, env)
        self._files = (path, self._trials.path, *ini_files(env))
        self._asked = asyncio.Event()
        self._tried = self._stamps()
        self._tried_at = time.time()
        self._in_force: Catalog | None = None

    def load(self) -> Catalog:
        """Return the first catalog. Blocks, and raises DealerError."""
        self._in_force = load_catalog(self.path, self._env)
        return self._in_force

    def ask(self) -> None:
        """Reload now, whether or not a file has changed."""
        self._asked.set()

    async def run(self, apply: Callable[[Catalog], object]) -> None:
        """Hand each new catalog to `apply`, which may refuse it with DealerError."""
        while True:
            await self._wait_for_change()
            try:
                catalog = await in_thread(load_catalog, self.path, self._env, self._in_force)
                if inspect.isawaitable(result := apply(catalog)):  # TRANSITION
                    await result
            except Exception as error:
                self.problem = str(error)
                unexpected = not isinstance(error, DealerError)
                log.error("keeping the old configuration: %s", error, exc_info=unexpected)
                await self._apply_trials_alone(apply)
            else:
                self._in_force, self.problem = catalog, None
                log.info("reloaded %s", self.path)

    async def _apply_trials_alone(self, apply: Callable[[Catalog], object]) -> None:
        """End trials on time even while the configuration file holds a mistake."""
        if (old := self._in_force) and any(model.trial for model in old.models.values()):
            trials = await in_thread(self._trials.read, time.time())
            with contextlib.suppress(DealerError):  # `problem` already tells of a failed reload
                catalog = await in_thread(with_trials, old.config, self._env, old, trials)
                apply(catalog)
                self._in_force = catalog

    async def _wait_for_change(self) -> None:
        seen, quiet = self._tried, 0
        while not (self._asked.is_set() or self._has_trial_ended()):
            if seen != self._tried and quiet >= _QUIET_POLLS:
                break
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._asked.wait(), _POLL_SECONDS)
            stamps = await in_thread(self._stamps)
            seen, quiet = stamps, quiet + 1 if stamps == seen else 0
        self._asked.clear()
        self._tried, self._tried_at = seen, time.time()

    def _has_trial_ended(self) -> bool:
        models, now = self._in_force.models.values() if self._in_force else (), time.time()
        return any(model.trial and self._tried_at < model.trial.ends_at <= now for model in models)

    def _stamps(self) -> list[Stamp | None]:
        return list(map(file_stamp, self._files))
