"""The proxy's log: what it says of each request and swap, and where the lines go."""

import contextlib
import heapq
import itertools
import logging
import os
import select
import time
from collections import defaultdict, deque
from typing import NamedTuple

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from proxy.records import BackendInfo, BackendKind, Observer, Outcome, Reason, RequestRecord

log = logging.getLogger("dealer")

LINES_KEPT = 1000  # for each source
PROXY = ""  # the source of the proxy's own lines
_LONGEST_LINE = 1000
_STDERR = 2
_WORTH_MENTIONING_SECONDS = 0.01
_LAUNCH_CAUSES = {
    Reason.REQUEST: "for a request",
    Reason.REPLICA: "as a replica",
    Reason.PRELOAD: "to preload it",
    Reason.MANUAL: "as asked",
}
_EVICTION_CAUSES = {
    Reason.CONFLICT: "its cards are needed",
    Reason.ABANDONED: "nobody waits for this load, and its cards are needed",
    Reason.TTL: "it has been",
    Reason.MANUAL: "as asked",
    Reason.RELOAD: "its configuration changed",
    Reason.SHUTDOWN: "the proxy is shutting down",
}


class EventLog(Observer):
    """Writes one line for each request and each step of a swap."""

    def request_ended(self, record: RequestRecord) -> None:
        phases = ", ".join(
            f"{phase} {seconds:.2f}"
            for phase, seconds in vars(record.seconds).items()
            if seconds >= _WORTH_MENTIONING_SECONDS
        )
        parts = [f"{record.seconds.total:.2f} s" + (f" ({phases})" if phases else "")]
        if usage := record.usage:
            prompt = usage.prompt_tokens + usage.cached_tokens
            parts.append(f"{prompt} in ({usage.cached_tokens} cached)")
            if record.outcome is Outcome.OK:
                parts.append(f"{usage.generated_tokens} out")
            elif usage.generated_tokens:
                parts.append(f"at least {usage.generated_tokens} out")
            if (rate := usage.output_rate) is not None:
                parts.append(f"{rate:.1f} tok/s")
            if (acceptance := usage.acceptance) is not None:
                parts.append(f"{acceptance:.0%} of drafts accepted")
        if record.cache_miss:
            parts.append(f"cache miss: {record.cache_miss}")
        if record.error:
            parts.append(record.error.partition("\n")[0])
        is_normal = record.outcome in (Outcome.OK, Outcome.CANCELLED)
        what = f"{record.model} {record.route} {record.status} {record.outcome}".lstrip()
        line = f"request {record.id}: {what}: {', '.join(parts)}"
        log.log(logging.INFO if is_normal else logging.WARNING, line)

    def launched(self, info: BackendInfo, reason: Reason) -> None:
        if info.kind is BackendKind.HOLD:
            log.info("holding %s for %s", ",".join(info.cards) or "no card", info.model)
        elif info.kind is BackendKind.LOCAL:
            log.info("loading %s %s", _with_cards(info), _LAUNCH_CAUSES[reason])

    def loaded(self, info: BackendInfo, seconds: float) -> None:
        if info.kind is BackendKind.LOCAL:
            log.info("loaded %s in %.2f s", _with_cards(info), seconds)

    def evicting(self, info: BackendInfo, reason: Reason, detail: str) -> None:
        if reason in (Reason.CRASH, Reason.LOAD_FAILED):
            log.error("%s", detail)
        elif info.kind is BackendKind.HOLD:
            log.info("%s has given its cards back", info.model)
        elif info.kind is BackendKind.LOCAL:
            cause = f"{_EVICTION_CAUSES[reason]} {detail}".strip()
            log.info("unloading %s: %s", _with_cards(info), cause)


class LogLine(NamedTuple):
    """One line of the proxy's log, or of a model's output."""

    number: int  # rises across all sources
    at: float  # Unix time
    source: str
    text: str


class LogBuffer(logging.Handler):
    """Keeps the latest lines of the proxy and of each model in memory."""

    def __init__(self) -> None:
        super().__init__()
        self._numbers = itertools.count(1)
        self._lines: dict[str, deque[LogLine]] = defaultdict(lambda: deque(maxlen=LINES_KEPT))

    def emit(self, record: logging.LogRecord) -> None:
        self.add(PROXY, record.getMessage().splitlines())

    def add(self, source: str, lines: list[str]) -> None:
        now, kept = time.time(), self._lines[source]
        for text in lines[-LINES_KEPT:]:
            # A file name that is not UTF-8 holds surrogates, which JSON cannot carry.
            shown = text[:_LONGEST_LINE].encode(errors="backslashreplace").decode()
            kept.append(LogLine(next(self._numbers), now, source, shown))

    def after(self, number: int, source: str | None = None) -> list[LogLine]:
        """Return the lines newer than `number`, of one source or of all."""
        sources = list(self._lines) if source is None else [source]
        # The lines are copied, since other threads log too.
        logs = [
            list(kept) for n in sources if (kept := self._lines.get(n)) and kept[-1][0] > number
        ]
        newest_first = heapq.merge(*map(reversed, logs), reverse=True)
        newer = itertools.takewhile(lambda line: line.number > number, newest_first)
        return list(itertools.islice(newer, LINES_KEPT))[::-1]


class StderrHandler(logging.Handler):
    """Writes to standard error without waiting: lines are dropped while a pager or disk is full."""

    def __init__(self) -> None:
        super().__init__()
        self._dropped = 0
        self._room = select.poll()
        self._room.register(_STDERR, select.POLLOUT)

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record) + "\n"
        if self._dropped:
            text = f"({self._dropped} log lines were dropped: they could not be written)\n{text}"
        rest = text.encode(errors="backslashreplace")
        with contextlib.suppress(OSError):
            while rest and self._room.poll(0):
                rest = rest[os.write(_STDERR, rest[: select.PIPE_BUF]) :]
        self._dropped = self._dropped + 1 if rest else 0


def start_logging() -> LogBuffer:
    """Send the log to standard error, and to the buffer that is returned."""
    # If a standard stream is closed, a client's socket could take its number and be sent the log.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= _STDERR:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s", datefmt="%F %T", handlers=[StderrHandler()]
    )
    logging.getLogger("aiohttp.server").addFilter(_is_not_about_a_bad_request)
    buffer = LogBuffer()
    log.setLevel(logging.INFO)
    log.addHandler(buffer)
    return buffer


def _is_not_about_a_bad_request(record: logging.LogRecord) -> bool:
    """Filter out aiohttp's reports of malformed requests, which quote keys and prompts."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


def _with_cards(info: BackendInfo) -> str:
    return f"{info.model} on {','.join(info.cards)}" if info.cards else info.model
