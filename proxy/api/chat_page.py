"""/: llama.cpp's own chat page. Only files that are in memory can be reached through here."""

import asyncio
import gzip
import logging
import time
from collections.abc import Callable

from aiohttp import ETag, web

from proxy.api.chat_page_files import STATIC_SUFFIX, PageFile, Source, fetch_page, sources_in
from proxy.api.responses import Access, Route
from proxy.catalog.models import Catalog
from proxy.concurrency import in_thread
from proxy.errors import BackendError
from proxy.process.child import Supervisor

log = logging.getLogger("dealer")

_RETRY_SECONDS = 60


class ChatPageRoutes:
    """Serves the page's files, which it takes from a llama-server at the first visit."""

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
        """Visitors share one fetch, which goes on if they leave."""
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
                log.warning("no chat page from %s: %s", source.launcher[-1], error)
        self._files, self._sources = files, sources
        self._retry_at = time.monotonic() + _RETRY_SECONDS


async def _response(request: web.Request, file: PageFile) -> web.Response:
    # Always checked again, since a new binary may use the same file names.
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
