"""One request, from its place in the queue to the end of its reply."""

import asyncio
import contextlib
import time
from collections.abc import Sequence

import aiohttp
from aiohttp import web

from proxy.api import headers
from proxy.api.calls import Call
from proxy.api.endings import after_backend_error, error_from_body, opening_event
from proxy.api.reply import ClientGone, Reply
from proxy.backends.backend import Backend
from proxy.backends.dispatcher import LOAD_FAILED, Dispatcher, Lease
from proxy.errors import ApiError
from proxy.llama.connection import Response, Unreachable
from proxy.llama.usage import usage_of_body
from proxy.records import Observer, Outcome, RequestRecord, Usage

GENERATING_ROUTES = frozenset(
    ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
) | {"/completion", "/infill"}
_LARGEST_BODY_READ = 64 << 20  # a larger reply is passed on without a look at its figures
_DEATH_NOTICE_SECONDS = 0.5
_CONNECT_TRIES = 3


class Exchange:
    def __init__(
        self,
        request: web.Request,
        call: Call,
        dispatcher: Dispatcher,
        observers: Sequence[Observer],
    ) -> None:
        self.call = call
        self.reply = Reply(request, call)
        self.backend: Backend | None = None
        self.arrived = self.last_heard = time.monotonic()
        self.first_token_at: float | None = None
        self._request = request
        self._dispatcher = dispatcher
        self._observers = observers
        self._task = asyncio.current_task()
        self._lease: Lease | None = None
        self._granted_at: float | None = None
        self._interruption: ApiError | None = None
        self._status = 0
        self._usage: Usage | None = None
        self._accepted = False  # by the backend

    async def run(self) -> web.StreamResponse:
        outcome, cause, last_events = Outcome.CANCELLED, "", None
        try:
            try:
                outcome = await self._relay()
                await self.reply.end()
            except asyncio.CancelledError:
                if self._interruption is None or not self._task or self._task.uncancel():
                    raise
                raise self._interruption from None
        except ApiError as error:
            outcome = self._outcome_of(error)
            if self._status < 400:  # a backend's own error is not recorded: it can quote the prompt
                cause = str(error)
            self._status = error.status
            last_events = self.reply.fail(error)
        except ClientGone:
            self.reply.break_off()
        finally:
            self._finish(outcome, cause)
        if last_events:
            with contextlib.suppress(ClientGone):
                await self.reply.write(last_events)
                await self.reply.end()
        assert self.reply.response is not None
        return self.reply.response

    def interrupt(self, error: ApiError) -> None:
        """Ends the request from outside, and tells the client why."""
        if self._task and self._interruption is None:
            self._interruption = error
            self._task.cancel()

    async def _relay(self) -> Outcome:
        try:
            async with await self._open() as upstream:
                return await self._pass_on(upstream)
        except aiohttp.ClientError as error:
            if self.reply.watcher and self.reply.watcher.finished:
                return Outcome.OK
            raise await self._broken(f"broke off its reply ({type(error).__name__})") from None

    async def _open(self) -> Response:
        call, dispatcher = self.call, self._dispatcher
        fields = headers.for_backend(self._request, is_remote=bool(call.model.settings.url))
        if call.content_type:
            fields["Content-Type"] = call.content_type
        tries_left = _CONNECT_TRIES
        while True:
            self._lease = dispatcher.lease(call.model.name, conversation=call.conversation)
            backend = self.backend = await self._lease
            self._granted_at = self.last_heard = time.monotonic()
            tries_left -= 1
            try:
                if backend.failure is None:
                    method = self._request.method
                    return await backend.client.send(method, call.path, call.body, fields)
            except Unreachable as error:
                # Nothing was sent, so the request cannot run twice.
                failure = await self._broken(f"cannot be reached ({error})")
                if backend.server is None or not tries_left:
                    raise failure from None
                backend.fail(str(failure))
            dispatcher.release(self._lease)
            self._lease = self.backend = None

    async def _pass_on(self, upstream: Response) -> Outcome:
        reply, content, status = self.reply, upstream.content, upstream.status
        self._status, self._accepted = status, status == 200
        fields = headers.for_client(upstream.headers)
        is_stream = upstream.content_type == "text/event-stream"
        chunk = b"" if is_stream else await content.readany()
        if reply.response is not None and status >= 400:
            raise error_from_body(status, chunk + await content.read(1 << 16))
        if reply.response is None and not is_stream and content.at_eof():
            await reply.send_whole(status, fields, chunk)
            self._usage = usage_of_body(chunk) if self._accepted else None
            return _outcome_of_status(status)
        await reply.begin(status, fields, None if is_stream else upstream.content_length)
        if is_stream:
            if opening := opening_event(self.call):
                await reply.write(opening)
            return await self._pass_events(upstream)
        kept = bytearray()
        while chunk:
            self.last_heard = time.monotonic()
            if len(kept) < _LARGEST_BODY_READ and upstream.content_type == "application/json":
                kept += chunk
            await reply.write(chunk)
            chunk = await content.readany()
        self._usage = usage_of_body(kept) if self._accepted else None
        return _outcome_of_status(status)

    async def _pass_events(self, upstream: Response) -> Outcome:
        reply, watcher = self.reply, self.reply.watcher

        def watched(chunk: bytes) -> bytes:
            self.last_heard = time.monotonic()
            if watcher:
                watcher.feed(chunk)
                if self.first_token_at is None and watcher.tokens:
                    self.first_token_at = self.last_heard
            return chunk

        while chunk := await upstream.content.readany():
            await reply.write(watched(chunk))
            if reply.keeps_up:
                await upstream.pump(lambda chunk: reply.write_now(watched(chunk)))
        if watcher and watcher.error:
            if events := after_backend_error(self.call, watcher.error):
                await reply.write(events)
            return Outcome.BACKEND_ERROR
        if watcher and self.call.route in GENERATING_ROUTES and not watcher.finished:
            raise await self._broken("ended its reply before it was complete")
        return _outcome_of_status(self._status)

    async def _broken(self, what: str) -> ApiError:
        """If the process has died, its exit says more than the connection does."""
        backend = self.backend
        assert backend is not None
        if backend.server:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(backend.failed.wait(), _DEATH_NOTICE_SECONDS)
        return backend_error(backend.failure or f"{backend.model.name} {what}")

    def _outcome_of(self, error: ApiError) -> Outcome:
        if error.kind == LOAD_FAILED:
            return Outcome.LOAD_FAILED
        if error.status == 408:
            return Outcome.CANCELLED
        if self.backend is None or error.kind == "unavailable_error":
            return Outcome.REFUSED
        return _outcome_of_status(error.status)

    def _finish(self, outcome: Outcome, cause: str) -> None:
        now, call, backend, watcher = time.monotonic(), self.call, self.backend, self.reply.watcher
        self._task = None
        if watcher and self._accepted:
            if outcome is Outcome.CANCELLED and watcher.finished and not cause:
                outcome = Outcome.OK  # SDKs hang up as soon as they have read the last event
            self._usage = watcher.usage()
        record = RequestRecord(
            call.model.name,
            backend.info.group if backend else "",
            call.route,
            outcome,
            self._status or 499,
            (self._granted_at or now) - self.arrived,
            self.first_token_at and self.first_token_at - self.arrived,
            now - self.arrived,
            self._usage,
            cause,
        )
        try:
            if backend and backend.carrier and self._accepted and call.route in GENERATING_ROUTES:
                backend.carrier.note(call.route, call.body, self._usage)
            for observer in self._observers:
                observer.request_ended(record)
        finally:
            if self._lease is not None:
                self._dispatcher.release(self._lease)


def backend_error(message: str) -> ApiError:
    return ApiError(502, "server_error", message)


def _outcome_of_status(status: int) -> Outcome:
    if status < 400:
        return Outcome.OK
    return Outcome.CLIENT_ERROR if status < 500 else Outcome.BACKEND_ERROR
