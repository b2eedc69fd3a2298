"""Everything the scheduler knows, and the changes to it that come with a command."""

import math
from collections import Counter, deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from proxy.records import Priority, Reason
from proxy.scheduler.commands import (
    Command,
    Evict,
    Grant,
    Launch,
    PlanEnded,
    Refusal,
    Refuse,
    Waited,
)
from proxy.scheduler.queue import Queue, Ticket
from proxy.scheduler.specs import ModelSpec, Placement, Policy, overlap
from proxy.scheduler.view import Phase, WaitPhase

REMEMBERED_EVENTS = 16  # pauses and successors of a model: few, so that a new habit soon shows
UNMEASURED_LOAD_SECONDS = 30  # assumed until any load has been timed
# A `preload: always` model returns this long after cards fall free, because they are often wanted
# again at once: by a sweep's next run, or by the retry of a request whose backend has crashed.
PRELOAD_DELAY_SECONDS = 2


@dataclass(eq=False)
class Backend:
    """One running server of a model."""

    id: int
    spec: ModelSpec
    placement: Placement
    booked: Mapping[str, int] | None  # its bytes on each card; None if it has the cards whole
    since: float  # when its phase began
    last_used: float
    phase: Phase = Phase.LOADING
    slots: float = math.inf
    slots_taken: int = 0
    leases: int = 0
    replies: int = 0  # the leases of clients, as against loads by hand and preloads
    priority: Priority = Priority.NORMAL  # of its latest lease
    has_replied: bool = False
    awaits_first_request: bool = False  # it was loaded by hand, and no client has come since
    has_shared: bool = False  # another backend has been on its cards
    time_slice_limit: float = math.inf  # set if it was let in ahead of an earlier plan
    draining_for: str | None = None  # the model or hold; each assignment pass decides it anew
    retiring: Reason | None = None  # it stops once its replies have ended
    conversations: dict[Hashable, None] = field(default_factory=dict)  # oldest first

    @property
    def is_leaving(self) -> bool:
        return self.phase is Phase.STOPPING or self.retiring is not None

    @property
    def is_on_spare_cards(self) -> bool:
        """Whether it is opportunistic, or an unused `preload: always`. Those delay no request."""
        is_used = self.has_replied or self.awaits_first_request or self.leases
        return self.spec.opportunistic or (self.spec.always_loaded and not is_used)

    @property
    def is_usable(self) -> bool:
        """Whether it takes new requests, or will once it has loaded."""
        return not self.is_leaving and self.draining_for is None


@dataclass(eq=False)
class Hold:
    """Cards that are kept free. See `events.HoldRequested`."""

    ticket: int
    name: str
    cards: tuple[str, ...]
    refusal: str | None
    arrived: float
    granted: bool = False
    # The models that were waiting for these cards when a sweep asked for them. They load first.
    # Otherwise a sweep, which asks again after each run, could starve them.
    exempt_models: set[str] = field(default_factory=set)

    @property
    def is_sweep(self) -> bool:
        """Whether requests wait for it to end. Any other hold refuses them, with `refusal`."""
        return self.refusal is None


@dataclass
class Plan:
    """The cards that a waiting model aims for, and how far it has come."""

    placement: Placement
    inspection_asked: bool = False
    inspected: bool = False
    draining: Sequence[Backend] = ()  # its victims, once their time slices are over
    behind: str | None = None  # the first model that has reserved any of these cards before it
    is_blocked: bool = False  # it can do nothing until the `behind` model has been served


@dataclass(frozen=True)
class Failure:
    """A failed inspection, load or reply."""

    message: str
    at: float
    count: int = 0  # failed launches in a row; 0 if only an inspection failed
    loaded: bool = False  # the last launch loaded, and crashed before it had finished a reply


@dataclass
class History:
    """What has been measured and learnt of one model."""

    load_seconds: float | None = None
    stop_seconds: float = 0
    last_requested: float | None = None
    went_idle: float | None = None  # cleared by the next request
    displaced: bool = False  # since it went idle, another model has replied on its cards
    last_cards: tuple[str, ...] = ()
    # The seconds from going idle to its next request, and the models asked for right after it.
    pauses: deque[float] = field(default_factory=lambda: deque(maxlen=REMEMBERED_EVENTS))
    successors: deque[str] = field(default_factory=lambda: deque(maxlen=REMEMBERED_EVENTS))
    failures: dict[str, Failure] = field(default_factory=dict)  # by `failure_key`; for back-off
    last_failure: Failure | None = None  # shown to the user until the model loads again
    needs_whole_cards: bool = False  # it ran out of memory beside other models
    least_cards: int = 0  # for `groups: auto`: it ran out of memory on fewer cards than this
    unloaded_by_hand: bool = False  # suspends `preload: always` until the model's next request

    def forget_failures(self) -> None:
        self.failures.clear()
        self.last_failure = None


