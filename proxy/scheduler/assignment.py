"""The pass that follows an event: make room for the waiting models, then grant what can be."""

import math
from collections.abc import Iterable

from proxy.records import Priority, Reason
from proxy.scheduler import explain, slots
from proxy.scheduler.commands import GrantHold, Inspect, Refusal, Size, Wake
from proxy.scheduler.placement import Option, Planner, pinned_among
from proxy.scheduler.specs import ModelSpec, Placement
from proxy.scheduler.state import Backend, Failure, Hold, Plan, State, uses_cards
from proxy.scheduler.timeslice import time_slice_end, yields_at
from proxy.scheduler.view import Phase

BACKOFF_FACTOR = 4  # the back-offs after failed loads are 1 s, 4 s, 16 s and so on
MAX_BACKOFF_SECONDS = 300
MAX_BACKOFF_ON_FREE_CARDS_SECONDS = 8  # where another try evicts nobody, it does little harm
OPPORTUNISTIC_BACKOFF_SECONDS = 60  # an opportunistic model's are 60 s, 240 s and so on, unlimited

# A pass takes time in proportion to the waiting models. With more than a few of them, events
# that come close together share one pass, so that passes take a bounded share of the CPU.
FEW_WAITING_MODELS = 8
PASS_INTERVAL_PER_MODEL = 0.001
# Only the first plans for a card inspect, prefetch and evict. The rest wait their turn.
MAX_ACTIVE_PLANS_PER_CARD = 4


