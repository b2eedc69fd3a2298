"""How long a model keeps its cards while another waits for them."""

import math
from collections.abc import Collection

from proxy.scheduler.state import Instance, Phase, State

TURN_PER_SWAP_COST = 2
UNMEASURED_LOAD_SECONDS = 30


def load_seconds(state: State, model: str) -> float:
    """Measured, or else the mean of the models that have been."""
    if (measured := state.history(model).load_seconds) is not None:
        return measured
    known = [h.load_seconds for h in state.histories.values() if h.load_seconds is not None]
    return sum(known) / len(known) if known else UNMEASURED_LOAD_SECONDS


def swap_cost(state: State, resident: str, incoming: str) -> float:
    """The time that the cards are lost for if they go to `incoming` and come back."""
    return sum(load_seconds(state, m) + state.history(m).stop_seconds for m in (resident, incoming))


def turn_end(state: State, victim: Instance, incoming: str) -> float:
    """For a victim that is still loading, an estimate."""
    if victim.is_leaving:
        return -math.inf
    name = victim.spec.name
    start = victim.since + (load_seconds(state, name) if victim.phase is Phase.LOADING else 0)
    length = TURN_PER_SWAP_COST * swap_cost(state, name, incoming)
    return min(start + min(length, state.policy.max_turn_seconds), victim.turn_limit)


def yields_at(state: State, victim: Instance, incoming: str) -> float:
    """When the victim gives way if nothing else happens."""
    name = victim.spec.name
    if victim.phase is Phase.LOADING:
        return math.inf if name in state.queues else -math.inf
    end = turn_end(state, victim, incoming)
    if victim.leases:
        return end
    cost = swap_cost(state, name, incoming)
    hold = hold_seconds(state.history(name).gaps, cost, len(state.waiting))
    return min(end, victim.last_used + hold)


def hold_seconds(gaps: Collection[float], cost: float, waiters: int) -> float:
    """The wait for a follow-up that would have saved the most time on the recent gaps.

    A follow-up that is caught saves a swap. Every second of holding costs each waiter a second.
    """

    def saving(hold: float) -> float:
        return sum(cost - gap * waiters if gap <= hold else -hold * waiters for gap in gaps)

    # A hold that is a little too short costs far more than one that is a little too long.
    holds = [min(cost, 2 * gap + cost / 20) for gap in gaps if gap <= cost]
    best = max(holds, key=lambda hold: (saving(hold), hold), default=0)
    return best if saving(best) > 0 else 0


def note_request(state: State, model: str, now: float) -> None:
    history = state.history(model)
    if history.went_idle is not None:
        # A client that alternates between two models only comes back once the other has
        # answered, so no hold would have caught it.
        history.gaps.append(math.inf if history.displaced else now - history.went_idle)
        history.went_idle = None


def note_reply(state: State, instance: Instance, now: float) -> None:
    if not instance.leases:
        history = state.history(instance.spec.name)
        history.went_idle, history.displaced = now, False
    if not instance.has_replied:
        instance.has_replied = True
        for name, history in state.histories.items():
            left = history.last_placement
            if left and left.overlaps(instance.placement) and not state.copies(name):
                history.displaced = True
