"""Samples the cards off the event loop, and books their energy to their owners."""

import asyncio
import itertools
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from proxy.gpu.card import CardReading
from proxy.gpu.energy import EnergyMeter
from proxy.gpu.sensors import Sensors
from proxy.llama.binary import Device
from proxy.records import BackendInfo, Observer, Reason

_TICK_SECONDS = 1
_TICKS_WHILE_FREE = 10  # a card that is read every 5 s never falls asleep
_READ_SECONDS = 2
_RELEASE_SECONDS = 5
_RELEASE_SLACK = 256 << 20


class Sampler(Observer):
    def __init__(self) -> None:
        self.readings: dict[str, CardReading] = {}
        self.card_joules: dict[str, float] = defaultdict(float)
        self.model_joules: dict[tuple[str, str], float] = defaultdict(float)  # by model and group
        self._probe: Sensors | None = None
        self._cards: Sequence[str] = ()
        self._meters: dict[str, EnergyMeter] = defaultdict(EnergyMeter)
        self._owners: list[BackendInfo] = []

    async def watch(self, cards: Sequence[str], devices: Mapping[str, Device]) -> None:
        if cards != self._cards:
            self._probe = await asyncio.to_thread(Sensors, cards, listed=devices)
            self._cards, self.readings = cards, {}
            self._meters.clear()

    def launched(self, info: BackendInfo, reason: Reason) -> None:
        self._owners.append(info)

    def stopped(self, info: BackendInfo) -> None:
        self._owners.remove(info)

    async def run(self) -> None:
        for tick in itertools.count():
            owned = {card for owner in self._owners for card in owner.cards}
            for name, card in self._probe.hardware.items() if self._probe else ():
                if name in owned or tick % _TICKS_WHILE_FREE == 0:
                    self._note(name, await asyncio.to_thread(card.read))
            await asyncio.sleep(_TICK_SECONDS)

    async def vram_used(self, cards: Iterable[str]) -> dict[str, int]:
        """Empty if the driver does not answer: a hung card's backend must still be stopped."""
        probe, readable = self._probe, self._readable(cards)
        if not probe or not readable:
            return {}
        try:
            async with asyncio.timeout(_READ_SECONDS):
                used = await asyncio.to_thread(lambda: {c: probe.vram_used(c) for c in readable})
        except TimeoutError:
            return {}
        return {card: amount for card, amount in used.items() if amount is not None}

    async def wait_for_release(self, expected: dict[str, int]) -> None:
        """Drivers hand memory back some time after its process has gone."""
        deadline = time.monotonic() + _RELEASE_SECONDS
        while time.monotonic() < deadline:
            used = await self.vram_used(expected)
            if all(used[card] <= expected[card] + _RELEASE_SLACK for card in used):
                return
            await asyncio.sleep(0.02)

    def _readable(self, cards: Iterable[str]) -> list[str]:
        return [card for card in cards if self._probe and card in self._probe.cards]

    def _note(self, card: str, reading: CardReading) -> None:
        self.readings[card] = reading
        joules = self._meters[card].add({card: reading}, time.monotonic()).get(card)
        if joules is None:
            return
        self.card_joules[card] += joules
        owners = [owner for owner in self._owners if card in owner.cards]
        for owner in owners:
            self.model_joules[owner.model, owner.group] += joules / len(owners)
