"""The client's side of one request: the status line, the bytes, keep-alives and the ending."""

import contextlib
import os
import socket
import struct
import time

from aiohttp import HttpVersion10, web
from multidict import CIMultiDict

from proxy.api import headers
from proxy.api.calls import Call
from proxy.api.endings import failure_events
from proxy.api.responses import error_response
from proxy.config.schema import Timeouts
from proxy.errors import ApiError
from proxy.llama.stream import StreamWatcher

# These may answer with something other than JSON, which leading spaces would spoil.
_OPAQUE_ROUTES = ("/v1/audio/", "/upstream/")


class ClientGone(Exception):
    pass


class Reply:
    def __init__(self, request: web.Request, call: Call) -> None:
        self.response: web.StreamResponse | None = None  # set once the status line is out
        self.watcher: StreamWatcher | None = None  # set for an event stream
        self.last_sent = time.monotonic()
        self.is_writing = False
        self._request = request
        self._transport = request.transport
        self._is_chunked = False
        self._ends_by_closing = False
        self._call = call
        self._kept_alive = False
        self._body_began = False

    async def send_whole(self, status: int, fields: CIMultiDict[str], body: bytes) -> None:
        self.response = web.Response(status=status, headers=fields, body=body)
        self.last_sent = time.monotonic()
        self.is_writing = self._body_began = True
        try:
            await self.response.prepare(self._request)
            await self.response.write_eof()
        except ConnectionError:
            raise ClientGone from None

    async def begin(self, status: int, fields: CIMultiDict[str], length: int | None) -> None:
        """Does nothing if keep-alives have sent a status line already."""
        if self.response is not None:
            return
        fields.update(headers.STREAMING)
        self.response = web.StreamResponse(status=status, headers=fields)
        self.response.content_length = length
        self._body_began = length is not None
        if fields.get("Content-Type", "").startswith("text/event-stream"):
            self.watcher = StreamWatcher()
        self._ends_by_closing = length is None and self._request.version == HttpVersion10
        self._reset_on_close(True)
        try:
            await self.response.prepare(self._request)
        except ConnectionError:
            raise ClientGone from None
        self._is_chunked = "Transfer-Encoding" in self.response.headers

    async def write(self, data: bytes) -> None:
        assert self.response is not None
        self.last_sent = time.monotonic()
        self.is_writing = self._body_began = True
        try:
            await self.response.write(data)
        except ConnectionError:
            raise ClientGone from None
        self.is_writing = False

    @property
    def keeps_up(self) -> bool:
        """Whether the client is there, and has taken all that was written."""
        transport = self._transport
        return not (
            transport is None or transport.is_closing() or transport.get_write_buffer_size()
        )

    def write_now(self, data: bytes) -> bool:
        """Goes on with an event stream without a task. Returns `keeps_up`."""
        if self._transport is None or self._transport.is_closing():
            return False
        self.last_sent = time.monotonic()
        self._transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._is_chunked else data)
        return not self._transport.get_write_buffer_size()

    async def end(self) -> None:
        """Lets the client have all of its reply before the proxy does its bookkeeping."""
        self._reset_on_close(False)
        if self.response is not None and self.keeps_up:
            await self.response.write_eof()
            os.sched_yield()  # a client on this machine tends to be woken on this very core

    async def keep_alive_if_due(self, now: float, timeouts: Timeouts) -> None:
        """Only a real status is understood by every client, so this starts as late as is safe."""
        silence = timeouts.keep_alive
        if not self._kept_alive:
            proxied = headers.came_through_reverse_proxy(self._request)
            silence = min(timeouts.hold_status, timeouts.hold_status_proxied if proxied else 1e9)
        if now - self.last_sent < silence or not self.keeps_up:
            return
        call = self._call
        if self.watcher is None and (self._body_began or call.route.startswith(_OPAQUE_ROUTES)):
            return
        kind = "text/event-stream" if call.streams else "application/json"
        with contextlib.suppress(ClientGone, ConnectionError):
            await self.begin(200, CIMultiDict({"Content-Type": kind}), None)
            assert self.response is not None
            if self.watcher is None or self.watcher.between_events:
                self._kept_alive, self.last_sent = True, now
                await self.response.write(b": ping\n\n" if self.watcher else b" ")

    def fail(self, error: ApiError) -> bytes | None:
        """Ends the reply as a failure. Returns the events that are still to be written, if any."""
        if self.response is None:
            self.response = error_response(error)
        elif self.watcher and self.watcher.between_events and not self.is_writing:
            return failure_events(self._call, error, self._request.headers.get("User-Agent", ""))
        else:
            self.break_off()
        return None

    def break_off(self) -> None:
        """Closes the connection without the end of the body, which every client notices."""
        if self._transport and self.keeps_up:
            self._transport.close()
        elif self._transport:
            self._transport.abort()

    def _reset_on_close(self, resets: bool) -> None:
        """In HTTP/1.0, which nginx speaks by default, an orderly close says that all is there."""
        if self._ends_by_closing and self._transport and not self._transport.is_closing():
            sock = self._transport.get_extra_info("socket")
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))