class Assignment:
    """What follows from one event. It changes the state, and adds to the state's commands."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._planner = Planner(state)
        self._wake_at = math.inf

    def run(self, model: str | None) -> None:
        """Act on an event. The tickets of its `model` are granted even if the pass is put off."""
        state = self._state
        if len(state.queues) <= FEW_WAITING_MODELS or state.next_pass <= state.now:
            self._run_pass()
            state.next_pass = state.now + PASS_INTERVAL_PER_MODEL * len(state.queues)
        else:
            self._wake(state.next_pass)
            if model is not None and model in state.queues:
                self._serve_without_pass(state.models[model])
        self._stop_retired()
        self._stop_expired()
        self._wake(min(state.next_expiry, max(state.next_preload, state.next_pass)))
        if self._wake_at < state.wake_at:
            state.wake_at = self._wake_at
            state.commands.append(Wake(self._wake_at))

    def _run_pass(self) -> None:
        state = self._state
        self._refuse_overdue()
        for backend in state.on_cards.values():
            backend.draining_for = None
        for hold in [hold for hold in state.holds.values() if not hold.granted]:
            self._clear_cards(hold)
        order = sorted(state.queues, key=self._rank)
        for model in order:
            if state.usable_backends(model):
                state.end_plan(model)
            else:
                self._make_room(state.models[model])
        # Tickets are granted only now that it is known which backends drain.
        for model in order:
            state.update_wait_phase(model)
            self._grant_tickets(state.models[model])
            if model in state.queues:
                self._wake(state.queues[model].deadline(state.policy))
            elif any(backend.phase is Phase.LOADING for backend in state.backends_of(model)):
                # Nobody waits for its loading replica any more, so another pass may abort that.
                self._wake(state.now + PASS_INTERVAL_PER_MODEL)
        for hold in state.holds.values():
            if not hold.granted and not explain.ahead_of(state, hold):
                hold.granted = True
                state.commands.append(GrantHold(hold.ticket))
        if state.next_preload <= state.now:
            self._preload()

    def _serve_without_pass(self, spec: ModelSpec) -> None:
        """Grant a model's tickets, and launch it if it needs no cards. Neither affects others."""
        state = self._state
        if not uses_cards(spec) and not state.backends_of(spec.name):
            self._make_room(spec)
        slots.assign(state, spec.name, state.usable_backends(spec.name))

    def _rank(self, model: str) -> tuple[bool, float, bool, int]:
        """Return the model's sort key in the queue for cards. The lowest goes first."""
        state = self._state
        plan = state.plans.get(model)
        # A swap that is under way is not overtaken, or its evictions would have been for nothing.
        is_under_way = plan is not None and bool(plan.draining) and plan.behind is None
        goes_last = state.models[model].opportunistic or state.queues[model].phase != "cards"
        return goes_last, *state.queues[model].rank(state.policy, as_high=is_under_way)

    def _grant_tickets(self, spec: ModelSpec) -> None:
        state = self._state
        may_replicate = len(state.backends_of(spec.name)) < spec.replicas
        start_replica = (lambda: self._start_replica(spec)) if may_replicate else None
        slots.assign(state, spec.name, state.usable_backends(spec.name), start_replica)

    def _start_replica(self, spec: ModelSpec) -> Backend | None:
        state = self._state
        if len(state.backends_of(spec.name)) < spec.replicas:
            for option in self._planner.free_options(spec):
                failure = state.failure(spec, option.placement)
                if not failure or state.now > failure.at + MAX_BACKOFF_SECONDS:
                    return self._take(spec, option, Reason.REPLICA)
        return None

    def _make_room(self, spec: ModelSpec) -> None:
        """Move a model that has no usable backend one step towards a launch."""
        state, name, planner = self._state, spec.name, self._planner
        if state.awaits_sizing(name):
            if name not in state.sizing:
                state.sizing.add(name)
                state.commands.append(Size(name))
            return
        # At its limit of replicas, an old backend must stop first. That also saves its KV cache.
        must_stop_first = len(state.backends_of(name)) >= spec.replicas
        if spec.opportunistic:
            self._take_free_cards(spec, [] if must_stop_first else planner.free_options(spec))
            return
        if must_stop_first:
            if state.holds:
                self._refuse_if_impossible(spec)
            return
        option = self._choose(spec)
        if option is None:
            state.end_plan(name)
            return
        plan, cards = state.plans.get(name), option.placement.cards
        if plan is None or plan.placement != option.placement:
            state.end_plan(name)
            plan = state.plans[name] = Plan(option.placement)
        if option.holds:
            plan.draining = ()
            return

        # Earlier models may have reserved these cards. This one may still use them if it can load
        # before they are needed, and its time slice then ends at that moment.
        ahead = planner.reserved(cards)
        fits_in_between = not spec.pinned and state.now + state.load_seconds(name) < ahead.needed_by
        is_crowded = bool(option.victims) and ahead.plans >= MAX_ACTIVE_PLANS_PER_CARD
        plan.behind = ahead.first
        plan.is_blocked = ahead.plans > 0 and (is_crowded or not fits_in_between)
        if plan.is_blocked:
            planner.reserve(name, cards, ahead.needed_by)
        elif not option.victims:
            backend = self._launch(spec, option.placement, state.queues[name].oldest().reason)
            backend.time_slice_limit = ahead.needed_by
        else:
            self._advance_plan(name, plan, option.victims)
            if plan.draining:
                planner.reserve(name, cards, state.now)
            elif state.priority(name) is not Priority.LOW:
                end = max(time_slice_end(state, victim, name) for victim in option.victims)
                planner.reserve(name, cards, min(ahead.needed_by, end))

    def _take_free_cards(self, spec: ModelSpec, free: list[Option]) -> None:
        if not free:
            self._refuse_no_free_cards(spec.name)
        elif usable := self._past_backoff(spec, free):
            self._launch(spec, usable[0].placement, Reason.REQUEST)

    def _refuse_no_free_cards(self, model: str) -> None:
        self._state.refuse_all(model, Refusal.NO_FREE_CARDS, f"{model} has no free cards")

    def _advance_plan(self, model: str, plan: Plan, victims: list[Backend]) -> None:
        """Take a plan through inspection, the end of the victims' time slices, and draining."""
        state = self._state
        if not plan.inspection_asked:
            plan.inspection_asked = True
            state.commands.append(Inspect(model, plan.placement.group))
        if not plan.inspected:
            return
        # A victim that has arrived since the draining began gets its time slice too.
        undrained = [victim for victim in victims if victim not in plan.draining]
        due = max((yields_at(state, victim, model) for victim in undrained), default=-math.inf)
        if due > state.now:
            plan.draining = ()
            self._wake(due)
            return
        plan.draining = victims
        for victim in victims:
            self._drain(victim, model)

    def _clear_cards(self, hold: Hold) -> None:
        """Drain the backends on a hold's cards, without waiting for their time slices."""
        backends = self._state.backends_on(hold.cards)
        if hold.is_sweep and self._refuse_sweep(hold, backends):
            return
        for backend in backends:
            self._drain(backend, hold.name, abort_load=not hold.is_sweep)

    def _refuse_sweep(self, hold: Hold, backends: list[Backend]) -> bool:
        """Refuse a sweep's hold that cannot get its cards, and return whether it was refused."""
        state = self._state
        deadline = hold.arrived + state.policy.queue_timeout
        if texts := _refusals(state.holds_on(hold.cards)):
            refusal, message = Refusal.HELD, texts[0]
        elif pinned := pinned_among(state, backends):
            refusal = Refusal.PINNED
            message = f"pinned {explain.who_has_what(pinned)}; unload it, or use other cards"
        elif deadline <= state.now:
            refusal, message = Refusal.DEADLINE, explain.hold_overdue(state, hold)
        else:
            self._wake(deadline)
            return False
        state.refuse_hold(hold, refusal, message)
        return True

    def _drain(self, victim: Backend, incoming: str, abort_load: bool = False) -> None:
        """Give the victim no new requests, and evict it once those that it has are over."""
        state, gives_way_at_once = self._state, victim.spec.opportunistic
        if victim.phase is Phase.READY:
            victim.draining_for = victim.draining_for or incoming
            if gives_way_at_once or not victim.leases:
                state.evict(victim, victim.retiring or Reason.CONFLICT, f"for {incoming}")
        elif victim.phase is Phase.LOADING and (
            gives_way_at_once or abort_load or victim.spec.name not in state.queues
        ):
            state.evict(victim, Reason.ABANDONED, f"for {incoming}")

    def _choose(self, spec: ModelSpec) -> Option | None:
        """Return the placement to aim for. Tickets for which there can be none are refused."""
        planner, plan = self._planner, self._state.plans.get(spec.name)
        possible = [option for option in self._options(spec, plan) if option.is_possible]
        if not possible:
            self._refuse_if_impossible(spec)
            return None
        possible = self._past_backoff(spec, possible)
        possible = [option for option in possible if not option.holds] or possible
        if len(possible) <= 1:
            return possible[0] if possible else None

        # A plan changes only for cards that are free now. Otherwise it might never settle.
        best = min(possible, key=planner.cost)
        planned = next((o for o in possible if plan and o.placement == plan.placement), None)
        return planned if planned and (planner.cost(best) or not planner.cost(planned)) else best

    def _options(self, spec: ModelSpec, plan: Plan | None) -> list[Option]:
        """Return the model's options, with the cards that were chosen for it earlier among them."""
        planner = self._planner
        planned = planner.option(spec, plan.placement) if plan and spec.spreads else None
        if planned is None:
            return planner.options(spec)
        # The search for cards is expensive, and cannot find free ones where all are reserved.
        if planned.is_possible and not planned.holds and planner.are_all_reserved(spec.spreads):
            return [planned]
        return [*planner.options(spec), planned]

    def _refuse_if_impossible(self, spec: ModelSpec) -> None:
        """Refuse the model's tickets if it could not load even once its own backends have gone."""
        state, name = self._state, spec.name
        options = self._planner.options(spec, replacing=True)
        if any(option.is_possible for option in options):
            return
        if texts := _refusals(hold for option in options for hold in option.holds):
            state.refuse_all(name, Refusal.HELD, texts[0])
        elif state.backends_of(name):
            return  # the pinned victim may be its own backend, which can still serve again
        elif options:
            pinned = explain.who_has_what(b for option in options for b in option.pinned)
            state.refuse_all(name, Refusal.PINNED, f"{name} cannot load: pinned {pinned}")
        else:
            state.refuse_all(name, Refusal.TOO_LARGE, explain.too_large(state, spec))

    def _past_backoff(self, spec: ModelSpec, options: list[Option]) -> list[Option]:
        """Return the options whose back-off is over. Refuse the tickets that came during it."""
        state, name = self._state, spec.name
        if not state.histories[name].failures:
            return options
        retry_at = [_retry_at(spec, state.failure(spec, o.placement), o) for o in options]
        soonest = min(retry_at)
        failure = state.failure(spec, options[retry_at.index(soonest)].placement)
        while name in state.queues:
            ticket = state.queues[name].oldest()
            if failure is None or ticket.arrived > soonest:
                return [o for o, at in zip(options, retry_at, strict=True) if at < ticket.arrived]
            wait = math.ceil(soonest - state.now)
            again = f"\nIt can be tried again in {wait} s." if wait > 0 else ""
            state.refuse(ticket, Refusal.LOAD_FAILED, failure.message + again)
        return []

    def _preload(self) -> None:
        """Launch the `preload: always` models whose cards are free, and that nobody else wants."""
        state = self._state
        state.next_preload = math.inf
        loading = (b for b in state.on_cards.values() if b.phase is Phase.LOADING)
        if state.closing or any(backend.spec.name in state.queues for backend in loading):
            return  # a preload would compete for the disk with a load that tickets wait for
        for name in sorted(state.always_loaded, key=lambda n: (not state.models[n].pinned, n)):
            if state.backends_of(name) or state.histories[name].unloaded_by_hand:
                continue
            spec = state.models[name]
            for option in self._planner.free_options(spec):
                failure = state.failure(spec, option.placement)
                backoff = min(_backoff(failure.count + 1), MAX_BACKOFF_SECONDS) if failure else 0
                if not failure or failure.at + backoff <= state.now:
                    self._take(spec, option, Reason.PRELOAD)
                    break
                state.next_preload = min(state.next_preload, failure.at + backoff)

    def _take(self, spec: ModelSpec, free: Option, reason: Reason) -> Backend | None:
        """Launch on one of the `free_options`, or else evict its opportunistic backends first."""
        for victim in free.victims:
            self._drain(victim, spec.name)
            # Tickets that waited for the victim's load would launch it again on the same cards.
            self._refuse_no_free_cards(victim.spec.name)
        return None if free.victims else self._launch(spec, free.placement, reason)

    def _launch(self, spec: ModelSpec, placement: Placement, reason: Reason) -> Backend:
        self._planner.note_launch()
        return self._state.launch(spec, placement, reason)

    def _refuse_overdue(self) -> None:
        state = self._state
        for model, queue in list(state.queues.items()):
            message = ""
            while ticket := queue.overdue(state.policy, state.now):
                message = message or explain.overdue(state, self._planner, model)
                state.refuse(ticket, Refusal.DEADLINE, message)

    def _stop_retired(self) -> None:
        state = self._state
        for backend in [b for b in state.retiring.values() if not b.leases]:
            # An unload lets the requests that were waiting for the load have their replies.
            awaited = backend.phase is Phase.LOADING and backend.spec.name in state.queues
            if backend.retiring and not (awaited and backend.retiring is Reason.MANUAL):
                state.evict(backend, backend.retiring)

    def _stop_expired(self) -> None:
        state = self._state
        if state.next_expiry <= state.now:
            for backend in [
                state.backends[n] for n, at in state.expiries.items() if at <= state.now
            ]:
                state.evict(backend, Reason.TTL, f"idle for {backend.spec.ttl:g} s")
            state.next_expiry = min(state.expiries.values(), default=math.inf)

    def _wake(self, at: float) -> None:
        self._wake_at = min(self._wake_at, at)


def _refusals(holds: Iterable[Hold]) -> list[str]:
    return [hold.refusal for hold in holds if hold.refusal is not None]


def _retry_at(spec: ModelSpec, failure: Failure | None, option: Option) -> float:
    """Return the time up to which arriving requests get the failure instead of another try."""
    if failure and spec.opportunistic:  # long, since each try delays a request needlessly
        return failure.at + OPPORTUNISTIC_BACKOFF_SECONDS * _backoff(failure.count)
    if failure is None or (failure.loaded and (failure.count == 1 or not option.victims)):
        return -math.inf
    most = MAX_BACKOFF_SECONDS if option.victims else MAX_BACKOFF_ON_FREE_CARDS_SECONDS
    return failure.at + min(_backoff(failure.count), most)


def _backoff(failures: int) -> float:
    """Return the back-off after this many failed launches in a row, before any limit on it."""
    # The exponent is bounded only so that the number cannot overflow.
    return float(BACKOFF_FACTOR ** min(failures - 1, 10)) if failures else 0
