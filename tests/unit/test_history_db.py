import asyncio
import resource
import sqlite3
import threading
import time
from contextlib import asynccontextmanager, closing
from dataclasses import replace

import pytest

from proxy.observe import history_db, history_file
from proxy.observe.history_db import FILE_NAME, HistoryDb
from proxy.observe.history_file import HistoryError, HistoryFile, Medians, Span
from proxy.records import BackendInfo, Outcome, Phases, Priority, Reason, RequestRecord, Usage

NOW = time.time()
QWEN = BackendInfo(1, "qwen", "pair", ("ROCm0",), build="b1", flags="-ub 512", flags_digest="aa")


@asynccontextmanager
async def opened(folder):
    db = HistoryDb(folder)
    await db.open()
    try:
        yield db
    finally:
        await db.close()


def add(db, rate=40, prompt=1000, backend=QWEN, **fields):
    usage = Usage(prompt, 0, 101, prompt, prompt / 200, 100, 50, 100 / rate, 80, 60)
    number = db.next_request_id()
    fields = {"at": NOW + number, "usage": usage, "outcome": Outcome.OK, "client": "me"} | fields
    model = backend.model if backend else ""
    record = RequestRecord(number, model=model, route="/v1", status=200, backend=backend, **fields)
    db.add(record)
    return record


async def ids(db, **query):
    return [record.id for record in await db.requests(**query)]


async def test_requests_come_back_whole_after_a_restart_and_ids_go_on(tmp_path):
    async with opened(tmp_path) as db:
        first = add(db, seconds=Phases(1, 2, 3, 4, 5, 6), priority=Priority.LOW, cache_miss="why")
        second = add(db, backend=None, usage=None, outcome=Outcome.REFUSED, error="no such model")
        unfinished = db.next_request_id()
    async with opened(tmp_path) as db:
        third = add(db)
        assert third.id == unfinished + 1
        assert await db.requests() == [third, second, first]
        assert await db.request(first.id) == first
        assert [await db.request(n) for n in (unfinished, -1, 10**30)] == [None] * 3
        assert await ids(db, model="qwen", before=third.id) == [first.id]
        assert await ids(db, limit=1, before=10**30) == [third.id]
        assert await db.requests(model="' OR 1 --") == []
    assert (tmp_path / FILE_NAME).stat().st_mode & 0o077 == 0


async def test_a_client_s_text_is_bounded_and_need_not_be_unicode(tmp_path):
    async with opened(tmp_path) as db:
        add(db, client="\udcff" + "x" * 9000)
        [record] = await db.requests()
    assert record.client == "?" + "x" * 299


async def test_medians_are_by_build_flags_and_depth(tmp_path, monkeypatch):
    monkeypatch.setattr(history_file, "MEDIAN_OF", 3)
    async with opened(tmp_path) as db:
        for rate in (1, 1, 40, 50, 400):
            add(db, rate)
        add(db, 20, prompt=9000)
        add(db, 1, outcome=Outcome.CANCELLED)
        add(db, usage=Usage(5, 0, 3, 5, 1, 2, 2, 1))  # too short to have a speed
        add(db, 25, backend=replace(QWEN, id=2, build="b2"))
        add(db, 10, backend=replace(QWEN, id=3, flags="-ub 64", flags_digest="bb"))
        far = BackendInfo(4, "far", "", ())
        add(db, backend=far, usage=Usage(clocked_tokens=90, clocked_seconds=3))
        add(db, backend=BackendInfo(5, "embed", "", ()), usage=Usage(prompt_tokens=9))
        old, rebuilt, retuned = await db.speeds("qwen")
        assert (await db.speeds())[-1].overall == Medians(1, None, 30, None, None)
        assert await db.models() == ["far", "qwen"]
    assert old.overall == Medians(3, 50, None, 200, 0.75)
    assert {depth: m.output_rate for depth, m in old.by_depth.items()} == {0: 50, 8192: 20}
    assert (rebuilt.build, rebuilt.overall.output_rate) == ("b2", 25)
    assert (retuned.flags, retuned.overall.output_rate) == ("-ub 64", 10)


async def test_the_timeline_ends_a_killed_proxy_s_spans_where_they_were_last_seen(tmp_path):
    done = Span(1, "a", ("ROCm0",), NOW - 90, stopped=NOW - 80, stop_reason=Reason.TTL)
    running = Span(2, "b", ("ROCm0",), NOW - 70, loaded=NOW - 60)
    async with opened(tmp_path) as db:
        for span in (replace(done, stopped=None), done, running):
            db.add(span)
        assert await db.timeline(0) == [done, running]
        assert await db.timeline(NOW - 75) == [running]
        assert await db.timeline(0, NOW - 75) == [done]
        last_request_at = time.time()
        add(db)
    async with opened(tmp_path) as db:
        assert last_request_at <= (await db.timeline(0))[1].stopped <= time.time()


