"""The scheduler's interface: it applies one event to the state, then runs the assignment pass."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from proxy.records import Priority, Reason
from proxy.scheduler import events, explain, slots, timeslice
from proxy.scheduler.assignment import Assignment
from proxy.scheduler.commands import Command, Refusal
from proxy.scheduler.placement import Planner
from proxy.scheduler.queue import Ticket
from proxy.scheduler.specs import ModelSpec, Placement, auto_group, overlap
from proxy.scheduler.state import Backend, Failure, History, Hold, State, failure_key
from proxy.scheduler.view import BackendView, Forecast, ModelView, Phase, TicketView, View

_SHUTTING_DOWN = "the proxy is shutting down"


class Scheduler:
    """A state machine. Only `handle` changes anything; time must not run backwards."""

    def __init__(self) -> None:
        self._state = State()

    def handle(self, event: events.Event, now: float) -> list[Command]:
        state = self._at(now)
        state.commands = []
        model = self._apply(event)
        Assignment(state).run(model)
        return state.commands

    def view(self, now: float) -> View:
        return explain.view(self._at(now))

    def model_view(self, name: str, now: float) -> ModelView:
        """Describe one model. One that a reload has removed has only its remaining backends."""
        return explain.model_view(self._at(now), Planner(self._state), name)

    def backend_view(self, backend: int, now: float) -> BackendView | None:
        """Describe one backend, or return None if it has stopped."""
        found = self._state.backends.get(backend)
        return explain.backend_view(found, now) if found else None

    def ticket_view(self, ticket: int, now: float) -> TicketView | None:
        """Describe one request's wait, or return None if it is not waiting."""
        state = self._at(now)
        if (waiting := state.waiting.get(ticket)) is None:
            return None
        queue = state.queues[waiting.model]
        cause = explain.wait(state, Planner(state), waiting.model).cause
        return TicketView(queue.phase, queue.waited(waiting, now), cause)

    def forecast(self, name: str, now: float) -> Forecast:
        return explain.forecast(self._at(now), name)

    def readiest(self, models: Sequence[str], now: float) -> str:
        """Return the one of several models that costs least to serve."""
        state = self._at(now)
        planner = Planner(state)

        def effort(model: str) -> tuple[int, float]:
            """Rank by: loaded, on its way, loadable, failed lately, refused."""
            phases = {backend.phase for backend in state.usable_backends(model)}
            if Phase.READY in phases:
                return 0, len(state.queues.get(model, ()))
            if phases or model in state.queues:
                return 1, 0
            spec = state.models[model]
            if (option := planner.cheapest(spec)) is None:
                return 4, 0
            if failure := state.failure(spec, option.placement):
                return 3, failure.at
            return 2, math.inf if option.holds else option.eviction_cost

        return min(models, key=effort)

    def _at(self, now: float) -> State:
        self._state.now = now
        return self._state

    def _apply(self, event: events.Event) -> str | None:
        """Record the event, and return the model whose tickets it may allow to be granted."""
        state = self._state
        match event:
            case events.Requested():
                self._requested(event)
                return event.model
            case events.Released(ticket):
                return self._released(ticket)
            case events.Ready(backend) if backend in state.backends:
                self._ready(state.backends[backend], event.slots)
            case events.Failed(backend) if backend in state.backends:
                self._failed(state.backends[backend], event)
            case events.Stopped(backend) if backend in state.backends:
                self._stopped(state.backends[backend])
            case events.Withdrawn(model):
                self._withdraw_tentative(model)
            case events.Sized(model):
                state.sizing.discard(model)
                if model in state.queues:
                    state.queues[model].is_sized = True
            case events.Inspected():
                self._inspected(event)
            case events.HoldRequested():
                self._hold_requested(event)
            case events.Configured():
                self._configured(event)
            case events.ModelChanged(spec) if spec.name in state.models:
                self._set_model(spec)
            case events.ForeignMemory(held):
                state.foreign_bytes = held
                state.schedule_preload()
            case events.FailuresCleared(model) if model in state.models:
                self._reset_failures(model)
            case events.UnloadAsked(model):
                self._unload_asked(model)
            case events.Woke():
                state.wake_at = math.inf
            case events.Closing():
                self._closing()
        return None

    def _requested(self, event: events.Requested) -> None:
        state, name = self._state, event.model
        ticket = Ticket(
            event.ticket,
            name,
            state.now,
            event.reason,
            event.conversation,
            event.priority,
            event.needs_slot,
            event.tentative,
        )
        state.enqueue(ticket)
        if state.closing:
            state.refuse(ticket, Refusal.CLOSING, _SHUTTING_DOWN)
            return
        if name not in state.models:
            state.refuse(ticket, Refusal.REMOVED, _removed(name))
            return
        if event.reason is Reason.REQUEST and state.waiting_requests > state.policy.max_waiting:
            slots.assign(state, name, state.usable_backends(name))
            if ticket.id in state.waiting:
                message = f"{state.policy.max_waiting:.0f} requests are waiting already"
                state.refuse(ticket, Refusal.QUEUE_FULL, f"{message} (limits.queue)")
                return
        state.histories[name].unloaded_by_hand = False
        if event.reason is Reason.MANUAL:
            state.histories[name].forget_failures()
        elif event.reason is Reason.REQUEST and not state.models[name].opportunistic:
            timeslice.note_request(state, name)

    def _released(self, ticket_id: int) -> str | None:
        state = self._state
        if ticket_id in state.leases:
            ticket, backend = state.end_lease(ticket_id)
            history = state.histories.get(ticket.model)
            if history and ticket.reason is Reason.REQUEST and backend.phase is Phase.READY:
                history.failures.pop(failure_key(backend.spec, backend.placement.group), None)
                timeslice.note_reply(state, backend)
            return ticket.model
        if waiting := state.waiting.get(ticket_id):
            state.dequeue(waiting)
            if waiting.reason is Reason.REQUEST:
                self._withdraw_tentative(waiting.model)
        elif hold := state.holds.get(ticket_id):
            state.end_hold(hold)
            state.next_pass = state.now
        return None

    def _withdraw_tentative(self, model: str) -> None:
        """End a model's tentative loads once no client waits, unless the swap has begun."""
        state = self._state
        queue, plan = state.queues.get(model), state.plans.get(model)
        if queue is None or queue.requests or state.usable_backends(model):
            return
        if plan and any(victim.phase is Phase.STOPPING for victim in plan.draining):
            return
        for ticket in queue.tickets():
            if ticket.tentative:
                message = f"{model} was not loaded, because the request for it was stopped"
                state.refuse(ticket, Refusal.WITHDRAWN, message)

    def _hold_requested(self, event: events.HoldRequested) -> None:
        state = self._state
        hold = Hold(event.ticket, event.name, tuple(event.cards), event.refusal, state.now)
        if hold.is_sweep:
            hold.exempt_models = {
                model
                for model, plan in state.plans.items()
                if overlap(plan.placement.cards, hold.cards)
                and state.priority(model) is not Priority.LOW
            }
        state.holds[hold.ticket] = hold
        state.next_pass = state.now
        if state.closing:
            state.refuse_hold(hold, Refusal.CLOSING, _SHUTTING_DOWN)

    def _inspected(self, event: events.Inspected) -> None:
        state, name = self._state, event.model
        plan = state.plans.get(name)
        if plan is None or plan.placement.group != event.group:
            return
        if event.problem is None:
            plan.inspected = True
            return
        history, failure = state.histories[name], Failure(event.problem, state.now)
        history.failures[failure_key(state.models[name], event.group)] = failure
        history.last_failure = failure
        state.end_plan(name)

    def _ready(self, backend: Backend, slot_count: int | None) -> None:
        if backend.phase is not Phase.LOADING:
            return
        state, spec = self._state, backend.spec
        history = state.histories[spec.name]
        state.set_load_seconds(
            spec, _moving_average(history.load_seconds, state.now - backend.since)
        )
        history.last_failure = None
        key = failure_key(spec, backend.placement.group)
        if key in history.failures and not history.failures[key].loaded:
            del history.failures[key]
        backend.phase, backend.since, backend.last_used = Phase.READY, state.now, state.now
        backend.slots = slot_count or math.inf
        state.start_ttl(backend)
        state.update_wait_phase(spec.name)
        state.schedule_preload()
        # Grant the tickets that waited for the load now, before the pass can drain the backend.
        backends = [backend] if backend.retiring else state.usable_backends(spec.name)
        slots.assign(state, spec.name, backends)

    def _failed(self, backend: Backend, event: events.Failed) -> None:
        if backend.phase is Phase.STOPPING:
            return
        state, name = self._state, backend.spec.name
        had_loaded = backend.phase is Phase.READY
        state.evict(backend, Reason.CRASH if had_loaded else Reason.LOAD_FAILED, event.message)
        if backend.retiring is Reason.RELOAD or name not in state.models:
            return  # it ran an old configuration, so the model gets no back-off
        if event.out_of_memory and self._allow_more_memory(backend) and not had_loaded:
            return
        history = state.histories[name]
        key = failure_key(backend.spec, backend.placement.group)
        count = history.failures[key].count + 1 if key in history.failures else 1
        failure = Failure(event.message, state.now, count, had_loaded)
        if not backend.has_replied:
            history.failures[key] = failure
        if all(other.is_leaving for other in state.backends_of(name)):
            history.last_failure = failure
            if not had_loaded:
                state.refuse_all(name, Refusal.LOAD_FAILED, event.message)

    def _allow_more_memory(self, backend: Backend) -> bool:
        """Give a measured model that ran out of memory more next time, and return whether it can.

        First it gets its cards to itself. If it had them, an automatic placement gets more cards.
        """
        history, count = self._state.histories[backend.spec.name], len(backend.placement.cards)
        if backend.placement.needs is None:
            return False
        if backend.has_shared:
            history.needs_whole_cards = True
            return True
        if any(len(spread.needs) > count for spread in backend.spec.spreads):
            history.least_cards = count + 1
            return True
        return False

    def _stopped(self, backend: Backend) -> None:
        state = self._state
        state.remove_backend(backend)
        if history := state.histories.get(backend.spec.name):
            history.stop_seconds = _moving_average(history.stop_seconds, state.now - backend.since)

    def _unload_asked(self, model: str) -> None:
        state = self._state
        if model in state.histories:
            state.histories[model].unloaded_by_hand = True
        for backend in state.backends_of(model):
            state.retire(backend, backend.retiring or Reason.MANUAL)

    def _closing(self) -> None:
        state = self._state
        state.closing = True
        for model in list(state.queues):
            state.refuse_all(model, Refusal.CLOSING, _SHUTTING_DOWN)
        for hold in [hold for hold in state.holds.values() if not hold.granted]:
            state.refuse_hold(hold, Refusal.CLOSING, _SHUTTING_DOWN)
        for backend in state.backends.values():
            state.retire(backend, Reason.SHUTDOWN)

    def _configured(self, event: events.Configured) -> None:
        state = self._state
        state.card_sizes, state.policy = event.card_sizes, event.policy
        state.exclusive_cards, state.measured = event.exclusive_cards, event.measured
        state.card_demand = Counter(
            card for spec in event.models.values() for p in spec.placements for card in p.cards
        )
        for name in [name for name in state.models if name not in event.models]:
            state.refuse_all(name, Refusal.REMOVED, _removed(name))
            state.remove_model(name)
            for backend in state.backends_of(name):
                self._retire_for_reload(backend)
        for name, spec in event.models.items():
            if name in state.queues and spec != state.models[name]:
                state.queues[name].is_sized = False
            self._set_model(spec)
            if state.histories[name].load_seconds is None and name in event.load_seconds:
                state.set_load_seconds(spec, event.load_seconds[name])
        state.models = dict(event.models)  # the same specs, in the configuration's order
        state.next_pass = state.next_preload = state.now

    def _set_model(self, spec: ModelSpec) -> None:
        """Take a model's new spec, and bring its backends into line with it."""
        state, name = self._state, spec.name
        old = state.models.get(name)
        if spec == old:
            return
        state.models[name] = spec
        if old is None:
            state.histories[name] = History()
        elif _as_configured(spec) != _as_configured(old):
            self._reset_failures(name)
        if spec.always_loaded:
            state.always_loaded.add(name)
        else:
            state.always_loaded.discard(name)
        state.end_plan(name)
        state.schedule_preload()
        for number, backend in enumerate(state.backends_of(name)):
            placement = _same_placement(spec, backend.placement)
            if placement and number < spec.replicas and spec.vram == backend.spec.vram:
                self._update_backend(backend, spec, placement)
            else:
                _widen_claim(backend, spec)
                self._retire_for_reload(backend)

    def _update_backend(self, backend: Backend, spec: ModelSpec, placement: Placement) -> None:
        """Give a backend whose process would be the same its new settings and measured needs."""
        state = self._state
        has_grown = sum(placement.needs or ()) > sum(backend.placement.needs or ())
        if has_grown and backend.phase is Phase.READY:
            # The measurement that made it run out of memory has been corrected by a real load.
            state.histories[spec.name].needs_whole_cards = False
        booked = state.booking(spec, placement)
        # A backend that is sharing its cards goes on doing so, even if a new one would not.
        if booked is not None or len(state.backends_on(placement.cards)) == 1:
            backend.booked = booked
        backend.spec, backend.placement = spec, placement
        state.start_ttl(backend)

    def _retire_for_reload(self, backend: Backend) -> None:
        if not self._state.closing:
            self._state.retire(backend, Reason.RELOAD)

    def _reset_failures(self, model: str) -> None:
        """Forget what went wrong with a model whose command or files have changed."""
        history = self._state.histories[model]
        history.forget_failures()
        history.needs_whole_cards, history.least_cards = False, 0
        self._state.schedule_preload()


