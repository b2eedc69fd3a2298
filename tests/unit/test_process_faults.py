"""Faults that no backend can be made to cause from outside."""

import asyncio
import os

from proxy.concurrency import keep_running
from proxy.process import child as process


async def test_a_process_that_cannot_be_signalled_is_waited_for_and_named(monkeypatch, caplog):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(process, "_KILL_TIMEOUT", 0)
    with process.Supervisor() as supervisor:
        child = process.Process(["sleep", "60"], os.environ, supervisor, print)
        await child.start()
        with monkeypatch.context() as as_another_user:
            as_another_user.setattr(os, "kill", refuse)
            stop = asyncio.create_task(child.stop(timeout=0))
            while not (caplog.text or stop.done()):
                await asyncio.sleep(0.01)
            assert not stop.done()
        await stop
    assert f"process {child.pid} " in caplog.text
    assert await child.wait() == -9


async def test_a_chore_that_fails_is_logged_and_begun_again(caplog):
    results = [ValueError("a bug"), asyncio.CancelledError()]

    async def chore():
        raise results.pop(0)

    await asyncio.wait([asyncio.create_task(keep_running(chore, pause=0))])
    assert not results
    assert "a bug" in caplog.text
