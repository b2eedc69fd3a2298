"""Feeds the scheduler its events and carries out its commands, never awaiting in between."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import AsyncIterator, Coroutine, Hashable, Sequence
from typing import Any

from proxy.backends.backend import Backend, Facilities
from proxy.backends.prefetch import prefetch
from proxy.catalog.models import Catalog, Deployment, Model
from proxy.catalog.preflight import find_problem
from proxy.catalog.specs import card_sizes_of, spec_of, specs_of
from proxy.config.schema import ModelSettings
from proxy.errors import ApiError
from proxy.records import Observer, Reason
from proxy.scheduler import commands, events
from proxy.scheduler.commands import Refusal
from proxy.scheduler.core import Scheduler
from proxy.scheduler.state import Phase, Policy

log = logging.getLogger("dealer")

LOAD_FAILED = "load_error"
_NO_RETRY = {"x-should-retry": "false"}  # the SDKs would only get the same answer again
_REFUSALS = {
    Refusal.DEADLINE: (503, "unavailable_error", {"Retry-After": "30"}),
    Refusal.PINNED: (503, "unavailable_error", _NO_RETRY),
    Refusal.LOAD_FAILED: (503, LOAD_FAILED, _NO_RETRY),
    Refusal.REMOVED: (404, "not_found_error", {}),
    Refusal.CLOSING: (503, "unavailable_error", {"Retry-After": "10"}),
}


class Lease(asyncio.Future[Backend]):
    """Resolves to a ready backend, or raises ApiError. It must be released either way."""

    ticket: int


class Dispatcher:
    def __init__(self, facilities: Facilities, observers: Sequence[Observer]) -> None:
        self.facilities = facilities
        self.scheduler = Scheduler()
        self.backends: dict[int, Backend] = {}  # by launch, as in the scheduler's instances
        self._observers = observers
        self._tickets = itertools.count(1)
        self._waiting: dict[int, Lease] = {}
        self._warming: dict[str, Lease] = {}
        self._claimants: dict[str, Model] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._configure()

    @property
    def catalog(self) -> Catalog:
        return self.facilities.catalog

    def reconfigure(self, catalog: Catalog) -> None:
        self.facilities.catalog = catalog
        self._configure()

    def lease(
        self, model: str, reason: Reason = Reason.REQUEST, conversation: Hashable = None
    ) -> Lease:
        lease = Lease()
        lease.ticket = next(self._tickets)
        self._waiting[lease.ticket] = lease
        self._submit(events.Requested(lease.ticket, model, reason, conversation))
        limit = self.catalog.config.limits.queue
        if len(self._waiting) > limit:
            self.release(lease)
            message = f"{limit} requests are waiting already (limits.queue)"
            raise ApiError(429, "rate_limit_error", message, {"Retry-After": "10"})
        return lease

    def release(self, lease: Lease) -> None:
        if self._waiting.pop(lease.ticket, None) is not None:
            lease.cancel()
        self._submit(events.Released(lease.ticket))

    def warm(self, model: str, reason: Reason) -> Lease:
        """Loads a model with no request to serve. The lease releases itself; do not cancel it."""
        if model not in self._warming:
            self._warming[model] = self.lease(model, reason)
            self._warming[model].add_done_callback(lambda lease: self._warmed(model, lease))
        return self._warming[model]

    def unload(self, model: str) -> None:
        """Its replies end first."""
        if (warming := self._warming.get(model)) and not warming.done():
            self.release(warming)
        self._submit(events.UnloadAsked(model))

    def ready_backend(self, model: str) -> Backend | None:
        """For a look that neither loads the model nor keeps it loaded."""
        copies = self.scheduler.state.copies(model)
        return next((self.backends[c.launch] for c in copies if c.phase is Phase.READY), None)

    @contextlib.asynccontextmanager
    async def claim(self, cards: Sequence[str]) -> AsyncIterator[None]:
        """Holds cards, in turn with the models, for a sweep that runs its own process on them."""
        names = (f"(sweep {n})" for n in itertools.count(1))
        state = self.scheduler.state
        name = next(n for n in names if n not in state.models and not state.copies(n))
        place = Deployment("sweep", tuple(cards), (), {}, is_llama=False)
        self._claimants[name] = Model(name, ModelSettings.model_construct(), (place,))
        self._configure()
        try:
            lease = self.lease(name, Reason.MANUAL)
            try:
                await lease
                yield
            finally:
                self._submit(events.UnloadAsked(name))
                self.release(lease)
        finally:
            del self._claimants[name]
            self._configure()

    def begin_closing(self) -> None:
        """Refuses all waiting requests. Each backend stops when its replies have ended."""
        self._submit(events.Closing())

    def end_claims(self) -> None:
        """At shutdown, a sweep that still holds cards is not waited for."""
        for ticket, _ in list(self.scheduler.state.leases.values()):
            if ticket.model in self._claimants:
                self._submit(events.Released(ticket.id))

    async def wait_closed(self) -> None:
        while self.backends or self._tasks:
            await (asyncio.wait(self._tasks) if self._tasks else asyncio.sleep(0.02))

    def _configure(self) -> None:
        timeouts = self.catalog.config.timeouts
        claims = {name: spec_of(model) for name, model in self._claimants.items()}
        self._submit(
            events.Configured(
                specs_of(self.catalog) | claims,
                card_sizes_of(self.catalog),
                Policy(timeouts.queue, timeouts.turn),
                self.facilities.reports.load_seconds(),
            )
        )

    def _submit(self, event: events.Event) -> None:
        for command in self.scheduler.handle(event, time.monotonic()):
            match command:
                case commands.Grant(ticket, launch):
                    if not (lease := self._waiting.pop(ticket)).done():
                        lease.set_result(self.backends[launch])
                case commands.Refuse(ticket, refusal, message):
                    status, kind, headers = _REFUSALS[refusal]
                    if not (lease := self._waiting.pop(ticket)).done():
                        lease.set_exception(ApiError(status, kind, message, headers))
                case commands.Inspect(model, group):
                    self._spawn(self._inspect(self._model(model), group))
                case commands.Launch():
                    self._launch(command)
                case commands.Evict(launch, reason, detail):
                    for observer in self._observers:
                        observer.evicting(self.backends[launch].info, reason, detail)
                    self._spawn(self._stop(self.backends[launch]))
                case commands.Wake(at):
                    if self._timer:
                        self._timer.cancel()
                    delay = max(0.001, at - time.monotonic())
                    loop = asyncio.get_running_loop()
                    self._timer = loop.call_later(delay, self._submit, events.Woke())

    def _model(self, name: str) -> Model:
        return self._claimants.get(name) or self.catalog.models[name]

    async def _inspect(self, model: Model, group: str) -> None:
        deployment, plans = model.deployment(group), self.scheduler.state.plans
        plan = plans.get(model.name)
        self._submit(events.Inspected(model.name, group, await find_problem(model, deployment)))
        await prefetch(deployment, lambda: plan is not None and plans.get(model.name) is plan)

    def _launch(self, command: commands.Launch) -> None:
        model = self._model(command.model)
        instance = self.scheduler.state.instances[command.launch]
        backend = Backend(instance, model, self.facilities, self._ready, self._failed)
        self.backends[command.launch] = backend
        for observer in self._observers:
            observer.launched(backend.info, command.reason)

    def _ready(self, backend: Backend) -> None:
        for observer in self._observers:
            observer.loaded(backend.info, time.monotonic() - backend.started)
        self._submit(events.Ready(backend.info.launch))

    def _failed(self, backend: Backend, message: str) -> None:
        self._submit(events.Failed(backend.info.launch, message))

    async def _stop(self, backend: Backend) -> None:
        try:
            await backend.stop()
        except Exception:
            log.exception("%s: unexpected error while it was stopped", backend.model.name)
        del self.backends[backend.info.launch]
        for observer in self._observers:
            observer.stopped(backend.info)
        self._submit(events.Stopped(backend.info.launch))
        await backend.close()

    def _warmed(self, model: str, lease: Lease) -> None:
        del self._warming[model]
        error = None if lease.cancelled() else lease.exception()
        if isinstance(error, ApiError) and not self.scheduler.state.closing:
            log.warning("%s was not loaded: %s", model, str(error).partition("\n")[0])
        self.release(lease)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
