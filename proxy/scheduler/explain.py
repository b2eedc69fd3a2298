"""Builds the view, and says in words why each request, hold and leaving backend waits."""

import math
from collections.abc import Iterable

from proxy.records import Priority
from proxy.scheduler.placement import Planner
from proxy.scheduler.specs import ModelSpec
from proxy.scheduler.state import Backend, Hold, Plan, State, uses_cards
from proxy.scheduler.timeslice import is_busy, yields_at
from proxy.scheduler.view import (
    MEASURING,
    BackendView,
    Forecast,
    HoldView,
    ModelState,
    ModelView,
    Phase,
    View,
    Wait,
)
from proxy.text import counted, size

_MOST_USEFUL_FIRST = (ModelState.LOADED, ModelState.LOADING, ModelState.UNLOADING)


def view(state: State) -> View:
    planner = Planner(state)
    return View(
        {name: model_view(state, planner, name) for name in state.models},
        {backend.id: backend_view(backend, state.now) for backend in state.backends.values()},
        {hold.ticket: _hold_view(state, hold) for hold in state.holds.values()},
        state.closing,
        likeliest_next(state),
    )


def model_view(state: State, planner: Planner, name: str) -> ModelView:
    backends = tuple(backend_view(backend, state.now) for backend in state.backends_of(name))
    history = state.histories.get(name)
    failure = history.last_failure if history else None
    waiting = wait(state, planner, name) if name in state.queues else None
    if backends:
        model_state = min((backend.state for backend in backends), key=_MOST_USEFUL_FIRST.index)
    elif waiting:
        model_state = ModelState.WAITING
    else:
        model_state = ModelState.FAILED if failure else ModelState.UNLOADED
    return ModelView(
        name,
        model_state,
        backends,
        waiting,
        waiting.requests if waiting else 0,
        sum(backend.replies for backend in backends),
        history.load_seconds if history else None,
        failure.message if failure else None,
        failure.at if failure else None,
    )


def backend_view(backend: Backend, now: float) -> BackendView:
    if not backend.is_usable:
        model_state = ModelState.UNLOADING
    else:
        model_state = ModelState.LOADING if backend.phase is Phase.LOADING else ModelState.LOADED
    return BackendView(
        backend.id,
        backend.spec.name,
        backend.placement.group,
        backend.placement.cards,
        backend.phase,
        model_state,
        now - backend.since,
        backend.replies,
        draining=backend.phase is Phase.READY and not backend.is_usable,
        leaving_cause=None if backend.is_usable else _still_there(backend),
    )


def forecast(state: State, name: str) -> Forecast:
    if usable := state.usable_backends(name):
        return Forecast(usable[0].placement.cards)
    if (spec := state.models.get(name)) is None:
        return Forecast()
    planner, plan = Planner(state), state.plans.get(name)
    option = (plan and planner.option(spec, plan.placement)) or planner.cheapest(spec)
    if option:
        evicts = _names(victim for victim in option.victims if not victim.is_leaving)
        return Forecast(option.placement.cards, evicts, waits_for=_names(option.holds))
    options = planner.options(spec, replacing=True)
    pinned = _names(backend for option in options for backend in option.pinned)
    holds = _names(hold for option in options for hold in option.refusing_holds)
    return Forecast(options[0].placement.cards if options else (), blocked_by=pinned + holds)


def likeliest_next(state: State) -> tuple[str, str] | None:
    """Return the unloaded model that is likeliest to be asked for, and the group it would get.

    That is the one that has most often followed the model asked for last, else the latest used.
    """
    last = state.histories.get(state.last_requested_model or "")
    successors = last.successors if last else ()
    candidates = [
        (successors.count(name), history.last_requested, name)
        for name, history in state.histories.items()
        if history.last_requested is not None
        and not (state.backends_of(name) or history.last_failure)
        and uses_cards(state.models[name])
    ]
    if not candidates:
        return None
    name = max(candidates)[-1]
    option = Planner(state).cheapest(state.models[name])
    return (name, option.placement.group) if option else None


def wait(state: State, planner: Planner, model: str) -> Wait:
    """Explain the wait of a model that has a queue."""
    queue = state.queues[model]
    holders, cause = _cause(state, planner, model)
    return Wait(model, queue.requests, state.now - queue.oldest().arrived, holders, cause)


def overdue(state: State, planner: Planner, model: str) -> str:
    """Return the message for a ticket that has waited for the queue timeout."""
    plan = state.plans.get(model)
    owners = who_has_what(state.backends_on(plan.placement.cards)) if plan else ""
    causes = _joined([owners, _cause(state, planner, model)[1]])
    return f"{model} was not available within {state.policy.queue_timeout:g} s: {causes}"


