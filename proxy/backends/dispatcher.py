"""Feeds the scheduler its events and carries out its commands, never awaiting in between."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial

from proxy.backends.backend import Backend
from proxy.backends.memory_tracker import MemoryTracker
from proxy.backends.prefetch import prefetch
from proxy.backends.prefill import model_behind, prefill_name, prefill_specs
from proxy.catalog.files import file_stamps
from proxy.catalog.models import Catalog, Deployment, Model, Target
from proxy.catalog.preflight import find_problem
from proxy.catalog.specs import card_sizes_of
from proxy.concurrency import BackgroundTasks, SingleFlight
from proxy.errors import NO_RETRY, ApiError, BackendError
from proxy.gpu.sampler import Sampler
from proxy.llama.devices import is_rpc
from proxy.records import BackendInfo, BackendKind, Observers, Outcome, Priority, Reason
from proxy.scheduler import commands, events
from proxy.scheduler.commands import Refusal, Waited
from proxy.scheduler.core import Scheduler
from proxy.scheduler.specs import Policy
from proxy.scheduler.view import Forecast, ModelState, ModelView, Phase, TicketView, View

log = logging.getLogger("dealer")

_STAMP_TIMEOUT = 1
_REFUSALS = {
    Refusal.QUEUE_FULL: (429, "rate_limit_error", {"Retry-After": "10"}),
    Refusal.DEADLINE: (503, "unavailable_error", {"Retry-After": "30"} | NO_RETRY),
    Refusal.PINNED: (503, "unavailable_error", NO_RETRY),
    Refusal.HELD: (503, "unavailable_error", NO_RETRY),
    Refusal.TOO_LARGE: (503, "load_error", NO_RETRY),
    Refusal.NO_FREE_CARDS: (503, "unavailable_error", NO_RETRY),
    Refusal.WITHDRAWN: (409, "unavailable_error", NO_RETRY),
    Refusal.LOAD_FAILED: (503, "load_error", NO_RETRY),
    Refusal.REMOVED: (404, "not_found_error", {}),
    Refusal.CLOSING: (503, "unavailable_error", {"Retry-After": "10"}),
}


@dataclass(eq=False)
class Lease:
    """A request's place in the queue, and then its right to a backend. It must be released."""

    ticket: int
    backend: asyncio.Future[Backend] = field(default_factory=asyncio.Future)  # or an ApiError
    waited: Waited = field(default_factory=Waited)  # set when its wait is over


@dataclass(eq=False)
class Hold:
    """Cards that are asked for, or kept, for another program. It must be released."""

    ticket: int
    info: BackendInfo  # how the timeline and the metrics show it
    granted: asyncio.Future[None] = field(default_factory=asyncio.Future)  # or an ApiError


