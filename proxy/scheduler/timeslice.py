"""How long a backend keeps its cards while another model waits for them."""

import math
from collections.abc import Collection

from proxy.records import Priority
from proxy.scheduler.specs import overlap
from proxy.scheduler.state import Backend, State
from proxy.scheduler.view import Phase

# A time slice is this many times the cost of swapping away and back. Two models that are both in
# constant use then spend at most a fifth of the time on swaps, unless `max_time_slice` cuts it.
TIME_SLICE_PER_SWAP_COST = 2
# A linger lasts twice the expected pause, plus a twentieth of the swap's cost. It errs on the long
# side, because one that is a little too short costs a whole swap.
LINGER_PER_PAUSE = 2
LINGER_PER_SWAP_COST = 0.05
FIRST_REQUEST_SECONDS = 30  # for a person to send a message to the model that they have loaded
# The same wait while another load by hand waits: just enough for the chat page's pending message.
PENDING_MESSAGE_SECONDS = 5
QUIET_SECONDS = 30  # the least idle time of a victim before a low request may evict it


def swap_cost(state: State, resident: str, incoming: str) -> float:
    """Return the seconds that the cards are lost for if they go to `incoming` and come back."""
    return sum(
        state.load_seconds(model) + state.histories[model].stop_seconds
        for model in (resident, incoming)
    )


def time_slice_end(state: State, victim: Backend, incoming: str) -> float:
    """Return when the victim gives way even if it is busy. While it loads, this is an estimate."""
    if victim.is_leaving or victim.spec.opportunistic:
        return -math.inf
    name = victim.spec.name
    start = victim.since + (state.load_seconds(name) if victim.phase is Phase.LOADING else 0)
    # A high request ends the time slice, unless the victim's was high too: two such models would
    # swap at every request.
    if state.priority(incoming) is Priority.HIGH and victim.priority is not Priority.HIGH:
        return start
    length = TIME_SLICE_PER_SWAP_COST * swap_cost(state, name, incoming)
    return min(start + min(length, state.policy.max_time_slice), victim.time_slice_limit)


def yields_at(state: State, victim: Backend, incoming: str) -> float:
    """Return when the victim begins to drain for the waiting model, if nothing else happens."""
    name, queue = victim.spec.name, state.queues[incoming]
    if victim.spec.opportunistic:
        return -math.inf
    if victim.phase is Phase.LOADING:
        return math.inf if name in state.queues else -math.inf
    if victim.is_leaving or (victim.is_on_spare_cards and not is_busy(state, victim)):
        return -math.inf
    cost = swap_cost(state, name, incoming)
    if state.priority(incoming) is Priority.LOW:
        quiet_at = (
            math.inf if is_busy(state, victim) else victim.last_used + max(QUIET_SECONDS, cost)
        )
        return min(quiet_at, queue.promoted_at(state.policy))
    end = time_slice_end(state, victim, incoming)
    if is_busy(state, victim):
        return end
    if victim.awaits_first_request:
        seconds = PENDING_MESSAGE_SECONDS if queue.loads_by_hand else FIRST_REQUEST_SECONDS
        return min(end, victim.last_used + seconds)
    linger = linger_seconds(state.histories[name].pauses, cost, _waiters_for(state, victim))
    return min(end, victim.last_used + linger)


def is_busy(state: State, backend: Backend) -> bool:
    """Return whether the backend has leases, or tickets that are about to get its free slot."""
    return backend.leases > 0 or backend.spec.name in state.queues


def linger_seconds(pauses: Collection[float], cost: float, waiters: int) -> float:
    """Return the wait for a follow-up that would have saved the most time on the recent pauses.

    A follow-up that is caught saves a swap. Every second of lingering costs each waiter a second.
    """

    def saving(linger: float) -> float:
        return sum(
            cost - pause * waiters if pause <= linger else -linger * waiters for pause in pauses
        )

    margin = LINGER_PER_SWAP_COST * cost
    lingers = [min(cost, LINGER_PER_PAUSE * pause + margin) for pause in pauses if pause <= cost]
    best = max(lingers, key=lambda linger: (saving(linger), linger), default=0)
    return best if saving(best) > 0 else 0


def note_request(state: State, model: str) -> None:
    """Record the pause that a client's request ends, and which model it came after."""
    history = state.histories[model]
    if history.went_idle is not None:
        # A client that alternates between two models only comes back once the other has
        # answered, so no linger would have caught it.
        history.pauses.append(math.inf if history.displaced else state.now - history.went_idle)
        history.went_idle = None
    history.last_requested = state.now
    previous = state.last_requested_model
    if previous != model and previous in state.histories:
        state.histories[previous].successors.append(model)
    state.last_requested_model = model


def note_reply(state: State, backend: Backend) -> None:
    """Record that a reply has ended, which may begin a pause."""
    if not is_busy(state, backend):
        history = state.histories[backend.spec.name]
        history.went_idle, history.displaced = state.now, False
    if not backend.has_replied and (cards := backend.placement.cards):
        for name, history in state.histories.items():
            if history.last_cards and not state.backends_of(name):
                history.displaced |= overlap(history.last_cards, cards)
    backend.has_replied = True


def _waiters_for(state: State, victim: Backend) -> int:
    """Return the number of tickets that wait for the victim's cards."""
    cards = victim.placement.cards
    rivals = (name for name, plan in state.plans.items() if overlap(plan.placement.cards, cards))
    return sum(len(state.queues[name]) for name in rivals)
