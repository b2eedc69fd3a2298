"""The recent past, for the status page: requests, who held which cards, and token totals."""

import time
from collections import defaultdict, deque
from dataclasses import dataclass, replace
from typing import NamedTuple

from proxy.records import BackendInfo, Observer, Reason, RequestRecord, Usage

REQUESTS_KEPT = 200
SPANS_KEPT = 1000
_LONGEST_ERROR = 300


class Entry(NamedTuple):
    number: int
    record: RequestRecord


@dataclass(slots=True)
class Span:
    """One info on the timeline."""

    number: int  # of its latest change
    launch: int
    model: str
    cards: tuple[str, ...]
    started: float
    loaded: float | None = None
    stopped: float | None = None
    stop_reason: Reason | None = None


class History(Observer):
    """Every change takes the next number, so a reader can ask for what is new."""

    def __init__(self) -> None:
        self.started = time.time()
        self.latest = 0
        self.totals: dict[tuple[str, str], Usage] = defaultdict(Usage)  # by model and group
        self._requests: deque[Entry] = deque(maxlen=REQUESTS_KEPT)
        self._open: dict[int, Span] = {}
        self._closed: deque[Span] = deque(maxlen=SPANS_KEPT)

    def requests_after(self, number: int) -> list[Entry]:
        return [entry for entry in self._requests if entry.number > number]

    def spans_after(self, number: int) -> list[Span]:
        return [span for span in (*self._closed, *self._open.values()) if span.number > number]

    def request_ended(self, record: RequestRecord) -> None:
        if record.error:
            record = replace(record, error=record.error.partition("\n")[0][:_LONGEST_ERROR])
        self._requests.append(Entry(self._next(), record))
        if record.usage:
            self.totals[record.model, record.group] += record.usage

    def launched(self, info: BackendInfo, reason: Reason) -> None:
        span = Span(self._next(), info.id, info.model, info.cards, time.time())
        self._open[info.id] = span

    def loaded(self, info: BackendInfo, seconds: float) -> None:
        self._change(info).loaded = time.time()

    def evicting(self, info: BackendInfo, reason: Reason, detail: str) -> None:
        self._change(info).stop_reason = reason

    def stopped(self, info: BackendInfo) -> None:
        self._change(info).stopped = time.time()
        self._closed.append(self._open.pop(info.id))

    def _change(self, info: BackendInfo) -> Span:
        span = self._open[info.id]
        span.number = self._next()
        return span

    def _next(self) -> int:
        self.latest += 1
        return self.latest
