"""One launch of a model, from the scheduler's Launch until its cards are free again."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from proxy.backends.health import wait_for_trouble
from proxy.backends.server import Server
from proxy.catalog.load_reports import LoadReports
from proxy.catalog.metadata import layers_asked_for
from proxy.catalog.models import Catalog, Model
from proxy.catalog.preflight import find_problem
from proxy.errors import BackendError
from proxy.gpu.sampler import Sampler
from proxy.kv.cache import KvCache
from proxy.kv.carrier import Carrier
from proxy.llama.client import BackendClient
from proxy.observe.log_buffer import LogBuffer
from proxy.process.child import Supervisor
from proxy.records import BackendInfo
from proxy.scheduler.state import Instance

log = logging.getLogger("dealer")

# A load that runs out of memory this soon after an eviction may only have come too early.
_VRAM_LAG_SECONDS = 5
_VRAM_RETRY_PAUSE = 1


@dataclass
class Facilities:
    """What all backends share."""

    catalog: Catalog
    supervisor: Supervisor
    kv: KvCache
    reports: LoadReports
    telemetry: Sampler = field(default_factory=Sampler)
    log_buffer: LogBuffer = field(default_factory=LogBuffer)
    vacated_at: dict[str, float] = field(default_factory=dict)  # by card


class Backend:
    client: BackendClient  # from the time it is ready

    def __init__(
        self,
        instance: Instance,
        model: Model,
        facilities: Facilities,
        on_ready: Callable[["Backend"], None],
        on_failure: Callable[["Backend", str], None],
    ) -> None:
        place = instance.placement
        is_remote = bool(model.settings.url)
        is_loan = not (is_remote or model.settings.cmd)
        self.info = BackendInfo(
            instance.launch, model.name, place.group, place.cards, is_loan, is_remote
        )
        self.model = model
        self.deployment = model.deployment(place.group)
        self.started = time.monotonic()
        self.carrier: Carrier | None = None
        self.server: Server | None = None  # None for a url, and for cards that are only claimed
        self.layers: tuple[int, int] | None = None  # on GPU, in all
        self.failure: str | None = None
        self.failed = asyncio.Event()
        self._instance = instance
        self._facilities = facilities
        self._on_ready = on_ready
        self._on_failure = on_failure
        self._was_ready = False
        self._vram_before: dict[str, int] = {}
        self._vram_taken: dict[str, int] = {}  # only measured where it shares its cards
        self._life = asyncio.create_task(self._live())

    def fail(self, message: str) -> None:
        if self.failure is None:
            self.failure = message
            self.failed.set()
            self._on_failure(self, message)

    async def stop(self) -> None:
        """Returns when its cards are free. `close` must follow."""
        self._life.cancel()
        await asyncio.wait([self._life])
        if self.server is None:
            return
        telemetry = self._facilities.telemetry
        try:
            if self.carrier and self._was_ready and not self.failure:
                await self.carrier.save(self.client)
        finally:
            used = await telemetry.vram_used(self._vram_taken)
            await self.server.stop(self._facilities.catalog.config.timeouts.stop)
        # On a shared card, another model may have taken memory since the launch.
        rest = {card: used[card] - self._vram_taken[card] for card in used}
        await telemetry.wait_for_release(
            {card: max(before, rest.get(card, 0)) for card, before in self._vram_before.items()}
        )
        if self._was_ready or not self.failure:
            self._facilities.vacated_at |= dict.fromkeys(self.info.cards, time.monotonic())

    async def close(self) -> None:
        carrier, self.carrier = self.carrier, None
        if carrier:
            await carrier.close()

    async def _live(self) -> None:
        settings = self.model.settings
        try:
            if settings.url:
                self.client = BackendClient(settings.url, settings.api_key)
            elif self.deployment.argv:
                await self._load()
            self._was_ready = True
            seconds = time.monotonic() - self.started
            self._on_ready(self)
            if self.server:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._take_stock(self.server, seconds))
                    self.fail(self.server.explain(await self._trouble(self.server)))
        except BackendError as error:
            self.fail(self.model.secrets.mask(str(error)))
        except Exception as error:
            log.exception("%s: unexpected error", self.model.name)
            self.fail(f"{self.model.name} failed inside the proxy: {type(error).__name__}")

    async def _load(self) -> None:
        facilities = self._facilities
        if problem := await find_problem(self.model, self.deployment):
            raise BackendError(problem)
        self._vram_before = await facilities.telemetry.vram_used(self.info.cards)
        restores_left = 2
        while True:
            began = time.monotonic()
            server = await self._start(carrying=restores_left > 0)
            try:
                await server.wait_until_ready()
            except BackendError:
                vacated = (facilities.vacated_at.get(c, -math.inf) for c in self.info.cards)
                early = began - max(vacated, default=-math.inf) < _VRAM_LAG_SECONDS
                if not (early and server.output.ran_out_of_memory):
                    raise
                log.warning("%s ran out of memory just after an eviction; again", self.model.name)
                await asyncio.sleep(_VRAM_RETRY_PAUSE)
            else:
                if self.carrier is None or await self.carrier.restore(server.client):
                    return
                restores_left -= 1
            await server.stop(grace=1)
            self.server = None
            await self.close()

    async def _start(self, carrying: bool) -> Server:
        facilities = self._facilities
        if carrying and self.deployment.is_llama:
            self.carrier = await facilities.kv.open(self.model, self.deployment)
        self.server = Server(
            self.model,
            self.deployment,
            facilities.supervisor,
            partial(facilities.log_buffer.add, self.model.name),
            self.carrier.slot_folder if self.carrier else None,
        )
        self.client = self.server.client
        return self.server

    async def _take_stock(self, server: Server, load_seconds: float) -> None:
        """Runs beside the first replies, so that they do not wait for it."""
        facilities, props = self._facilities, None
        if self.model.settings.vram:
            used = await facilities.telemetry.vram_used(self._vram_before)
            self._vram_taken = {card: used[card] - self._vram_before[card] for card in used}
        if self.deployment.is_llama:
            with contextlib.suppress(BackendError, TimeoutError):
                props = await asyncio.wait_for(server.client.call("/props"), 10)
            self.layers = server.logged_layers or await asyncio.to_thread(
                layers_asked_for, self.deployment, bool(facilities.catalog.devices)
            )
        await facilities.reports.record(self.model, load_seconds, props)

    async def _trouble(self, server: Server) -> str:
        return await wait_for_trouble(
            server,
            self.model.settings.health,
            lambda: self._facilities.catalog.config.timeouts,
            lambda: self._instance.leases > 0,
        )
