"""/api/holds: keeps cards free for a training job or a game, also across restarts of the proxy."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any, Literal

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from proxy.api.bodies import BodyReader
from proxy.api.relay import Relay
from proxy.api.responses import Route, json_lines, json_response
from proxy.backends.dispatcher import Dispatcher, Hold
from proxy.catalog.inventory import renamings
from proxy.catalog.models import Catalog
from proxy.concurrency import BackgroundTasks, in_thread
from proxy.config.load import suggest
from proxy.errors import ApiError, bad_request, cancelled, not_found
from proxy.llama.devices import canonical, endpoint
from proxy.paths import write_json
from proxy.scheduler.view import HoldView, View

log = logging.getLogger("dealer")

_REPORT_INTERVAL = 0.25
_LONGEST_HOLD_SECONDS = 10 * 365 * 86400


class HoldRequest(BaseModel):
    """The body of POST /api/holds."""

    model_config = ConfigDict(extra="forbid", strict=True)

    cards: list[str] | None = None  # by default, every card
    seconds: float | None = Field(None, gt=0, le=_LONGEST_HOLD_SECONDS)  # or until released
    force: bool = False  # ends the replies in progress on the cards


class StoredHold(BaseModel):
    """One hold, as the file keeps it."""

    id: int
    cards: list[str]
    until: float | None  # a Unix time

    @property
    def name(self) -> str:
        return f"(hold {self.id})"

    @property
    def refusal(self) -> str:
        end = "`llama-dealer release`"
        if self.until is not None:
            end = time.strftime("%F %H:%M %Z", time.localtime(self.until))
        return f"{', '.join(self.cards)}: held for another program until {end}"


class _HoldsFile(BaseModel):
    """The contents of the file of holds."""

    format: Literal[1] = 1
    last_id: int = 0  # ids are never used again, so that a late release cannot end another's hold
    holds: list[StoredHold] = []


class HoldRoutes:
    """The operator's holds. Unlike a sweep's, they refuse the requests that need their cards."""

    def __init__(
        self,
        catalog: Callable[[], Catalog],
        dispatcher: Dispatcher,
        relay: Relay,
        bodies: BodyReader,
        path: Path,
    ) -> None:
        self._catalog = catalog
        self._dispatcher = dispatcher
        self._relay = relay
        self._bodies = bodies
        self._path = path
        self._holds: dict[int, tuple[StoredHold, Hold]] = {}
        self._last_id = 0
        self._writing = asyncio.Lock()
        self._tasks = BackgroundTasks()

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/api/holds", self._hold),
            Route("POST", "/api/holds/release", self._release),
        ]

    async def restore(self, _: web.Application) -> None:
        """Take up the holds of the last run. This must happen before any model is preloaded."""
        stored = await in_thread(_read_holds, self._path)
        self._last_id = stored.last_id
        for hold in stored.holds:
            if hold.until is None or hold.until > time.time():
                self._begin(hold)

    def describe(self, view: View) -> list[dict[str, Any]]:
        """Return the holds for /api/status. One whose cards are not free yet has a `cause`."""
        return [
            stored.model_dump()
            | {"name": stored.name, "granted": seen.granted, "cause": _wait_cause(seen, view)}
            for stored, hold in self._holds.values()
            if (seen := view.holds.get(hold.ticket))
        ]

    async def _hold(self, request: web.Request) -> web.StreamResponse:
        try:
            asked = HoldRequest.model_validate(await self._bodies.read_object(request))
        except ValidationError as error:
            key, *_ = error.errors()[0]["loc"]
            raise bad_request(f"{str(key)[:50]}: {error.errors()[0]['msg']}") from None
        catalog = self._catalog()
        cards = catalog.cards if asked.cards is None else known_cards(asked.cards, catalog)
        if not cards:
            raise bad_request("there is no card to hold")
        self._last_id += 1
        until = asked.seconds and time.time() + asked.seconds
        stored = StoredHold(id=self._last_id, cards=cards, until=until)
        hold = self._begin(stored)
        if asked.force:
            ending = cancelled(f"the operator ended this reply; {stored.refusal}")
            self._relay.interrupt_where(lambda info: not set(cards).isdisjoint(info.cards), ending)
        await asyncio.shield(self._tasks.start(self._save()))
        return await json_lines(request, self._report(stored, hold))

    async def _report(self, stored: StoredHold, hold: Hold) -> AsyncIterator[dict[str, Any]]:
        while not hold.granted.done():
            view = self._dispatcher.view()
            cause = _wait_cause(view.holds[hold.ticket], view) or "a measurement is ending"
            yield {"event": "waiting", "id": stored.id, "cause": cause}
            await asyncio.wait([hold.granted], timeout=_REPORT_INTERVAL)
        if hold.granted.cancelled():
            raise ApiError(409, "unavailable_error", "the hold ended before its cards were free")
        hold.granted.result()  # raises the refusal
        yield {"event": "held", **stored.model_dump()}

    async def _release(self, request: web.Request) -> web.Response:
        """End the hold that the body's `id` names, or every hold."""
        hold_id = (await self._bodies.read_object(request)).get("id")
        if hold_id is not None and not (type(hold_id) is int and hold_id in self._holds):
            raise not_found("there is no such hold; `llama-dealer status` lists them")
        ended = [self._end(id_) for id_ in ([hold_id] if hold_id else list(self._holds))]
        await asyncio.shield(self._tasks.start(self._save()))
        return json_response({"released": [stored.model_dump() for stored in ended]})

    def _begin(self, stored: StoredHold) -> Hold:
        hold = self._dispatcher.hold(stored.name, stored.cards, stored.refusal)
        self._holds[stored.id] = stored, hold
        if stored.until is not None:
            self._tasks.start(self._end_on_time(stored.id, stored.until))
        return hold

    def _end(self, hold_id: int) -> StoredHold:
        stored, hold = self._holds.pop(hold_id)
        self._dispatcher.end_hold(hold)
        return stored

    async def _end_on_time(self, hold_id: int, until: float) -> None:
        # The loop's own clock stands still while the machine is suspended, so this keeps looking.
        while hold_id in self._holds and (left := until - time.time()) > 0:
            await asyncio.sleep(min(left, 5))
        if hold_id in self._holds:
            self._end(hold_id)

    async def _save(self) -> None:
        async with self._writing:
            holds = [stored for stored, _ in self._holds.values()]
            contents = _HoldsFile(last_id=self._last_id, holds=holds)
            try:
                await in_thread(write_json, self._path, contents)
            except OSError as error:
                log.error("holds will not outlast a restart: %s: %s", self._path, error.strerror)


