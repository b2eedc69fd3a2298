"""What the scheduler is told.

Events name a backend by its id, so that a late one cannot affect the model's next backend.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from proxy.records import Priority, Reason
from proxy.scheduler.specs import ModelSpec, Policy


@dataclass(slots=True)
class Configured:
    """The whole configuration, at the start and after each reload."""

    models: Mapping[str, ModelSpec]
    card_sizes: Mapping[str, int] = field(default_factory=dict)  # the bytes that models may use
    policy: Policy = field(default_factory=Policy)
    load_seconds: Mapping[str, float] = field(default_factory=dict)  # from earlier runs
    exclusive_cards: frozenset[str] = frozenset()  # never shared: an RPC card has one client
    measured: frozenset[str] = frozenset()  # the models that are sized before they are placed


@dataclass(slots=True)
class ModelChanged:
    """One configured model has a new spec, as after its memory has been measured."""

    spec: ModelSpec


@dataclass(slots=True)
class ForeignMemory:
    """The bytes that other programs hold on each card. Cards that are left out have none."""

    held: Mapping[str, int]


@dataclass(slots=True)
class Requested:
    """A client's request, a preload or a load by hand wants a model. Ticket numbers must rise."""

    ticket: int
    model: str
    reason: Reason = Reason.REQUEST
    conversation: Hashable = None  # keeps a conversation on one replica
    priority: Priority = Priority.NORMAL
    needs_slot: bool = False
    # A load that only prepares for a request, like picking a model in the chat page. It is
    # withdrawn if that request's client leaves before anything has been evicted.
    tentative: bool = False


@dataclass(slots=True)
class HoldRequested:
    """Cards are to be kept free. Holds and requests are numbered in one series of tickets."""

    ticket: int
    name: str
    cards: tuple[str, ...]
    refusal: str | None = None  # what requests for the cards are told; without it they wait


@dataclass(slots=True)
class Released:
    """A request or a hold is over, whether it was still waiting or had been granted."""

    ticket: int


@dataclass(slots=True)
class Withdrawn:
    """The request that the model's tentative loads prepare for will not be sent."""

    model: str


@dataclass(slots=True)
class Sized:
    """The answer to Size. Any ModelChanged or ForeignMemory that it led to has been sent."""

    model: str


@dataclass(slots=True)
class Inspected:
    """The answer to Inspect: what would keep the model from starting, if anything."""

    model: str
    group: str
    problem: str | None = None


@dataclass(slots=True)
class Ready:
    """The backend has loaded, and can serve `slots` generating requests at once (None: any)."""

    backend: int
    slots: int | None = None


@dataclass(slots=True)
class Failed:
    """The backend did not load, or has died or hung. It owns its cards until Stopped."""

    backend: int
    message: str
    out_of_memory: bool = False


@dataclass(slots=True)
class Stopped:
    """The backend's process is known to be gone, so its cards are free."""

    backend: int


@dataclass(slots=True)
class UnloadAsked:
    """The model's backends are to stop once their replies in progress have ended."""

    model: str


@dataclass(slots=True)
class FailuresCleared:
    """The model's binary or files have changed, so its back-off ends."""

    model: str


class Woke:
    """The time of the latest Wake has come."""


class Closing:
    """The proxy is shutting down."""


Event = (
    Configured
    | ModelChanged
    | ForeignMemory
    | Requested
    | HoldRequested
    | Released
    | Withdrawn
    | Sized
    | Inspected
    | Ready
    | Failed
    | Stopped
    | UnloadAsked
    | FailuresCleared
    | Woke
    | Closing
)
