"""Keeps the scheduler told of what measured models need, and of what other programs hold."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from proxy.catalog.memory import Footprint, MemoryRecord, devices_of, model_devices
from proxy.catalog.models import Catalog, Deployment, Model
from proxy.catalog.sizing import Fit, Sizer, Sizing, openable, size_model
from proxy.catalog.specs import card_sizes_of, spec_of, specs_of
from proxy.concurrency import BackgroundTasks, in_thread
from proxy.gpu.sampler import Sampler
from proxy.llama.devices import is_rpc
from proxy.llama.memory import read_loaded
from proxy.records import BackendInfo
from proxy.scheduler import events
from proxy.scheduler.specs import ModelSpec, overlap

log = logging.getLogger("dealer")

SIZING_TIMEOUT = 300
_IDLE_SECONDS = 1  # measuring ahead of requests waits this long, so that it stays out of a swap


@dataclass
class _Tenancy:
    """A backend's use of its cards, from its launch until they are free."""

    model: Model
    base: Deployment  # as in the catalog
    deployment: Deployment  # as launched
    fit: Fit | None
    ready_neighbours: set[int] | None  # at its launch; None if one of them was still loading
    taken: Mapping[str, int] | None = None  # the VRAM that its load took; None until it is ready

    def booked(self, card: str) -> int | None:
        """Return its share of a card, or None if it has the card whole."""
        if self.fit and self.fit.shares and not self.model.settings.stated_vram:
            return self.fit.needs[self.deployment.cards.index(card)]
        return self.model.settings.stated_vram

    def own_bytes(self, card: str, used: int) -> int:
        """Return how much of a card's used VRAM is its own: all, if nothing else is known."""
        known = [(self.taken or {}).get(card), self.booked(card)]
        return max((amount for amount in known if amount is not None), default=used)


