"""The history's SQLite file: its format, its bounds and its queries. Everything here blocks.

A *setup* is what decides a model's speed: its group, its build and its flags. A request's *depth*
is the length of its prompt, cached tokens included, rounded down to 0, 2048, 4096, 8192 and so on.
"""

import heapq
import sqlite3
import statistics
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from proxy.errors import DealerError
from proxy.records import BackendInfo, BackendKind, Outcome, Reason, RequestRecord

# Requests and spans are stored as the JSON of their dataclasses. A new field with a default needs
# no new format; a field that is renamed, or that changes its meaning, does.
FORMAT = 1
MOST_SECONDS = 365 * 86400
MOST_BYTES = 1 << 30
MOST_SETUPS = 24  # in one answer
MEDIAN_OF = 200  # replies; this keeps a query's cost apart from the file's size
LOCK_TIMEOUT = 0.2

_FIRST_DEPTH = 2048
# A speed over fewer tokens than these shows the fixed cost of a request, not the model's speed.
_FEWEST_OUTPUT_TOKENS, _FEWEST_PREFILL_TOKENS = 8, 128
_ROWS_PRUNED_AT_ONCE = 1000
_LONGEST_TEXT = 300
_RATES = "output_rate, clocked_rate, prefill_rate, acceptance"
_TIMED = "EXISTS (SELECT 1 FROM requests WHERE setup = setups.id AND depth NOTNULL)"
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS counters (name TEXT PRIMARY KEY, value INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS setups (
    id INTEGER PRIMARY KEY AUTOINCREMENT, model TEXT, "group" TEXT, build TEXT, flags_digest TEXT,
    flags TEXT, first_at REAL, last_at REAL, UNIQUE (model, "group", build, flags_digest)
);
CREATE TABLE IF NOT EXISTS requests (
    number INTEGER PRIMARY KEY, id INTEGER, at REAL, model TEXT, record TEXT, setup INTEGER,
    depth INTEGER, output_rate REAL, clocked_rate REAL, prefill_rate REAL, acceptance REAL
);
CREATE INDEX IF NOT EXISTS requests_by_id ON requests (id);
CREATE INDEX IF NOT EXISTS requests_by_model ON requests (model, id);
CREATE INDEX IF NOT EXISTS speeds ON requests (setup, depth, at, {_RATES}) WHERE depth NOTNULL;
CREATE TABLE IF NOT EXISTS spans (
    started REAL, launch INTEGER, at REAL, span TEXT, UNIQUE (started, launch)
);
CREATE INDEX IF NOT EXISTS spans_by_end ON spans (at, started);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class HistoryError(DealerError):
    """The history's file cannot be used now. The message says why."""


@dataclass(frozen=True, slots=True)
class Span:
    """The time for which one backend, or one hold, owned its cards. Times are Unix times."""

    launch: int  # the backend's id, which starts again with each run of the proxy
    model: str
    cards: tuple[str, ...]
    started: float
    kind: BackendKind = BackendKind.LOCAL
    loaded: float | None = None
    stopped: float | None = None
    stop_reason: Reason | None = None
    number: int = 0  # of its latest change in that run; see History


@dataclass(frozen=True, slots=True)
class Medians:
    """The median speeds of some replies. A speed that none of them had is None."""

    replies: int
    output_rate: float | None  # tokens a second, as the backend measured them
    clocked_rate: float | None  # the same by the proxy's clock, where the backend measured none
    prefill_rate: float | None
    acceptance: float | None


@dataclass(frozen=True, slots=True)
class SetupSpeeds:
    """How fast a model was on one group, with one build and one set of flags."""

    model: str
    group: str
    build: str
    flags_digest: str
    flags: str
    first_at: float
    last_at: float
    overall: Medians
    by_depth: dict[int, Medians]


_RECORD, _SPAN = TypeAdapter(RequestRecord), TypeAdapter(Span)


class HistoryFile:
    """One open history file, which several proxies may share. Methods raise sqlite3.Error."""

    def __init__(self, path: Path) -> None:
        """Open or create the file. One of a later format is not touched: HistoryError."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            path.touch(0o600, exist_ok=False)  # it tells who asked what, and when
        self._db = sqlite3.connect(path, timeout=LOCK_TIMEOUT)
        try:
            found = self._value("PRAGMA user_version")
            if found > FORMAT:
                raise HistoryError(f"it has format {found}, from a later llama-dealer")
            # With a write-ahead log, someone's own query on the file does not block a write.
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.execute("PRAGMA synchronous = NORMAL")
            # A damaged row that is not UTF-8 must not fail the whole query.
            self._db.text_factory = lambda data: data.decode(errors="replace")
            if found < FORMAT:
                self._db.executescript(_SCHEMA)
        except BaseException:
            self._db.close()
            raise

    def close(self) -> None:
        self._db.close()

    def last_request_id(self) -> int:
        return self._value("SELECT value FROM counters WHERE name = 'request'") or 0

    def write(
        self, records: Iterable[RequestRecord], spans: Iterable[Span], last_id: int, now: float
    ) -> None:
        """Store all of these or nothing. `last_id` is the latest request id that was given out.

        A span that has not stopped is stored as lasting until `now`, which is where it will seem
        to end if the proxy is killed.
        """
        with self._db:
            self._db.execute(
                "INSERT INTO counters VALUES ('request', ?1)"
                " ON CONFLICT (name) DO UPDATE SET value = max(value, ?1)",
                [last_id],
            )
            self._add_requests(list(records))
            self._db.executemany(
                "INSERT OR REPLACE INTO spans VALUES (?, ?, ?, ?)",
                [(s.started, s.launch, s.stopped or now, _json(_SPAN, s)) for s in spans],
            )

    def prune(self, now: float) -> bool:
        """Delete some of the oldest rows that are past the bounds. Return whether there were any.

        The file does not shrink: SQLite fills the freed pages again.
        """
        pages = self._value("PRAGMA page_count") - self._value("PRAGMA freelist_count")
        is_too_large = pages * self._value("PRAGMA page_size") > MOST_BYTES
        oldest = {
            table: f"FROM {table} ORDER BY {order} LIMIT {_ROWS_PRUNED_AT_ONCE}"
            for table, order in (("requests", "number"), ("spans", "at"))
        }
        until = now - MOST_SECONDS
        if is_too_large:
            # Both tables are cut at one moment, and so keep covering the same stretch of time.
            ends = (self._value(f"SELECT max(at) FROM (SELECT at {o})") for o in oldest.values())
            until = max(until, next(filter(None, ends), until))
        before = self._db.total_changes
        with self._db:
            for table, rows in oldest.items():
                delete = f"DELETE FROM {table} WHERE at <= ? AND rowid IN (SELECT rowid {rows})"
                self._db.execute(delete, [until])
            self._db.execute("DELETE FROM setups WHERE last_at < ?", [until])
        return self._db.total_changes > before

    def requests(self, model: str | None, before: int | None, limit: int) -> list[RequestRecord]:
        """Return the requests with the highest ids below `before`, highest first."""
        conditions = {"model = ?": model, "id < ?": before}
        given = {sql: value for sql, value in conditions.items() if value is not None}
        return self._requests(" AND ".join(given) or "TRUE", [*given.values()], limit)

    def request(self, request_id: int) -> RequestRecord | None:
        return next(iter(self._requests("id = ?", [request_id], 1)), None)

    def spans(self, since: float, until: float, limit: int) -> list[Span]:
        """Return the latest spans that overlap this time. Each has stopped, or was last seen."""
        rows = self._db.execute(
            "SELECT span, at FROM spans WHERE at >= ? AND started <= ? ORDER BY at DESC LIMIT ?",
            [since, until, limit],
        )
        return [replace(span, stopped=at) for text, at in rows if (span := _parsed(_SPAN, text))]

    def models(self) -> list[str]:
        """Return the models that have a timed reply, most recently used first."""
        query = f"SELECT model FROM setups WHERE {_TIMED} GROUP BY model ORDER BY max(last_at) DESC"
        return [model for (model,) in self._db.execute(query)]

    def speeds(self, model: str | None) -> list[SetupSpeeds]:
        """Return a model's latest setups, or every model's, in the order of their first use."""
        setups = self._db.execute(
            'SELECT id, model, "group", build, flags_digest, flags, first_at, last_at FROM setups'
            f" WHERE (?1 IS NULL OR model = ?1) AND {_TIMED} ORDER BY last_at DESC LIMIT ?2",
            [model, MOST_SETUPS],
        ).fetchall()
        return sorted(map(self._speeds_of, setups), key=lambda speeds: speeds.first_at)

    def _speeds_of(self, setup: Sequence[Any]) -> SetupSpeeds:
        latest: dict[int, list[Any]] = {}
        next_depth = "SELECT min(depth) FROM requests WHERE setup = ? AND depth > ?"
        depth = -1
        while (depth := self._value(next_depth, setup[0], depth)) is not None:
            latest[depth] = self._db.execute(
                f"SELECT at, {_RATES} FROM requests WHERE setup = ? AND depth = ?"
                " ORDER BY at DESC LIMIT ?",
                [setup[0], depth, MEDIAN_OF],
            ).fetchall()
        every = (row for rows in latest.values() for row in rows)
        overall = _medians(heapq.nlargest(MEDIAN_OF, every, key=lambda row: row[0]))
        by_depth = {depth: _medians(rows) for depth, rows in latest.items()}
        _, model, group, build, digest, flags, first_at, last_at = setup
        return SetupSpeeds(model, group, build, digest, flags, first_at, last_at, overall, by_depth)

    def _add_requests(self, records: Sequence[RequestRecord]) -> None:
        first = {record.backend: record.at for record in reversed(records)}
        last = {record.backend: record.at for record in records}
        setups = {info: self._setup(info, first[info], last[info]) for info in last if info}
        self._db.executemany(
            "INSERT INTO requests VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            [
                (r.id, r.at, r.model, _stored(r), r.backend and setups[r.backend], *_speeds(r))
                for r in records
            ],
        )

    def _setup(self, info: BackendInfo, first_at: float, last_at: float) -> Any:
        key = info.model, info.group, _text(info.build), info.flags_digest
        self._db.execute(
            "INSERT INTO setups VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)"
            ' ON CONFLICT (model, "group", build, flags_digest)'
            " DO UPDATE SET last_at = max(last_at, excluded.last_at)",
            [*key, _text(info.flags, len(info.flags)), first_at, last_at],
        )
        query = 'SELECT id FROM setups WHERE (model, "group", build, flags_digest) = (?, ?, ?, ?)'
        return self._value(query, *key)

    def _requests(self, condition: str, values: list[Any], limit: int) -> list[RequestRecord]:
        rows = self._db.execute(
            "SELECT record, (SELECT flags FROM setups WHERE setups.id = setup) FROM requests"
            f" WHERE {condition} ORDER BY id DESC, number DESC LIMIT ?",
            [*values, limit],
        )
        return [
            replace(record, backend=record.backend and replace(record.backend, flags=flags or ""))
            for text, flags in rows
            if (record := _parsed(_RECORD, text))
        ]

    def _value(self, query: str, *values: object) -> Any:
        row = self._db.execute(query, values).fetchone()
        return row and row[0]


def _stored(record: RequestRecord) -> str:
    """Return a request's JSON, without the backend's flags, which its setup has."""
    info = record.backend
    bounded = replace(
        record,
        client=_text(record.client),
        route=_text(record.route),
        error=_text(record.error),
        cache_miss=record.cache_miss and _text(record.cache_miss),
        backend=info and replace(info, flags="", build=_text(info.build)),
    )
    return _json(_RECORD, bounded)


def _speeds(record: RequestRecord) -> tuple[float | None, ...]:
    """Return a request's depth and its rates, all None if it tells nothing about speed."""
    if (usage := record.usage) and record.outcome is Outcome.OK:
        rates = (
            usage.output_rate if usage.decoded_tokens >= _FEWEST_OUTPUT_TOKENS else None,
            usage.clocked_rate if usage.clocked_tokens >= _FEWEST_OUTPUT_TOKENS else None,
            usage.prefill_rate if usage.prefilled_tokens >= _FEWEST_PREFILL_TOKENS else None,
            usage.acceptance,
        )
        if any(rate is not None for rate in rates):
            tokens = min(int(usage.cached_tokens + usage.prompt_tokens), 1 << 30)
            return 1 << (tokens.bit_length() - 1) if tokens >= _FIRST_DEPTH else 0, *rates
    return (None,) * 5


def _medians(rows: Sequence[Sequence[float | None]]) -> Medians:
    _, *columns = zip(*rows, strict=True)
    known = ([value for value in column if value is not None] for column in columns)
    return Medians(len(rows), *(statistics.median(values) if values else None for values in known))


def _text(value: str, longest: int = _LONGEST_TEXT) -> str:
    # A header or a file name that is not UTF-8 arrives with surrogates, which cannot be stored.
    return value[:longest].encode(errors="replace").decode()


def _json(adapter: TypeAdapter[Any], value: object) -> str:
    return adapter.dump_json(value, exclude_defaults=True).decode()


def _parsed(adapter: TypeAdapter[Any], text: str) -> Any:
    """Return the stored value, or None for a row that is damaged."""
    try:
        return adapter.validate_json(text)
    except ValidationError:
        return None
