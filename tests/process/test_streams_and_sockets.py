"""Resumable streams and WebSockets, which keep their model's cards booked like any reply."""

import asyncio
import json
import socket

import aiohttp
import pytest
import urllib3
from yarl import URL

from tests.support.dealer import Dealer, eventually

AS_PAGE = {"X-Conversation-Id": "talk::a", "Authorization": "Bearer own"}
STREAM = "/v1/stream?conv_id=talk::a"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Dealer(tmp_path_factory.mktemp("streams")) as dealer:
        models = {name: {"cmd": dealer.standin(cards="ROCm0")} for name in "ab"}
        yield dealer.start(
            {"models": models, "api_keys": ["own", "other"], "timeouts": {"turn": 0}}
        )


def test_a_stream_goes_on_without_its_client_and_can_be_read_again_after_a_swap(served):
    reply = served.chat("a", stream=True, headers=AS_PAGE, id="resumed", tokens=30, pause=0.05)
    first = reply.read(500)
    reply.close()
    assert served.chat("b").status == 200
    assert "resumed" not in [event["id"] for event in served.events("cancelled")]
    whole = first + served.get(f"{STREAM}&from=500").data
    assert whole == served.get(STREAM).data and b"w29 " in whole and whole.endswith(b"[DONE]\n\n")
    [found] = served.post("/v1/streams/lookup", {"conversation_ids": ["talk"]}).json()
    assert (found["is_done"], found["total_bytes"]) == (True, len(whole))
    assert served.get(STREAM, headers={"Authorization": "Bearer other"}).status == 404
    assert served.get(f"{STREAM}&from=-1").status == 400


def test_a_long_reply_can_be_read_again_from_its_start(served):
    sent = served.chat("a", stream=True, headers=AS_PAGE, tokens=100, token_size=100_000).data
    assert len(sent) > 10**7
    assert served.get(STREAM).data == sent


def test_deleting_a_stream_stops_its_generation(served):
    reply = served.chat("a", stream=True, headers=AS_PAGE, id="stopped", tokens=10**6, pause=0.02)
    reply.close()
    assert served.metric("dealer_running_requests") == 1
    assert served.request("DELETE", STREAM).status == 204
    eventually(lambda: "stopped" in [event["id"] for event in served.events("cancelled")])
    assert served.get(STREAM).status == 404
    assert "X-Conversation-Id" not in served.chat("a", headers=AS_PAGE).json()["echo"]["headers"]


@pytest.fixture
async def session(served):
    async with aiohttp.ClientSession(
        served.url, headers={"Authorization": "Bearer own"}
    ) as session:
        yield session


@pytest.mark.parametrize("path", ["/v1/realtime?model=a", "/upstream/a/socket"])
async def test_a_websocket_loads_its_model_and_carries_messages_both_ways(served, session, path):
    served.chat("b")
    closed = len(served.events("closed"))
    async with session.ws_connect(path, protocols=["other", "echo"]) as socket:
        assert socket.protocol == "echo"
        await socket.send_str("größe")
        await socket.send_bytes(bytes(3 << 20))
        assert await socket.receive_str() == "größe"
        assert await socket.receive_bytes() == bytes(3 << 20)
        await socket.close(code=4001)
    assert eventually(lambda: served.events("closed")[closed:])[0]["code"] == 4001
    eventually(lambda: served.metric("dealer_running_requests") == 0)
    assert served.get("/api/history").json()["requests"][-1]["outcome"] == "ok"