async def test_old_rows_go(tmp_path):
    long_ago = NOW - history_file.MOST_SECONDS - 10
    async with opened(tmp_path) as db:
        add(db, at=long_ago, backend=replace(QWEN, model="old"))
        db.add(Span(1, "old", (), long_ago - 5, stopped=long_ago))
        kept = add(db)
        assert (await db.requests(), await db.timeline(0)) == ([kept], [])
        assert await db.models() == ["qwen"]


@pytest.mark.parametrize("burst", [500, 4000])
async def test_the_file_stays_near_its_size_and_keeps_the_newest(tmp_path, monkeypatch, burst):
    monkeypatch.setattr(history_file, "MOST_BYTES", 1 << 20)
    async with opened(tmp_path) as db:
        for _ in range(8000 // burst):
            newest = [add(db).id for _ in range(burst)]
            assert await ids(db, limit=100) == newest[::-1][:100]
    assert (tmp_path / FILE_NAME).stat().st_size < 1.5 * (1 << 20)


async def test_what_a_lock_kept_out_is_written_afterwards(tmp_path, caplog):
    async with opened(tmp_path) as db:
        with closing(sqlite3.connect(db.path)) as other:
            other.execute("BEGIN EXCLUSIVE")
            add(db)
            assert await ids(db) == await ids(db) == []
            assert "locked" in db.problem
        assert (await ids(db), db.problem) == ([1], None)
    assert caplog.text.count("locked") == 1


async def test_what_a_full_disk_kept_out_is_written_afterwards(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    async with opened(tmp_path) as db:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
        try:
            add(db)
            meanwhile, problem = await ids(db), db.problem
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert (meanwhile, await ids(db)) == ([], [1])
        assert "disk" in problem


@pytest.mark.parametrize("intact_bytes", [0, 4096])
async def test_a_damaged_file_is_set_aside(tmp_path, intact_bytes):
    async with opened(tmp_path) as db:
        add(db)
    good = db.path.read_bytes()
    damaged = good[:intact_bytes].ljust(len(good), b"x")
    db.path.write_bytes(damaged)
    async with opened(tmp_path) as db:
        record = add(db)
        assert await db.requests() == [record]
    assert (tmp_path / f"{FILE_NAME}.damaged").read_bytes() == damaged


async def test_a_file_of_a_later_format_is_left_alone(tmp_path, caplog):
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as later:
        later.execute(f"PRAGMA user_version = {history_file.FORMAT + 1}")
    before = (tmp_path / FILE_NAME).read_bytes()
    async with opened(tmp_path) as db:
        add(db)
        with pytest.raises(HistoryError, match="later llama-dealer"):
            await db.requests()
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]
    assert len(caplog.records) == 1


async def test_a_disk_that_hangs_holds_up_neither_start_nor_stop(tmp_path, monkeypatch):
    freed = threading.Event()
    monkeypatch.setattr(history_db, "ANSWER_TIMEOUT", 0.05)
    monkeypatch.setattr(HistoryFile, "last_request_id", lambda _: freed.wait(60))
    async with asyncio.timeout(30), opened(tmp_path) as db:
        assert add(db).id == 1
        with pytest.raises(HistoryError, match="does not answer"):
            await db.speeds("qwen")
    freed.set()


async def test_rows_of_format_1_can_be_read_and_a_damaged_row_is_skipped(tmp_path):
    stored = """{"id": 7, "at": 1e10, "client": "me", "model": "qwen", "route": "/v1",
        "outcome": "ok", "status": 200, "priority": 1, "first_token_seconds": 2, "error": "e",
        "seconds": {"cards": 1, "load": 2, "slot": 3, "restore": 4, "prefill": 5, "output": 6},
        "usage": {"prompt_tokens": 1, "cached_tokens": 2, "generated_tokens": 3,
            "prefilled_tokens": 4, "prompt_seconds": 5, "decoded_tokens": 6, "decode_steps": 7,
            "generation_seconds": 8, "draft_tokens": 9, "draft_accepted_tokens": 10,
            "clocked_tokens": 11, "clocked_seconds": 12},
        "cache_miss": "m", "backend": {"id": 1, "model": "qwen", "group": "pair",
            "cards": ["ROCm0"], "kind": "local", "build": "b1", "flags_digest": "aa"}}"""
    async with opened(tmp_path) as db:
        with closing(sqlite3.connect(db.path)) as other, other:
            insert = "INSERT INTO requests (id, at, record) VALUES (?, 1e10, CAST(? AS TEXT))"
            other.executemany(insert, [(7, stored), (8, stored[:50]), (9, b"\xff")])
        [record] = await db.requests()
    head = 7, 1e10, "me", "qwen", "/v1", Outcome.OK, 200, Priority.HIGH, Phases(*range(1, 7)), 2
    assert record == RequestRecord(*head, Usage(*range(1, 13)), "e", "m", replace(QWEN, flags=""))