class Dispatcher:
    """Gives out leases and holds, and starts and stops the backends, as the scheduler decides."""

    def __init__(
        self,
        catalog: Callable[[], Catalog],
        new_backend: Callable[[BackendInfo, Model, Deployment], Backend],
        observers: Observers,
        sampler: Sampler,
    ) -> None:
        self._catalog = catalog
        self._new_backend = new_backend
        self._observers = observers
        self._scheduler = Scheduler()
        self._memory = MemoryTracker(
            catalog, sampler, lambda: [hold.info for hold in self._holds.values()], self._submit
        )
        self._tickets = itertools.count(1)
        self._waiting: dict[int, Lease] = {}
        self._holds: dict[int, Hold] = {}
        self._loads: dict[str, Lease] = {}  # the leases of `load`, by model
        self._backends: dict[int, Backend] = {}
        self._running: dict[int, asyncio.Task[None]] = {}  # by backend, until it is evicted
        self._loading: set[int] = set()  # the backends that are starting
        self._inspections: dict[str, asyncio.Task[None]] = {}
        self._stamps_at_failure: dict[str, Hashable] = {}
        self._stamping = SingleFlight[Hashable]()
        self._tasks = BackgroundTasks()
        self._timer: asyncio.TimerHandle | None = None
        self.is_closing = False

    def configure(self, load_seconds: dict[str, float]) -> None:
        """Tell the scheduler of the current catalog, with the load times of earlier runs."""
        catalog = self._catalog()
        timeouts = catalog.config.timeouts
        policy = Policy(timeouts.queue, timeouts.turn, catalog.config.limits.queue)
        specs, sizes = self._memory.configure(), card_sizes_of(catalog)
        specs |= {spec.name: spec for spec in prefill_specs(catalog)}
        rpc_cards = frozenset(filter(is_rpc, catalog.cards))
        measured = frozenset(name for name, model in catalog.models.items() if model.is_measured)
        self._submit(events.Configured(specs, sizes, policy, load_seconds, rpc_cards, measured))

    def choose(self, name: str | None) -> Target:
        """Return what a name stands for now: of a pool, the member that is cheapest to serve."""
        targets = self._catalog().resolve(name)
        if len(targets) == 1:
            return targets[0]
        names = [target.model.name for target in targets]
        return targets[names.index(self._scheduler.readiest(names, time.monotonic()))]

    async def prepare(self, model: Model) -> None:
        """End a failed model's back-off if its files have changed. Call it before `lease`."""
        if (before := self._stamps_at_failure.get(model.name)) is None:
            return
        if await self._stamps(model) not in (before, None):
            self._stamps_at_failure.pop(model.name, None)
            self._submit(events.FailuresCleared(model.name))
            self._submit(events.FailuresCleared(prefill_name(model)))

    def lease(
        self,
        model: str,
        reason: Reason = Reason.REQUEST,
        conversation: Hashable = None,
        priority: Priority = Priority.NORMAL,
        needs_slot: bool = False,
        tentative: bool = False,
    ) -> Lease:
        """Queue a ticket for the model. `events.Requested` explains the arguments."""
        ticket = next(self._tickets)
        lease = self._waiting[ticket] = Lease(ticket)
        self._submit(
            events.Requested(ticket, model, reason, conversation, priority, needs_slot, tentative)
        )
        return lease

    def release(self, lease: Lease) -> None:
        if waiting := self.ticket_view(lease):
            lease.waited = waiting.waited
        self._waiting.pop(lease.ticket, None)
        lease.backend.cancel()
        self._submit(events.Released(lease.ticket))

    def load(
        self,
        model: str,
        reason: Reason = Reason.MANUAL,
        tentative: bool = False,
        priority: Priority = Priority.NORMAL,
    ) -> asyncio.Future[Backend]:
        """Load a model with no request to serve. `unload` cancels the result; nobody else may.

        `tentative` marks a model picked in the chat page, which is withdrawn if its message is.
        """
        if model not in self._loads or self._loads[model].backend.done():
            lease = self._loads[model] = self.lease(
                model, reason, None, priority, tentative=tentative
            )
            lease.backend.add_done_callback(lambda _: self._end_load(model, lease))
        return self._loads[model].backend

    def withdraw(self, model: str) -> None:
        """Call off a tentative load, unless a request waits for the model or its swap has begun."""
        self._submit(events.Withdrawn(model))

    def unload(self, models: Sequence[Model]) -> list[str]:
        """Call off the models' loads, and stop their backends once their replies have ended.

        Return the names of those that had a load or a backend. A url has nothing to unload.
        """
        names = []
        for model in (model for model in models if not model.is_remote):
            name, load = model.name, self._loads.get(model.name)
            if load or any(b.info.model == name for b in self._backends.values()):
                names.append(name)
            if load and not load.backend.done():
                self.release(load)
            self._submit(events.UnloadAsked(name))
            self._submit(events.UnloadAsked(prefill_name(model)))
        return names

    def hold(self, name: str, cards: Sequence[str], refusal: str | None) -> Hold:
        """Ask for cards. Requests for them get `refusal`, or wait if that is None."""
        ticket = next(self._tickets)
        info = BackendInfo(-ticket, name, "hold", tuple(cards), BackendKind.HOLD)
        hold = self._holds[ticket] = Hold(ticket, info)
        self._submit(events.HoldRequested(ticket, name, info.cards, refusal))
        return hold

    def end_hold(self, hold: Hold) -> None:
        if self._holds.pop(hold.ticket, None) is None:
            return
        hold.granted.cancel()
        if not hold.granted.cancelled() and not hold.granted.exception():
            self._observers.tell(lambda observer: observer.evicting(hold.info, Reason.MANUAL, ""))
            self._observers.tell(lambda observer: observer.stopped(hold.info))
        self._submit(events.Released(hold.ticket))

    def view(self) -> View:
        return self._scheduler.view(time.monotonic())

    def model_view(self, model: str) -> ModelView:
        return self._scheduler.model_view(model, time.monotonic())

    def forecast(self, model: str) -> Forecast:
        return self._scheduler.forecast(model, time.monotonic())

    def ticket_view(self, lease: Lease) -> TicketView | None:
        """Return what a lease waits for, or None if it does not wait."""
        return self._scheduler.ticket_view(lease.ticket, time.monotonic())

    def backend(self, backend_id: int) -> Backend:
        """Return a backend that the view lists."""
        return self._backends[backend_id]

    def ready_backends(self, model: str) -> list[Backend]:
        """Return the model's backends for a call that neither loads it nor keeps it loaded."""
        return [
            self.backend(b.id) for b in self.model_view(model).backends if b.phase is Phase.READY
        ]

    def layers(self) -> dict[tuple[str, str], tuple[int, int]]:
        """Return the loaded backends' layers on GPU and in all, by model and group."""
        return {(b.info.model, b.info.group): b.layers for b in self._backends.values() if b.layers}

    def is_wanted(self, backend: Backend) -> bool:
        """Return whether somebody waits for a backend to stop, or for one of its slots."""
        view = self._scheduler.backend_view(backend.info.id, time.monotonic())
        if view is None or view.state is ModelState.UNLOADING:
            return True
        return self.model_view(view.model).wait is not None

    async def close(self) -> None:
        """Refuse all that waits, and return once the backends have ended their work and stopped."""
        self.is_closing = True
        self._submit(events.Closing())
        await self._memory.close()
        await self._tasks.wait()

    def _submit(self, event: events.Event) -> None:
        for command in self._scheduler.handle(event, time.monotonic()):
            match command:
                case commands.Grant(ticket, backend, waited):
                    lease = self._waiting.pop(ticket)
                    lease.waited = waited
                    if not lease.backend.done():
                        lease.backend.set_result(self._backends[backend])
                case commands.Refuse():
                    self._refuse(command)
                case commands.GrantHold(ticket):
                    self._tasks.start(self._grant_hold(self._holds[ticket]))
                case commands.Size(model):
                    self._tasks.start(self._size(model))
                case commands.Inspect(model, group):
                    self._end_inspection(model)
                    inspection = self._inspect(model_behind(model, self._catalog()), group)
                    self._inspections[model] = self._tasks.start(inspection)
                case commands.PlanEnded(model):
                    self._end_inspection(model)
                case commands.Launch():
                    self._launch(command)
                case commands.Evict():
                    self._evict(command)
                case commands.Wake(at):
                    if self._timer:
                        self._timer.cancel()
                    delay = max(0.001, at - time.monotonic())
                    loop = asyncio.get_running_loop()
                    self._timer = loop.call_later(delay, self._submit, events.Woke())

    def _refuse(self, command: commands.Refuse) -> None:
        status, kind, headers = _REFUSALS[command.refusal]
        outcome = Outcome.LOAD_FAILED if command.refusal is Refusal.LOAD_FAILED else Outcome.REFUSED
        answer: asyncio.Future[Backend] | asyncio.Future[None]
        if lease := self._waiting.pop(command.ticket, None):
            lease.waited, answer = command.waited, lease.backend
        else:
            answer = self._holds[command.ticket].granted
        if not answer.done():
            answer.set_exception(ApiError(status, kind, command.message, headers, outcome))

    async def _grant_hold(self, hold: Hold) -> None:
        await self._memory.wait_for_measurement()
        if not hold.granted.done():
            hold.granted.set_result(None)
            self._observers.tell(lambda observer: observer.launched(hold.info, Reason.MANUAL))
            self._observers.tell(lambda observer: observer.loaded(hold.info, 0))

    async def _size(self, model: str) -> None:
        """Size a model, and again if the configuration was reloaded meanwhile."""
        sized_for = None
        while sized_for is not self._catalog():
            sized_for = self._catalog()
            if sizing := self._memory.size(model):
                await asyncio.wait([sizing])
        self._submit(events.Sized(model))

    async def _inspect(self, model: Model, group: str) -> None:
        deployment = model.deployment(group)
        try:
            problem = await find_problem(model, deployment)
        except Exception as error:
            problem = _unexpected(model, error)
        self._submit(events.Inspected(model.name, group, problem))
        if problem is None:
            await prefetch(deployment, lambda: bool(self._loading))

    def _end_inspection(self, model: str) -> None:
        if inspection := self._inspections.pop(model, None):
            inspection.cancel()

    def _launch(self, command: commands.Launch) -> None:
        model = model_behind(command.model, self._catalog())
        deployment = self._memory.launching(command.backend, model, command.group)
        kind = BackendKind.REMOTE if model.is_remote else BackendKind.LOCAL
        info = BackendInfo(command.backend, model.name, deployment.group, deployment.cards, kind)
        backend = self._backends[info.id] = self._new_backend(info, model, deployment)
        self._observers.tell(lambda observer: observer.launched(backend.info, command.reason))
        backend.on_failure = partial(self._on_failure, backend)
        backend.on_memory = partial(self._memory.note_loaded, info.id)
        self._running[info.id] = self._tasks.start(self._run(backend))

    async def _run(self, backend: Backend) -> None:
        """Start a backend and watch it, until it fails or this is cancelled for its eviction."""
        model, began = backend.model, time.monotonic()
        try:
            if not model.is_remote:  # this pauses measuring until a local load has ended
                await self._memory.wait_for_cards(backend.info.cards)
            self._loading.add(backend.info.id)
            try:
                await backend.start()
            finally:
                self._loading.remove(backend.info.id)
            seconds = time.monotonic() - began
            self._observers.tell(lambda observer: observer.loaded(backend.info, seconds))
            self._submit(events.Ready(backend.info.id, backend.slots))
            backend.fail(await backend.watch())
        except BackendError as error:
            backend.fail(model.secrets.mask(str(error)))
        except Exception as error:
            backend.fail(_unexpected(model, error))

    def _on_failure(self, backend: Backend, message: str) -> None:
        if backend.ran_out_of_memory:
            self._memory.note_out_of_memory(backend.info.id)
        self._submit(events.Failed(backend.info.id, message, backend.ran_out_of_memory))
        self._tasks.start(self._note_failure(backend.model))

    def _evict(self, command: commands.Evict) -> None:
        backend = self._backends[command.backend]
        self._observers.tell(lambda o: o.evicting(backend.info, command.reason, command.detail))
        running = self._running.pop(command.backend)
        running.cancel()
        backend.evicted.set()
        self._tasks.start(self._stop(backend, running))

    async def _stop(self, backend: Backend, running: asyncio.Task[None]) -> None:
        """Stop a backend. If that raises, Stopped is not sent, so its cards stay taken."""
        await asyncio.wait([running])
        await backend.stop()
        del self._backends[backend.info.id]
        self._memory.note_stopped(backend.info.id)
        self._observers.tell(lambda observer: observer.stopped(backend.info))
        self._submit(events.Stopped(backend.info.id))
        await backend.close()

    def _end_load(self, model: str, lease: Lease) -> None:
        if self._loads.get(model) is lease:
            del self._loads[model]
        error = None if lease.backend.cancelled() else lease.backend.exception()
        if error and not self.is_closing:
            log.warning("%s was not loaded: %s", model, str(error).partition("\n")[0])
        self.release(lease)

    async def _note_failure(self, model: Model) -> None:
        """Remember the model's files as they are, so that a change to them can end its back-off."""
        if (stamps := await self._stamps(model)) is not None:
            self._stamps_at_failure[model.name] = stamps

    async def _stamps(self, model: Model) -> Hashable:
        """Return the stamps of the model's files, or None if reading them times out."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STAMP_TIMEOUT):
                return await self._stamping.run(
                    model.name, lambda: tuple(map(file_stamps, model.deployments))
                )
        return None


def _unexpected(model: Model, error: Exception) -> str:
    log.error("%s: unexpected error", model.name, exc_info=error)
    return f"{model.name} failed inside the proxy: {type(error).__name__}"
