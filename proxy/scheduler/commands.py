"""What the scheduler asks for. Commands must be carried out in the order in which they come."""

from dataclasses import dataclass
from enum import Enum, auto

from proxy.records import Reason


class Refusal(Enum):
    """Why a request or a hold is turned away."""

    QUEUE_FULL = auto()
    DEADLINE = auto()  # it has waited for the queue timeout
    PINNED = auto()  # a pinned model has the cards
    HELD = auto()  # the cards are kept for another program
    TOO_LARGE = auto()  # the model's measured memory fits on no cards
    NO_FREE_CARDS = auto()  # for an opportunistic model only
    WITHDRAWN = auto()  # for a tentative load only
    LOAD_FAILED = auto()
    REMOVED = auto()
    CLOSING = auto()


@dataclass(frozen=True, slots=True)
class Waited:
    """The seconds that a ticket has waited for each thing. They add up to its whole wait."""

    cards: float = 0
    load: float = 0
    slot: float = 0


@dataclass(slots=True)
class Grant:
    """Send the request to this backend, and send Released when it is over."""

    ticket: int
    backend: int
    waited: Waited


@dataclass(slots=True)
class GrantHold:
    """The hold's cards are free, and stay so until Released."""

    ticket: int


@dataclass(slots=True)
class Refuse:
    """End the request or hold with this message."""

    ticket: int
    refusal: Refusal
    message: str
    waited: Waited


@dataclass(slots=True)
class Size:
    """Bring a measured model's needs up to date with the latest configuration, and send Sized."""

    model: str


@dataclass(slots=True)
class Inspect:
    """Check that the model could start, before anything is evicted for it, and send Inspected."""

    model: str
    group: str


@dataclass(slots=True)
class PlanEnded:
    """The plan that asked for the model's last Inspect is over, so prefetching for it can stop."""

    model: str


@dataclass(slots=True)
class Launch:
    """Start a backend with this id, and send Ready or Failed."""

    backend: int
    model: str
    group: str
    reason: Reason


@dataclass(slots=True)
class Evict:
    """Stop the backend, and send Stopped. It has leases only if it failed or is opportunistic."""

    backend: int
    reason: Reason
    detail: str = ""


@dataclass(slots=True)
class Wake:
    """Send Woke at this time. It replaces any earlier Wake."""

    at: float


Command = Grant | GrantHold | Refuse | Size | Inspect | PlanEnded | Launch | Evict | Wake
