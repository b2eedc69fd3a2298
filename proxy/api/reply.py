"""The client's side of one request: the status line, the bytes, keep-alives and the ending."""

import asyncio
import time
from collections.abc import Awaitable, Callable

import orjson
from aiohttp import HttpVersion10, web
from multidict import CIMultiDict

from proxy.api import compat
from proxy.api.responses import UNBUFFERED, error_response
from proxy.api.resumable import StreamBuffer
from proxy.api.routing import Call
from proxy.config.schema import Timeouts
from proxy.errors import ApiError
from proxy.llama.stream import StreamWatcher


class Reply:
    """Writes one reply, and keeps the client waiting while there is nothing to write.

    Only a real status is understood by every client, so keep-alives that commit to a 200 begin as
    late as is safe. Writing to a client that has gone does nothing: `on_gone` has been called then,
    with the cause if the proxy dropped it.
    """

    def __init__(
        self,
        request: web.Request,
        call: Call,
        timeouts: Timeouts,
        on_gone: Callable[[str], None],
        buffer: StreamBuffer | None = None,
    ) -> None:
        self.response: web.StreamResponse | None = None  # set once the reply is committed
        self.watcher: StreamWatcher | None = None  # set for an event stream
        self._request = request
        self._call = call
        self._timeouts = timeouts
        self._on_gone = on_gone
        self._buffer = buffer
        self._ends_by_closing = False
        self._body_began = False
        self._is_whole = False
        self._last_sent = time.monotonic()
        self._is_writing = False
        self._allowed_silence = compat.longest_wait_for_status(request, timeouts)
        self._keep_alive: asyncio.Task[None] | None = None
        self._timer = self._set_timer()

    @property
    def is_committed(self) -> bool:
        """Whether it is too late for a status. A stream that is resumed later gets a 200 too."""
        return self.response is not None or bool(self._buffer and self._request.transport is None)

    @property
    def is_complete(self) -> bool:
        """Whether the client has been sent the whole of a good reply."""
        if self.watcher:
            return self.watcher.finished and not self.watcher.error
        return self._is_whole

    async def upgrade(self, websocket: web.WebSocketResponse) -> None:
        self.response, self._body_began = websocket, True
        await self._send(websocket.prepare, self._request)

    async def send_whole(self, response: web.Response) -> None:
        """Send a reply whose body is all there, in one piece."""
        self.response, self._body_began = response, True
        await self._send(response.prepare, self._request)
        await self._send(response.write_eof)
        self._is_whole = self._request.transport is not None

    async def begin(self, status: int, headers: CIMultiDict[str], length: int | None) -> None:
        """Commit the reply, unless keep-alives have done that already."""
        if self.response is not None:
            return
        headers.update(UNBUFFERED)
        self.response = web.StreamResponse(status=status, headers=headers)
        self.response.content_length = length
        self._body_began = length is not None
        self._ends_by_closing = length is None and self._request.version == HttpVersion10
        if self._ends_by_closing:
            compat.set_reset_on_close(self._request, True)
        await self._send(self.response.prepare, self._request)
        if self.response.content_type == "text/event-stream":
            self.watcher = StreamWatcher(self._call.prompts)
            if opening := compat.opening_event(self._call):
                await self.write(opening)

    async def write(self, data: bytes, is_padding: bool = False) -> None:
        assert self.response is not None
        self._body_began |= not is_padding
        if self._buffer and self.watcher:
            self._buffer.append(data)
        await self._send(self.response.write, data)

    async def end(self) -> None:
        """End the reply as a success."""
        assert self.response is not None
        self._body_began, self.watcher = True, None  # so that no keep-alive follows
        if self._ends_by_closing:
            compat.set_reset_on_close(self._request, False)
        await self._send(self.response.write_eof)

    async def fail(self, error: ApiError) -> None:
        """End the reply as a failure, in a way that the client cannot take for success."""
        if self.is_committed and self.response is None:
            await self._commit()  # the page will come back for the stream, and read the error there
        if self.response is None:
            await self.send_whole(error_response(error))
        elif self.watcher and self.watcher.between_events:
            user_agent = self._request.headers.get("User-Agent", "")
            await self.write(compat.failure_events(self._call, error, user_agent))
            await self.end()
        else:
            if not (self.watcher or self._body_began):
                await self.write(orjson.dumps({"error": error.detail()}))
            self.break_off()

    def break_off(self) -> None:
        """Close the connection without the end of the body, which every client notices."""
        if self._buffer:
            self._buffer.is_broken_off = True
        if transport := self._request.transport:
            if transport.get_write_buffer_size():
                transport.abort()
            else:
                transport.close()

    def close(self) -> None:
        self._timer.cancel()
        self._on_gone = lambda _: None
        if self._buffer:
            self._buffer.finish()

    async def _send(self, send: Callable[..., Awaitable[object]], *arguments: object) -> None:
        """Do one write. Every byte for the client goes through here."""
        if self._request.transport is None:
            return
        self._last_sent, self._is_writing = time.monotonic(), True
        try:
            await send(*arguments)
        except ConnectionError:
            self._on_gone("")
        finally:
            self._is_writing = False

    def _set_timer(self) -> asyncio.TimerHandle:
        shortest = min(self._allowed_silence, self._timeouts.keep_alive, self._timeouts.client)
        return asyncio.get_running_loop().call_later(shortest / 4, self._check_silence)

    def _check_silence(self) -> None:
        self._timer = self._set_timer()
        silence, transport = time.monotonic() - self._last_sent, self._request.transport
        if transport is None:
            return
        if self._is_writing and silence > self._timeouts.client:
            self._on_gone(f"the client read nothing for {self._timeouts.client:g} s")
            transport.abort()
        elif silence >= self._allowed_silence and not transport.get_write_buffer_size():
            # With nothing left to send, this task never waits, so it cannot overlap another write.
            self._keep_alive = asyncio.create_task(self._send_keep_alive())

    async def _send_keep_alive(self) -> None:
        self._allowed_silence = self._timeouts.keep_alive
        if self.response is None:
            if not self._call.streams and compat.takes_interim_responses(self._request):
                await self._send(self._request.writer.write, b"HTTP/1.1 102 Processing\r\n\r\n")
                return
            if not self._call.answers_in_json:
                return  # spaces or pings would spoil audio
            await self._commit()
        if self.watcher and self.watcher.between_events:
            await self.write(b": ping\n\n", is_padding=True)
        elif not (self.watcher or self._body_began):
            await self.write(b" ", is_padding=True)

    async def _commit(self) -> None:
        kind = "text/event-stream" if self._call.streams else "application/json"
        await self.begin(200, CIMultiDict({"Content-Type": kind}), None)
