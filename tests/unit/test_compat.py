"""How a stream ends when it fails. The clients themselves are in tests/real and tests/process."""

import json

import pytest

from proxy.api.compat import BackendReplyError, after_backend_error, failure_events, in_one_line
from proxy.api.routing import Call
from proxy.errors import ApiError

CRASH = ApiError(502, "server_error", "a failed\n  a line of its log")
OVERFLOW = b'{"error":{"code":400,"type":"exceed_context_size_error","message":"too long"}}'


def call(route="/v1/chat/completions", chat_page_name=None):
    return Call(None, "", 0, route, route, b"", route, streams=True, chat_page_name=chat_page_name)


def data(events):
    texts = [line[6:] for line in events.decode().split("\n") if line.startswith("data: ")]
    return [text if text == "[DONE]" else json.loads(text) for text in texts]


def test_a_failed_load_in_one_line_keeps_its_first_error_and_the_advice():
    log = "\n  0.1 W fit: odd\n  0.2 E alloc: out of memory\n  0.3 E exiting\n"
    assert in_one_line(f"a failed{log}Lower -c.") == "a failed: alloc: out of memory. Lower -c."


def test_only_the_chat_page_gets_the_error_as_content():
    assert data(failure_events(call(), CRASH, "")) == [{"error": CRASH.detail()}, "[DONE]"]
    shown, *rest = data(failure_events(call(chat_page_name="a"), CRASH, ""))
    assert shown["choices"][0]["delta"]["content"] == "\n\n[Error: a failed: a line of its log]"
    assert rest == [{"error": CRASH.detail()}, "[DONE]"]
    assert after_backend_error(call(), "full") == b""
    assert data(after_backend_error(call(chat_page_name="a"), "full"))[-1] == "[DONE]"


def test_only_opencode_gets_an_overflow_wrapped():
    error = BackendReplyError(400, OVERFLOW)
    assert data(failure_events(call(), error, "curl"))[0]["error"]["message"] == "too long"
    message = data(failure_events(call(), error, "opencode/1.19.5"))[0]["error"]["message"]
    assert json.loads(message)["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("route", ["/v1/messages", "/v1/responses", "/completion"])
def test_routes_that_know_no_done_get_none(route):
    events = failure_events(call(route), CRASH, "")
    assert [event["error"] for event in data(events)] == [CRASH.detail()]
    assert events.startswith(b"event: error\n") == (route != "/completion")


@pytest.mark.parametrize("body", [b"<h1>Bad\n\ngateway\xff</h1>", b'{"error":"no"}', b"[]", b""])
def test_an_error_body_of_another_shape_is_quoted(body):
    message = str(BackendReplyError(502, body))
    assert message.startswith("the backend answered 502: ")
    assert "\n" not in message
