"""A WebSocket to a model, which holds the model like a reply for as long as it is in use."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable

import aiohttp
from aiohttp import WSCloseCode, WSMsgType, web

from proxy.api.exchange import Exchange
from proxy.backends.backend import Backend
from proxy.concurrency import first_of, with_timeout
from proxy.errors import ApiError
from proxy.records import Outcome

IDLE_SECONDS = 5  # after this much silence, a WebSocket gives way to whoever waits for its backend
_ANSWER_SECONDS = 300  # the same while the server owes an answer, which may begin with a prefill
_CLOSE_TIMEOUT = 3
_LARGEST_MESSAGE = 64 << 20
_LONGEST_CLOSE_REASON = 123  # set by the protocol

_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


def is_websocket(request: web.Request) -> bool:
    return request.method == "GET" and web.WebSocketResponse().can_prepare(request).ok


class WebSocketExchange(Exchange):
    """Passes messages both ways. Silence is normal here, so the health monitor gets no work."""

    _client: web.WebSocketResponse | None = None
    _last_message_at = 0.0
    _is_unanswered = False  # the client spoke last
    _is_responding = False  # a response of OpenAI's realtime dialect has begun and not ended

    async def _serve_on(self, backend: Backend) -> Outcome:
        offered = self._request.headers.get("Sec-WebSocket-Protocol", "").replace(",", " ").split()
        self.sent_at = self._last_message_at = time.monotonic()
        try:
            with backend.health.watching(self.work):
                server = await backend.client.open_websocket(
                    self.call.path, self._headers_for_backend(), offered, _LARGEST_MESSAGE
                )
                self.work.has_progressed = True
        except aiohttp.WSServerHandshakeError as error:
            status = error.status if error.status >= 400 else 502
            message = f"{backend.model.name} answered {error.status} and opened no WebSocket"
            raise ApiError(status, "server_error", message, outcome=Outcome.BACKEND_ERROR) from None
        async with server:
            chosen = [server.protocol] if server.protocol else []
            client = web.WebSocketResponse(protocols=chosen, max_msg_size=_LARGEST_MESSAGE)
            self._status, self._client = 101, client
            await self.reply.upgrade(client)
            code = await first_of(
                self._pass_messages(client, server, if_broken=WSCloseCode.GOING_AWAY),
                self._pass_messages(server, client, if_broken=WSCloseCode.INTERNAL_ERROR),
                self._wait_until_in_the_way(backend),
            )
            if code == WSCloseCode.INTERNAL_ERROR and not client.closed:
                raise await self._broken(backend, "broke off the WebSocket")
            reason = (
                b"idle, and its model is needed" if code == WSCloseCode.TRY_AGAIN_LATER else b""
            )
            await self._close(client.close(code=code, message=reason), server.close(code=code))
        return Outcome.OK

    async def _pass_messages(self, source: _Socket, destination: _Socket, if_broken: int) -> int:
        """Return the code to close with, once either side has closed."""
        try:
            async for message in source:
                self._note_message(message, is_clients=source is self._client)
                if message.type is WSMsgType.TEXT:
                    await destination.send_str(message.data)
                elif message.type is WSMsgType.BINARY:
                    await destination.send_bytes(message.data)
                self._last_message_at = time.monotonic()
                if self.backend and source is not self._client:
                    self.work.waits_for_client = False
                    self.backend.health.note_progress()
        except ConnectionError:
            return WSCloseCode.GOING_AWAY
        if source.close_code == WSCloseCode.ABNORMAL_CLOSURE:
            return if_broken
        return source.close_code or WSCloseCode.OK

    def _note_message(self, message: aiohttp.WSMessage, is_clients: bool) -> None:
        text = message.data if message.type is WSMsgType.TEXT else ""
        self._is_unanswered = is_clients and '"input_audio_buffer.append"' not in text
        if not is_clients:
            self.work.waits_for_client = True  # until it has been passed on
            self._is_responding |= '"response.created"' in text
            self._is_responding &= '"response.done"' not in text

    async def _wait_until_in_the_way(self, backend: Backend) -> int:
        while True:
            await asyncio.sleep(IDLE_SECONDS / 10)
            is_owed = self._is_unanswered or self._is_responding
            is_working = is_owed and not self.work.waits_for_client
            silence = time.monotonic() - self._last_message_at
            is_idle = silence >= (_ANSWER_SECONDS if is_working else IDLE_SECONDS)
            if is_idle and self._dispatcher.is_wanted(backend):
                return WSCloseCode.TRY_AGAIN_LATER

    def on_client_gone(self, cause: str = "") -> None:
        if not (self._client and self._client.closed):  # after a close, that is the normal end
            super().on_client_gone(cause)

    async def _tell_failure(self, error: ApiError) -> None:
        if self._client is None:
            await super()._tell_failure(error)
        elif self._client.prepared:
            reason = str(error).encode("ascii", errors="replace")[:_LONGEST_CLOSE_REASON]
            await self._close(self._client.close(code=WSCloseCode.INTERNAL_ERROR, message=reason))

    async def _close(self, *closings: Awaitable[bool]) -> None:
        """Close politely, unless that takes long because one side has stopped reading."""
        # After a send that was cancelled while it waited, aiohttp's close raises CancelledError.
        closed = asyncio.gather(*closings, return_exceptions=True)
        with contextlib.suppress(TimeoutError):
            results = await with_timeout(closed, _CLOSE_TIMEOUT)
            if all(isinstance(result, bool) for result in results):
                return
        self.reply.break_off()