def hold_overdue(state: State, hold: Hold) -> str:
    """Return the message for a sweep's hold that has waited for the queue timeout."""
    names = ", ".join(ahead_of(state, hold))
    return f"the cards were not free within {state.policy.queue_timeout:g} s: waiting for {names}"


def too_large(state: State, spec: ModelSpec) -> str:
    """Return the message for a model that fits on no cards."""
    cards = {card for where in spec.placements for card in where.cards}
    cards.update(card for spread in spec.spreads for card in spread.cards)
    held = sum(state.foreign_bytes.get(card, 0) for card in cards)
    foreign = f"other programs hold {size(held)} of them" if held else ""
    return _joined([f"{spec.name} does not fit on its cards", foreign, spec.too_large])


def who_has_what(backends: Iterable[Backend]) -> str:
    return _joined(f"{b.spec.name} holds {', '.join(b.placement.cards)}" for b in backends)


def ahead_of(state: State, hold: Hold) -> tuple[str, ...]:
    """Return the models and sweeps that a hold has to wait for.

    Holds for other programs only keep models away, so any number of them can share cards.
    """
    earlier = (other for other in state.holds_on(hold.cards) if other.ticket < hold.ticket)
    sweeps = _names(other for other in earlier if other.is_sweep)
    return (*_names(state.backends_on(hold.cards)), *sorted(hold.exempt_models), *sweeps)


def _hold_view(state: State, hold: Hold) -> HoldView:
    waits_for = () if hold.granted else ahead_of(state, hold)
    return HoldView(hold.ticket, hold.name, hold.cards, hold.granted, waits_for)


def _cause(state: State, planner: Planner, model: str) -> tuple[tuple[str, ...], str]:
    """Return whom a model's queue waits for, and the reason in words."""
    if usable := state.usable_backends(model):
        if any(backend.phase is Phase.LOADING for backend in usable):
            return (), "it is loading"
        taken = sum(backend.slots_taken for backend in usable)
        return (), f"its slots are busy with {counted(taken, 'reply', 'replies')}"
    if plan := state.plans.get(model):
        return _cause_of_plan(state, planner, model, plan)
    own = state.backends_of(model)
    if successors := tuple(dict.fromkeys(b.draining_for for b in own if b.draining_for)):
        return (
            successors,
            f"it is giving its cards to {', '.join(successors)}, and then loads again",
        )
    if own:
        return (), f"{_joined(map(_still_there, own))}, and then loads again"
    return (), MEASURING if state.awaits_sizing(model) else "its cards are being chosen"


def _cause_of_plan(
    state: State, planner: Planner, model: str, plan: Plan
) -> tuple[tuple[str, ...], str]:
    if holds := _names(state.holds_against(model, plan.placement.cards)):
        return holds, f"its cards are held for {', '.join(holds)}"
    if plan.is_blocked and plan.behind:
        return (plan.behind,), f"{plan.behind} is ahead of it in the queue for its cards"
    option = planner.option(state.models[model], plan.placement)
    if not (option and option.victims):
        return (), "it is about to load"
    names = _names(option.victims)
    causes = _joined(_why_it_stays(state, victim, model, plan) for victim in option.victims)
    return names, causes or "its files are being checked"


def _why_it_stays(state: State, victim: Backend, model: str, plan: Plan) -> str:
    """Return why a victim still has its cards, or nothing if it is ready to give way."""
    if plan.draining or victim.is_leaving or victim.phase is Phase.LOADING:
        return _still_there(victim)
    if (left := yields_at(state, victim, model) - state.now) <= 0:
        return ""
    name, seconds = victim.spec.name, math.ceil(left)
    if state.priority(model) is Priority.LOW:
        return f"it has low priority, and waits up to {seconds} s more for {name} to be quiet"
    if is_busy(state, victim):
        return f"{name} has its time slice for {seconds} s more"
    return f"{name} lingers for its next request for {seconds} s more"


def _still_there(backend: Backend) -> str:
    """Return why a backend that has to go has not gone yet."""
    name = backend.spec.name
    if backend.phase is Phase.LOADING:
        return f"{name} is still loading"
    if backend.replies and backend.phase is Phase.READY:
        return f"{name} is finishing {counted(backend.replies, 'reply', 'replies')}"
    return f"{name} is stopping"


def _names(holders: Iterable[Backend | Hold]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(h.name if isinstance(h, Hold) else h.spec.name for h in holders))


def _joined(causes: Iterable[str]) -> str:
    """Join causes, leaving out empty ones and repeats, which replicas often have."""
    return "; ".join(dict.fromkeys(filter(None, causes)))
