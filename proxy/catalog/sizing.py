"""Works out from measurements how many cards a model needs, and whether it can share them.

A card's *size* is what models may use of it, and its *room* is that less what other programs hold.
The result is a *fit*. The scheduler then chooses among the cards that have enough room.
"""

import asyncio
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from proxy.catalog.memory import Footprint, MemoryRecord, Variant, devices_of, model_devices
from proxy.catalog.models import Catalog, Deployment, Model
from proxy.concurrency import in_thread
from proxy.llama import flags, settings
from proxy.llama.devices import is_cpu, is_rpc
from proxy.llama.memory import MeasureError, Need, can_measure, is_idle_rpc_server, measure
from proxy.text import counted, size

# A process also takes memory that llama.cpp does not count: the driver's context and its kernels.
_DRIVER_BYTES = 512 << 20
_DRIVER_PART = 1 / 16  # of a card, at most
# Splits are in sixteenths of the largest card, so that a small change in room needs no measurement.
_SPLIT_STEPS = 16
_UNMEASURED_FACTOR = 1.25  # from the size of its files to a guess at a model's need
_CONTEXT_TRIES = 3
_CONTEXT_MARGIN = 0.98  # an interpolated context aims a little low, so that it is found to fit
_FIT_MARGIN_MIB = 1024  # the default of --fit-target


@dataclass(frozen=True)
class Fit:
    """How a deployment fits `cards`. With `groups: auto`, the scheduler may pick as many others."""

    cards: tuple[str, ...]
    needs: tuple[int, ...]  # the bytes to book on each card
    reason: str  # a clause that follows the model's name
    variant: Variant = Variant()  # noqa: RUF009  # what its launch adds to the command
    shares: bool = False
    is_possible: bool = True

    def deployment(self, base: Deployment, cards: Sequence[str] = ()) -> Deployment:
        """Return the command to launch. With `groups: auto` it may be given other cards."""
        return self.variant.added_to(base.on(cards or self.cards) if base.is_auto else base)


class Sizing(NamedTuple):
    """A model's fits: one for each group. With `groups: auto`: the narrowest, and wider ones."""

    fits: list[Fit]
    lacks_measurement: bool  # they rest on an estimate, since cards could not be opened


async def size_model(
    catalog: Catalog, model: Model, rooms: Mapping[str, int], openable_cards: Sequence[str] | None
) -> Sizing:
    """Size each of a measured model's deployments. `openable_cards` is as for `Sizer`."""
    fits, lacks_measurement = [], False
    for deployment in model.deployments:
        record = await in_thread(MemoryRecord, deployment, catalog.env)
        sizer = Sizer(catalog, deployment, record, rooms, openable_cards)
        fits += [replace(fit, reason=model.secrets.mask(fit.reason)) for fit in await sizer.fits()]
        lacks_measurement |= sizer.lacks_measurement
    return Sizing(fits, lacks_measurement)


async def openable(cards: Sequence[str]) -> list[str]:
    """Return the cards without those RPC servers that have a client, or do not answer."""
    servers = list(filter(is_rpc, cards))
    idle = dict(zip(servers, await asyncio.gather(*map(is_idle_rpc_server, servers)), strict=True))
    return [card for card in cards if idle.get(card, True)]


