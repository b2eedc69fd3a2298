"""Faults that no backend can be made to cause from outside."""

import asyncio
import os
import threading
from types import SimpleNamespace

from proxy.concurrency import keep_running
from proxy.gpu import sampler as telemetry
from proxy.process import child as process


async def test_a_process_that_cannot_be_signalled_is_waited_for_and_named(monkeypatch, caplog):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(process, "_KILL_SECONDS", 0)
    with process.Supervisor() as supervisor:
        child = process.Process(["sleep", "60"], os.environ, supervisor, print)
        with monkeypatch.context() as as_another_user:
            as_another_user.setattr(os, "kill", refuse)
            stop = asyncio.create_task(child.stop(grace=0))
            while not (caplog.text or stop.done()):
                await asyncio.sleep(0.01)
            assert not stop.done()
        await stop
    assert f"process {child.pid} " in caplog.text
    assert child.status == -9


async def test_a_card_that_hangs_when_it_is_read_holds_up_no_stop(monkeypatch):
    freed = threading.Event()
    monkeypatch.setattr(telemetry, "_READ_SECONDS", 0.01)
    cards = telemetry.Sampler()
    cards._probe = SimpleNamespace(cards=["ROCm0"], vram_used=lambda _: freed.wait(10))
    assert await cards.vram_used(["ROCm0"]) == {}
    freed.set()


async def test_a_chore_that_fails_is_logged_and_begun_again(caplog):
    results = [ValueError("a bug"), asyncio.CancelledError()]

    async def chore():
        raise results.pop(0)

    await asyncio.wait([asyncio.create_task(keep_running(chore, pause=0))])
    assert not results
    assert "a bug" in caplog.text
