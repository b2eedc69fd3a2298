import json
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
from yarl import URL

from tests.support.dealer import eventually

CHAT = "/v1/chat/completions"
OVERFLOW = {"code": 400, "type": "exceed_context_size_error", "message": "request is too long"}


def start(dealer, **top):
    models = {name: {"cmd": dealer.standin(cards="ROCm0")} for name in "ab"}
    return dealer.start({"models": models, **top})


def raw_post(dealer, body, length=None, version="HTTP/1.1"):
    connection = socket.create_connection(("127.0.0.1", URL(dealer.url).port), timeout=30)
    head = f"POST {CHAT} {version}\r\nHost: localhost\r\nContent-Length: {length or len(body)}"
    connection.sendall(f"{head}\r\n\r\n{body}".encode())
    return connection


def test_a_body_is_freed_when_its_request_ends_without_the_garbage_collector(dealer):
    without_collector = (
        "import gc, runpy; gc.disable(); runpy.run_module('proxy', None, '__main__')"
    )
    dealer.program = [sys.executable, "-c", without_collector]
    body = {"model": "a", "messages": [], "padding": "x" * 900_000}
    start(dealer).post(CHAT, body)
    before = dealer.metric("process_resident_memory_bytes")
    assert {dealer.post(CHAT, body).status for _ in range(60)} == {200}
    assert dealer.metric("process_resident_memory_bytes") < before + (20 << 20)


def test_keep_alives_begin_late_and_leave_the_reply_whole(dealer):
    start(dealer, timeouts={"hold_status": 0.3, "keep_alive": 0.2})
    stream = dealer.chat("a", stream=True, prefill=1).data
    assert stream.startswith(b": ping\n\n: ping\n\n")
    assert stream.replace(b": ping\n\n", b"") == dealer.chat("a", stream=True).data.replace(
        b": ping\n\n", b""
    )
    whole = dealer.chat("a", prefill=1)
    assert whole.data.startswith(b"  ")
    assert whole.json()["choices"][0]["message"]["content"] == "w0 w1 w2 "
    assert dealer.metric("dealer_generated_tokens_total") == 9
    assert dealer.post("/v1/audio/speech", {"model": "b"}).data.startswith(b"{")


def test_behind_a_reverse_proxy_they_begin_sooner(dealer):
    start(dealer, timeouts={"hold_status_proxied": 0.2})
    assert dealer.chat("a", stream=True, prefill=1, status=400, error=OVERFLOW).status == 400
    proxied = dealer.chat("a", stream=True, headers={"X-Forwarded-For": "127.0.0.1"}, prefill=1)
    assert proxied.data.startswith(b": ping")


def test_an_error_after_keep_alives_still_raises_in_the_sdks(dealer):
    start(dealer, timeouts={"hold_status": 0.2})
    request = {"model": "a", "messages": [], "max_tokens": 9}
    request["extra_body"] = {"x": {"prefill": 0.8, "status": 400, "error": OVERFLOW}}
    options = {"api_key": "-", "max_retries": 0}
    for sdk, create in (
        (openai, openai.OpenAI(base_url=f"{dealer.url}/v1", **options).chat.completions.create),
        (anthropic, anthropic.Anthropic(base_url=dealer.url, **options).messages.create),
    ):
        with pytest.raises(sdk.APIError, match="request is too long"):
            list(create(**request, stream=True))
        with pytest.raises(sdk.BadRequestError, match="request is too long"):
            create(**request)
    assert dealer.metric("dealer_requests_total", outcome="client_error") == 4
    assert "request is too long" not in dealer.log()


def test_the_queue_deadline_reaches_every_client_with_its_cause(dealer):
    start(dealer, timeouts={"queue": 60})
    holder = dealer.chat("a", stream=True, stall_after=1)
    models = {name: {"cmd": dealer.standin(cards="ROCm0")} for name in "ab"}
    dealer.reload({"models": models, "timeouts": {"hold_status": 0.2, "queue": 0.8}})
    request = {"model": "b", "messages": [], "max_tokens": 9}
    for sdk, create in (
        (openai, openai.OpenAI(base_url=f"{dealer.url}/v1", api_key="-").chat.completions.create),
        (anthropic, anthropic.Anthropic(base_url=dealer.url, api_key="-").messages.create),
    ):
        with pytest.raises(sdk.APIError, match="a holds ROCm0"):
            list(create(**request, stream=True))
        with pytest.raises(sdk.APIStatusError, match="a holds ROCm0") as refusal:
            create(**request)
        assert refusal.value.status_code == 503
    assert dealer.metric("dealer_requests_total", outcome="refused") == 4  # none was retried
    with raw_post(dealer, '{"model": "b"}') as connection:
        cut_off = b"".join(iter(lambda: connection.recv(1 << 16), b""))
    assert b"a holds ROCm0" in cut_off and not cut_off.endswith(b"0\r\n\r\n")
    holder.close()


