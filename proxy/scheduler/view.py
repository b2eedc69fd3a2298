"""Frozen pictures of the scheduler's state: all that other packages may know of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from proxy.scheduler.commands import Waited

WaitPhase = Literal["cards", "load", "slot"]
MEASURING = "the memory that it needs is being measured"


class Phase(StrEnum):
    """How far a backend's process has come."""

    LOADING = "loading"
    READY = "ready"
    STOPPING = "stopping"


class ModelState(StrEnum):
    """What a user is told of a model. With several backends, the most useful one counts."""

    UNLOADED = "unloaded"
    WAITING = "waiting"  # it has requests, and no backend yet
    LOADING = "loading"
    LOADED = "loaded"
    UNLOADING = "unloading"  # its backend is draining or stopping, so new requests wait
    FAILED = "failed"  # it has no backend, and the last one crashed or did not load


@dataclass(frozen=True, slots=True)
class BackendView:
    """One backend, from its launch until its process has gone."""

    id: int
    model: str
    group: str
    cards: tuple[str, ...]
    phase: Phase
    state: ModelState
    seconds: float  # in this phase
    replies: int
    draining: bool  # it is still running, but gets no new requests
    leaving_cause: str | None  # why a backend that has to go is still there


@dataclass(frozen=True, slots=True)
class Wait:
    """Why a model's queue is waiting."""

    model: str
    requests: int  # a preload or a load by hand waits too, but is not counted
    seconds: float  # of the oldest ticket
    holders: tuple[str, ...]  # the other models and the holds that it waits for
    cause: str


@dataclass(frozen=True, slots=True)
class ModelView:
    """One model. `waiting` and `running` count clients' requests."""

    name: str
    state: ModelState
    backends: tuple[BackendView, ...]
    wait: Wait | None
    waiting: int
    running: int
    load_seconds: float | None  # None until a load has been timed
    failure: str | None
    failed_at: float | None


@dataclass(frozen=True, slots=True)
class HoldView:
    """One hold. Until it is granted, `waits_for` names the models and holds on its cards."""

    ticket: int
    name: str
    cards: tuple[str, ...]
    granted: bool
    waits_for: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class TicketView:
    """One waiting request."""

    phase: WaitPhase
    waited: Waited
    cause: str


@dataclass(frozen=True, slots=True)
class Forecast:
    """What asking for a model now would do."""

    cards: tuple[str, ...] = ()  # empty too for a model that fits nowhere
    evicts: tuple[str, ...] = ()
    blocked_by: tuple[str, ...] = ()  # the pinned models and holds that would get it refused
    waits_for: tuple[str, ...] = ()  # the holds that it would wait for


@dataclass(frozen=True, slots=True)
class View:
    """Everything at one moment."""

    models: Mapping[str, ModelView]
    backends: Mapping[int, BackendView]  # those of models that a reload has removed included
    holds: Mapping[int, HoldView]
    closing: bool
    likeliest_next: tuple[str, str] | None = None  # an unloaded model, and the group it would get