class State:
    """The scheduler's records. The methods keep their indexes in step."""

    def __init__(self) -> None:
        self.now = 0.0
        self.commands: list[Command] = []  # the answer to the present event
        self.closing = False

        self.models: dict[str, ModelSpec] = {}
        self.histories: dict[str, History] = {}  # has exactly the keys of `models`
        self.always_loaded: set[str] = set()
        self.measured: frozenset[str] = frozenset()
        self.policy = Policy()
        self.card_sizes: Mapping[str, int] = {}
        self.exclusive_cards: frozenset[str] = frozenset()
        self.foreign_bytes: Mapping[str, int] = {}
        self.card_demand: Counter[str] = Counter()  # the written placements that use each card
        self.last_requested_model: str | None = None

        self.backends: dict[int, Backend] = {}  # oldest first
        self.on_cards: dict[int, Backend] = {}  # the same, less those of url models
        self.retiring: dict[int, Backend] = {}  # not evicted yet
        self.expiries: dict[int, float] = {}  # when the ttl of each idle backend ends
        self.holds: dict[int, Hold] = {}  # oldest first
        self.queues: dict[str, Queue] = {}
        self.waiting: dict[int, Ticket] = {}  # the tickets of all queues
        self.waiting_requests = 0
        self.leases: dict[int, tuple[Ticket, Backend]] = {}
        self.sizing: set[str] = set()  # the models whose Size has not been answered
        self.plans: dict[str, Plan] = {}

        self.wake_at = math.inf  # of the latest Wake
        self.next_expiry = math.inf  # no ttl ends before this
        self.next_pass = -math.inf  # while many models wait, no pass runs before this
        self.next_preload = math.inf  # when to look for `preload: always` models that can return

        self._backends_by_model: dict[str, tuple[Backend, ...]] = {}
        self._launches = 0
        self._timed_loads: dict[str, float] = {}  # of models with cards
        self._timed_loads_sum = 0.0

    def backends_of(self, model: str) -> Sequence[Backend]:
        return self._backends_by_model.get(model, ())

    def usable_backends(self, model: str) -> list[Backend]:
        return [backend for backend in self.backends_of(model) if backend.is_usable]

    def backends_on(self, cards: Sequence[str]) -> list[Backend]:
        return [b for b in self.on_cards.values() if overlap(b.placement.cards, cards)]

    def holds_on(self, cards: Sequence[str]) -> list[Hold]:
        return [hold for hold in self.holds.values() if overlap(hold.cards, cards)]

    def holds_against(self, model: str, cards: Sequence[str]) -> list[Hold]:
        """Return the holds that keep this model off these cards."""
        return [hold for hold in self.holds_on(cards) if model not in hold.exempt_models]

    def awaits_sizing(self, model: str) -> bool:
        """Return whether a waiting model has yet to be sized, and so cannot be placed."""
        return model in self.measured and not self.queues[model].is_sized

    def priority(self, model: str) -> Priority:
        """Return the highest priority among a waiting model's tickets."""
        return self.queues[model].priority(self.policy, self.now)

    def failure(self, spec: ModelSpec, placement: Placement) -> Failure | None:
        """Return the failure that the model's back-off on this placement counts from."""
        return self.histories[spec.name].failures.get(failure_key(spec, placement.group))

    def booking(self, spec: ModelSpec, placement: Placement) -> Mapping[str, int] | None:
        """Return the bytes that a backend would get of each card, or None for the cards whole."""
        return None if self.histories[spec.name].needs_whole_cards else spec.bytes_on(placement)

    def load_seconds(self, model: str) -> float:
        """Return the model's measured load time, or else the mean of the other models'."""
        history = self.histories.get(model)
        if history and history.load_seconds is not None:
            return history.load_seconds
        count = len(self._timed_loads)
        return self._timed_loads_sum / count if count else UNMEASURED_LOAD_SECONDS

    def set_load_seconds(self, spec: ModelSpec, seconds: float) -> None:
        self.histories[spec.name].load_seconds = seconds
        if uses_cards(spec):
            self._timed_loads_sum += seconds - self._timed_loads.get(spec.name, 0)
            self._timed_loads[spec.name] = seconds

    def remove_model(self, model: str) -> None:
        del self.models[model], self.histories[model]
        self.always_loaded.discard(model)
        self._timed_loads_sum -= self._timed_loads.pop(model, 0)

    def enqueue(self, ticket: Ticket) -> None:
        if ticket.model not in self.queues:
            self.queues[ticket.model] = Queue(self._wait_phase(ticket.model), self.now)
        self.queues[ticket.model].add(ticket, self.now)
        self.waiting[ticket.id] = ticket
        self.waiting_requests += ticket.reason is Reason.REQUEST

    def dequeue(self, ticket: Ticket) -> None:
        queue = self.queues[ticket.model]
        queue.remove(ticket)
        del self.waiting[ticket.id]
        self.waiting_requests -= ticket.reason is Reason.REQUEST
        if not queue:
            del self.queues[ticket.model]
            self.end_plan(ticket.model)

    def update_wait_phase(self, model: str) -> None:
        """Tell the model's queue what it waits for, after a change to the model's backends."""
        if (queue := self.queues.get(model)) is not None:
            queue.enter(self._wait_phase(model), self.now)

    def grant(self, ticket: Ticket, backend: Backend) -> None:
        queue = self.queues[ticket.model]
        self.commands.append(Grant(ticket.id, backend.id, queue.waited(ticket, self.now)))
        if ticket.needs_slot:
            queue.note_served(ticket, self.now)
        self.dequeue(ticket)
        self.leases[ticket.id] = ticket, backend
        self.expiries.pop(backend.id, None)
        backend.leases += 1
        backend.slots_taken += ticket.needs_slot
        backend.replies += ticket.reason is Reason.REQUEST
        backend.priority = ticket.priority
        backend.awaits_first_request = ticket.reason is Reason.MANUAL and not backend.replies

    def end_lease(self, ticket_id: int) -> tuple[Ticket, Backend]:
        ticket, backend = self.leases.pop(ticket_id)
        backend.leases -= 1
        backend.slots_taken -= ticket.needs_slot
        backend.replies -= ticket.reason is Reason.REQUEST
        backend.last_used = self.now
        self.start_ttl(backend)
        return ticket, backend

    def refuse(self, ticket: Ticket, refusal: Refusal, message: str) -> None:
        waited = self.queues[ticket.model].waited(ticket, self.now)
        self.commands.append(Refuse(ticket.id, refusal, message, waited))
        self.dequeue(ticket)

    def refuse_all(self, model: str, refusal: Refusal, message: str) -> None:
        for ticket in self.queues[model].tickets() if model in self.queues else ():
            self.refuse(ticket, refusal, message)

    def end_plan(self, model: str) -> None:
        if (plan := self.plans.pop(model, None)) is None:
            return
        if plan.inspection_asked:
            self.commands.append(PlanEnded(model))
        for hold in self.holds.values():
            hold.exempt_models.discard(model)
        self.schedule_preload()

    def refuse_hold(self, hold: Hold, refusal: Refusal, message: str) -> None:
        self.commands.append(Refuse(hold.ticket, refusal, message, Waited(self.now - hold.arrived)))
        self.end_hold(hold)

    def end_hold(self, hold: Hold) -> None:
        del self.holds[hold.ticket]
        self.schedule_preload()

    def schedule_preload(self) -> None:
        """Look soon for `preload: always` models that can return, since cards may be free."""
        if self.always_loaded:
            self.next_preload = min(self.next_preload, self.now + PRELOAD_DELAY_SECONDS)

    def launch(self, spec: ModelSpec, placement: Placement, reason: Reason) -> Backend:
        self.end_plan(spec.name)
        self._launches += 1
        booked = self.booking(spec, placement)
        backend = Backend(self._launches, spec, placement, booked, self.now, self.now)
        if placement.cards:
            for neighbour in self.backends_on(placement.cards):
                neighbour.has_shared = backend.has_shared = True
            self.on_cards[backend.id] = backend
        self.backends[backend.id] = backend
        self._backends_by_model[spec.name] = (*self.backends_of(spec.name), backend)
        self.histories[spec.name].last_cards = placement.cards
        self.commands.append(Launch(backend.id, spec.name, placement.group, reason))
        self.update_wait_phase(spec.name)
        return backend

    def start_ttl(self, backend: Backend) -> None:
        """Set the time at which the backend is stopped, if it is idle and has a ttl."""
        self.expiries.pop(backend.id, None)
        spec = backend.spec
        if spec.ttl and not (spec.always_loaded or backend.leases) and backend.phase is Phase.READY:
            self.expiries[backend.id] = expiry = backend.last_used + spec.ttl
            self.next_expiry = min(self.next_expiry, expiry)

    def retire(self, backend: Backend, reason: Reason) -> None:
        backend.retiring = reason
        if backend.phase is not Phase.STOPPING:
            self.retiring[backend.id] = backend
        self.update_wait_phase(backend.spec.name)

    def evict(self, backend: Backend, reason: Reason, detail: str = "") -> None:
        backend.phase, backend.since = Phase.STOPPING, self.now
        self.retiring.pop(backend.id, None)
        self.expiries.pop(backend.id, None)
        self.commands.append(Evict(backend.id, reason, detail))
        self.update_wait_phase(backend.spec.name)

    def remove_backend(self, backend: Backend) -> None:
        for index in (self.backends, self.on_cards, self.retiring, self.expiries):
            index.pop(backend.id, None)
        name = backend.spec.name
        if others := tuple(b for b in self._backends_by_model.pop(name) if b is not backend):
            self._backends_by_model[name] = others
        self.schedule_preload()

    def _wait_phase(self, model: str) -> WaitPhase:
        usable = self.usable_backends(model)
        if not usable:
            return "cards"
        return "load" if any(backend.phase is Phase.LOADING for backend in usable) else "slot"


def uses_cards(spec: ModelSpec) -> bool:
    """Return False for a model, such as a url, that never competes with another."""
    return not spec.placements or any(placement.cards for placement in spec.placements)


def failure_key(spec: ModelSpec, group: str) -> str:
    """Return the name under which a failure on this group is remembered.

    All automatic placements share one. Otherwise a broken model would be tried on every
    combination of cards, and evict something each time.
    """
    return "" if spec.spreads else group