async def test_a_websocket_in_use_keeps_its_cards_and_an_idle_one_gives_them_up(served, session):
    async with (
        session.ws_connect("/v1/realtime?model=a") as socket,
        session.ws_connect("/v1/realtime?model=a") as responding,
        session.ws_connect("/upstream/a/socket") as unanswered,
    ):
        await responding.send_json({"type": "response.created"})
        await responding.receive_json()
        await unanswered.send_str("think")
        rival = asyncio.create_task(asyncio.to_thread(served.chat, "b"))
        for _ in range(6):
            await asyncio.sleep(1)
            await socket.send_str("still here")
            assert await socket.receive_str() == "still here"
        for silent in (responding, unanswered):  # silence in mid-reply is not idleness
            await silent.send_json({"type": "response.done"})
            assert await silent.receive_json() == {"type": "response.done"}
        assert not rival.done()
        for idle in (socket, responding, unanswered):
            assert (await idle.receive()).data == aiohttp.WSCloseCode.TRY_AGAIN_LATER
        assert (await rival).status == 200


async def test_a_websocket_is_told_of_a_crash_and_obeys_keys_and_origins(served, session):
    async with session.ws_connect("/v1/realtime?model=a") as socket:
        await socket.send_str("crash")
        closing = await socket.receive()
        assert (closing.data, closing.extra[:9]) == (1011, "a crashed")
    for headers, status in [({"Authorization": ""}, 401), ({"Origin": "http://a.example"}, 403)]:
        with pytest.raises(aiohttp.WSServerHandshakeError) as refusal:
            await session.ws_connect("/v1/realtime?model=a", headers=headers)
        assert refusal.value.status == status


def test_the_chat_page_is_told_the_name_that_it_asked_for(served, dealer):
    """It goes on with the first model that a reply names, which here would be another model."""
    far = {"url": served.url, "api_key": "own", "served_name": "a"}
    dealer.start({"models": {"far": far, "a": {"cmd": dealer.standin(cards="ROCm1")}}})
    body = {"model": "far", "messages": [], "stream": True, "return_progress": True}
    for headers, name in [({"Origin": dealer.url}, "far"), ({}, "a")]:
        reply = dealer.post("/v1/chat/completions", body, headers=headers)
        assert json.loads(reply.data.split(b"\n")[0].removeprefix(b"data: "))["model"] == name


def post_and_leave(dealer, conversation, **fields):
    body = {"model": "a", "messages": [], "stream": True} | fields
    with pytest.raises(urllib3.exceptions.HTTPError):
        headers = AS_PAGE | {"X-Conversation-Id": conversation}
        dealer.post("/v1/chat/completions", body, headers=headers, timeout=0.4)


def test_a_resumed_stream_never_passes_a_failure_off_as_an_end(served):
    served.chat("a")
    post_and_leave(served, "x", x={"prefill": 1.5, "status": 400, "error": {"message": "too long"}})
    assert b"too long" in served.get("/v1/stream?conv_id=x").data
    served.chat(
        "a", stream=True, headers=AS_PAGE, tokens=9, pause=0.1, crash_after=3, mid_event=True
    ).close()
    with pytest.raises(urllib3.exceptions.ProtocolError):
        served.get(STREAM)


def test_a_stream_without_its_client_still_counts_against_the_queued_bytes(dealer):
    limits = {"body": "2MiB", "queued_bytes": "3MiB"}
    dealer.start(
        {"models": {"a": {"cmd": dealer.standin("--x-load 60", "ROCm0")}}, "limits": limits}
    )
    for conversation in "xy":
        post_and_leave(dealer, conversation, padding="x" * (1 << 20))
    assert dealer.post("/tokenize", {"model": "a", "content": "x" * (1 << 20)}).status == 429
    dealer.post("/api/unload", {"all": True, "force": True})


def test_a_websocket_that_stops_reading_loses_its_cards(served):
    with socket.create_connection(("127.0.0.1", URL(served.url).port)) as raw:
        raw.sendall(
            b"GET /v1/realtime?model=a HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer own\r\n"
            b"Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\n"
            b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
        )
        assert b" 101 " in raw.recv(1000)
        size = 3 << 20
        for _ in range(4):  # binary messages, which the stand-in sends back
            raw.sendall(b"\x82\xff" + size.to_bytes(8) + bytes(4 + size))
        assert served.chat("b").status == 200
