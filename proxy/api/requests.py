"""/api/requests and /api/history: the requests in flight, and those that have ended."""

import contextlib
import re
import time
from collections.abc import Awaitable
from dataclasses import replace
from typing import Any, TypeVar

from aiohttp import web

from proxy.api.captures import first_difference
from proxy.api.exchange import Exchange
from proxy.api.relay import Relay
from proxy.api.responses import Route, json_response, uncached_json
from proxy.api.routing import CHAT, MESSAGES, RESPONSES
from proxy.backends.backend import Backend
from proxy.backends.dispatcher import Dispatcher
from proxy.concurrency import BackgroundTasks, in_thread, with_timeout
from proxy.errors import ApiError, BackendError, bad_request, cancelled, not_found
from proxy.observe.history import REQUESTS_KEPT, History
from proxy.observe.history_file import HistoryError
from proxy.records import Outcome, RequestRecord

T = TypeVar("T")

# llama-server's /slots tells how many tokens it has read, but only these routes tell of how many.
_COUNTING_ROUTES = {
    CHAT: f"{CHAT}/input_tokens",
    RESPONSES: f"{RESPONSES}/input_tokens",
    MESSAGES: f"{MESSAGES}/count_tokens",
}
_USAGE_FIELDS = (
    *("prompt_tokens", "cached_tokens", "generated_tokens"),
    *("prefill_rate", "output_rate", "acceptance", "clocked_rate", "cache_reuse"),
)
_COUNT_TIMEOUT = 30
_MOST_ENDED = 1000  # in one answer
_TIMELINE_SECONDS = 86400
_ID = "{id:[0-9]{1,18}}"


class RequestRoutes:
    """Shows the operator what each request is doing, and lets them end it."""

    def __init__(self, dispatcher: Dispatcher, relay: Relay, history: History) -> None:
        self._dispatcher = dispatcher
        self._relay = relay
        self._history = history
        self._tasks = BackgroundTasks()

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/api/requests", self._list),
            Route("GET", f"/api/requests/{_ID}", self._show),
            Route("POST", f"/api/requests/{_ID}/cancel", self._cancel),
            Route("GET", "/api/history", self._recent_history),
        ]

    async def _list(self, request: web.Request) -> web.Response:
        """List the running requests, the waiting ones by priority, and the latest `ended` ones."""
        count = min(whole_number(request, "ended"), _MOST_ENDED)
        ended = await self._latest_ended(count) if count else []
        live = sorted(self._relay.exchanges.values(), key=_place_in_list)
        listed = live[: whole_number(request, "limit", len(live))]
        return uncached_json(
            {
                "requests": list(map(self._describe, listed)),
                "unlisted": len(live) - len(listed),
                "ended": list(map(_describe_ended, ended)),
            }
        )

    async def _latest_ended(self, count: int) -> list[RequestRecord]:
        """Return requests in the order of their ends. Without the stored history, this run's."""
        stored: list[RequestRecord] = []
        with contextlib.suppress(HistoryError):
            stored = await self._history.db.requests(limit=count)
        records = {record.id: record for record in (*stored, *self._ended_in_memory())}
        return sorted(records.values(), key=lambda record: record.at)[-count:]

    def _ended_in_memory(self) -> list[RequestRecord]:
        return [entry.record for entry in self._history.requests_after(0)]

    async def _recent_history(self, request: web.Request) -> web.Response:
        """Answer with this run's changes after a number. Without one, earlier runs come first."""
        history, after = self._history, whole_number(request, "after")
        earlier, spans = [], []
        if "after" not in request.query:
            with contextlib.suppress(HistoryError):  # /api/status tells of it
                stored = await history.db.requests(limit=REQUESTS_KEPT)
                earlier = [(0, r) for r in reversed(stored) if r.at < history.started]
                timeline = await history.db.timeline(time.time() - _TIMELINE_SECONDS)
                spans = [replace(s, number=0) for s in timeline if s.started < history.started]
        entries = [*earlier, *history.requests_after(after)][-REQUESTS_KEPT:]
        return uncached_json(
            {
                "latest": history.latest,
                "requests": [{"number": n} | _describe_ended(record) for n, record in entries],
                "spans": spans + history.spans_after(after),
            }
        )

    async def _show(self, request: web.Request) -> web.Response:
        request_id = int(request.match_info["id"])
        db = self._history.db
        ended = (record for record in self._ended_in_memory() if record.id == request_id)
        if exchange := self._relay.exchanges.get(request_id):
            shown = self._describe(exchange)
        elif record := next(ended, None) or await from_history(db.request(request_id)):
            shown = _describe_ended(record)
            shown["build"] = record.backend and record.backend.build
            shown["flags"] = record.backend and record.backend.flags
        else:
            raise not_found(f"request {request_id} is not known")
        shown["capture"] = None
        if capture := self._relay.captures.get(request_id):
            earlier = self._relay.captures.before(capture)
            shown["capture"] = {
                "sent": capture.sent.decode(errors="replace"),
                "forwarded": capture.forwarded.decode(errors="replace"),
                "first_difference": await in_thread(first_difference, capture, earlier),
            }
        return uncached_json(shown)

    async def _cancel(self, request: web.Request) -> web.Response:
        request_id = int(request.match_info["id"])
        if not (exchange := self._relay.exchanges.get(request_id)):
            raise not_found(f"request {request_id} is not waiting or running")
        exchange.interrupt(cancelled("the operator cancelled this request"))
        return json_response({"success": True})

    def _describe(self, exchange: Exchange) -> dict[str, Any]:
        call, backend, now = exchange.call, exchange.backend, time.monotonic()
        waiting = self._dispatcher.ticket_view(exchange.leases[-1]) if exchange.leases else None
        phase = waiting.phase if waiting else _phase_at_backend(exchange)
        return {
            "id": exchange.id,
            "client": call.client,
            "model": call.model.name,
            "group": backend.info.group if backend else "",
            "route": call.route,
            "priority": call.priority.name.lower(),
            "phase": phase,
            "cause": waiting and waiting.cause,
            "seconds": exchange.phases(now),
            "total_seconds": now - exchange.arrived,
            "load_progress": self._load_progress(call.model.name) if phase == "load" else None,
            "prefill": self._prefill_progress(exchange) if phase == "prefill" else None,
            "generated_tokens": _generated_tokens(exchange),
            "tokens_per_second": exchange.live_rate(now),
        }

    def _load_progress(self, model: str) -> float | None:
        views = self._dispatcher.model_view(model).backends
        known = (self._dispatcher.backend(view.id).load_progress for view in views)
        return next((progress for progress in known if progress is not None), None)

    def _prefill_progress(self, exchange: Exchange) -> dict[str, Any] | None:
        """Return the prompt's tokens: read so far, taken from the cache, and in all if known."""
        slot = exchange.work.slot
        if not (slot and exchange.backend and "n_prompt_tokens_processed" in slot):
            return None
        if exchange.prompt_tokens is None:
            exchange.prompt_tokens = 0
            self._tasks.start(_count_prompt(exchange, exchange.backend))
        return {
            "processed": slot["n_prompt_tokens_processed"],
            "cached": slot.get("n_prompt_tokens_cache", 0),
            "total": exchange.prompt_tokens or None,
        }


