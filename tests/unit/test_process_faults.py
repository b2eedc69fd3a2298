"""Faults that no backend can be made to cause from outside."""

import asyncio
import os
import select
import socket
import threading

import aiohttp
import pytest
import uvloop

from proxy.backends import dispatcher
from proxy.backends.backend import Backend
from proxy.catalog import preflight
from proxy.concurrency import keep_running
from proxy.errors import ApiError
from proxy.gpu.sampler import Sampler
from proxy.llama.client import BackendClient, is_not_listening
from proxy.process import child as process
from proxy.records import Observer, Observers
from tests.support.machine import machine  # noqa: F401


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


async def test_a_guardian_that_does_not_read_cannot_block_the_loop(monkeypatch):
    threads = []
    with process.Supervisor() as supervisor:
        monkeypatch.setattr(supervisor, "report", lambda *_: threads.append(threading.get_ident()))
        child = process.Process(["true"], os.environ, supervisor, print)
        await child.start()
        await child.stop(timeout=1)
    assert len(threads) == 2
    assert threading.get_ident() not in threads


def test_a_bug_in_one_observer_costs_neither_the_others_nor_the_caller(caplog):
    broken, working, told = Observer(), Observer(), []

    def notice(observer):
        if observer is broken:
            raise ValueError("a bug")
        told.append(observer)

    Observers(broken, working).tell(notice)
    assert told == [working]
    assert "a bug" in caplog.text


async def test_a_bug_in_an_inspection_refuses_its_request(machine, monkeypatch, caplog):  # noqa: F811
    class Idle(Backend):
        async def start(self):
            pass

        async def watch(self):
            await asyncio.Future()

        stop = start

    async def find_problem(*_):
        raise KeyError("a bug")

    monkeypatch.setattr(dispatcher, "find_problem", find_problem)
    catalog = machine.load("models: {a: &same {cmd: llama-server -m x -dev CPU0}, b: *same}")
    dealer = dispatcher.Dispatcher(
        lambda: catalog, lambda info, model, _: Idle(info, model), Observers(), Sampler({})
    )
    dealer.configure({})
    await dealer.load("b")
    with pytest.raises(ApiError, match="failed inside the proxy: KeyError"):
        await asyncio.wait_for(dealer.lease("a").backend, 10)
    assert "a bug" in caplog.text
    await dealer.close()


def test_a_server_that_dies_with_a_connection_in_its_backlog_never_got_the_request(tmp_path):
    async def send_to_a_dying_server():
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(tmp_path / "s"))
            listener.listen()
            client = BackendClient(tmp_path / "s")
            sending = asyncio.create_task(client.send("POST", "/", b"", {}))
            while not select.select([listener], [], [], 0)[0]:
                await asyncio.sleep(0)
        with pytest.raises(aiohttp.ClientConnectorError) as raised:
            await sending
        await client.close()
        return raised.value

    assert is_not_listening(uvloop.run(send_to_a_dying_server()))


async def test_an_eviction_at_the_moment_that_the_files_are_checked_ends_the_load(
    machine,  # noqa: F811
    monkeypatch,
):
    model = machine.load("models: {a: {cmd: llama-server -m a.gguf}}").models["a"]
    checked = asyncio.get_running_loop().create_future()
    monkeypatch.setattr(preflight, "in_thread", lambda *_: checked)
    load = asyncio.create_task(preflight.find_problem(model, model.deployments[0]))
    await asyncio.sleep(0)
    checked.set_result([])
    load.cancel()
    await asyncio.wait([load])
    assert load.cancelled()