class MemoryTracker:
    """Sizes each measured model before it is placed, and corrects its needs after each load.

    A model is never sized again while it has a backend, since another number of cards would restart
    it. One measurement runs at a time.
    """

    def __init__(
        self,
        catalog: Callable[[], Catalog],
        sampler: Sampler,
        holds: Callable[[], Iterable[BackendInfo]],
        submit: Callable[[events.Event], None],
    ) -> None:
        self._catalog = catalog
        self._sampler = sampler
        self._holds = holds
        self._submit = submit
        self._sized: dict[str, tuple[Model, Sizing]] = {}
        self._tenancies: dict[int, _Tenancy] = {}  # by backend
        self._foreign: dict[str, int] = {}
        self._measuring = asyncio.Lock()
        self._tasks = BackgroundTasks()
        self._wanted: dict[str, asyncio.Task[None]] = {}  # the sizings that requests wait for
        self._sizing_ahead: asyncio.Task[None] | None = None
        self._is_closed = False

    def configure(self) -> dict[str, ModelSpec]:
        """Return the specs of the current catalog, and begin to size its new models."""
        models = self._catalog().models
        self._sized = {
            name: sized
            for name, sized in self._sized.items()
            if name in models and _same_commands(sized[0], models[name])
        }
        self._start_sizing_ahead()
        return specs_of(self._catalog(), {name: self._fits(name) for name in self._sized})

    def size(self, name: str) -> asyncio.Task[None] | None:
        """Begin to size a model that is asked for. Return None if it needs no sizing."""
        if not self._may_size(name):
            return None
        if name not in self._wanted or self._wanted[name].done():
            self._wanted[name] = self._tasks.start(self._size_for_request(name))
        return self._wanted[name]

    def launching(self, backend: int, model: Model, group: str) -> Deployment:
        """Note a launch, and return its command with the split that was measured."""
        deployment, fits = model.deployment(group), self._fits(model.name)
        is_auto = not any(written is deployment for written in model.all_deployments)
        base = model.deployments[0] if is_auto else deployment
        if is_auto:
            fit = next((fit for fit in fits if len(fit.cards) == len(deployment.cards)), None)
        else:
            fit = next(
                (f for d, f in zip(model.deployments, fits, strict=False) if d is base), None
            )
        if fit:
            deployment = fit.variant.added_to(deployment)
        neighbours = self._tenancies_on(deployment.cards)
        is_settled = all(tenancy.taken is not None for tenancy in neighbours.values())
        settled = set(neighbours) if is_settled else None
        self._tenancies[backend] = _Tenancy(model, base, deployment, fit, settled)
        return deployment

    async def wait_for_cards(self, cards: Sequence[str]) -> None:
        """Return once no measurement is in the way of a load."""
        self._stop_sizing_ahead()
        if any(map(is_rpc, cards)):  # two clients that each get one of two servers would deadlock
            async with self._measuring:
                pass

    async def wait_for_measurement(self) -> None:
        """Wait for the measurement that began before a hold. Later ones keep off its cards."""
        self._stop_sizing_ahead()
        async with self._measuring:
            self._start_sizing_ahead()

    async def note_loaded(self, backend: int, event: object, taken: Mapping[str, int]) -> None:
        """Correct a model's needs by its server's `loaded` event, and the VRAM that it took."""
        tenancy = self._tenancies[backend]
        cards = tenancy.deployment.cards
        # A neighbour that came or went meanwhile is in the sensor's reading too.
        is_own = tenancy.ready_neighbours == self._tenancies_on(cards).keys() - {backend}
        tenancy.taken = taken if is_own else {}
        self._start_sizing_ahead()
        if not tenancy.fit:
            return
        devices = devices_of(tenancy.deployment, self._catalog())
        reported = read_loaded(event, model_devices(tenancy.deployment, devices))
        seen = tuple(max(0, tenancy.taken.get(card, 0)) for card in cards)

        def corrected(footprint: Footprint) -> Footprint:
            if reported is None or reported.context != footprint.context:  # --fit shortened it
                return footprint
            return footprint.corrected(Footprint.of(reported, tenancy.deployment, devices), seen)

        await self._correct(tenancy, corrected)

    def note_out_of_memory(self, backend: int) -> None:
        """Remember that a model needs more than the room that its neighbours left it."""
        tenancy, rooms, least_needs = self._tenancies[backend], self._rooms(), []
        for card in tenancy.deployment.cards:
            others = (
                other for other in self._tenancies_on([card]).values() if other is not tenancy
            )
            booked = sum(other.booked(card) or 0 for other in others)
            least_needs.append(rooms.get(card, 0) - booked + 1 if booked else 0)
        if any(least_needs):
            log.warning("%s ran out of memory beside other models", tenancy.model.name)
            self._tasks.start(
                self._correct(tenancy, lambda footprint: footprint.raised_to(least_needs))
            )

    def note_stopped(self, backend: int) -> None:
        del self._tenancies[backend]
        self._start_sizing_ahead()

    async def close(self) -> None:
        self._is_closed = True
        self._tasks.cancel()
        await self._tasks.wait()

    def _fits(self, name: str) -> list[Fit]:
        return self._sized[name][1].fits if name in self._sized else []

    def _may_size(self, name: str) -> bool:
        model = self._catalog().models.get(name)
        if self._is_closed or model is None or not model.is_measured:
            return False
        # A prefill group's backend does not count, since it runs a command of its own.
        own = (
            tenancy.model
            for tenancy in self._tenancies.values()
            if tenancy.model.name == name and tenancy.base in tenancy.model.deployments
        )
        return not any(_same_commands(running, model) for running in own)

    async def _size_for_request(self, name: str) -> None:
        model = self._catalog().models[name]
        try:
            async with asyncio.timeout(SIZING_TIMEOUT):
                await self._read_foreign_memory()
                sizing = await size_model(self._catalog(), model, self._rooms(), None)
                if sizing.lacks_measurement:
                    self._stop_sizing_ahead()
                    sizing = await self._measure(model, may_share=True)
        except TimeoutError:
            log.warning("%s could not be measured in %d s", name, SIZING_TIMEOUT)
            return
        log.info("%s %s", name, sizing.fits[0].reason)
        self._keep(model, sizing)
        self._start_sizing_ahead()

    async def _measure(self, model: Model, may_share: bool) -> Sizing:
        """Size a model on free cards or, with `may_share`, on local ones that are in use."""
        async with self._measuring:
            held = [card for hold in self._holds() for card in hold.cards]
            own = dict.fromkeys(card for d in model.deployments for card in d.cards)
            cards = [card for card in own if not overlap([card], held)]
            free = [card for card in cards if not self._tenancies_on([card])]
            openable_cards = await openable(free)
            if may_share:
                openable_cards += [card for card in cards if card not in free and not is_rpc(card)]
            may_run = openable_cards or may_share
            return await size_model(
                self._catalog(), model, self._rooms(), openable_cards if may_run else None
            )

    def _keep(self, model: Model, sizing: Sizing) -> None:
        current = self._catalog().models.get(model.name)
        if current and _same_commands(model, current) and self._may_size(model.name):
            self._sized[model.name] = model, sizing
            self._submit(events.ModelChanged(spec_of(current, sizing.fits)))

    def _start_sizing_ahead(self) -> None:
        self._stop_sizing_ahead()
        if not self._is_closed:
            self._sizing_ahead = self._tasks.start(self._size_ahead())

    def _stop_sizing_ahead(self) -> None:
        if self._sizing_ahead:
            self._sizing_ahead.cancel()

    async def _size_ahead(self) -> None:
        """Size the models that nobody has asked for yet, unless something is being loaded."""
        await asyncio.sleep(_IDLE_SECONDS)
        is_loading = any(
            tenancy.taken is None and tenancy.deployment.cards
            for tenancy in self._tenancies.values()
        )
        if is_loading or not all(task.done() for task in self._wanted.values()):
            return
        for name, model in self._catalog().models.items():
            needs_sizing = name not in self._sized or self._sized[name][1].lacks_measurement
            if needs_sizing and self._may_size(name):
                self._keep(model, await self._measure(model, may_share=False))

    async def _correct(self, tenancy: _Tenancy, change: Callable[[Footprint], Footprint]) -> None:
        """Change the footprint that a load was booked by, and rebook the model."""
        fit, name = tenancy.fit, tenancy.model.name
        record = await in_thread(MemoryRecord, tenancy.base, self._catalog().env)
        if not (fit and (old := record.get(fit.variant))) or (new := change(old)) == old:
            return
        await in_thread(record.put, fit.variant, new)
        fits = self._fits(name)
        if fit in fits:
            tenancy.fit = Sizer(
                self._catalog(), tenancy.base, record, self._rooms(), None
            ).rebooked(fit)
            fits[fits.index(fit)] = tenancy.fit
            self._submit(events.ModelChanged(spec_of(self._catalog().models[name], fits)))

    async def _read_foreign_memory(self) -> None:
        """Take as other programs' whatever VRAM the proxy's own backends do not explain."""
        held = [card for hold in self._holds() for card in hold.cards]
        before = set(self._tenancies)
        readings = await self._sampler.vram_used(self._catalog().cards)
        if before != self._tenancies.keys():
            return
        for card, used in readings.items():
            tenancies = self._tenancies_on([card]).values()
            if overlap([card], held) or any(tenancy.taken is None for tenancy in tenancies):
                continue
            foreign = max(0, used - sum(tenancy.own_bytes(card, used) for tenancy in tenancies))
            # A backend that has a card whole may have grown since its load, by any amount.
            if any(tenancy.booked(card) is None for tenancy in tenancies):
                foreign = min(foreign, self._foreign.get(card, 0))
            self._foreign[card] = foreign
        self._submit(events.ForeignMemory(self._foreign_within_sizes()))

    def _foreign_within_sizes(self) -> dict[str, int]:
        """Return what other programs hold, less the part that a size under `cards` excludes."""
        catalog, sizes = self._catalog(), card_sizes_of(self._catalog())
        spare = {
            card: d.total_bytes - sizes[card]
            for card, d in catalog.devices.items()
            if d.total_bytes
        }
        return {card: max(0, used - spare.get(card, 0)) for card, used in self._foreign.items()}

    def _rooms(self) -> dict[str, int]:
        foreign = self._foreign_within_sizes()
        sizes = card_sizes_of(self._catalog())
        return {card: max(0, size - foreign.get(card, 0)) for card, size in sizes.items()}

    def _tenancies_on(self, cards: Sequence[str]) -> dict[int, _Tenancy]:
        return {
            n: tenancy
            for n, tenancy in self._tenancies.items()
            if overlap(tenancy.deployment.cards, cards)
        }


def _same_commands(old: Model, new: Model) -> bool:
    """Return whether a model's fits still hold after a reload. Its choice of cards may differ."""

    def commands(model: Model) -> list[object]:
        return [(d.argv, d.env, d.ini, d.is_auto or d.cards) for d in model.deployments]

    return old is new or (old.is_measured == new.is_measured and commands(old) == commands(new))
