"""The latest log lines of the proxy and of each model, kept in memory."""

import heapq
import itertools
import logging
import time
from collections import defaultdict, deque
from typing import NamedTuple

LINES_KEPT = 1000  # for each source
LONGEST_LINE = 1000
PROXY = ""  # the source of the proxy's own lines


class LogLine(NamedTuple):
    number: int  # rises across all sources
    at: float  # Unix time
    source: str
    text: str


class LogBuffer(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._numbers = itertools.count(1)
        self._lines: dict[str, deque[LogLine]] = defaultdict(lambda: deque(maxlen=LINES_KEPT))

    def emit(self, record: logging.LogRecord) -> None:
        self.add(PROXY, record.getMessage().splitlines())

    def add(self, source: str, lines: list[str]) -> None:
        now, kept = time.time(), self._lines[source]
        for text in lines[-LINES_KEPT:]:
            kept.append(LogLine(next(self._numbers), now, source, text[:LONGEST_LINE]))

    def after(self, number: int, source: str | None = None) -> list[LogLine]:
        """The lines newer than `number`, of one source or of all."""
        sources = list(self._lines) if source is None else [source]
        # Copies, since other threads log too.
        logs = [
            list(kept) for n in sources if (kept := self._lines.get(n)) and kept[-1][0] > number
        ]
        newest_first = heapq.merge(*map(reversed, logs), reverse=True)
        newer = itertools.takewhile(lambda line: line.number > number, newest_first)
        return list(itertools.islice(newer, LINES_KEPT))[::-1]
