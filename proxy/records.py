"""Plain readings that the layers hand to each other, and the observer that receives them."""

from dataclasses import dataclass, fields
from enum import IntEnum, StrEnum


class Outcome(StrEnum):
    OK = "ok"
    CLIENT_ERROR = "client_error"  # the backend answered 4xx
    BACKEND_ERROR = "backend_error"  # it answered 5xx, crashed or stalled
    LOAD_FAILED = "load_failed"
    REFUSED = "refused"  # queue full, queue deadline, pinned conflict or shutdown
    CANCELLED = "cancelled"  # the client left or stopped reading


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
    """What a reply said about itself. The fields from `prefilled_tokens` on need `timings`."""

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

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))

    @property
    def output_rate(self) -> float | None:
        return _ratio(self.decoded_tokens, self.generation_seconds)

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


def _ratio(amount: float, per: float) -> float | None:
    return amount / per if amount > 0 and per > 0 else None


@dataclass(frozen=True, slots=True)
class RequestRecord:
    model: str
    group: str  # empty if the request never reached a backend
    route: str
    outcome: Outcome
    status: int
    queue_seconds: float
    first_token_seconds: float | None  # streams only
    total_seconds: float
    usage: Usage | None
    error: str = ""  # the proxy's own words, never the backend's: those can quote a prompt


@dataclass(frozen=True, slots=True)
class BackendInfo:
    """One backend's hold on its cards, from before its process starts until it has gone."""

    launch: int
    model: str
    group: str
    cards: tuple[str, ...]
    is_loan: bool = False  # a sweep holds the cards, and runs a process of its own on them
    is_remote: bool = False  # a url, which has nothing to load or stop


class Observer:
    """Hears what happens. Subclasses override what they care about, and must not block."""

    def request_ended(self, record: RequestRecord) -> None: ...

    def launched(self, info: BackendInfo, reason: Reason) -> None: ...

    def loaded(self, info: BackendInfo, seconds: float) -> None: ...

    def evicting(self, info: BackendInfo, reason: Reason, detail: str) -> None: ...

    def stopped(self, info: BackendInfo) -> None: ...