def test_in_http_1_0_only_a_whole_reply_ends_with_an_orderly_close(dealer):
    """nginx speaks it by default, and passes such a close on as the end of the body."""
    start(dealer, timeouts={"hold_status_proxied": 0.2})

    def read(stream, meanwhile=lambda: None, **script):
        body = json.dumps({"model": "a", "stream": stream, "x": script})
        with raw_post(dealer, body, version="HTTP/1.0") as connection:
            connection.recv(1)
            meanwhile()
            return b"".join(iter(lambda: connection.recv(1 << 16), b""))

    assert read(True, tokens=100, token_size=50_000).endswith(b"[DONE]\n\n")
    assert read(False, prefill=0.5).endswith(b"}")
    assert b"before it was complete" in read(True, cut_after=1)
    with pytest.raises(ConnectionResetError):
        read(False, prefill=1, status=400, error=OVERFLOW)
    with pytest.raises(ConnectionResetError):
        read(True, crash_after=1, mid_event=True)
    with pytest.raises(ConnectionResetError):
        read(True, meanwhile=dealer.process.kill, stall_after=1)


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_stops_reading_is_dropped_and_costs_no_memory(dealer, stream):
    start(dealer, timeouts={"client": 1})
    dealer.chat("a")
    before = dealer.metric("process_resident_memory_bytes")
    script = {"tokens": 100_000 if stream else 1000, "token_size": 100_000}
    with raw_post(dealer, json.dumps({"model": "a", "stream": stream, "x": script})):
        eventually(lambda: len(dealer.events("request")) == 2)
        assert dealer.chat("b").status == 200
        assert dealer.metric("process_resident_memory_bytes") < before + (30 << 20)
    assert dealer.metric("dealer_requests_total", outcome="cancelled") == 1


def test_the_time_that_a_reply_took_does_not_count_against_its_reader(dealer):
    start(dealer, timeouts={"client": 2})
    body = json.dumps({"model": "a", "x": {"prefill": 2.2, "tokens": 1, "token_size": 150_000}})
    with socket.socket() as connection:  # as narrow as a slow network
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
        connection.connect(("127.0.0.1", URL(dealer.url).port))
        connection.sendall(
            f"POST {CHAT} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        connection.recv(1)
        time.sleep(0.7)
        assert b"".join(iter(lambda: connection.recv(1 << 16), b"")).endswith(b"}")


def test_an_upload_that_stops_is_refused(dealer):
    start(dealer, timeouts={"client": 0.3})
    with raw_post(dealer, '{"model":', length=100) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


def test_a_client_that_leaves_the_queue_causes_no_swap(dealer):
    start(dealer)
    holder = dealer.chat("a", stream=True, stall_after=1)
    with raw_post(dealer, '{"model": "b"}'):
        eventually(lambda: dealer.metric("dealer_queued_requests", model="b") == 1)
        assert dealer.states() == {"a": "loaded", "b": "loading"}
    eventually(lambda: dealer.metric("dealer_queued_requests", model="b") == 0)
    holder.close()
    assert dealer.chat("a").status == 200
    assert len(dealer.events("start")) == 1


def test_the_queue_has_a_length_a_size_and_a_deadline(dealer):
    limits = {"queue": 2, "body": "1MiB", "queued_bytes": "1MiB"}
    start(dealer, limits=limits, timeouts={"queue": 4})
    holder = dealer.chat("a", stream=True, stall_after=1)
    large = {"model": "b", "padding": "x" * 700_000}
    with ThreadPoolExecutor() as pool:
        waiters = [pool.submit(dealer.post, CHAT, large), pool.submit(dealer.chat, "b")]
        eventually(lambda: dealer.metric("dealer_queued_requests", model="b") == 2)
        for body, limit in ((large, "limits.queued_bytes"), ({"model": "b"}, "limits.queue)")):
            refused = dealer.post(CHAT, body)
            assert (refused.status, refused.headers["Retry-After"]) == (429, "10")
            assert limit in refused.json()["error"]["message"]
        for waiter in waiters:
            assert waiter.result().status == 503
            assert "a holds ROCm0" in waiter.result().json()["error"]["message"]
    holder.close()
    assert dealer.post(CHAT, large | {"model": "a"}).status == 200


def test_streamed_audio_gets_no_keep_alives(dealer):
    models = {"a": {"cmd": dealer.standin("--x-load 1", "ROCm0")}}
    dealer.start({"models": models, "timeouts": {"hold_status": 0.2, "keep_alive": 0.2}})
    speech = dealer.post("/v1/audio/speech", {"model": "a", "stream": True})
    assert speech.status == 200 and b": ping" not in speech.data
