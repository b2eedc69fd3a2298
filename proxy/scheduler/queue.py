"""One model's waiting tickets: their order, their deadline, and what their time was spent on.

Every operation here takes the same time however long the queue is.
"""

import heapq
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from proxy.records import Priority, Reason
from proxy.scheduler.commands import Waited
from proxy.scheduler.specs import Policy
from proxy.scheduler.view import WaitPhase

# A priority is worth this much waiting, so that no priority starves the one below it.
HEAD_START_SECONDS = 300


@dataclass(slots=True)
class Ticket:
    """A request, preload or load by hand. See `events.Requested` for the fields."""

    id: int
    model: str
    arrived: float
    reason: Reason
    conversation: Hashable
    priority: Priority
    needs_slot: bool
    tentative: bool
    clock_at_arrival: Waited = field(default_factory=Waited)


@dataclass(slots=True)
class _Lane:
    """The tickets that have the same priority and the same need of a slot, oldest first."""

    # A plain dict finds its first item slowly after many deletions.
    tickets: OrderedDict[int, Ticket] = field(default_factory=OrderedDict)
    moved_at: float = float("-inf")  # when a ticket ahead of all of these last got a slot

    @property
    def first(self) -> Ticket:
        return next(iter(self.tickets.values()))

    def deadline(self, policy: Policy) -> float:
        return max(self.first.arrived, self.moved_at) + policy.queue_timeout


class Queue:
    """The tickets of one model. It exists only while there are some.

    All tickets wait for the same thing at any moment, so the queue has one clock for the three
    phases, and a ticket's wait is what that clock has gained since the ticket arrived.
    """

    def __init__(self, phase: WaitPhase, now: float) -> None:
        self.phase = phase
        self.requests = 0  # tickets of clients
        self.loads_by_hand = 0
        self.is_sized = False  # a measured model has been sized for these tickets
        self._lanes: dict[tuple[Priority, bool], _Lane] = {}  # none is empty
        self._phase_since = now
        self._clock = Waited()  # up to the start of this phase
        self._lost_backend_at = float("-inf")  # when its backend last left while tickets waited

    def __len__(self) -> int:
        return sum(len(lane.tickets) for lane in self._lanes.values())

    def tickets(self) -> list[Ticket]:
        """Return all tickets, oldest first."""
        every = (ticket for lane in self._lanes.values() for ticket in lane.tickets.values())
        return sorted(every, key=lambda ticket: ticket.id)

    def oldest(self) -> Ticket:
        return min((lane.first for lane in self._lanes.values()), key=lambda ticket: ticket.id)

    def in_serving_order(self, needs_slot: bool, policy: Policy) -> Iterator[Ticket]:
        """Yield high tickets, then the rest by age, where a low one counts as younger."""

        def order(ticket: Ticket) -> tuple[bool, float, int]:
            delay = head_start(policy) if ticket.priority is Priority.LOW else 0
            return ticket.priority is not Priority.HIGH, ticket.arrived + delay, ticket.id

        lanes = [lane.tickets.values() for key, lane in self._lanes.items() if key[1] == needs_slot]
        return iter(lanes[0]) if len(lanes) == 1 else iter(heapq.merge(*lanes, key=order))

    def add(self, ticket: Ticket, now: float) -> None:
        ticket.clock_at_arrival = self._read_clock(now)
        lane = self._lanes.setdefault((ticket.priority, ticket.needs_slot), _Lane())
        lane.tickets[ticket.id] = ticket
        self._count(ticket, 1)

    def remove(self, ticket: Ticket) -> None:
        key = ticket.priority, ticket.needs_slot
        del self._lanes[key].tickets[ticket.id]
        if not self._lanes[key].tickets:
            del self._lanes[key]
        self._count(ticket, -1)

    def note_served(self, ticket: Ticket, now: float) -> None:
        """Restart the deadline of the tickets behind this one, so that a long batch can finish.

        Only finitely many tickets are older than any other, so each wait still has a bound.
        """
        for lane in self._lanes.values():
            if lane.first.id >= ticket.id:
                lane.moved_at = now

    def deadline(self, policy: Policy) -> float:
        return min(lane.deadline(policy) for lane in self._lanes.values())

    def overdue(self, policy: Policy, now: float) -> Ticket | None:
        """Return a ticket whose deadline has passed, if there is one."""
        late = (lane.first for lane in self._lanes.values() if lane.deadline(policy) <= now)
        return next(late, None)

    def priority(self, policy: Policy, now: float) -> Priority:
        """Return the highest priority here. A low ticket becomes normal at `promoted_at`."""
        highest = max(self._lanes)[0]
        is_promoted = highest is Priority.LOW and self.promoted_at(policy) <= now
        return Priority.NORMAL if is_promoted else highest

    def promoted_at(self, policy: Policy) -> float:
        return self.oldest().arrived + head_start(policy)

    def rank(self, policy: Policy, as_high: bool) -> tuple[float, bool, int]:
        """Return the model's sort key in the queue for cards. The lowest goes first.

        A model whose time slice has just ended goes to the back, however long its tickets had
        been waiting for a slot.
        """

        def rank(ticket: Ticket) -> tuple[float, bool, int]:
            since = max(ticket.arrived, self._lost_backend_at)
            priority = Priority.HIGH if as_high else ticket.priority
            was_passed_over = ticket.arrived <= self._lost_backend_at
            return since - priority * head_start(policy), was_passed_over, ticket.id

        return min(rank(lane.first) for lane in self._lanes.values())

    def enter(self, phase: WaitPhase, now: float) -> None:
        """Record what the tickets wait for from now on."""
        if phase == self.phase:
            return
        if self.phase == "slot" and phase == "cards":
            self._lost_backend_at = now
        self._clock = self._read_clock(now)
        self.phase, self._phase_since = phase, now

    def waited(self, ticket: Ticket, now: float) -> Waited:
        clock, start = self._read_clock(now), ticket.clock_at_arrival
        return Waited(clock.cards - start.cards, clock.load - start.load, clock.slot - start.slot)

    def _read_clock(self, now: float) -> Waited:
        clock, passed = self._clock, now - self._phase_since
        return Waited(
            clock.cards + (passed if self.phase == "cards" else 0),
            clock.load + (passed if self.phase == "load" else 0),
            clock.slot + (passed if self.phase == "slot" else 0),
        )

    def _count(self, ticket: Ticket, change: int) -> None:
        if ticket.reason is Reason.REQUEST:
            self.requests += change
        elif ticket.reason is Reason.MANUAL:
            self.loads_by_hand += change


def head_start(policy: Policy) -> float:
    """Return the waiting that a priority is worth: little enough to promote before the timeout."""
    return min(HEAD_START_SECONDS, policy.queue_timeout / 2)
