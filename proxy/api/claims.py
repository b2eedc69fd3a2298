"""Lends cards to a program that runs its own process on them, as `sweep` does.

The borrower names cards and processes. Nothing that it sends is ever run or signalled.
"""

import asyncio
import contextlib
import re
import time
import uuid
from pathlib import Path

import orjson
from aiohttp import web

from proxy.api.responses import json_response
from proxy.api.services import Services
from proxy.catalog.inventory import renamings
from proxy.catalog.models import Catalog
from proxy.config.load import suggest
from proxy.errors import ApiError, bad_request, shutting_down
from proxy.llama.devices import canonical, endpoint
from proxy.process import guardian

_BEAT_SECONDS = 0.5
# How long the borrower's guardian gets to end a process that cannot be watched from here.
_UNREPORTED_SECONDS = 2  # it has only just started, if at all
_UNSEEN_SECONDS = 15  # it is in another container or on another machine
_MARK = re.compile(rf"\0{guardian.MARK_VARIABLE}=(\w+)")


def routes(services: Services) -> list[web.RouteDef]:
    desk = _Desk(services)
    return [
        web.post("/api/claims", desk.claim),
        web.post("/api/claims/{id}/process", desk.note_process),
        web.post("/api/claims/{id}/release", desk.release),
    ]


class _Loan:
    def __init__(self, cards: list[str]) -> None:
        self.id = uuid.uuid4().hex
        self.cards = cards
        self.granted = asyncio.Event()
        self.over = asyncio.Event()
        self.process: tuple[int, int, str] | None = None  # as guardian.members takes it
        self.grace: float = _UNREPORTED_SECONDS

    async def wait_until_vacated(self) -> None:
        began = time.monotonic()
        while time.monotonic() < began + self.grace or await self._members():
            await asyncio.sleep(0.05)

    async def _members(self) -> list[int]:
        return await asyncio.to_thread(guardian.members, *self.process) if self.process else []


class _Desk:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._loans: dict[str, _Loan] = {}
        self._keepers: set[asyncio.Task[ApiError | None]] = set()

    async def claim(self, request: web.Request) -> web.StreamResponse:
        body = await self._services.bodies.read_object(request)
        if body.keys() != {"cards"}:
            raise bad_request('a claim takes "cards" and nothing else')
        loan = _Loan(_known_cards(body["cards"], self._services.catalog))
        # A task of its own, since this one is cancelled as soon as the client hangs up.
        keeper = asyncio.create_task(self._keep(loan))
        self._keepers.add(keeper)
        keeper.add_done_callback(self._keepers.discard)
        try:
            return await self._report(request, loan, keeper)
        finally:
            loan.over.set()
            if not loan.granted.is_set():
                keeper.cancel()

    async def note_process(self, request: web.Request) -> web.Response:
        body = await self._services.bodies.read_object(request)
        loan, pid, started = self._loan(request), body.get("pid"), body.get("started")
        if not (type(pid) is int and type(started) is int and 0 < pid < 1 << 32):
            raise bad_request('the body needs a "pid", and "started" from its /proc/PID/stat')
        # In another namespace the same number means another process, or none.
        is_seen = guardian.stat_fields(pid)[19:20] == [b"%d" % started]
        loan.process = (pid, started, _mark_of(pid)) if is_seen else None
        loan.grace = 0 if is_seen else _UNSEEN_SECONDS
        return json_response({"watched": is_seen})

    async def release(self, request: web.Request) -> web.Response:
        loan = self._loan(request)
        loan.grace = 0  # the borrower has seen its process go
        loan.over.set()
        return json_response({"success": True})

    def _loan(self, request: web.Request) -> _Loan:
        if loan := self._loans.get(request.match_info["id"]):
            return loan
        raise ApiError(404, "not_found_error", "no such claim is held")

    async def _keep(self, loan: _Loan) -> ApiError | None:
        dispatcher = self._services.dispatcher
        facilities = dispatcher.facilities
        try:
            async with dispatcher.claim(loan.cards):
                vram_before = await facilities.telemetry.vram_used(loan.cards)
                self._loans[loan.id] = loan
                loan.granted.set()
                await loan.over.wait()
                await loan.wait_until_vacated()
                await facilities.telemetry.wait_for_release(vram_before)
                facilities.vacated_at |= dict.fromkeys(loan.cards, time.monotonic())
        except ApiError as refusal:
            return refusal
        finally:
            self._loans.pop(loan.id, None)
        return None

    async def _report(
        self, request: web.Request, loan: _Loan, keeper: asyncio.Task[ApiError | None]
    ) -> web.StreamResponse:
        state = self._services.dispatcher.scheduler.state
        headers = {"Content-Type": "application/x-ndjson", "X-Accel-Buffering": "no"}
        response = web.StreamResponse(headers=headers)
        while True:
            await _one_beat(loan.over if loan.granted.is_set() else loan.granted, keeper)
            refusal = keeper.result() if keeper.done() else None
            if state.closing:
                refusal = shutting_down()
            if refusal and not response.prepared:
                raise refusal
            line: dict[str, object]
            if refusal:
                line = {"error": refusal.detail()}
            elif loan.over.is_set():
                line = {"state": "released"}
            elif loan.granted.is_set():
                line = {"state": "granted", "id": loan.id, "cards": loan.cards}
            else:
                owners = state.instances.values()
                names = {o.spec.name for o in owners if set(o.placement.cards) & set(loan.cards)}
                line = {"state": "waiting", "holders": sorted(names)}
            try:
                await response.prepare(request)
                await response.write(orjson.dumps(line) + b"\n")
            except ConnectionError:
                return response
            if refusal or line["state"] == "released":
                return response


async def _one_beat(event: asyncio.Event, keeper: asyncio.Task[ApiError | None]) -> None:
    waiter = asyncio.create_task(event.wait())
    try:
        await asyncio.wait([waiter, keeper], timeout=_BEAT_SECONDS, return_when="FIRST_COMPLETED")
    finally:
        waiter.cancel()


def _known_cards(names: object, catalog: Catalog) -> list[str]:
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise bad_request('"cards" must be a list of card names')
    same = renamings(catalog.config.same_cards)

    def settled(name: str) -> str:
        card = endpoint(canonical(name))
        return same.get(card, card)

    grouped = (card for group in catalog.config.groups.values() for card in group.cards)
    known = dict.fromkeys([*catalog.cards, *map(settled, grouped)])
    cards = list(dict.fromkeys(settled(name[:300]) for name in names))
    for card in cards:
        if card not in known:
            raise bad_request(f"the proxy has no card {card!r}; {suggest(card, known)}")
    return cards


def _mark_of(pid: int) -> str:
    """What tells the children that have left its session. Another user's cannot be read."""
    with contextlib.suppress(OSError):
        if match := _MARK.search("\0" + Path(f"/proc/{pid}/environ").read_text(errors="replace")):
            return match[1]
    return ""
