"""Builds the catalog again when asked to, when one of its files changes, and when a trial ends."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from proxy.catalog.build import NO_FILE, folder_paths, load_catalog, with_trials
from proxy.catalog.folders import Scan, scan_folders
from proxy.catalog.models import Catalog
from proxy.catalog.trials import TrialsFile
from proxy.concurrency import in_thread, with_timeout
from proxy.errors import DealerError
from proxy.llama.files import Stamp, file_stamp
from proxy.llama.flags import ini_files
from proxy.text import some_of

log = logging.getLogger("dealer")

_POLL_SECONDS = 0.5
_SCAN_SECONDS = 2
_QUIET_POLLS = 2  # an editor may write a file in several steps


class ConfigWatcher:
    """Watches the configuration, its folders, its trials and llama.cpp's config.ini files.

    It polls, because inotify misses changes to a file that is bind-mounted into a container.
    """

    def __init__(self, path: Path | None, env: Mapping[str, str]) -> None:
        self.path = path
        self.problem: str | None = None  # why the file as it stands is not in force
        self._env = env
        self._trials = TrialsFile(path or NO_FILE, env)
        self._files = (*([path] if path else ()), self._trials.path, *ini_files(env))
        self._asked = asyncio.Event()
        self._tried = self._stamps()
        self._tried_at = time.time()
        self._in_force: Catalog | None = None
        self._scanning: tuple[list[Path], asyncio.Future[Scan]] | None = None

    def load(self) -> Catalog:
        """Return the first catalog. Blocks, and raises DealerError."""
        catalog = load_catalog(self.path, self._env)
        self._put_in_force(catalog)
        return catalog

    def ask(self) -> None:
        """Reload now, whether or not a file has changed."""
        self._asked.set()

    async def run(self, apply: Callable[[Catalog], object]) -> None:
        """Hand each new catalog to `apply`, which may refuse it with DealerError."""
        while True:
            await self._wait_for_change(apply)
            try:
                catalog = await in_thread(load_catalog, self.path, self._env, self._in_force)
                apply(catalog)
            except Exception as error:
                self.problem = str(error)
                unexpected = not isinstance(error, DealerError)
                log.error("keeping the old configuration: %s", error, exc_info=unexpected)
                await self._apply_trials_alone(apply)
            else:
                self.problem = None
                log.info("reloaded %s", self.path or "the configuration")
                self._put_in_force(catalog)

    def _put_in_force(self, catalog: Catalog) -> None:
        """Keep a catalog as the one that is in use, and log what is new in its folders."""
        old, self._in_force = self._in_force, catalog
        before = old.scan.models.keys() if old else set()
        now = catalog.scan.models.keys()
        for verb, names in (("found", now - before), ("gone from the folders:", before - now)):
            if names:
                log.info("%s %s", verb, some_of(sorted(names)))
        for note in sorted(set(catalog.notes).difference(old.notes if old else ())):
            log.warning("left out: %s", note)
        for problem in sorted(_fallbacks(catalog) - (_fallbacks(old) if old else set())):
            log.info("%s", problem)

    async def _scan_folders(self, apply: Callable[[Catalog], object]) -> None:
        """Serve what the folders hold now, also while the configuration file has a mistake."""
        if not ((old := self._in_force) and old.config.folders):
            return
        folders = folder_paths(old.config, self._env)
        if self._scanning is None or self._scanning[0] != folders:
            self._scanning = folders, in_thread(scan_folders, folders, old.scan)
        if not (await asyncio.wait([scanning := self._scanning[1]], timeout=_POLL_SECONDS))[0]:
            return  # a slow scan goes on, and a later call takes its result
        self._scanning, scan = None, scanning.result()
        self._in_force = replace(old, scan=scan)  # so that each change is tried only once
        if scan != old.scan:
            try:
                catalog = await self._rebuild(self._in_force)
                apply(catalog)
            except DealerError as error:
                log.error("keeping the old models of the folders: %s", error)
            else:
                self._in_force = old
                self._put_in_force(catalog)

    async def _rebuild(self, old: Catalog) -> Catalog:
        trials = await in_thread(self._trials.read, time.time())
        return await in_thread(with_trials, old.config, self._env, old, trials)

    async def _apply_trials_alone(self, apply: Callable[[Catalog], object]) -> None:
        """End trials on time even while the configuration file holds a mistake."""
        if (old := self._in_force) and any(model.trial for model in old.models.values()):
            with contextlib.suppress(DealerError):  # `problem` already tells of a failed reload
                apply(catalog := await self._rebuild(old))
                self._put_in_force(catalog)

    async def _wait_for_change(self, apply: Callable[[Catalog], object]) -> None:
        seen, quiet, scanned_at = self._tried, 0, time.monotonic()
        while not (self._asked.is_set() or self._has_trial_ended()):
            if seen != self._tried and quiet >= _QUIET_POLLS:
                break
            with contextlib.suppress(TimeoutError):
                await with_timeout(self._asked.wait(), _POLL_SECONDS)
            if time.monotonic() - scanned_at >= _SCAN_SECONDS:
                await self._scan_folders(apply)
                scanned_at = time.monotonic()
            stamps = await in_thread(self._stamps)
            seen, quiet = stamps, quiet + 1 if stamps == seen else 0
        self._asked.clear()
        self._tried, self._tried_at = seen, time.time()

    def _has_trial_ended(self) -> bool:
        models, now = self._in_force.models.values() if self._in_force else (), time.time()
        return any(model.trial and self._tried_at < model.trial.ends_at <= now for model in models)

    def _stamps(self) -> list[Stamp | None]:
        return list(map(file_stamp, self._files))


def _fallbacks(catalog: Catalog) -> set[str]:
    """Return why automatically placed models run on the CPU."""
    firsts = (model.deployments[0] for model in catalog.models.values())
    return {str(first.warning) for first in firsts if first.is_auto and first.warning}
