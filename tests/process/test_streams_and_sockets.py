"""Resumable streams and WebSockets, which keep their model's cards booked like any reply."""

import asyncio
import json

import aiohttp
import pytest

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
    async with session.ws_connect("/v1/realtime?model=a") as socket:
        rival = asyncio.create_task(asyncio.to_thread(served.chat, "b"))
        for _ in range(6):
            await asyncio.sleep(1)
            await socket.send_str("still here")
            assert await socket.receive_str() == "still here"
        assert not rival.done()
        assert (await socket.receive()).data == aiohttp.WSCloseCode.TRY_AGAIN_LATER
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
