"""Looks after all requests in flight with one timer, so that none needs timers of its own."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from aiohttp import web

from proxy.api.calls import Call
from proxy.api.exchange import Exchange, backend_error
from proxy.backends.backend import Backend
from proxy.backends.dispatcher import Dispatcher
from proxy.config.schema import Timeouts
from proxy.errors import ApiError
from proxy.records import Observer

_RATE_WINDOW_TICKS = 10
_LAST_BYTES_SECONDS = 1  # what a dead backend had sent is still passed on


@dataclass
class _Notes:
    counts: deque[tuple[float, int]] = field(
        default_factory=lambda: deque(maxlen=_RATE_WINDOW_TICKS)
    )
    shared_with_prefill_at: float = 0
    blocked_at: float = 0


class Traffic:
    def __init__(self, dispatcher: Dispatcher, observers: Sequence[Observer]) -> None:
        self.exchanges: dict[Exchange, _Notes | None] = {}
        self._dispatcher = dispatcher
        self._observers = observers

    async def carry(self, request: web.Request, call: Call) -> web.StreamResponse:
        exchange = Exchange(request, call, self._dispatcher, self._observers)
        self.exchanges[exchange] = None
        try:
            return await exchange.run()
        finally:
            del self.exchanges[exchange]

    def live_rates(self) -> dict[tuple[str, str], float]:
        """Tokens per second of the last few seconds, summed by model and group."""
        now = time.monotonic()
        rates: dict[tuple[str, str], float] = defaultdict(float)
        for exchange, notes in self.exchanges.items():
            watcher, first = exchange.reply.watcher, exchange.first_token_at
            if watcher and first and exchange.backend:
                full = notes and len(notes.counts) == _RATE_WINDOW_TICKS
                since, count = notes.counts[0] if notes and full else (first, 1)
                if now - since > 0.1:
                    info = exchange.backend.info
                    rates[info.model, info.group] += (watcher.tokens - count) / (now - since)
        return rates

    def interrupt_all(self, error: ApiError) -> None:
        for exchange in self.exchanges:
            exchange.interrupt(error)

    async def run(self) -> None:
        while True:
            t = self._dispatcher.catalog.config.timeouts
            shortest = min(t.hold_status, t.hold_status_proxied, t.keep_alive, t.client, t.stall)
            await asyncio.sleep(min(0.5, shortest / 4))
            now = time.monotonic()
            prefilling = {e.backend for e in self.exchanges if e.first_token_at is None}
            for exchange in list(self.exchanges):
                self._check(exchange, now, t, prefilling)
                await exchange.reply.keep_alive_if_due(now, t)

    def _check(
        self, exchange: Exchange, now: float, timeouts: Timeouts, prefilling: set[Backend | None]
    ) -> None:
        backend, reply = exchange.backend, exchange.reply
        if backend is None or exchange not in self.exchanges:
            return
        notes = self.exchanges[exchange] = self.exchanges[exchange] or _Notes()
        if reply.is_writing:
            notes.blocked_at = now
            if now - reply.last_sent > timeouts.client:
                message = f"the client read nothing for {timeouts.client:g} s"
                exchange.interrupt(ApiError(408, "invalid_request_error", message))
            return
        silence = now - max(exchange.last_heard, notes.blocked_at)
        if backend.failure and silence > _LAST_BYTES_SECONDS:
            exchange.interrupt(backend_error(backend.failure))
        elif reply.watcher and exchange.first_token_at:
            notes.counts.append((now, reply.watcher.tokens))
            if backend in prefilling:
                notes.shared_with_prefill_at = now
            # Beside another request's prefill, a reply gets only one token for each batch.
            shared = notes.shared_with_prefill_at > exchange.last_heard
            timeout = max(timeouts.stall, timeouts.batch) if shared else timeouts.stall
            if backend.server:
                backend.client.heard_at = max(backend.client.heard_at, exchange.last_heard)
                # It holds back text that it cannot parse yet, such as a long tool call.
                silence = min(silence, now - backend.server.progressed_at)
            if silence > timeout:
                message = f"{backend.model.name} stalled: no token for {timeout:g} s"
                exchange.interrupt(backend_error(message))
                if backend.server:
                    backend.fail(message)