def _wait_cause(hold: HoldView, view: View) -> str | None:
    if hold.granted:
        return None
    causes = (b.leaving_cause for b in view.backends.values() if set(b.cards) & set(hold.cards))
    cause = "; ".join(dict.fromkeys(filter(None, causes)))
    return cause or f"{', '.join(hold.waits_for)} must end first"


def _read_holds(path: Path) -> _HoldsFile:
    try:
        return _HoldsFile.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        pass
    except (OSError, ValidationError) as error:
        log.error("no cards are held, since %s cannot be read (%s)", path, type(error).__name__)
    return _HoldsFile()


def known_cards(names: object, catalog: Catalog) -> list[str]:
    """Return the proxy's own names for these cards, or raise a 400."""
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise bad_request('"cards" must be a list of card names')
    same = renamings(catalog.config.same_cards)

    def own_name(name: str) -> str:
        card = endpoint(canonical(name))
        return same.get(card, card)

    grouped = (card for group in catalog.config.groups.values() for card in group.cards)
    known = dict.fromkeys([*catalog.cards, *map(own_name, grouped)])
    cards = list(dict.fromkeys(own_name(name[:300]) for name in names))
    for card in cards:
        if card not in known:
            raise bad_request(f"the proxy has no card {card!r}; {suggest(card, known)}")
    return cards
