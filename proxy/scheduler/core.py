"""Applies one event to the state, then runs the assignment pass."""

import math
from collections.abc import Sequence

from proxy.records import Reason
from proxy.scheduler import events, timeslice
from proxy.scheduler.assignment import Assignment
from proxy.scheduler.commands import Command, Refusal
from proxy.scheduler.placement import cheapest_option, option_cost
from proxy.scheduler.state import Failure, Instance, Phase, State, Ticket

_SHUTTING_DOWN = "the proxy is shutting down"


class Scheduler:
    def __init__(self) -> None:
        self.state = State()

    def handle(self, event: events.Event, now: float) -> list[Command]:
        """Ticket numbers must rise, and time must not run backwards."""
        state, step = self.state, Assignment(self.state, now)
        match event:
            case events.Requested():
                self._requested(event, step, now)
            case events.Released():
                self._released(event.ticket, now)
            case events.Configured():
                self._configured(event, step)
            case events.Inspected():
                self._inspected(event, now)
            case events.Ready(launch) if launch in state.instances:
                self._ready(state.instances[launch], step, now)
            case events.Failed(launch, message) if launch in state.instances:
                self._failed(state.instances[launch], message, step, now)
            case events.Stopped(launch) if instance := state.instances.pop(launch, None):
                history = state.history(instance.spec.name)
                history.stop_seconds = _blend(history.stop_seconds, now - instance.since)
            case events.UnloadAsked(model):
                for copy in state.copies(model):
                    copy.retiring = copy.retiring or Reason.MANUAL
            case events.Woke():
                state.wake_at = math.inf
            case events.Closing():
                state.closing = True
                for ticket in list(state.waiting.values()):
                    step.refuse(ticket, Refusal.CLOSING, _SHUTTING_DOWN)
                for instance in state.instances.values():
                    instance.retiring = Reason.SHUTDOWN
        return step.run()

    def readiest(self, models: Sequence[str], now: float) -> str:
        """Of several models that would do, the one that costs least to serve."""
        state = self.state

        def effort(model: str) -> tuple[int, float]:
            phases = {copy.phase for copy in state.copies(model) if not copy.is_leaving}
            if Phase.READY in phases and model not in state.queues:
                return 0, 0
            if phases or model in state.queues:
                return 1, 0
            option = cheapest_option(state, state.models[model], now)
            if option is None:
                return 4, 0
            failure = state.history(model).failures.get(option.placement.group)
            return (3, failure.at) if failure else (2, option_cost(state, option, now))

        return min(models, key=effort)

    def _requested(self, event: events.Requested, step: Assignment, now: float) -> None:
        state = self.state
        ticket = Ticket(event.ticket, event.model, now, event.reason, event.conversation)
        state.enqueue(ticket)
        if state.closing:
            step.refuse(ticket, Refusal.CLOSING, _SHUTTING_DOWN)
        elif event.model not in state.models:
            step.refuse(ticket, Refusal.REMOVED, _removed(event.model))
        elif event.reason is Reason.REQUEST:
            timeslice.note_request(state, event.model, now)

    def _released(self, ticket_id: int, now: float) -> None:
        state = self.state
        if lease := state.leases.pop(ticket_id, None):
            ticket, instance = lease
            instance.leases -= 1
            instance.last_used = now
            if ticket.reason is Reason.REQUEST and instance.phase is Phase.READY:
                state.history(ticket.model).failures.pop(instance.placement.group, None)
                timeslice.note_reply(state, instance, now)
        elif ticket_id in state.waiting:
            state.dequeue(state.waiting[ticket_id])

    def _configured(self, event: events.Configured, step: Assignment) -> None:
        state, before = self.state, self.state.models
        state.models, state.card_sizes, state.policy = event.models, event.card_sizes, event.policy
        state.histories = {n: h for n, h in state.histories.items() if n in event.models}
        for name, spec in event.models.items():
            history = state.history(name)
            if history.load_seconds is None:
                history.load_seconds = event.load_seconds.get(name)
            if spec != before.get(name):
                history.failures.clear()
                state.plans.pop(name, None)
        for ticket in [t for t in state.waiting.values() if t.model not in event.models]:
            step.refuse(ticket, Refusal.REMOVED, _removed(ticket.model))
        for instance in state.instances.values():
            new, old = event.models.get(instance.spec.name), instance.spec
            if (
                new
                and (new.revision, new.vram) == (old.revision, old.vram)
                and instance.placement in new.placements
                and state.copies(new.name).index(instance) < new.replicas
            ):
                instance.spec = new
            elif not state.closing:
                instance.retiring = Reason.RELOAD

    def _inspected(self, event: events.Inspected, now: float) -> None:
        plan = self.state.plans.get(event.model)
        if plan is None or plan.placement.group != event.group:
            return
        if event.problem is None:
            plan.inspected = True
        else:
            self.state.history(event.model).failures[event.group] = Failure(event.problem, now, 0)
            del self.state.plans[event.model]

    def _ready(self, instance: Instance, step: Assignment, now: float) -> None:
        if instance.phase is not Phase.LOADING:
            return
        name = instance.spec.name
        history = self.state.history(name)
        history.load_seconds = _blend(history.load_seconds, now - instance.since)
        if (failure := history.failures.get(instance.placement.group)) and not failure.loaded:
            del history.failures[instance.placement.group]
        instance.phase, instance.since, instance.last_used = Phase.READY, now, now
        # Those who waited for the load are served before anyone can claim the cards.
        if instance.retiring is Reason.MANUAL:
            for ticket in step.tickets(name):
                step.grant(ticket, instance)
        elif name in self.state.queues and not instance.retiring:
            step.serve(instance.spec, may_replicate=False)

    def _failed(self, instance: Instance, message: str, step: Assignment, now: float) -> None:
        if instance.phase is Phase.STOPPING:
            return
        name, group, loaded = (
            instance.spec.name,
            instance.placement.group,
            instance.phase is Phase.READY,
        )
        if not loaded or (instance.leases and not instance.has_replied):
            failures = self.state.history(name).failures
            count = failures[group].count + 1 if group in failures else 1
            failures[group] = Failure(message, now, count, loaded)
        step.evict(instance, Reason.CRASH if loaded else Reason.LOAD_FAILED, message)
        if not loaded and all(copy.is_leaving for copy in self.state.copies(name)):
            for ticket in step.tickets(name):
                step.refuse(ticket, Refusal.LOAD_FAILED, message)


def _blend(old: float | None, new: float) -> float:
    return (old + new) / 2 if old else new


def _removed(model: str) -> str:
    return f"{model} has been removed from the configuration"
