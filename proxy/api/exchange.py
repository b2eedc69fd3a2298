"""One request for a model, from its place in the queue to the end of its reply."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Callable

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt

from proxy.api import compat, headers
from proxy.api.reply import Reply
from proxy.api.resumable import ResumableStreams
from proxy.api.routing import MESSAGES, RESPONSES, Call
from proxy.backends.backend import Backend
from proxy.backends.dispatcher import Dispatcher, Lease
from proxy.backends.health import Work
from proxy.backends.prefill import HandOvers, prefill_name
from proxy.config.schema import Timeouts
from proxy.errors import ApiError, BackendError, backend_failed, cancelled
from proxy.kv.manager import Turn
from proxy.llama.client import CONNECTION_ERRORS, is_not_listening, is_own_shortage
from proxy.llama.usage import BodyWatcher, Counters, from_slot
from proxy.records import BackendKind, Outcome, Phases, Reason, RequestRecord, Usage

log = logging.getLogger("dealer")

_BACKENDS_TRIED = 3
_EXIT_NOTICE_TIMEOUT = 0.5  # from a broken connection until the process's exit is known
_LAST_BYTES_SECONDS = 1  # what a failed backend had sent is still passed on for this long
_RATE_SAMPLE_SECONDS = 0.5


class NotSentError(ApiError):
    """The backend failed before it got the request, so another can take it without a second run."""

    def __init__(self, message: str) -> None:
        super().__init__(502, "server_error", message, outcome=Outcome.BACKEND_ERROR)


class Exchange:
    """Runs one request. `run` tells its whole story; anything else only calls `interrupt`."""

    def __init__(
        self,
        request_id: int,
        request: web.Request,
        call: Call,
        turn: Turn | None,
        dispatcher: Dispatcher,
        hand_overs: HandOvers,
        streams: ResumableStreams,
        timeouts: Timeouts,
    ) -> None:
        self.id = request_id
        self.call = call
        self.arrived = time.monotonic()
        self.leases: list[Lease] = []  # one for each backend that was tried
        self.backend: Backend | None = None
        self.work = Work(self._on_hang, takes_slot=call.takes_slot)
        self.hands_over = False  # `backend` is its model's prefill group
        self.sent_at: float | None = None
        self.first_token_at: float | None = None
        self.prompt_tokens: int | None = None  # counted only while somebody watches its prefill
        self._request = request
        self._turn = turn
        self._dispatcher = dispatcher
        self._hand_overs = hand_overs
        self._hand_over_seconds = 0.0
        self._scope: asyncio.Timeout | None = None
        self._interruption: ApiError | None = None
        self._backend_failure: ApiError | None = None
        self._status = 0
        self._backend_error = ""  # in the proxy's own words
        self._usage: Usage | None = None
        self._counters_at_start: Counters | None = None
        self._granted_at: float | None = None
        self._last_token_at = 0.0
        self._token_counts: deque[tuple[float, int]] = deque(maxlen=10)
        self._buffer = streams.open(request, self._on_stop) if call.streams else None
        self.reply = Reply(request, call, timeouts, self.on_client_gone, self._buffer)

    async def run(self, publish: Callable[[RequestRecord], None]) -> None:
        """Serve the request. However it ends, its record is published and its lease released."""
        try:
            outcome, failure = await self._serve()
            publish(await self._build_record(outcome, failure))
        finally:
            if self.leases:
                self._dispatcher.release(self.leases[-1])
        await (self._tell_failure(failure) if failure else self.reply.end())

    def interrupt(self, error: ApiError, delay: float = 0) -> None:
        """End the request from outside, and tell the client why. The first cause counts."""
        self._interruption = self._interruption or error
        if self._scope and not self._scope.expired():
            self._scope.reschedule(asyncio.get_running_loop().time() + delay)

    def close(self) -> None:
        """Break the exchange's reference cycles, so that its body is freed at once.

        It would otherwise stay until a full garbage collection, which stalls every stream.
        """
        self.reply.close()
        self.work.on_hang = lambda _: None
        self._interruption = self._backend_failure = None

    def on_client_gone(self, cause: str = "") -> None:
        if self._buffer is None:  # a resumable stream goes on without its client
            self.interrupt(cancelled(cause))

    def live_rate(self, now: float) -> float | None:
        """Return the tokens a second of the last few seconds, if the reply is streaming."""
        if not (self._token_counts and self.reply.watcher):
            return None
        since, count = self._token_counts[0]
        return (self.reply.watcher.tokens - count) / (now - since) if now - since > 0.1 else None

    def phases(self, now: float) -> Phases:
        """Return where the time has gone so far."""
        waits = [
            waiting.waited if (waiting := self._dispatcher.ticket_view(lease)) else lease.waited
            for lease in self.leases
        ]
        load, slot = sum(wait.load for wait in waits), sum(wait.slot for wait in waits)
        granted, sent = self._granted_at or now, self.sent_at or now
        # The `cards` phase also has the time spent measuring, or on a backend that failed unused.
        cards = max(0, granted - self.arrived - load - slot - self._hand_over_seconds)
        # The KV store may prefill a system prompt by itself before the request is sent.
        early_prefill = min(self._turn.prefill_seconds if self._turn else 0, sent - granted)
        if self.first_token_at or self.call.streams:
            late_prefill = (self.first_token_at or now) - sent
        else:  # only the reply's timings tell exactly, and one that has not ended has none
            seen = self.work.seen_prefilling_at - sent
            measured = self._usage.prompt_seconds - early_prefill if self._usage else seen
            late_prefill = min(max(0, measured), now - sent)
        restore, output = sent - granted - early_prefill, now - sent - late_prefill
        prefill = self._hand_over_seconds + early_prefill + late_prefill
        return Phases(cards, load, slot, restore, prefill, output)

    async def _serve(self) -> tuple[Outcome, ApiError | None]:
        """Return how the request ended, and the failure that its client has to be told of."""
        try:
            async with self._interruptible():
                return await self._serve_on_some_backend(), None
        except ApiError as error:
            # SDKs hang up as soon as they have read the last event.
            if error.outcome is Outcome.CANCELLED and self.reply.is_complete:
                return compat.outcome_of_status(self._status), None
            return error.outcome, error
        except Exception as error:
            log.exception("unexpected error in request %d", self.id)
            message = f"the proxy failed: {type(error).__name__}"
            return Outcome.BACKEND_ERROR, ApiError(500, "server_error", message)

    @contextlib.asynccontextmanager
    async def _interruptible(self) -> AsyncIterator[None]:
        """Raise the error of an `interrupt` at whatever the block is waiting for."""
        try:
            async with asyncio.timeout(0 if self._interruption else None) as self._scope:
                yield
        except TimeoutError:
            if self._interruption is None:
                raise
            raise self._interruption from None
        finally:
            self._scope = None

    async def _serve_on_some_backend(self) -> Outcome:
        if self._turn and self.call.model.prefill:
            await self._prefill_on_idle_cards(self._turn)
        await self._dispatcher.prepare(self.call.model)
        try:
            return await self._serve_on_next_backend()
        except NotSentError:  # setting up the retries would cost every request 0.1 ms
            return await AsyncRetrying(
                retry=retry_if_exception_type(NotSentError),
                stop=stop_after_attempt(_BACKENDS_TRIED - 1),
                reraise=True,
            )(self._serve_on_next_backend)

    async def _prefill_on_idle_cards(self, turn: Turn) -> None:
        """Have a prefill group read the prompt first, if its cards are free and that pays."""
        dispatcher, model = self._dispatcher, self.call.model
        group = dispatcher.model_view(prefill_name(model))
        load_seconds = 0 if group.backends else group.load_seconds or 0
        if group.running or group.wait or not self._hand_overs.would_pay(model, turn, load_seconds):
            return
        if not dispatcher.model_view(model.name).backends:
            forecast = dispatcher.forecast(model.name)
            if forecast.blocked_by:  # the request is about to be refused
                return
            if not forecast.evicts:
                dispatcher.load(model.name, Reason.PRELOAD)  # so that it loads during the prefill
        self.leases.append(dispatcher.lease(group.name, needs_slot=True))
        with contextlib.suppress(ApiError):  # no cards are free, or its load has failed
            self.backend = await self.leases[-1].backend
            began, self.hands_over = time.monotonic(), True
            try:
                await self._hand_overs.prefill_on(self.backend, turn, self.work)
            finally:
                self._hand_over_seconds = time.monotonic() - began
                self.backend, self.work.slot, self.hands_over = None, None, False

    async def _serve_on_next_backend(self) -> Outcome:
        call, turn, session = self.call, self._turn, self._request.headers.get("X-Session-Id")
        if self.leases:
            self._dispatcher.release(self.leases[-1])
        if self._scope and self._interruption and self._interruption is self._backend_failure:
            self._interruption = None  # it was about the last backend, which never got the request
            self._scope.reschedule(None)
        self.backend = self._granted_at = None
        self.leases.append(
            self._dispatcher.lease(
                call.model.name,
                conversation=session or (turn.conversation if turn else None),
                priority=call.priority,
                needs_slot=call.takes_slot,
            )
        )
        backend = self.backend = await self.leases[-1].backend
        self._granted_at = time.monotonic()
        if backend.failure.done():
            raise NotSentError(backend.failure.result())
        backend.failure.add_done_callback(self._on_backend_failure)
        try:
            return await self._serve_on(backend)
        except CONNECTION_ERRORS as error:
            raise await self._connection_failure(backend, error) from None
        finally:
            backend.failure.remove_done_callback(self._on_backend_failure)

    async def _serve_on(self, backend: Backend) -> Outcome:
        call = self.call
        with backend.health.watching(self.work):
            body = await self._restore_cache(backend)
            has_timings = call.generates != MESSAGES and (
                call.generates != RESPONSES or call.streams
            )
            if backend.counters and not has_timings:
                self._counters_at_start = await backend.counters.read_at_start()
            if backend.failure.done():
                raise NotSentError(backend.failure.result())
            sent_headers = self._headers_for_backend()
            self.sent_at = time.monotonic()
            backend.health.note_sent(self.work)
            response = await backend.client.send(
                self._request.method, call.path, body, sent_headers
            )
            try:
                self._status = response.status
                return await self._pass_on(backend, response)
            finally:
                response.close()  # which also makes the backend stop an unfinished reply

    async def _restore_cache(self, backend: Backend) -> bytes:
        """Have the backend hold as much of the prompt as is stored, and return the body to send."""
        if self._turn is None:
            return self.call.body
        try:
            return await self._turn.prepare(backend.slot_cache)
        except BackendError as error:
            raise await self._fail_before_sending(
                backend, f"has to be restarted: {error}"
            ) from None

    def _headers_for_backend(self) -> CIMultiDict[str]:
        sent = headers.for_backend(self._request, has_url=bool(self.call.model.settings.url))
        if self.call.content_type:
            sent["Content-Type"] = self.call.content_type
        if headers.PRIORITY in sent:  # another llama-dealer must not grant what this one has not
            sent[headers.PRIORITY] = self.call.priority.name.lower()
        return sent

    async def _pass_on(self, backend: Backend, response: aiohttp.ClientResponse) -> Outcome:
        if self.reply.is_committed and response.status >= 300:
            self.work.has_progressed = True
            raise compat.BackendReplyError(response.status, await response.content.read(1 << 16))
        if response.content_type == "text/event-stream":
            return await self._pass_events(backend, response)
        await self._pass_body(backend, response)
        return compat.outcome_of_status(response.status)

    async def _pass_events(self, backend: Backend, response: aiohttp.ClientResponse) -> Outcome:
        reply, work = self.reply, self.work
        await reply.begin(response.status, headers.for_client(response.headers), None)
        watcher = reply.watcher
        while chunk := await response.content.readany():
            if watcher is None or watcher.feed(chunk):
                work.has_progressed = True
                if watcher and watcher.tokens:
                    self._note_tokens(watcher.tokens)
            await self._write(chunk)
        if watcher and watcher.error:
            self._backend_error = "the backend sent an error in mid-stream; see its log"
            if events := compat.after_backend_error(self.call, watcher.error):
                await reply.write(events)
            return Outcome.BACKEND_ERROR
        may_be_cut = watcher and not watcher.finished
        if may_be_cut and (self.call.generates or await self._ended_by_crash(backend, response)):
            raise await self._broken(backend, "ended its reply before it was complete")
        return compat.outcome_of_status(response.status)

    async def _pass_body(self, backend: Backend, response: aiohttp.ClientResponse) -> None:
        reply, content, watcher = self.reply, response.content, BodyWatcher()
        client_headers = headers.for_client(response.headers)
        chunk = await content.readany()
        if response.status >= 400:
            self._backend_error = compat.summarize_error(response.status, chunk)
            self.work.takes_slot = False  # a refusal shows nothing of the card
        is_whole = content.at_eof() and reply.response is None
        if not is_whole:
            await reply.begin(response.status, client_headers, response.content_length)
        while chunk:
            self.work.has_progressed |= not chunk.isspace()  # whitespace is a proxy's keep-alive
            if response.content_type == "application/json":
                watcher.feed(chunk)
            if is_whole:
                break
            await self._write(chunk)
            chunk = await content.readany()
        if await self._ended_by_crash(backend, response):
            raise await self._broken(backend, "ended its reply before it was complete")
        self._usage = watcher.usage() if response.status == 200 else None
        if is_whole:
            self.work.has_progressed = self.work.waits_for_client = True
            whole = web.Response(status=response.status, headers=client_headers, body=chunk)
            await reply.send_whole(whole)

    async def _write(self, chunk: bytes) -> None:
        self.work.waits_for_client = True
        await self.reply.write(chunk)
        self.work.waits_for_client = False

    def _note_tokens(self, count: int) -> None:
        now = self._last_token_at = time.monotonic()
        if self.first_token_at is None:
            self.first_token_at, self.work.is_generating = now, True
        if not self._token_counts or now - self._token_counts[-1][0] >= _RATE_SAMPLE_SECONDS:
            self._token_counts.append((now, count))

    async def _ended_by_crash(self, backend: Backend, response: aiohttp.ClientResponse) -> bool:
        """Tell a crash from the end of a reply whose only ending is that the connection closes."""
        if response.content_length is not None or "Transfer-Encoding" in response.headers:
            return False
        return not await backend.client.is_listening(self.call.model.settings.health)

    async def _connection_failure(self, backend: Backend, error: Exception) -> ApiError:
        if is_own_shortage(error):
            message = "the proxy has no file descriptor left; raise its limit (ulimit -n)"
            return ApiError(503, "unavailable_error", message, {"Retry-After": "1"})
        if not isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            return await self._broken(backend, f"broke off its reply ({type(error).__name__})")
        cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else "timed out"
        what = f"cannot be reached ({cause})"
        if backend.info.kind is BackendKind.LOCAL and is_not_listening(error):
            return await self._fail_before_sending(backend, what)
        return backend_failed(f"{backend.model.name} {what}")

    async def _fail_before_sending(self, backend: Backend, what: str) -> NotSentError:
        """Report a backend that cannot take this request, which has not been sent to it."""
        backend.failure.remove_done_callback(self._on_backend_failure)
        self.sent_at = None
        backend.fail(str(await self._broken(backend, what)))
        return NotSentError(backend.failure.result())

    async def _broken(self, backend: Backend, what: str) -> ApiError:
        """Return the error for a broken reply. If the process has died, its exit says more."""
        if backend.info.kind is BackendKind.LOCAL and not self.reply.is_complete:
            await asyncio.wait([backend.failure], timeout=_EXIT_NOTICE_TIMEOUT)
        failure = backend.failure
        return backend_failed(
            failure.result() if failure.done() else f"{backend.model.name} {what}"
        )

    async def _tell_failure(self, error: ApiError) -> None:
        await self.reply.fail(error)

    async def _build_record(self, outcome: Outcome, failure: ApiError | None) -> RequestRecord:
        """Work out the usage and return the record, while the backend is still leased."""
        now, backend, call = time.monotonic(), self.backend, self.call
        if self.reply.watcher and self._status == 200:
            self._usage = self.reply.watcher.usage()
        if (usage := self._usage) and backend and call.generates and outcome is Outcome.OK:
            if backend.counters:
                await backend.counters.complete(usage, self._counters_at_start)
            if not usage.generation_seconds:
                self._add_clocked_speed(usage, now)
        cache_miss = self._turn.finish(usage) if self._turn else None
        if outcome is not Outcome.OK and not (usage and usage.generated_tokens):
            usage = from_slot(self.work.slot) or usage  # the counts that /slots last showed
        cause = failure.summary if isinstance(failure, compat.BackendReplyError) else failure
        return RequestRecord(
            self.id,
            time.time(),
            call.client,
            call.model.name,
            call.route,
            outcome,
            failure.status if failure else self._status,
            call.priority,
            self.phases(now),
            self.first_token_at and self.first_token_at - self.arrived,
            usage,
            str(cause or self._backend_error),
            cache_miss,
            backend.info if backend else None,
        )

    def _add_clocked_speed(self, usage: Usage, now: float) -> None:
        """Time a reply by the proxy's clock, which for an unstreamed one includes the prefill."""
        if self.first_token_at:
            tokens, seconds = usage.generated_tokens - 1, self._last_token_at - self.first_token_at
        else:
            tokens, seconds = usage.generated_tokens, now - (self.sent_at or now)
        if tokens > 0 and seconds > 0:
            usage.clocked_tokens, usage.clocked_seconds = tokens, seconds

    def _on_backend_failure(self, failure: asyncio.Future[str]) -> None:
        if self._interruption is None and self.backend and self.backend.failure is failure:
            self._backend_failure = backend_failed(failure.result())
            self.interrupt(self._backend_failure, delay=_LAST_BYTES_SECONDS)

    def _on_hang(self, what: str) -> None:
        self.interrupt(backend_failed(f"{self.call.model.name} {what}"))

    def _on_stop(self) -> None:
        self.interrupt(cancelled("the reply was stopped"))
