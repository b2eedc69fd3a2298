"""Resumable streams, as llama-server offers them to its chat page.

A stream that is asked for with an X-Conversation-Id goes on when its client leaves, until it ends
or is deleted, and can be read again from any byte. The proxy keeps these streams itself, so that
they hold their lease to the end, work with any backend, and outlast a swap.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable

from aiohttp import web

from proxy.api.access import KEY
from proxy.api.bodies import BodyReader
from proxy.api.headers import CONVERSATION_ID
from proxy.api.responses import UNBUFFERED, Access, Route, json_response
from proxy.errors import bad_request, not_found

# After a reload the chat page reads a stream from its start, and a token takes it about 600 bytes.
_KEPT_BYTES = 128 << 20  # of a stream in progress, from its end, and of all finished ones together
_KEPT_SECONDS = 300  # after its end
_MOST_FINISHED = 256
_PIECE_BYTES = 256 << 10

_StreamKey = tuple[str, str]  # the API key, so that nobody reads another's stream, and the id


class StreamBuffer:
    """The latest bytes of one stream, exactly as its first client was sent them."""

    def __init__(self, stop: Callable[[], None], on_finish: Callable[[], None]) -> None:
        self.stop = stop
        self.started_at = int(time.time())
        self.completed_at = 0
        self.dropped = 0  # the bytes before those that are kept
        self.is_broken_off = False  # it failed in the middle of an event, so holds no error
        self._data = bytearray()
        self._changed = asyncio.Event()
        self._on_finish = on_finish

    @property
    def size(self) -> int:
        return self.dropped + len(self._data)

    def append(self, data: bytes) -> None:
        self._data += data
        if (excess := len(self._data) - _KEPT_BYTES) > 0:
            del self._data[:excess]
            self.dropped += excess
        self._changed.set()

    def finish(self) -> None:
        self.completed_at = int(time.time())
        self.stop = lambda: None  # frees the request and its body
        self._changed.set()
        self._on_finish()

    async def read_from(self, offset: int) -> AsyncIterator[bytes]:
        """Yield the bytes from `offset` on as they come. Raises ConnectionError for a bad end."""
        while offset >= self.dropped:
            start = offset - self.dropped
            if data := bytes(self._data[start : start + _PIECE_BYTES]):
                offset += len(data)
                yield data
            elif self.is_broken_off:
                break
            elif self.completed_at:
                return
            else:
                self._changed.clear()
                await self._changed.wait()
        raise ConnectionError


class ResumableStreams:
    """The streams that can be resumed, and llama-server's three routes for them."""

    def __init__(self, bodies: BodyReader, on_early_stop: Callable[[web.Request], None]) -> None:
        """`on_early_stop` gets each DELETE for which no stream is in progress."""
        self._bodies = bodies
        self._on_early_stop = on_early_stop
        self._streams: dict[_StreamKey, StreamBuffer] = {}

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/v1/stream", self._resume, Access.USE),
            Route("DELETE", "/v1/stream", self._delete, Access.USE),
            Route("POST", "/v1/streams/lookup", self._look_up, Access.USE),
        ]

    def open(self, request: web.Request, stop: Callable[[], None]) -> StreamBuffer | None:
        """Return a buffer if the request asks for one. It ends the conversation's last stream."""
        if not (conversation := request.headers.get(CONVERSATION_ID)):
            return None
        key = _owner(request), conversation
        self._discard(key)
        buffer = self._streams[key] = StreamBuffer(stop, self._expire_later)
        return buffer

    def _expire_later(self) -> None:
        asyncio.get_running_loop().call_later(_KEPT_SECONDS + 1, self._expire)
        self._expire()

    def _expire(self) -> None:
        finished = [(key, s) for key, s in self._streams.items() if s.completed_at]
        finished.sort(key=lambda entry: entry[1].completed_at)
        kept = 0
        for newer, (key, stream) in enumerate(reversed(finished)):
            kept += stream.size - stream.dropped
            is_old = time.time() - stream.completed_at > _KEPT_SECONDS
            if is_old or newer >= _MOST_FINISHED or kept > _KEPT_BYTES or not stream.size:
                del self._streams[key]

    def _discard(self, key: _StreamKey) -> None:
        if stream := self._streams.pop(key, None):
            stream.stop()

    async def _resume(self, request: web.Request) -> web.StreamResponse:
        stream, offset = self._streams.get(_key_in_query(request)), request.query.get("from") or "0"
        if stream is None:
            raise not_found("the stream was not found, or has expired")
        if not (offset.isascii() and offset.isdecimal() and len(offset) < 19):
            raise bad_request("`from` must be a number of bytes")
        if int(offset) < stream.dropped:
            raise bad_request("the stream is no longer kept from that offset")
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"} | UNBUFFERED)
        try:
            await response.prepare(request)
            async for data in stream.read_from(int(offset)):
                await response.write(data)
        except ConnectionError:
            if request.transport:
                request.transport.close()  # without the end of the body, which the client notices
        return response

    async def _delete(self, request: web.Request) -> web.Response:
        key = _key_in_query(request)
        if key not in self._streams or self._streams[key].completed_at:
            self._on_early_stop(request)
        self._discard(key)
        return web.Response(status=204)

    async def _look_up(self, request: web.Request) -> web.Response:
        """List the streams of the given conversations, whose ids may go on with `::MODEL`."""
        asked = (await self._bodies.read_object(request)).get("conversation_ids")
        ids = {id_ for id_ in asked if isinstance(id_, str)} if isinstance(asked, list) else set()
        return json_response(
            [
                {
                    "conversation_id": id_,
                    "is_done": bool(stream.completed_at),
                    "total_bytes": stream.size,
                    "started_at": stream.started_at,
                    "completed_at": stream.completed_at,
                }
                for (owner, id_), stream in self._streams.items()
                if owner == _owner(request) and {id_, id_.partition("::")[0]} & ids
            ]
        )


def _owner(request: web.Request) -> str:
    return key.key if (key := request.get(KEY)) else ""


def _key_in_query(request: web.Request) -> _StreamKey:
    if not (conversation := request.query.get("conv_id")):
        raise bad_request("name the stream, as in ?conv_id=ID")
    return _owner(request), conversation