def _same_placement(spec: ModelSpec, old: Placement) -> Placement | None:
    """Return the spec's placement that starts the same process as `old`, with its present needs."""
    for new in spec.placements:
        if (new.group, new.cards, new.revision) == (old.group, old.cards, old.revision):
            return new
    spreads = [s for s in spec.spreads if s.revision == old.revision and {*old.cards} <= {*s.cards}]
    if not spreads or old.group != auto_group(old.cards):
        return None
    # A new measurement may call for another number of cards. That is no reason for a restart.
    return next((s.on(old.cards) for s in spreads if len(s.needs) == len(old.cards)), old)


def _widen_claim(backend: Backend, spec: ModelSpec) -> None:
    """Give a backend every card that its command is now known to use, until it has stopped."""
    old = backend.placement
    for new in spec.placements:
        if new.revision == old.revision and {*new.cards} > {*old.cards}:
            backend.placement, backend.booked = replace(old, cards=new.cards, needs=None), None


def _as_configured(spec: ModelSpec) -> tuple[object, ...]:
    """Return the parts of a spec that the user has written, without those that are measured."""
    written = [(p.group, p.cards, p.revision) for p in spec.placements]
    automatic = {spread.revision for spread in spec.spreads}
    return written, automatic, spec.vram, spec.ttl, spec.pinned, spec.replicas


def _moving_average(old: float | None, new: float) -> float:
    """Return a running estimate in which the latest measurement counts half."""
    return (old + new) / 2 if old else new


def _removed(model: str) -> str:
    return f"{model} has been removed from the configuration"
