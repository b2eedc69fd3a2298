"""The pass that follows every event: grant what can be granted, and make room for the rest."""

import math
from dataclasses import dataclass

from proxy.records import Reason
from proxy.scheduler.commands import Command, Evict, Grant, Inspect, Launch, Refusal, Refuse, Wake
from proxy.scheduler.placement import Option, option_cost, options, pinned_among
from proxy.scheduler.state import (
    Failure,
    Instance,
    ModelSpec,
    Phase,
    Placement,
    Plan,
    State,
    Ticket,
)
from proxy.scheduler.timeslice import load_seconds, turn_end, yields_at

CONVERSATIONS_PER_COPY = 256
MAX_BACKOFF_SECONDS = 300
MAX_HARMLESS_BACKOFF_SECONDS = 8  # where another try evicts nobody


@dataclass(frozen=True)
class _Reservation:
    model: str
    placement: Placement
    needed_by: float  # until then, a later model may use the cards


class Assignment:
    def __init__(self, state: State, now: float) -> None:
        self.commands: list[Command] = []
        self._state = state
        self._now = now
        self._draining: list[Instance] = []
        self._reservations: list[_Reservation] = []
        self._wake_at = math.inf

    def run(self) -> list[Command]:
        state = self._state
        if state.waiting:
            self._refuse_overdue()
            for model in sorted(state.queues, key=lambda m: self._oldest(m).id):
                self.serve(state.models[model])
        for instance in state.instances.values():
            if instance.retiring or instance.spec.ttl:
                self._stop_if_done(instance)
        if state.waiting:
            self._wake(next(iter(state.waiting.values())).arrived + state.policy.queue_seconds)
        if self._wake_at < state.wake_at:
            state.wake_at = self._wake_at
            self.commands.append(Wake(self._wake_at))
        return self.commands

    def serve(self, spec: ModelSpec, may_replicate: bool = True) -> None:
        copies = self._state.copies(spec.name)
        usable = [c for c in copies if not c.is_leaving and c not in self._draining]
        if usable:
            self._state.plans.pop(spec.name, None)
            self._deal(spec, usable, may_replicate)
        elif len(copies) < spec.replicas:  # or else its old copy has to save its caches first
            self._make_room(spec)

    def grant(self, ticket: Ticket, instance: Instance) -> None:
        self._state.dequeue(ticket)
        self._state.leases[ticket.id] = ticket, instance
        instance.leases += 1
        if ticket.conversation is not None:
            instance.conversations.pop(ticket.conversation, None)
            instance.conversations[ticket.conversation] = None
            if len(instance.conversations) > CONVERSATIONS_PER_COPY:
                del instance.conversations[next(iter(instance.conversations))]
        self.commands.append(Grant(ticket.id, instance.launch))

    def refuse(self, ticket: Ticket, refusal: Refusal, message: str) -> None:
        self._state.dequeue(ticket)
        self.commands.append(Refuse(ticket.id, refusal, message))

    def evict(self, instance: Instance, reason: Reason, detail: str = "") -> None:
        instance.phase, instance.since = Phase.STOPPING, self._now
        self.commands.append(Evict(instance.launch, reason, detail))

    def tickets(self, model: str) -> list[Ticket]:
        return list(self._state.queues.get(model, {}).values())

    def _deal(self, spec: ModelSpec, copies: list[Instance], may_replicate: bool) -> None:
        """Gives each ticket its conversation's copy, or else the least busy, loaded or not."""
        if spec.replicas == 1 and copies[0].phase is Phase.LOADING:
            return
        load = {copy: copy.leases for copy in copies}
        for ticket in self.tickets(spec.name):
            copy = next((c for c in load if ticket.conversation in c.conversations), None)
            if copy is None:
                copy = min(load, key=lambda c: (load[c], c.phase is Phase.LOADING))
                if may_replicate and load[copy] and ticket.reason is Reason.REQUEST:
                    copy = self._replicate(spec) or copy
            load[copy] = load.get(copy, 0) + (ticket.reason is Reason.REQUEST)
            if copy.phase is Phase.READY:
                self.grant(ticket, copy)

    def _replicate(self, spec: ModelSpec) -> Instance | None:
        if spec.replicas == 1 or len(self._state.copies(spec.name)) >= spec.replicas:
            return None
        for option in options(self._state, spec, self._now):
            failure = self._state.history(spec.name).failures.get(option.placement.group)
            rested = not failure or self._now > failure.at + MAX_BACKOFF_SECONDS
            if rested and not option.victims and not self._reserved(option.placement):
                return self._launch(spec, option.placement, Reason.REPLICA)
        return None

    def _make_room(self, spec: ModelSpec) -> None:
        option = self._choose(spec)
        if option is None:
            return
        state, name, placement = self._state, spec.name, option.placement
        plan = state.plans.get(name)
        if plan is None or plan.placement != placement:
            plan = state.plans[name] = Plan(placement)

        limit = min((r.needed_by for r in self._reserved(placement)), default=math.inf)
        fits_in_between = not spec.pinned and self._now + load_seconds(state, name) < limit
        if limit < math.inf and not fits_in_between:
            self._reservations.append(_Reservation(name, placement, limit))
        elif not option.victims:
            del state.plans[name]
            self._launch(spec, placement, self._oldest(name).reason).turn_limit = limit
            self.serve(spec)  # there may be work for further copies
        else:
            self._press(name, plan, option.victims)
            ends = (turn_end(state, victim, name) for victim in option.victims)
            needed_by = self._now if plan.draining else min(limit, max(ends))
            self._reservations.append(_Reservation(name, placement, needed_by))

    def _press(self, model: str, plan: Plan, victims: list[Instance]) -> None:
        """Moves a plan on: inspection, the end of the victims' turns, draining, eviction."""
        if not plan.inspection_asked:
            plan.inspection_asked = True
            self.commands.append(Inspect(model, plan.placement.group))
        if not plan.inspected:
            return
        due = max(yields_at(self._state, victim, model) for victim in victims)
        plan.draining = plan.draining or due <= self._now
        if not plan.draining:
            self._wake(due)
            return
        self._draining += victims
        for victim in victims:
            if victim.phase is Phase.READY and not victim.leases:
                self.evict(victim, victim.retiring or Reason.CONFLICT, f"for {model}")
            elif victim.phase is Phase.LOADING and victim.spec.name not in self._state.queues:
                self.evict(victim, Reason.ABANDONED, f"for {model}")

    def _choose(self, spec: ModelSpec) -> Option | None:
        """The placement to aim for. Tickets for which there can be none are refused."""
        state, name = self._state, spec.name
        every = options(state, spec, self._now)
        possible = [option for option in every if not pinned_among(state, option.victims)]
        if not possible:
            if not state.copies(name):
                pins = pinned_among(state, {v: None for option in every for v in option.victims})
                for ticket in self.tickets(name):
                    self.refuse(
                        ticket, Refusal.PINNED, f"{name} cannot load: pinned {_holding(pins)}"
                    )
            return None

        failures = state.history(name).failures
        retry_at = [_retry_at(failures.get(o.placement.group), o) for o in possible]
        soonest = min(retry_at)
        while name in state.queues and (ticket := self._oldest(name)).arrived <= soonest:
            failure = failures[possible[retry_at.index(soonest)].placement.group]
            wait = math.ceil(soonest - self._now)
            again = f"\nIt can be tried again in {wait} s." if wait > 0 else ""
            self.refuse(ticket, Refusal.LOAD_FAILED, failure.message + again)
        if name not in state.queues:
            return None
        arrived = self._oldest(name).arrived
        possible = [option for option, at in zip(possible, retry_at, strict=True) if at < arrived]

        # A plan only changes for cards that are free now. Otherwise it could wander for ever.
        best = min(possible, key=self._cost)
        plan = state.plans.get(name)
        planned = next((o for o in possible if plan and o.placement == plan.placement), None)
        return planned if planned and (self._cost(best) or not self._cost(planned)) else best

    def _cost(self, option: Option) -> float:
        state = self._state
        # A model that waits for these cards would have its load and its turn first.
        ahead = sum(3 * load_seconds(state, r.model) for r in self._reserved(option.placement))
        return option_cost(state, option, self._now) + ahead

    def _launch(self, spec: ModelSpec, placement: Placement, reason: Reason) -> Instance:
        state = self._state
        state.launches += 1
        instance = Instance(state.launches, spec, placement, self._now, last_used=self._now)
        state.instances[instance.launch] = instance
        state.history(spec.name).last_placement = placement
        self.commands.append(Launch(instance.launch, spec.name, placement.group, reason))
        return instance

    def _stop_if_done(self, instance: Instance) -> None:
        if instance.leases or instance.phase is Phase.STOPPING:
            return
        if instance.retiring:
            # An unload lets the requests that were waiting for the load have their replies.
            awaited = instance.phase is Phase.LOADING and instance.spec.name in self._state.queues
            if not (awaited and instance.retiring is Reason.MANUAL):
                self.evict(instance, instance.retiring)
        elif instance.phase is Phase.READY:
            expiry = instance.last_used + instance.spec.ttl
            if expiry <= self._now:
                self.evict(instance, Reason.TTL, f"idle for {instance.spec.ttl:g} s")
            else:
                self._wake(expiry)

    def _refuse_overdue(self) -> None:
        state = self._state
        while state.waiting:
            ticket = next(iter(state.waiting.values()))
            if ticket.arrived + state.policy.queue_seconds > self._now:
                return
            holders = holders_of(state, ticket.model)
            cause = _holding(holders) if holders else "earlier requests wait for its cards"
            waited = f"{ticket.model} was not available within {state.policy.queue_seconds:g} s"
            self.refuse(ticket, Refusal.DEADLINE, f"{waited}: {cause}")

    def _reserved(self, placement: Placement) -> list[_Reservation]:
        return [r for r in self._reservations if r.placement.overlaps(placement)]

    def _oldest(self, model: str) -> Ticket:
        return next(iter(self._state.queues[model].values()))

    def _wake(self, at: float) -> None:
        self._wake_at = min(self._wake_at, at)


def holders_of(state: State, model: str) -> list[Instance]:
    """The model's own copies, and the others on the cards that it is waiting for."""
    plan = state.plans.get(model)
    return [
        instance
        for instance in state.instances.values()
        if instance.spec.name == model or (plan and instance.placement.overlaps(plan.placement))
    ]


def _holding(instances: list[Instance]) -> str:
    return "; ".join(
        f"{i.spec.name} holds {', '.join(i.placement.cards) or 'no card'}"
        + ("" if i.phase is Phase.READY else f" (still {i.phase})")
        for i in instances
    )


def _retry_at(failure: Failure | None, option: Option) -> float:
    """Requests that arrive up to this time get the failure instead of another try."""
    if failure is None or (failure.loaded and (failure.count == 1 or not option.victims)):
        return -math.inf
    backoff = 4.0 ** min(failure.count - 1, 10) if failure.count else 0
    cap = MAX_BACKOFF_SECONDS if option.victims else MAX_HARMLESS_BACKOFF_SECONDS
    return failure.at + min(backoff, cap)
