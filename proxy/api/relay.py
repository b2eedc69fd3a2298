"""All the requests in flight: starts an exchange for each, and accounts for those it refuses."""

import asyncio
import re
import time
from collections import defaultdict
from collections.abc import Callable

from aiohttp import web

from proxy.api.access import describe_client
from proxy.api.captures import Capture, Captures
from proxy.api.exchange import Exchange
from proxy.api.resumable import ResumableStreams
from proxy.api.routing import Call, loggable
from proxy.backends.dispatcher import Dispatcher
from proxy.backends.prefill import HandOvers
from proxy.catalog.models import Catalog
from proxy.concurrency import BackgroundTasks
from proxy.errors import ApiError
from proxy.kv.manager import KvManager
from proxy.records import BackendInfo, Observers, RequestRecord


class Relay:
    """Runs each request as an Exchange, and knows which are waiting or running."""

    def __init__(
        self,
        catalog: Callable[[], Catalog],
        dispatcher: Dispatcher,
        hand_overs: HandOvers,
        kv: KvManager,
        streams: ResumableStreams,
        observers: Observers,
        next_request_id: Callable[[], int],
    ) -> None:
        self.exchanges: dict[int, Exchange] = {}  # by request id, oldest first
        self.captures = Captures(lambda: catalog().config.capture)
        self._catalog = catalog
        self._dispatcher = dispatcher
        self._hand_overs = hand_overs
        self._kv = kv
        self._streams = streams
        self._observers = observers
        self._next_request_id = next_request_id
        self._tasks = BackgroundTasks()
        self._hang_ups = asyncio.Lock()

    async def serve(
        self, request: web.Request, call: Call, kind: type[Exchange] = Exchange
    ) -> web.StreamResponse:
        """Return the reply once it has been sent.

        The exchange gets a task of its own, since aiohttp cancels this one when the client leaves,
        and a resumable stream or the bookkeeping must go on then.
        """
        request_id, turn = self._next_request_id(), None
        if call.generates and call.fields is not None:
            turn = self._kv.begin_turn(
                request_id, call.model, call.generates, call.fields, call.body
            )
        self.captures.add(Capture(request_id, call.model.name, call.sent_body or b"", call.body))
        call.fields = call.sent_body = None  # together they are several times the body's size
        timeouts = self._catalog().config.timeouts
        exchange = kind(
            request_id,
            request,
            call,
            turn,
            self._dispatcher,
            self._hand_overs,
            self._streams,
            timeouts,
        )
        self.exchanges[request_id] = exchange
        running = self._tasks.start(self._run(exchange))
        try:
            await asyncio.shield(running)
        except asyncio.CancelledError:
            # One for each turn of the loop, so that a crowd which hangs up stalls no stream.
            async with self._hang_ups:
                exchange.on_client_gone()
                await asyncio.sleep(0)
            await asyncio.wait([running])  # its body counts against the limit until then
            raise
        assert exchange.reply.response is not None
        return exchange.reply.response

    def note_refusal(self, request: web.Request, error: ApiError) -> None:
        """Account for a request that was refused before it became an exchange."""
        record = RequestRecord(
            self._next_request_id(),
            time.time(),
            describe_client(request),
            model="",
            route=loggable(request.path),
            outcome=error.outcome,
            status=error.status,
            error=_without_free_text(error),
        )
        self._observers.tell(lambda observer: observer.request_ended(record))

    def live_rates(self) -> dict[tuple[str, str], float]:
        """Return the tokens a second of the replies that are streaming, by model and group."""
        now = time.monotonic()
        rates: dict[tuple[str, str], float] = defaultdict(float)
        for exchange in self.exchanges.values():
            if exchange.backend and (rate := exchange.live_rate(now)) is not None:
                rates[exchange.backend.info.model, exchange.backend.info.group] += rate
        return rates

    def interrupt_all(self, error: ApiError) -> None:
        for exchange in self.exchanges.values():
            exchange.interrupt(error)

    def interrupt_where(self, is_meant: Callable[[BackendInfo], bool], error: ApiError) -> None:
        """End the replies in progress on some backends. A prefill group gives way by itself."""
        for exchange in self.exchanges.values():
            if (backend := exchange.backend) and is_meant(backend.info) and not exchange.hands_over:
                exchange.interrupt(error)

    async def _run(self, exchange: Exchange) -> None:
        try:
            await exchange.run(self._publish)
        finally:
            self.exchanges.pop(exchange.id, None)
            exchange.close()

    def _publish(self, record: RequestRecord) -> None:
        del self.exchanges[record.id]
        self._observers.tell(lambda observer: observer.request_ended(record))


def _without_free_text(error: ApiError) -> str:
    """Return a refusal's message for the log. What it quotes may be a prompt in the wrong field."""
    return re.sub(r"""(['"])(.*)\1(?=; )""", lambda m: f"'{loggable(m[2])}'", str(error), count=1)