class Sizer:
    """Sizes one deployment, and measures what its record lacks.

    `openable_cards` are those that a measurement may open, best first. With None, nothing is run.
    """

    def __init__(
        self,
        catalog: Catalog,
        deployment: Deployment,
        record: MemoryRecord,
        rooms: Mapping[str, int],
        openable_cards: Sequence[str] | None,
    ) -> None:
        self.lacks_measurement = False  # one was wanted that could not be taken just now
        self.error: MeasureError | None = None  # one was tried and failed
        self._catalog = catalog
        self._deployment = deployment
        launchable = deployment.on(deployment.cards[:1]) if deployment.is_auto else deployment
        self._line = launchable.command_line()
        self._record = record
        self._known_rooms = rooms
        self._rooms = dict(rooms)  # also with those that only a measurement has told
        self._openable_cards = openable_cards

    async def fits(self) -> list[Fit]:
        """Return its fit. With `groups: auto`, wider ones follow, for when memory runs out."""
        try:
            fit = await self._measured_fit()
        except MeasureError as error:
            fit = self._guessed_fit(error)
        wider = [cards for cards in self._candidates() if len(cards) > len(fit.cards)]
        return [fit] + [
            Fit(cards, tuple(map(self._room, cards)), "takes more cards whole")
            for cards in dict.fromkeys(wider[:1] + wider[-1:])
        ]

    async def footprints(self, cards: Sequence[str]) -> tuple[Footprint, Footprint]:
        """Return the footprints at the context that it asks for, and at the least that it takes.

        They differ only where it is too large and llama.cpp may shorten it. Raises MeasureError.
        """
        split = self._split(cards)
        full = await self._footprint(Variant(split))
        if not self._deployment.is_auto:  # nothing but a measurement tells an RPC card's size
            self._rooms = {c: s for c, s in zip(cards, full.sizes, strict=True) if s} | self._rooms
        least = settings.least_context(self._line)
        if least and least < full.context and not self.has_room(full, cards):
            return full, await self._footprint(Variant(split, least))
        return full, full

    def has_room(self, footprint: Footprint, cards: Sequence[str]) -> bool:
        """Return whether it fits. A card of unknown size is taken to be large enough."""
        bookings = zip(cards, self._bookings(footprint, cards), strict=True)
        return all(need <= self._rooms.get(card, need) for card, need in bookings)

    async def largest_context(self, cards: Sequence[str], too_large: Footprint) -> int | None:
        """Return a context at which the model has been measured to fit, close to the largest."""
        split = self._split(cards)
        for context in (settings.LEAST_FITTED_CONTEXT, settings.CONTEXT_STEP):
            if context < too_large.context:
                small = await self._footprint(Variant(split, context))
                if self.has_room(small, cards):
                    break
        else:
            return None
        # A sliding window makes the growth uneven, so each guess is measured.
        for _ in range(_CONTEXT_TRIES):
            context = self._interpolate(cards, small, too_large)
            if context <= small.context:
                break
            too_large = await self._footprint(Variant(split, context))
            if self.has_room(too_large, cards):
                return context
        return small.context

    async def _measured_fit(self) -> Fit:
        candidates, unsplittable = list(self._candidates()), 0
        for cards in candidates:
            if cards is not candidates[-1] and unsplittable > sum(map(self._room, cards)):
                continue
            full, least = await self.footprints(cards)
            if self.has_room(full, cards):
                return self._fit_in_full(cards, full)
            if self.has_room(least, cards):
                return await self._fit_by_filling(cards, full, least)
            unsplittable = sum(need.total - need.compute for need in least.needs)
        return await self._fit_without_room(cards, least)

    def rebooked(self, fit: Fit) -> Fit:
        """Return a fit with the needs that the record has now, after a load has corrected it."""
        footprint = self._record.get(fit.variant) if fit.shares else None
        return replace(fit, needs=self._bookings(footprint, fit.cards)) if footprint else fit

    def _fit_in_full(self, cards: tuple[str, ...], footprint: Footprint) -> Fit:
        needs, variant = self._bookings(footprint, cards), Variant(self._split(cards))
        reason = self._needs_clause(footprint, cards)
        if settings.may_spill(self._line) and len(cards) > 1:
            # --fit moves no layers once the command has a split, so what each card gets is open.
            return Fit(cards, needs, f"{reason}, and lets --fit divide it among them")
        if self.lacks_measurement:
            return Fit(cards, needs, f"{reason}, by an estimate until its cards are free", variant)
        if unknown := [card for card, need in zip(cards, needs, strict=True) if not need]:
            # As for the card of an -ot rule, or one that is claimed because it may be the model's.
            reason += f", and takes whole cards, since its need on {unknown[0]} is unknown"
        return Fit(cards, needs, reason, variant, shares=not unknown)

    async def _fit_by_filling(
        self, cards: tuple[str, ...], full: Footprint, least: Footprint
    ) -> Fit:
        variant = Variant(self._split(cards))
        if any(card in self._catalog.stated_sizes for card in self._deployment.cards):
            # llama.cpp would fill the whole card, since it knows nothing of `cards`.
            context = max(await self.largest_context(cards, full) or 0, least.context)
            variant = variant._replace(context=context)
            least = await self._footprint(variant)
        reason = (
            f"has no --ctx-size, and its full context would take {size(full.total)}, so it fills "
            f"{counted(len(cards), 'card')} with a context of at least {least.context}"
        )
        return Fit(cards, self._bookings(least, cards), reason, variant)

    async def _fit_without_room(self, cards: tuple[str, ...], least: Footprint) -> Fit:
        """Nothing fits with the driver's allowance: do without it, use the CPU, or give up."""
        bare, clause = tuple(need.total for need in least.needs), self._needs_clause(least, cards)
        if all(need <= self._room(card) for card, need in zip(cards, bare, strict=True)):
            return Fit(cards, bare, f"{clause}, which only just fits", Variant(self._split(cards)))
        if settings.may_spill(self._line):
            return Fit(cards, (0,) * len(cards), f"{clause}, so --fit will move layers to the CPU")
        card, most = max(zip(cards, bare, strict=True), key=lambda it: it[1] - self._room(it[0]))
        overfull = f"{size(most)} on {card}, which has room for {size(self._room(card))}"
        context = await self.largest_context(cards, least)
        advice = (
            f"it would fit with --ctx-size {context}" if context else "no context is small enough"
        )
        return Fit(cards, bare, f"{clause}: {overfull}; {advice}", is_possible=False)

    def _guessed_fit(self, error: MeasureError) -> Fit:
        """Take whole cards: enough for the model's files, or all if those are unknown."""
        reason = f"takes whole cards, since it could not be measured: {error}"
        if not self._deployment.is_auto:
            return Fit(self._deployment.cards, (0,) * len(self._deployment.cards), reason)
        guess = self._record.file_bytes * _UNMEASURED_FACTOR or math.inf
        candidates = list(self._candidates())
        cards = next((c for c in candidates if guess <= sum(map(self._room, c))), candidates[-1])
        filled = min(1, guess / max(1, sum(map(self._room, cards))))
        return Fit(cards, tuple(int(filled * self._room(card)) for card in cards), reason)

    def _candidates(self) -> Iterator[tuple[str, ...]]:
        """Yield the sets of cards to try, fewest first. Local cards come before RPC cards."""
        if not self._deployment.is_auto:
            yield self._deployment.cards
            return
        cards = sorted(self._deployment.cards, key=lambda card: (is_rpc(card), -self._room(card)))
        largest = max(map(self._room, cards))
        cards = [card for card in cards if self._room(card) * _SPLIT_STEPS >= largest]
        can_split = not is_cpu(cards[0]) and self._line.get(flags.SPLIT_MODE) != "none"
        for count in range(1, len(cards) + 1 if can_split else 2):
            yield tuple(cards[:count])

    def _split(self, cards: Sequence[str]) -> tuple[int, ...]:
        """Return ratios in proportion to the cards' room, unless the command gives its own."""
        if not self._deployment.is_auto:
            devices = devices_of(self._deployment, self._catalog)
            cards = [devices.get(name, name) for name in model_devices(self._deployment, devices)]
            if self._line.has(flags.TENSOR_SPLIT) or len(cards) < 2:
                return ()
        elif is_cpu(cards[0]):
            return ()
        rooms = [self._known_rooms.get(card, 0) for card in cards]
        if min(rooms) <= 0:
            return (1,) * len(cards)
        ratios = [max(1, round(_SPLIT_STEPS * room / max(rooms))) for room in rooms]
        return tuple(ratio // math.gcd(*ratios) for ratio in ratios)

    def _room(self, card: str) -> int:
        return self._rooms.get(card, 0)

    def _bookings(self, footprint: Footprint, cards: Sequence[str]) -> tuple[int, ...]:
        largest = max(map(self._room, cards), default=0)
        allowance = int(min(_DRIVER_BYTES, _DRIVER_PART * largest))
        if settings.may_spill(self._line):  # with less than this to spare, --fit moves layers
            stated = (int(mib) for mib in self._line.items(flags.FIT_TARGET) if mib.isdecimal())
            allowance += max(stated, default=_FIT_MARGIN_MIB) << 20
        return footprint.bookings(allowance)

    def _interpolate(self, cards: Sequence[str], small: Footprint, large: Footprint) -> int:
        """Return the context between two footprints at which the first card would be full."""
        bookings = zip(
            cards, self._bookings(small, cards), self._bookings(large, cards), strict=True
        )
        part = min(
            (self._room(card) - low) / (high - low)
            for card, low, high in bookings
            if high > max(low, self._rooms.get(card, high))
        )
        context = small.context + _CONTEXT_MARGIN * part * (large.context - small.context)
        return int(context // settings.CONTEXT_STEP) * settings.CONTEXT_STEP

    def _needs_clause(self, footprint: Footprint, cards: Sequence[str]) -> str:
        where = counted(len(cards), "card")
        return f"needs {size(footprint.total)} on {where} at a context of {footprint.context}"

    async def _footprint(self, variant: Variant) -> Footprint:
        """Return the remembered footprint, or measure it. Raises MeasureError."""
        if known := self._record.get(variant):
            return known
        if not can_measure(self._deployment.help):
            raise MeasureError(f"{self._line.program} is too old to measure memory, or a wrapper")
        if self.error:  # it may have been a timeout, which is too slow to repeat
            raise self.error
        if (cards := self._cards_to_open(variant)) is None:
            self.lacks_measurement = True
            return await self._estimate(variant)
        base = self._deployment
        deployment = variant.added_to(base.on(cards) if base.is_auto else base)
        devices = devices_of(deployment, self._catalog)
        try:
            measured = await measure(
                deployment.command_line(), deployment.help, model_devices(deployment, devices)
            )
        except MeasureError as error:
            self.error = error
            raise
        footprint = Footprint.of(measured, deployment, devices)
        await in_thread(self._record.put, variant, footprint)
        return footprint

    def _cards_to_open(self, variant: Variant) -> Sequence[str] | None:
        if self._openable_cards is None:
            return None
        own = self._deployment.cards
        if not self._deployment.is_auto:
            return (
                own if all(is_cpu(card) or card in self._openable_cards for card in own) else None
            )
        if not variant.split:
            return ["CPU0"]
        cards = [card for card in self._openable_cards if card in own][: len(variant.split)]
        return cards if len(cards) == len(variant.split) else None

    async def _estimate(self, variant: Variant) -> Footprint:
        """Divide up the footprint on one card, or failing that on the CPU."""
        if not (self._deployment.is_auto and variant.split):
            raise MeasureError(
                "an RPC server is busy or does not answer"
                if self._openable_cards is not None
                else "not tried yet"
            )
        whole = await self._footprint(variant._replace(split=(1,) if variant.split[1:] else ()))
        need = sum(whole.needs, Need())
        needs = tuple(need.part(ratio / sum(variant.split)) for ratio in variant.split)
        return Footprint(context=whole.context, needs=needs, sizes=(0,) * len(needs))
