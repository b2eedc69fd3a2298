"""The plain data that the layers hand to each other, and the observers that receive it."""

import logging
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from enum import IntEnum, StrEnum

log = logging.getLogger("dealer")


class Outcome(StrEnum):
    """How a request ended."""

    OK = "ok"
    CLIENT_ERROR = "client_error"  # the backend answered 4xx
    BACKEND_ERROR = "backend_error"  # it answered 5xx, crashed or stalled
    LOAD_FAILED = "load_failed"
    REFUSED = "refused"  # by the proxy, before it reached a backend, or at shutdown
    CANCELLED = "cancelled"  # the client left or stopped reading, or the operator ended it


class Reason(StrEnum):
    """Why a backend started or stopped."""

    REQUEST = "request"
    REPLICA = "replica"
    PRELOAD = "preload"
    MANUAL = "manual"
    CONFLICT = "conflict"
    ABANDONED = "abandoned"
    TTL = "ttl"
    RELOAD = "reload"
    CRASH = "crash"
    LOAD_FAILED = "load_failed"
    SHUTDOWN = "shutdown"


class Priority(IntEnum):
    """A request's rank in the queue for cards and slots."""

    LOW = -1
    NORMAL = 0
    HIGH = 1


@dataclass(slots=True)
class Usage:
    """A reply's token counts and speeds.

    The fields from `prefilled_tokens` to `draft_accepted_tokens` were measured by the backend. The
    `clocked_` ones come from the proxy's clock, and are set only where it measured nothing.
    """

    prompt_tokens: int = 0  # without the cached ones
    cached_tokens: int = 0
    generated_tokens: int = 0
    prefilled_tokens: int = 0
    prompt_seconds: float = 0
    decoded_tokens: int = 0
    decode_steps: int = 0
    generation_seconds: float = 0
    draft_tokens: int = 0
    draft_accepted_tokens: int = 0
    clocked_tokens: int = 0
    clocked_seconds: float = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(operator.add, _usage_fields(self), _usage_fields(other)))

    @property
    def output_rate(self) -> float | None:
        return _ratio(self.decoded_tokens, self.generation_seconds)

    @property
    def clocked_rate(self) -> float | None:
        return _ratio(self.clocked_tokens, self.clocked_seconds)

    @property
    def prefill_rate(self) -> float | None:
        return _ratio(self.prefilled_tokens, self.prompt_seconds)

    @property
    def acceptance(self) -> float | None:
        return self.draft_accepted_tokens / self.draft_tokens if self.draft_tokens else None

    @property
    def accepted_length(self) -> float | None:
        return _ratio(self.decoded_tokens, self.decode_steps) if self.draft_tokens else None

    @property
    def cache_reuse(self) -> float | None:
        total = self.cached_tokens + self.prompt_tokens
        return self.cached_tokens / total if total else None


_usage_fields = operator.attrgetter(*(field.name for field in fields(Usage)))


def _ratio(amount: float, per: float) -> float | None:
    return amount / per if amount > 0 and per > 0 else None


@dataclass(frozen=True)
class Phases:
    """Where a request's time went, in seconds. The phases add up to its whole duration."""

    cards: float = 0  # waiting for other models to give up the cards
    load: float = 0  # waiting for the model to load
    slot: float = 0  # waiting for a slot of the loaded model
    restore: float = 0  # saving and restoring KV snapshots
    prefill: float = 0
    output: float = 0

    @property
    def queue(self) -> float:
        return self.cards + self.load + self.slot

    @property
    def total(self) -> float:
        return self.queue + self.restore + self.prefill + self.output


class BackendKind(StrEnum):
    """What stands behind a BackendInfo."""

    LOCAL = "local"  # a process that the proxy started
    REMOTE = "remote"  # a url, which has nothing to load or stop
    HOLD = "hold"  # no server at all: the cards are kept for another program


@dataclass(frozen=True, slots=True)
class BackendInfo:
    """Names one backend, from before its process starts until that process has gone."""

    id: int
    model: str
    group: str
    cards: tuple[str, ...]
    kind: BackendKind = BackendKind.LOCAL
    build: str = ""  # as the server reports it, so known only once it has loaded
    flags: str = ""  # its command, with secrets masked
    flags_digest: str = ""


@dataclass(frozen=True, slots=True)
class RequestRecord:
    """One request that has ended. It holds no text of the prompt or the reply."""

    id: int
    at: float  # when it ended, as a Unix time
    client: str  # the key's name, or else the user agent and the address
    model: str  # empty if the request named no known model
    route: str
    outcome: Outcome
    status: int
    priority: Priority = Priority.NORMAL
    seconds: Phases = Phases()
    first_token_seconds: float | None = None  # from its arrival; only streams show it
    usage: Usage | None = None
    error: str = ""  # the proxy's own words, never the backend's: those can quote a prompt
    cache_miss: str | None = None  # why its prompt was prefilled again
    backend: BackendInfo | None = None  # None if it never reached one

    @property
    def group(self) -> str:
        return self.backend.group if self.backend else ""


class Observer:
    """Is told what happens. Subclasses override what they need, and must not block."""

    def request_ended(self, record: RequestRecord) -> None: ...

    def launched(self, info: BackendInfo, reason: Reason) -> None: ...

    def loaded(self, info: BackendInfo, seconds: float) -> None: ...

    def handed_over(self, info: BackendInfo, usage: Usage) -> None:
        """Note the prefill that a backend on a prefill group has done for another."""

    def drafted(self, info: BackendInfo, drafts: int, accepted: Sequence[int]) -> None:
        """Note `drafts` more drafts, of which `accepted[n]` had their token n accepted."""

    def evicting(self, info: BackendInfo, reason: Reason, detail: str) -> None: ...

    def stopped(self, info: BackendInfo) -> None: ...


class Observers:
    """Tells every observer, so that a bug in one costs neither the others nor the caller."""

    def __init__(self, *observers: Observer) -> None:
        self._observers = list(observers)

    def add(self, observer: Observer) -> None:
        self._observers.append(observer)

    def tell(self, notice: Callable[[Observer], None]) -> None:
        for observer in self._observers:
            try:
                notice(observer)
            except Exception:
                log.exception("unexpected error in %s", type(observer).__name__)
