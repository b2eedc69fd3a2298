"""/: llama.cpp's own chat page. Only files that are in memory can be reached through here."""

import asyncio
import gzip
import logging
import time

from aiohttp import ETag, web

from proxy.api.chat_page_files import STATIC_SUFFIX, PageFile, Source, fetch_page, sources_in
from proxy.api.guard import OPEN
from proxy.api.services import Services
from proxy.errors import BackendError

log = logging.getLogger("dealer")

_RETRY_SECONDS = 60


def routes(services: Services) -> list[web.RouteDef]:
    page = _ChatPage(services)
    return [
        web.get("/", page.index, name=f"{OPEN}chat"),
        web.get(f"/{{file:.+{STATIC_SUFFIX}}}", page.file, name=f"{OPEN}chat_file"),
    ]


class _ChatPage:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._files: dict[str, PageFile] = {}
        self._sources: list[Source] | None = None
        self._retry_at = 0.0
        self._refreshing: asyncio.Task[None] | None = None

    async def index(self, request: web.Request) -> web.Response:
        await self._refreshed()
        if not self._files:
            return web.Response(status=302, headers={"Location": "/ui"})
        return await _response(request, self._files["/"])

    async def file(self, request: web.Request) -> web.Response:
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
        sources = await asyncio.to_thread(sources_in, self._services.catalog)
        if sources == self._sources and (self._files or time.monotonic() < self._retry_at):
            return
        files: dict[str, PageFile] = {}
        for source in sources:
            try:
                files = await fetch_page(source, self._services.dispatcher.facilities.supervisor)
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
        response.body = await asyncio.to_thread(gzip.decompress, file.gzipped)
    return response
