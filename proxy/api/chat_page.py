"""llama.cpp's own chat page: its files, its default settings, and the loads that it asks for."""

import asyncio
import contextlib
import gzip
import logging
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import orjson
from aiohttp import ETag, web

from proxy.api import compat
from proxy.api.access import describe_client
from proxy.api.chat_page_files import STATIC_SUFFIX, PageFile, Source, fetch_page, sources_in
from proxy.api.responses import Access, Route
from proxy.api.routing import priority_of
from proxy.backends.backend import Backend
from proxy.backends.dispatcher import Dispatcher
from proxy.catalog.models import Catalog, Target
from proxy.concurrency import SingleFlight, in_thread
from proxy.errors import ApiError, BackendError
from proxy.llama import flags
from proxy.process.child import Supervisor
from proxy.records import Priority, Reason

log = logging.getLogger("dealer")

_RETRY_SECONDS = 60
_SETTINGS_TIMEOUT = 1
_WAITING_FOR = "pick"  # in the query of a redirected request
_MOST_REDIRECTS = 19  # browsers give up at 20
_PICK_KEPT_SECONDS = 10  # after its load has ended, for a request that is being redirected


class ChatPageRoutes:
    """Serves the page's files, which it takes from a llama-server at the first visit.

    These routes need no key, so they reach only those files, which are in memory.
    """

    def __init__(self, catalog: Callable[[], Catalog], supervisor: Supervisor) -> None:
        self._catalog = catalog
        self._supervisor = supervisor
        self._files: dict[str, PageFile] = {}
        self._sources: list[Source] | None = None
        self._retry_at = 0.0
        self._refreshing: asyncio.Task[None] | None = None

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/", self._index, Access.OPEN),
            Route("GET", f"/{{file:.+{STATIC_SUFFIX}}}", self._file, Access.OPEN),
        ]

    async def _index(self, request: web.Request) -> web.Response:
        await self._refreshed()
        if not self._files:
            return web.Response(status=302, headers={"Location": "/ui"})
        return await _response(request, self._files["/"])

    async def _file(self, request: web.Request) -> web.Response:
        if self._sources is None:  # a page that was open while the proxy restarted
            await self._refreshed()
        if request.path not in self._files:
            raise web.HTTPNotFound
        return await _response(request, self._files[request.path])

    async def _refreshed(self) -> None:
        """Bring the files up to date. Visitors share one fetch, which goes on if they leave."""
        if self._refreshing is None or self._refreshing.done():
            self._refreshing = asyncio.create_task(self._refresh())
        await asyncio.shield(self._refreshing)

    async def _refresh(self) -> None:
        sources = await in_thread(sources_in, self._catalog())
        if sources == self._sources and (self._files or time.monotonic() < self._retry_at):
            return
        files: dict[str, PageFile] = {}
        for source in sources:
            try:
                files = await fetch_page(source, self._supervisor)
                break
            except BackendError as error:
                log.warning("no chat page from %s: %s", source.program, error)
        self._files, self._sources = files, sources
        self._retry_at = time.monotonic() + _RETRY_SECONDS


async def _response(request: web.Request, file: PageFile) -> web.Response:
    # The browser must ask each time, since a new binary may use the same file names.
    response = web.Response(
        headers=file.headers | {"Cache-Control": "no-cache", "Vary": "Accept-Encoding"}
    )
    response.etag = ETag(file.digest, is_weak=True)
    if any(tag.value == file.digest for tag in request.if_none_match or ()):
        response.set_status(304)
    elif "gzip" in request.headers.get("Accept-Encoding", ""):
        response.headers["Content-Encoding"] = "gzip"
        response.body = file.gzipped
    else:
        response.body = await in_thread(gzip.decompress, file.gzipped)
    return response


class PageSettings:
    """The page's default settings: those of the first command with --ui-config or its file."""

    def __init__(self) -> None:
        self._catalog: Catalog | None = None
        self._settings: dict[str, Any] = {}
        self._reading = SingleFlight[dict[str, Any]]()

    async def read(self, catalog: Catalog) -> dict[str, Any]:
        """Return the settings, read once for each catalog. A slow file leaves the last in force."""
        if catalog is not self._catalog:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SETTINGS_TIMEOUT):
                    self._settings = await self._reading.run(id(catalog), _settings_in, catalog)
                self._catalog = catalog
        return self._settings


def _settings_in(catalog: Catalog) -> dict[str, Any]:
    for model in catalog.models.values():
        if not model.settings.is_llama:
            continue
        line = model.deployments[0].command_line()
        try:
            file = line.get(flags.UI_CONFIG_FILE)
            text = line.get(flags.UI_CONFIG) or (file and Path(file).read_bytes())
            if text and isinstance(settings := orjson.loads(text), dict):
                return settings
        except (OSError, ValueError) as error:
            log.warning("%s: cannot read its settings for the chat page: %s", model.name, error)
    return {}


@dataclass
class _Pick:
    """A load that one client's page waits for."""

    model: str
    load: asyncio.Future[Backend]
    superseded: asyncio.Future[None] = field(default_factory=asyncio.Future)
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    redirects: int = 0


class Picks:
    """The loads that the page asks for: when a model is picked, and before it sends a message."""

    def __init__(self, catalog: Callable[[], Catalog], dispatcher: Dispatcher) -> None:
        self._catalog = catalog
        self._dispatcher = dispatcher
        self._latest: dict[str, _Pick] = {}  # by client

    async def load(self, request: web.Request, target: Target, reason: Reason) -> str | None:
        """Load the model and wait for it. Return where to ask again, if need be. Raises ApiError.

        The page shows why a load failed only if this very request fails. So when its status cannot
        be held back any longer, the browser is redirected to the same route and waits on there. A
        client's next pick ends the wait, since a browser opens only six connections.
        """
        client, name = describe_client(request), target.model.name
        pick = self._latest.get(client)
        if _WAITING_FOR not in request.query:
            if pick:
                pick.superseded.set_result(None)
            priority = priority_of(request, target, usual=Priority.HIGH)
            load = self._dispatcher.load(name, reason, tentative=True, priority=priority)
            pick = self._latest[client] = _Pick(name, load)
            loop = asyncio.get_running_loop()
            load.add_done_callback(
                lambda _: loop.call_later(_PICK_KEPT_SECONDS, self._forget, client, pick)
            )
        elif pick is None or pick.id != request.query[_WAITING_FOR]:
            return None
        ends: list[asyncio.Future[Any]] = [pick.load, pick.superseded]
        timeout = compat.longest_wait_for_status(request, self._catalog().config.timeouts)
        await asyncio.wait(ends, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if not pick.load.done():
            pick.redirects += 1
            waits_on = pick.redirects <= _MOST_REDIRECTS and not pick.superseded.done()
            return f"?{_WAITING_FOR}={pick.id}" if waits_on else None
        if not pick.load.cancelled() and isinstance(e := pick.load.exception(), ApiError):
            raise ApiError(e.status, e.kind, compat.in_one_line(str(e)), e.headers, e.outcome)
        return None

    def withdraw(self, request: web.Request) -> None:
        """Act on Stop for a message that the page still holds back until its model has loaded."""
        if (pick := self._latest.get(describe_client(request))) and not pick.load.done():
            self._dispatcher.withdraw(pick.model)

    def _forget(self, client: str, pick: _Pick) -> None:
        if self._latest.get(client) is pick:
            del self._latest[client]
