"""Assigns a model's tickets to its backends, while those have free slots."""

from collections.abc import Callable, Sequence

from proxy.records import Reason
from proxy.scheduler.queue import Ticket
from proxy.scheduler.state import Backend, State
from proxy.scheduler.view import Phase

REMEMBERED_CONVERSATIONS = 256  # by each backend: far more than its KV cache holds
# How many tickets are searched for one that can use a free slot. The limit keeps an event cheap
# where a long queue waits for one replica while another is free.
LOOKAHEAD = 64


def assign(
    state: State,
    model: str,
    backends: Sequence[Backend],
    start_replica: Callable[[], Backend | None] | None = None,
) -> None:
    """Grant the tickets that can be served. `start_replica` is called if every backend is busy."""
    if not backends or (not start_replica and all(b.phase is Phase.LOADING for b in backends)):
        return
    # The requests that each backend has, or that wait for it to load.
    work = {backend: backend.leases for backend in backends}
    free = {backend: backend.slots - backend.slots_taken for backend in backends}
    for needs_slot in (False, True):
        if (queue := state.queues.get(model)) is None:
            return
        granted: list[tuple[Ticket, Backend]] = []
        passed_over = 0
        for ticket in queue.in_serving_order(needs_slot, state.policy):
            is_request = ticket.reason is Reason.REQUEST
            backend = next((b for b in work if ticket.conversation in b.conversations), None)
            if backend is None:
                if start_replica and is_request and all(work.values()):
                    if replica := start_replica():
                        work[replica], free[replica] = 0, replica.slots
                    else:
                        start_replica = None
                backend = min(
                    work,
                    key=lambda b: (needs_slot and free[b] <= 0, work[b], b.phase is Phase.LOADING),
                )
            if backend.phase is Phase.READY and (free[backend] > 0 or not needs_slot):
                granted.append((ticket, backend))
                work[backend] += is_request
                free[backend] -= needs_slot
                _remember(backend, ticket)
                continue
            work[backend] += is_request and backend.phase is Phase.LOADING
            passed_over += 1
            if passed_over >= LOOKAHEAD or (len(work) == 1 and not start_replica):
                break
        for ticket, backend in granted:
            state.grant(ticket, backend)


def _remember(backend: Backend, ticket: Ticket) -> None:
    """Keep the ticket's conversation on this backend, which will have its KV cache."""
    if ticket.conversation is not None:
        backend.conversations.pop(ticket.conversation, None)
        backend.conversations[ticket.conversation] = None
        if len(backend.conversations) > REMEMBERED_CONVERSATIONS:
            del backend.conversations[next(iter(backend.conversations))]
