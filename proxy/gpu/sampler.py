"""Reads the cards from the event loop, and counts their energy for the models that own them.

A call into the driver of a hung card never returns. So each call has a thread of its own, a card
has at most one call in flight, and nobody waits for a call that is already overdue.
"""

import asyncio
import itertools
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, NoReturn, TypeVar

from proxy.concurrency import BackgroundTasks, first_of, in_thread
from proxy.gpu.card import Card, CardReading, joules_between
from proxy.gpu.sensors import FAMILIES_WITH_SENSORS, match_family, of_family
from proxy.llama.binary import Device
from proxy.llama.devices import family_and_number
from proxy.records import BackendInfo, Observer, Reason

log = logging.getLogger("dealer")

T = TypeVar("T")

DRIVER_TIMEOUT = 2.0
RELEASE_TIMEOUT = 5.0
TICK_SECONDS = 1.0
_TICKS_WHILE_FREE = 10  # a free card falls asleep only after 5 s without a read
_METERING_SECONDS = 0.2
_RELEASE_POLL_SECONDS = 0.05
_RELEASE_SLACK_BYTES = 256 << 20  # a desktop's use of the card varies by about this much


class _DriverCall(Generic[T]):
    """One blocking call on a thread of its own. All who wait for it share one timeout."""

    def __init__(self, function: Callable[..., T], *arguments: Any) -> None:
        self.future = in_thread(function, *arguments)
        self._deadline = time.monotonic() + DRIVER_TIMEOUT

    async def result(self) -> T:
        """Return or raise what the call did. Raise TimeoutError if it is overdue."""
        if not self.future.done() and (left := self._deadline - time.monotonic()) > 0:
            await asyncio.wait([self.future], timeout=left)
        if not self.future.done():
            raise TimeoutError
        return self.future.result()


class Sampler(Observer):
    """Keeps each card's latest reading and its energy. No method raises a driver's error."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self.readings: dict[str, CardReading] = {}  # without the cards that do not answer
        self.card_joules: dict[str, float] = defaultdict(float)
        self.model_joules: dict[tuple[str, str], float] = defaultdict(float)  # by model and group
        self.silent: set[str] = set()  # the cards whose driver does not answer
        self._env = env
        self._cards: Sequence[str] = ()
        self._listed: dict[str, list[Device]] = {}  # by family, as are the matches
        self._matches: dict[str, _DriverCall[dict[str, Card]]] = {}
        self._reads: dict[str, _DriverCall[CardReading]] = {}
        self._read_at: dict[str, float] = {}
        self._energy_gaps: Counter[str] = Counter()  # readings that gave no energy, by card
        self._owners: dict[str, list[tuple[str, str]]] = defaultdict(list)  # models and groups

    def watch(self, cards: Sequence[str], devices: Mapping[str, Device]) -> None:
        """Set the cards to read. `devices` is what --list-devices printed. This never blocks."""
        listed = {family: of_family(family, devices) for family in FAMILIES_WITH_SENSORS}
        self._matches = {f: m for f, m in self._matches.items() if listed[f] == self._listed[f]}
        self._cards, self._listed = cards, listed
        self.readings = {card: self.readings[card] for card in cards if card in self.readings}
        self.silent &= set(cards)

    def launched(self, info: BackendInfo, reason: Reason) -> None:
        for card in info.cards:
            self._owners[card].append((info.model, info.group))

    def stopped(self, info: BackendInfo) -> None:
        for card in info.cards:
            self._owners[card].remove((info.model, info.group))

    async def run(self) -> None:
        """Read owned cards at every tick, and free cards rarely enough to let them sleep."""
        reads = BackgroundTasks()
        try:
            for tick in itertools.count():
                for card in self._cards:
                    if self._owners[card] or tick % _TICKS_WHILE_FREE == 0:
                        reads.start(self._read(card))
                await asyncio.sleep(TICK_SECONDS)
        finally:
            reads.cancel()

    async def read(self, cards: Iterable[str]) -> dict[str, CardReading]:
        """Read these cards now. Those without sensors or without an answer are left out."""
        names = list(cards)
        await asyncio.gather(*map(self._read, names))
        return {card: self.readings[card] for card in names if card in self.readings}

    async def vram_used(self, cards: Iterable[str]) -> dict[str, int]:
        """Return the bytes in use on each of these cards that tells."""
        readings = await self.read(cards)
        return {card: r.vram_used for card, r in readings.items() if r.vram_used is not None}

    async def wait_for_release(self, expected: Mapping[str, int]) -> None:
        """Wait, for a few seconds at most, until each card uses no more than these bytes.

        Drivers hand memory back some time after its process has gone.
        """
        deadline = time.monotonic() + RELEASE_TIMEOUT
        while time.monotonic() < deadline:
            used = await self.vram_used(expected)
            if all(used[card] <= expected[card] + _RELEASE_SLACK_BYTES for card in used):
                return
            await asyncio.sleep(_RELEASE_POLL_SECONDS)

    async def metered(
        self, cards: Sequence[str], work: Callable[[], Awaitable[T]]
    ) -> tuple[T, float | None]:
        """Return the result of `work`, and the joules that the cards used meanwhile.

        The joules are None unless every card's energy is known for the whole time.
        """

        async def keep_reading() -> NoReturn:
            while True:
                await asyncio.sleep(_METERING_SECONDS)
                await self.read(cards)

        async def totals() -> tuple[float, int]:
            await self.read(cards)
            joules = sum(self.card_joules.get(card, 0) for card in cards)
            return joules, sum(self._energy_gaps[card] for card in cards)

        joules_before, gaps_before = await totals()
        result = await first_of(work(), keep_reading())
        joules, gaps = await totals()
        return result, joules - joules_before if cards and gaps == gaps_before else None

    async def _read(self, name: str) -> None:
        reading = None
        try:
            if card := await self._match(name):
                if name not in self._reads or self._reads[name].future.done():
                    self._reads[name] = _DriverCall(card.read)
                reading = await self._reads[name].result()
        except Exception as error:
            if name not in self.silent:
                self.silent.add(name)
                bug = None if isinstance(error, TimeoutError) else error
                log.warning("%s has no readings: its driver does not answer", name, exc_info=bug)
        else:
            if name in self.silent:
                self.silent.remove(name)
                log.info("the driver of %s answers again", name)
        self._note(name, reading)

    async def _match(self, name: str) -> Card | None:
        family = family_and_number(name)[0]
        if family not in self._listed:
            return None
        if family not in self._matches:
            listed = self._listed[family]
            self._matches[family] = _DriverCall(match_family, family, self._env, listed)
        return (await self._matches[family].result()).get(name)

    def _note(self, card: str, reading: CardReading | None) -> None:
        """Keep a reading, or the lack of one, and count the energy since the one before."""
        now, before, joules = time.monotonic(), self.readings.pop(card, None), None
        if reading and card in self._cards:
            if before:
                joules = joules_between(before, reading, now - self._read_at[card])
            self.readings[card], self._read_at[card] = reading, now
        if joules is None:
            self._energy_gaps[card] += 1
            return
        self.card_joules[card] += joules
        for owner in self._owners[card]:
            self.model_joules[owner] += joules / len(self._owners[card])
