"""Keeps the history across restarts, at no cost to a request.

One thread owns the file. The event loop only appends to a queue, which that thread writes out
once a second and before each query. Whatever happens to the file costs only history:

    locked, full or unwritable   the newest entries wait in memory, and the write is tried again
    damaged                      the file is renamed to end in .damaged, and a new one begins
    of a later format            the file is left alone, and nothing is stored
"""

import asyncio
import logging
import math
import queue
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from proxy.concurrency import with_timeout
from proxy.observe.history_file import HistoryError, HistoryFile, SetupSpeeds, Span
from proxy.records import RequestRecord

log = logging.getLogger("dealer")

T = TypeVar("T")

FILE_NAME = "history.sqlite3"
ANSWER_TIMEOUT = 5.0
WRITE_SECONDS = 1.0
_MOST_UNWRITTEN = 20_000
_BATCH = 200
_LARGEST_INTEGER = 2**63 - 1  # in SQLite


class HistoryDb:
    """The stored history. Adding to it never blocks or raises; a query raises HistoryError."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME
        self.problem: str | None = None  # why nothing is being stored now
        self._last_id = 0
        self._queue: deque[RequestRecord | Span] = deque(maxlen=_MOST_UNWRITTEN)
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        # Only the thread changes these.
        self._file: HistoryFile | None = None
        self._stored_id = 0
        self._unwritten: deque[RequestRecord | Span] = deque(maxlen=_MOST_UNWRITTEN)
        self._open_spans: dict[int, Span] = {}
        self._needs_pruning = True
        self._is_closed = False

    async def open(self) -> None:
        """Start the thread, and wait briefly until it knows the last request id."""
        threading.Thread(target=self._work, name="history", daemon=True).start()
        with suppress(HistoryError):
            await self._on_thread(lambda: None)

    async def close(self) -> None:
        """Write what is left, unless the disk takes too long."""
        with suppress(HistoryError):
            await self._on_thread(self._finish)

    def next_request_id(self) -> int:
        """Return an id above every one so far, in this run and in the stored ones."""
        self._last_id = max(self._last_id, self._stored_id) + 1
        return self._last_id

    def add(self, entry: RequestRecord | Span) -> None:
        """Store a request that has ended, or a span as it is now."""
        self._queue.append(entry)

    async def requests(
        self, model: str | None = None, before: int | None = None, limit: int = 200
    ) -> list[RequestRecord]:
        """Return the latest requests, highest id first. `before` is an id, for the next page."""
        below = None if before is None else _storable(before)
        return await self._ask(lambda file: file.requests(model, below, _storable(limit)))

    async def request(self, request_id: int) -> RequestRecord | None:
        return await self._ask(lambda file: file.request(_storable(request_id)))

    async def timeline(
        self, since: float, until: float = math.inf, limit: int = 1000
    ) -> list[Span]:
        """Return the latest spans that overlap this time, in the order in which they started."""

        def spans(file: HistoryFile) -> list[Span]:
            stored = file.spans(since, until, _storable(limit))
            running = [span for span in self._open_spans.values() if span.started <= until]
            unique = {(span.started, span.launch): span for span in stored + running}
            return [unique[key] for key in sorted(unique)]

        return await self._ask(spans)

    async def models(self) -> list[str]:
        """Return the models that have a timed reply, most recently used first."""
        return await self._ask(HistoryFile.models)

    async def speeds(self, model: str | None = None) -> list[SetupSpeeds]:
        """Return median speeds by group, build and flags, in the order of their first use."""
        return await self._ask(lambda file: file.speeds(model))

    async def _ask(self, query: Callable[[HistoryFile], T]) -> T:
        def answer() -> T:
            if self._file:
                try:
                    return query(self._file)
                except sqlite3.Error as error:
                    self._failed(error)
            raise HistoryError(self.problem)

        return await self._on_thread(answer)

    async def _on_thread(self, job: Callable[[], T]) -> T:
        result: Future[T] = Future()
        self._jobs.put((job, result))
        try:
            return await with_timeout(asyncio.wrap_future(result), ANSWER_TIMEOUT)
        except TimeoutError:
            raise HistoryError(f"the disk with {self.path} does not answer") from None

    def _work(self) -> None:
        while not self._is_closed:
            try:
                job, result = self._jobs.get(timeout=WRITE_SECONDS)
            except queue.Empty:
                self._write()
                continue
            if result.set_running_or_notify_cancel():
                self._write()
                try:
                    result.set_result(job())
                except Exception as error:
                    result.set_exception(error)

    def _write(self) -> None:
        for _ in range(len(self._queue)):
            entry = self._queue.popleft()
            self._unwritten.append(entry)
            if isinstance(entry, Span):
                self._open_spans[entry.launch] = entry
                if entry.stopped:
                    del self._open_spans[entry.launch]
        try:
            self._file = file = self._file or HistoryFile(self.path)
            self._stored_id = file.last_request_id()
            if self._unwritten or self._needs_pruning or self._last_id > self._stored_id:
                self._write_batch(file)
            while self._unwritten:
                self._write_batch(file)
        except (sqlite3.Error, OSError, HistoryError) as error:
            self._failed(error)
        except Exception:
            log.exception("unexpected error while writing the history; some entries are lost")
            self._unwritten.clear()
        else:
            if self.problem:
                log.info("the history is being stored again")
            self.problem = None

    def _write_batch(self, file: HistoryFile) -> None:
        """Store the oldest entries, and prune.

        Batches are small so that pruning keeps up with a burst, and so that a write which fails
        every second wastes little of the CPU time that requests need.
        """
        batch = list(islice(self._unwritten, _BATCH))
        records = [entry for entry in batch if isinstance(entry, RequestRecord)]
        spans = [entry for entry in batch if isinstance(entry, Span)]
        file.write(records, [*spans, *self._open_spans.values()], self._last_id, time.time())
        for _ in batch:
            self._unwritten.popleft()
        self._needs_pruning = file.prune(time.time())

    def _failed(self, error: Exception) -> None:
        problem = f"the history in {self.path} cannot be used: {error}"
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # without the extended part
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            self._close_file()
            with suppress(OSError):
                kept = self.path.replace(f"{self.path}.damaged")
                problem += f"; it is now {kept.name}, and a new history begins"
        if problem != self.problem:
            log.warning("%s", problem)
        self.problem = problem

    def _finish(self) -> None:
        self._close_file()
        self.problem, self._is_closed = "the proxy is shutting down", True

    def _close_file(self) -> None:
        if self._file:
            self._file.close()
        self._file = None


def _storable(number: int) -> int:
    return min(max(number, 0), _LARGEST_INTEGER)
