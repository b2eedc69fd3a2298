"""Says what a waiting model waits for, and what a load would cost, in the scheduler's terms."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

from proxy.records import Reason
from proxy.scheduler.placement import Option, cheapest_option, options, pinned_among
from proxy.scheduler.state import Instance, ModelSpec, Phase, State
from proxy.scheduler.timeslice import yields_at


def replies_by_launch(state: State) -> Counter[int]:
    """A load by hand and a sweep hold leases too, but are no replies."""
    return Counter(i.launch for t, i in state.leases.values() if t.reason is Reason.REQUEST)


def outlook(state: State, spec: ModelSpec, now: float) -> dict[str, list[str]]:
    """What loading a model that has no copy would do."""
    if option := _planned(state, spec, now) or cheapest_option(state, spec, now):
        evicts = _names([victim for victim in option.victims if not victim.is_leaving])
        return {"cards": list(option.placement.cards), "evicts": evicts, "blocked_by": []}
    victims = [victim for option in options(state, spec, now) for victim in option.victims]
    pinned = _names(pinned_among(state, victims))
    return {"cards": list(spec.placements[0].cards), "evicts": [], "blocked_by": pinned}


def wait_of(state: State, model: str, replies: Counter[int], now: float) -> dict[str, Any]:
    """For a model that has a queue."""
    tickets = state.queues[model].values()
    copies, planned = state.copies(model), _planned(state, state.models[model], now)
    if holders := planned.victims if planned else []:
        draining = state.plans[model].draining
        causes = (_holding(state, h, model, draining, replies, now) for h in holders)
        cause = joined(causes) or f"{', '.join(_names(holders))} must stop first"
    elif any(copy.phase is Phase.LOADING and not copy.is_leaving for copy in copies):
        cause = "it is loading"
    elif copies:
        cause = "it is giving up its cards, and loads again in its turn"
    else:
        cause = "earlier requests wait for its cards"
    return {
        "model": model,
        "requests": sum(ticket.reason is Reason.REQUEST for ticket in tickets),
        "seconds": now - next(iter(tickets)).arrived,
        "holders": _names(holders),
        "cause": cause,
    }


def leaving(instance: Instance, replies: Counter[int]) -> str:
    """Why a copy that has to go is still there."""
    name, count = instance.spec.name, replies[instance.launch]
    if instance.phase is Phase.LOADING:
        return f"{name} is still loading"
    if count:
        return f"{name} is finishing {count} {'reply' if count == 1 else 'replies'}"
    return f"{name} is {'at work' if instance.leases else 'stopping'}"


def joined(causes: Iterable[str | None]) -> str:
    """Copies of one model often have the same cause."""
    return "; ".join(dict.fromkeys(filter(None, causes)))


def _planned(state: State, spec: ModelSpec, now: float) -> Option | None:
    if plan := state.plans.get(spec.name):
        return next((o for o in options(state, spec, now) if o.placement == plan.placement), None)
    return None


def _holding(
    state: State, holder: Instance, model: str, draining: bool, replies: Counter[int], now: float
) -> str | None:
    """None for a holder that is ready to give way."""
    name, is_sweep = holder.spec.name, holder.leases and not replies[holder.launch]
    if draining or holder.is_leaving or is_sweep or holder.phase is Phase.LOADING:
        return leaving(holder, replies)
    if (left := yields_at(state, holder, model) - now) > 0:
        return f"{name} has its turn for {math.ceil(left)} s more"
    return None


def _names(instances: list[Instance]) -> list[str]:
    return list(dict.fromkeys(instance.spec.name for instance in instances))
