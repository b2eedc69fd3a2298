"""The recent past of this run, in memory: requests, who owned which cards, and token totals."""

import time
from collections import defaultdict, deque
from dataclasses import replace
from typing import Any, NamedTuple

from proxy.observe.history_db import HistoryDb
from proxy.observe.history_file import Span
from proxy.records import BackendInfo, Observer, Reason, RequestRecord, Usage

REQUESTS_KEPT = 200
SPANS_KEPT = 1000
_LONGEST_ERROR = 300


class Entry(NamedTuple):
    """A request that has ended, with the number of that change."""

    number: int
    record: RequestRecord


class History(Observer):
    """Keeps the latest requests and spans for the status page, and hands all of them to `db`.

    Every change takes the next number, so that a reader can ask for what is new.
    """

    def __init__(self, db: HistoryDb) -> None:
        self.db = db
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
        self.db.add(record)
        if record.usage:
            self.totals[record.model, record.group] += record.usage

    def handed_over(self, info: BackendInfo, usage: Usage) -> None:
        self.totals[info.model, info.group] += usage

    def launched(self, info: BackendInfo, reason: Reason) -> None:
        self._open[info.id] = Span(info.id, info.model, info.cards, time.time(), info.kind)
        self._change(info)

    def loaded(self, info: BackendInfo, seconds: float) -> None:
        self._change(info, loaded=time.time())

    def evicting(self, info: BackendInfo, reason: Reason, detail: str) -> None:
        self._change(info, stop_reason=reason)

    def stopped(self, info: BackendInfo) -> None:
        self._change(info, stopped=time.time())
        self._closed.append(self._open.pop(info.id))

    def _change(self, info: BackendInfo, **fields: Any) -> None:
        self._open[info.id] = span = replace(self._open[info.id], number=self._next(), **fields)
        self.db.add(span)

    def _next(self) -> int:
        self.latest += 1
        return self.latest