def whole_number(request: web.Request, name: str, default: int = 0) -> int:
    """Return a parameter of the query, or raise a 400."""
    if not re.fullmatch(r"[0-9]{1,18}", text := request.query.get(name, str(default))):
        raise bad_request(f"`{name}` must be a whole number, 0 or more")
    return int(text)


async def from_history(query: Awaitable[T]) -> T:
    """Return the stored history's answer, or raise a 503 that says why there is none."""
    try:
        return await query
    except HistoryError as error:
        raise ApiError(503, "unavailable_error", str(error)) from None


def _describe_ended(record: RequestRecord) -> dict[str, Any]:
    usage = {name: record.usage and getattr(record.usage, name) for name in _USAGE_FIELDS}
    if record.outcome is not Outcome.OK:  # /v1/messages says 0 until its last event
        usage["generated_tokens"] = usage["generated_tokens"] or None
    return {
        "id": record.id,
        "at": record.at,
        "client": record.client,
        "model": record.model,
        "group": record.group,
        "route": record.route,
        "priority": record.priority.name.lower(),
        "outcome": record.outcome,
        "status": record.status,
        "error": record.error or None,
        "cache_miss": record.cache_miss,
        "seconds": record.seconds,
        "queue_seconds": record.seconds.queue,
        "first_token_seconds": record.first_token_seconds,
        "total_seconds": record.seconds.total,
        **usage,
    }


def _place_in_list(exchange: Exchange) -> tuple[bool, int]:
    return (False, 0) if exchange.backend else (True, -exchange.call.priority)


def _phase_at_backend(exchange: Exchange) -> str:
    if exchange.backend is None:
        return "cards"
    if exchange.sent_at is None:
        return "prefill" if exchange.work.slot else "restore"
    is_reading = exchange.call.generates and not _generated_tokens(exchange)
    return "prefill" if is_reading else "output"


def _generated_tokens(exchange: Exchange) -> int:
    if exchange.reply.watcher and exchange.reply.watcher.tokens:
        return exchange.reply.watcher.tokens
    match exchange.work.slot:
        case {"next_token": [{"n_decoded": int(count)}, *_]}:
            return count
    return 0


async def _count_prompt(exchange: Exchange, backend: Backend) -> None:
    """Have the backend tokenize a prompt. That is done only for a prefill that somebody watches."""
    if route := _COUNTING_ROUTES.get(exchange.call.generates or ""):
        with contextlib.suppress(BackendError, TimeoutError):
            call = backend.client.call(route, exchange.call.body)
            match await with_timeout(call, _COUNT_TIMEOUT):
                case {"input_tokens": int(count)}:
                    exchange.prompt_tokens = count
