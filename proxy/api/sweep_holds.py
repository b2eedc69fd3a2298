"""/api/claims: holds cards for a sweep, which runs its own process on them.

The sweep only names cards and processes. Nothing that it sends is ever run or signalled.
"""

import asyncio
import contextlib
import itertools
import time
import uuid
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from proxy.api.bodies import BodyReader
from proxy.api.holds import known_cards
from proxy.api.responses import Route, json_lines, json_response
from proxy.backends.cards import CardGate, TakenCards
from proxy.backends.dispatcher import Dispatcher, Hold
from proxy.catalog.models import Catalog
from proxy.concurrency import BackgroundTasks, in_thread, with_timeout
from proxy.errors import bad_request, not_found, shutting_down
from proxy.process import procfs
from proxy.process.guardian import MARK_VARIABLE, Family

_REPORT_INTERVAL = 0.5
# How long a killed sweep's guardian gets to end a process that cannot be watched from here.
_UNREPORTED_SECONDS = 2  # it has only just started, if at all
_UNSEEN_SECONDS = 15  # it is in another container or on another machine


@dataclass
class _SweepHold:
    """A hold that lasts while a sweep's connection is open, and until its process has gone."""

    hold: Hold
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    cards: TakenCards | None = None  # set once it is granted
    released: asyncio.Event = field(default_factory=asyncio.Event)
    process: Family | None = None
    grace_seconds: float = _UNREPORTED_SECONDS


class SweepHoldRoutes:
    """Gives a sweep cards in turn with the models."""

    def __init__(
        self,
        catalog: Callable[[], Catalog],
        dispatcher: Dispatcher,
        gate: CardGate,
        bodies: BodyReader,
    ) -> None:
        self._catalog = catalog
        self._dispatcher = dispatcher
        self._gate = gate
        self._bodies = bodies
        self._holds: dict[str, _SweepHold] = {}
        self._tasks = BackgroundTasks()

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/api/claims", self._hold),
            Route("POST", "/api/claims/{id}/process", self._note_process),
            Route("POST", "/api/claims/{id}/release", self._release),
        ]

    async def _hold(self, request: web.Request) -> web.StreamResponse:
        body = await self._bodies.read_object(request)
        if body.keys() != {"cards"}:
            raise bad_request('a claim takes "cards" and nothing else')
        cards = known_cards(body["cards"], self._catalog())
        taken = {other.hold.info.model for other in self._holds.values()}
        name = next(n for n in map("(sweep {})".format, itertools.count(1)) if n not in taken)
        sweep = _SweepHold(self._dispatcher.hold(name, cards, refusal=None))
        self._holds[sweep.id] = sweep
        try:
            async with contextlib.aclosing(self._report(sweep)) as lines:
                return await json_lines(request, lines)
        finally:
            self._tasks.start(self._end(sweep))  # this task is cancelled when the sweep hangs up

    async def _report(self, sweep: _SweepHold) -> AsyncGenerator[dict[str, Any], None]:
        hold = sweep.hold
        await asyncio.wait([hold.granted], timeout=_REPORT_INTERVAL)
        while not hold.granted.done():
            yield {
                "state": "waiting",
                "holders": self._dispatcher.view().holds[hold.ticket].waits_for,
            }
            await asyncio.wait([hold.granted], timeout=_REPORT_INTERVAL)
        hold.granted.result()  # raises the refusal
        sweep.cards = await self._gate.lend(hold.info.cards)
        while not sweep.released.is_set():
            if self._dispatcher.is_closing:
                raise shutting_down()
            yield {"state": "granted", "id": sweep.id, "cards": hold.info.cards}
            with contextlib.suppress(TimeoutError):
                await with_timeout(sweep.released.wait(), _REPORT_INTERVAL)
        yield {"state": "released"}

    async def _end(self, sweep: _SweepHold) -> None:
        """Give the cards back once the sweep's process has gone, and its memory with it."""
        if sweep.cards:
            began = time.monotonic()
            while time.monotonic() < began + sweep.grace_seconds or await _is_running(
                sweep.process
            ):
                await asyncio.sleep(0.05)
            await self._gate.give_back(sweep.cards)
            self._gate.note_vacated(sweep.cards.cards)
        del self._holds[sweep.id]
        self._dispatcher.end_hold(sweep.hold)

    async def _note_process(self, request: web.Request) -> web.Response:
        body = await self._bodies.read_object(request)
        sweep, pid, started = self._named_in(request), body.get("pid"), body.get("started")
        if not (type(pid) is int and type(started) is int and 0 < pid < 1 << 32):
            raise bad_request('the body needs a "pid", and "started" from its /proc/PID/stat')
        # In another namespace the same number means another process, or none.
        is_seen = (stat := procfs.stat(pid)) is not None and stat.started == started
        mark = procfs.environment(pid).get(MARK_VARIABLE, "") if is_seen else ""
        sweep.process = Family(pid, started, mark) if is_seen else None
        sweep.grace_seconds = 0 if is_seen else _UNSEEN_SECONDS
        return json_response({"watched": is_seen})

    async def _release(self, request: web.Request) -> web.Response:
        sweep = self._named_in(request)
        sweep.grace_seconds = 0  # the sweep has seen its process go
        sweep.released.set()
        return json_response({"success": True})

    def _named_in(self, request: web.Request) -> _SweepHold:
        if sweep := self._holds.get(request.match_info["id"]):
            return sweep
        raise not_found("no such claim is held")


async def _is_running(process: Family | None) -> bool:
    try:
        return bool(process and await in_thread(process.members))
    except OSError:
        return True  # /proc cannot be read for the moment, so it may be
