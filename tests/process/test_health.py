"""The one rule of health: a backend with work is alive while it makes progress, and only then."""

import asyncio
import contextlib
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp
import pytest
import urllib3

from tests.support import plain_server
from tests.support.dealer import Dealer, eventually

CHAT = "/v1/chat/completions"
PLAIN = {
    "engine": "other",
    "groups": ["first"],
    "cmd": f"{sys.executable} {Path(plain_server.__file__)} ${{PORT}}",
}


def start(dealer, a=None, **timeouts):
    """`a` shares its card with `b`, which shows whether the card comes free."""
    models = {name: {"cmd": dealer.standin(cards="ROCm0")} for name in "ab"}
    groups = {"first": {"cards": ["ROCm0"]}}
    config = {"groups": groups, "models": models | ({"a": a} if a else {}), "timeouts": timeouts}
    return dealer.start(config)


def other_engine(dealer):
    return PLAIN | {"cmd": dealer.standin("--port ${PORT} --no-slots")}


def message(reply):
    return reply.json()["error"]["message"]


def test_an_idle_backend_is_judged_by_its_health_path_and_a_busy_one_is_not(dealer):
    start(dealer, health=1.5)
    dealer.chat("a")
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(dealer.chat, "a", prefill=4)
        eventually(lambda: len(dealer.events("request")) == 2)
        dealer.post("/upstream/a/x/sick")
        assert reply.result().status == 200
    eventually(lambda: "a has not answered /health for 1.5 s" in dealer.log())
    assert dealer.chat("a").status == 200
    assert len(dealer.events("start")) == 2


def test_pings_are_no_progress_but_moving_slots_are(dealer):
    start(dealer, stall=1.5, batch=1.5)
    with ThreadPoolExecutor() as pool:
        slowed = dealer.chat("a", stream=True, tokens=1, pause=3)
        prefill = pool.submit(lambda: dealer.chat("a", stream=True, prefill=3.5).data)
        assert b"error" not in slowed.data + prefill.result()
    stalled = dealer.chat("a", stream=True, stall_after=2).data
    assert b"\n:\n\n" in stalled and b"a stalled" in stalled
    dealer.post("/upstream/a/x/freeze")
    assert "a stalled" in message(dealer.chat("a", prefill=1))
    assert dealer.chat("b").status == 200


def test_clients_that_give_up_and_retry_keep_no_hung_backend(dealer):
    start(dealer, other_engine(dealer), batch=2)
    dealer.post("/upstream/a/x/freeze")

    def ask_impatiently():
        try:
            return dealer.post(CHAT, {"model": "a"}, timeout=0.8).status
        except urllib3.exceptions.ReadTimeoutError:
            return None

    eventually(ask_impatiently)
    assert "a stalled" in dealer.log()


def test_a_hung_reply_of_another_engine_or_a_url_ends_in_bounded_time(dealer, tmp_path):
    start(dealer, other_engine(dealer), batch=1.5, hold_status=0.2)
    with pytest.raises(urllib3.exceptions.ProtocolError):
        dealer.chat("a", prefill=999)
    assert "a stalled" in dealer.log()
    assert dealer.chat("b").status == 200

    with Dealer(tmp_path / "near") as near:
        remote = {"url": dealer.url, "served_name": "b"}
        near.start({"models": {"a": remote}, "timeouts": {"batch": 1.5}})
        dealer.reload({"models": {"b": {"cmd": dealer.standin(cards="ROCm0")}}})
        assert b"a stalled" in near.chat("a", stream=True, stall_after=0).data
        assert near.chat("a").status == 200


def test_a_forgotten_request_ends_while_the_backend_serves_others(dealer):
    other = other_engine(dealer) | {"groups": []}
    start(dealer, other)
    first = dealer.chat("a").json()["echo"]["pid"]
    config = {"models": {"a": other}, "timeouts": {"batch": 2, "queue": 1}}
    dealer.reload(config)
    busy = dealer.chat("a", stream=True, tokens=10_000, pause=0.05)
    assert "has left this request unanswered" in message(dealer.chat("a", prefill=999))
    assert dealer.chat("a").json()["echo"]["pid"] == first
    busy.close()


def test_a_one_thread_server_with_a_full_backlog_is_left_to_work(dealer):
    start(dealer, PLAIN, health=1)
    dealer.post(CHAT, {"model": "a"})
    with ThreadPoolExecutor(10) as pool:
        long_job = pool.submit(dealer.post, CHAT, {"model": "a", "seconds": 11})
        eventually(lambda: dealer.metric("dealer_running_requests"))
        others = [pool.submit(dealer.post, CHAT, {"model": "a"}) for _ in range(9)]
        assert len({reply.result().json()["pid"] for reply in (long_job, *others)}) == 1


def test_a_reply_without_a_length_is_whole_only_if_its_server_lives(dealer):
    start(dealer, PLAIN, hold_status=0.3)
    assert dealer.post(CHAT, {"model": "a"}).json()["pid"]
    assert eventually(lambda: dealer.metric("dealer_clocked_tokens_total")) == 20
    assert not dealer.metric("dealer_decoded_tokens_total")
    for script in ({"status": 307, "seconds": 1}, {"crash": True}):
        with contextlib.suppress(urllib3.exceptions.ProtocolError):  # if a 200 had gone out
            assert dealer.post(CHAT, {"model": "a"} | script).status == 502
    assert dealer.metric("dealer_requests_total", outcome="backend_error") == 2


def test_a_paused_proxy_does_not_blame_its_backend(dealer):
    start(dealer, stall=1.5, health=1.5)
    stream = dealer.chat("a", stream=True, tokens=20, pause=0.2)
    stream.read(100)
    dealer.process.send_signal(signal.SIGSTOP)
    time.sleep(2.5)
    dealer.process.send_signal(signal.SIGCONT)
    assert b"error" not in stream.read()
    assert "stalled" not in dealer.log()


def test_a_llama_server_behind_a_url_may_prefill_for_as_long_as_its_slots_move(dealer, tmp_path):
    start(dealer).chat("a")
    with Dealer(tmp_path / "near") as near:
        near.start({"models": {"a": {"url": dealer.url}}, "timeouts": {"batch": 3}})
        assert near.chat("a", prefill=5).status == 200


def test_tokenizing_does_not_keep_a_backend_whose_card_hangs(dealer):
    stuck = start(dealer, stall=2).chat("a", stream=True, stall_after=1)

    def is_noticed():
        dealer.post("/tokenize", {"model": "a", "content": "x"})
        return "a stalled" in dealer.log()

    eventually(is_noticed)
    stuck.close()


async def test_a_websockets_messages_are_progress(dealer):
    start(dealer, health=1)
    async with (
        aiohttp.ClientSession(dealer.url) as session,
        session.ws_connect("/v1/realtime?model=a") as socket,
    ):
        dealer.post("/upstream/a/x/sick")
        for _ in range(30):
            await socket.send_str("hello")
            assert await socket.receive_str() == "hello"
            await asyncio.sleep(0.1)
