"""Reads the configuration again on SIGHUP, or once its file has stopped changing."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from pathlib import Path

from proxy.catalog.build import load_catalog
from proxy.catalog.models import Catalog
from proxy.errors import DealerError

log = logging.getLogger("dealer")

_POLL_SECONDS = 0.5
_QUIET_POLLS = 2


class ConfigWatcher:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.problem: str | None = None  # why the file as it stands is not in force
        self._asked = asyncio.Event()
        self._tried = self._stamp()

    def ask(self) -> None:
        self._asked.set()

    async def run(self, apply: Callable[[Catalog], Awaitable[None]]) -> None:
        """`apply` may refuse a catalog with DealerError."""
        while True:
            await self._wait_for_change()
            try:
                await apply(await asyncio.to_thread(load_catalog, self.path))
            except Exception as error:
                self.problem = str(error)
                unexpected = not isinstance(error, DealerError)
                log.error("keeping the old configuration: %s", error, exc_info=unexpected)
            else:
                self.problem = None
                log.info("reloaded %s", self.path)

    async def _wait_for_change(self) -> None:
        seen, quiet = self._tried, 0
        while not self._asked.is_set() and (seen == self._tried or quiet < _QUIET_POLLS):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._asked.wait(), _POLL_SECONDS)
            stamp = await asyncio.to_thread(self._stamp)
            seen, quiet = stamp, quiet + 1 if stamp == seen else 0
        self._asked.clear()
        self._tried = seen

    def _stamp(self) -> tuple[int, int, int] | None:
        try:
            stat = self.path.stat()
        except OSError:
            return None
        return stat.st_ino, stat.st_size, stat.st_mtime_ns
